"""Where a recipe changes how the source is seen, before anything is planned."""

from collections.abc import Sequence
from dataclasses import replace

from lowbit.models.roles import Role, Survey
from lowbit.plan import gguf
from lowbit.recipe.llm_compressor import TranslatedRecipe
from lowbit.recipe.patterns import matcher
from lowbit.recipe.schema import Recipe
from lowbit.reporting.wording import some
from lowbit.sources.language_model import has_tower
from lowbit.sources.model import StoredModel


def source_for(source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
    """The model that the output stands for, and what to say of it."""
    gguf.refuse_as_source(source)
    if not recipe.is_gguf:
        return _untied_for(source, recipe), []
    notes = ["The GGUF holds the language model, and not the vision tower."] if has_tower(source) else []
    if "auto_map" in source.config:
        notes.append("llama.cpp computes this family as transformers does, whatever the checkpoint's own code says.")
    return gguf.convertible(source), notes


def _untied_for(source: StoredModel, recipe: Recipe) -> StoredModel:
    """No reader loads a packed table that is tied. So if either end is compressed, the head gets a copy of its own."""
    if not (recipe.head or recipe.embeddings):
        return source
    survey, plain, matrices = source.survey(), dict(source.plain), dict(source.matrices)
    table = next((tensor for tensor, module in survey.modules.items() if module.section == "embeddings"), None)
    if survey.tied_head and table and (matrix := matrices.get(table.removesuffix(".weight"))):
        matrices[survey.tied_head.removesuffix(".weight")] = matrix
        if table in plain:  # one that an adapter replaces is not
            plain[survey.tied_head] = plain[table]
    elif not survey.ties:
        return source
    config = source.config | {"tie_word_embeddings": False}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {"tie_word_embeddings": False}
    declared = replace(source.declared, config=config)
    return replace(source, declared=declared, plain=plain, matrices=matrices)


def survey_for(source: StoredModel, recipe: Recipe) -> Survey:
    """The source's survey. Where its roles are only guessed, the recipe's `targets` say what is a linear layer."""
    survey, specs = source.survey(), source.specs()
    if recipe.is_gguf:
        return gguf.with_sections(survey)
    if not survey.guessed:
        return survey
    patterns, modules = [matcher(pattern) for pattern in recipe.targets], dict(survey.modules)
    for tensor, module in modules.items():
        is_matrix = tensor.endswith(".weight") and len(specs[tensor].shape) == 2
        if is_matrix and module.role != Role.EXPERT and any(matches(module.name) for matches in patterns):
            modules[tensor] = replace(module, role=Role.LINEAR)
    return replace(survey, modules=modules)


def fitted_to(recipe: Recipe, survey: Survey) -> tuple[Recipe, list[str]]:
    """The recipe for this model, and what to say of it. One from llm-compressor loses patterns that have no effect."""
    if recipe.is_gguf:
        return gguf.with_tables(recipe, survey), []
    if not isinstance(recipe, TranslatedRecipe):
        return recipe, []
    modules = survey.modules.values()
    every = [*survey.unstored, *(name for module in modules for name in module.names)]
    layers = [name for module in modules if module.role.compressible for name in module.names]

    def matching(patterns: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
        return tuple(pattern for pattern in patterns if any(map(matcher(pattern), names)))

    overrides = [o.model_copy(update={"match": matching(o.match, layers)}) for o in recipe.overrides]
    update = {"ignore": matching(recipe.ignore, every), "overrides": tuple(o for o in overrides if o.match)}
    stated = (*recipe.ignore, *(pattern for override in recipe.overrides for pattern in override.match))
    unmatched = [f"'{pattern}'" for pattern in stated if not matching([pattern], every)]
    notes = [*recipe.notes, *([f"No module matches {some(unmatched)} of the recipe."] if unmatched else [])]
    return recipe.model_copy(update=update), notes
