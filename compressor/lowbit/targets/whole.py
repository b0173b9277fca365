"""What the containers share that pack a whole language model: the embedding, the head, and experts in stacks."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from lowbit.errors import InputError
from lowbit.models.roles import Role, Section, Survey
from lowbit.models.stored import StoredModel
from lowbit.quant.grid import MXFP4Grid
from lowbit.quant.scheme import Layer
from lowbit.recipe.schema import Override, Quantize, Recipe
from lowbit.reporting.wording import some, stack_pattern

TABLE = re.compile(r"model\.embed_tokens(_per_layer)?|transformer\.wte|(backbone\.|embeddings\.word_)embeddings")
_KEPT_EXPERTS = Override(match=("*.experts.*_proj",), quantize=Quantize(type="mxfp4", method="rtn"))

Conflict = Callable[[Quantize], str | None]  # why a section's settings are refused, if they are


def check_sections(container: str, recipe: Recipe, unfit_keys: Sequence[str], conflict: Conflict) -> None:
    if unfit := [key for key in unfit_keys if getattr(recipe, key)]:
        raise InputError(f"{container} has no place for '{unfit[0]}'. Remove that key.")
    for key, settings in recipe.quantizers.items():
        if reason := conflict(settings):
            raise InputError(f"{key}: {reason}")


def checked_whole(container: str, recipe: Recipe, widths: Collection[int], conflict: Conflict) -> Recipe:
    """The recipe, with a budget's choices kept to `widths`."""
    check_sections(container, recipe, ("prune", "towers", "kv_cache"), conflict)
    if not recipe.budget:
        return recipe
    if not (choices := tuple(bits for bits in recipe.budget.widths if bits in widths)):
        raise InputError(f"budget.choices: {container} has none of them. Use {', '.join(map(str, widths))}.")
    return recipe.model_copy(update={"budget": recipe.budget.model_copy(update={"choices": choices})})


def survey_whole(model: StoredModel) -> Survey:
    """Any embedding and head may be packed, even tied ones. `expert_format` stays set only if the source has it."""

    def section(name: str) -> Section | None:
        return "head" if name == "lm_head" else "embeddings" if TABLE.fullmatch(name) else None

    survey = model.survey()
    modules = {name: replace(module, section=section(module.name)) for name, module in survey.modules.items()}
    has_mxfp4 = any(isinstance(layer.scheme.weights, MXFP4Grid) for layer in model.layers.values())
    family = survey.family if has_mxfp4 else replace(survey.family, expert_format=None)
    return replace(survey, family=family, modules=modules, stacks={})


def with_defaults(recipe: Recipe, survey: Survey, embeddings: Quantize, head: Quantize) -> Recipe:
    """The recipe with these settings for the tables that it leaves out. A table that is both gets the head's.

    gpt-oss was trained with its experts in MXFP4, so they keep their codes unless an override says otherwise.
    """
    if survey.family.expert_format and _KEPT_EXPERTS.match not in (override.match for override in recipe.overrides):
        recipe = recipe.model_copy(update={"overrides": (_KEPT_EXPERTS, *recipe.overrides)})
    if "lm_head.weight" not in survey.modules:
        return recipe.model_copy(update={"embeddings": recipe.head or recipe.embeddings or head, "head": None})
    return recipe.model_copy(update={"embeddings": recipe.embeddings or embeddings, "head": recipe.head or head})


def mixed_stacks(container: str, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
    """One projection of all a block's experts is one tensor, and so has one scheme."""
    schemes, stacks = {layer.name: str(layer.scheme) for layer in layers}, dict[str, dict[str, str]]()
    for name in survey.names(Role.EXPERT):
        stacks.setdefault(stack_pattern(name), {})[schemes.get(name, "dense")] = name
    if mixed := [stack for stack, examples in stacks.items() if len(examples) > 1]:
        listed = "; ".join(f"{name}: {scheme}" for scheme, name in stacks[mixed[0]].items())
        yield f"{container} holds {some(mixed, 2)} in one type, and these differ ({listed}). Treat them alike."
