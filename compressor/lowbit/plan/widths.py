"""Widths for a budget: which layers must share one, and the ordinary recipe that gives each its own."""

import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from lowbit.models.roles import Role, Survey
from lowbit.plan.plan import Plan
from lowbit.plan.selection import select
from lowbit.quant.scheme import Layer
from lowbit.recipe.schema import Override, Quantize, Recipe
from lowbit.sources.model import StoredModel
from lowbit.targets import TARGETS
from lowbit.targets.rules import fused_sets

_EXPERTS = "*.experts.[0-9]*"


def at_width(recipe: Recipe, bits: int) -> Recipe:
    """With no budget, and this width wherever no override states other keys."""
    overrides = tuple(
        Override(match=o.match, quantize=o.quantize.over(recipe.quantize).resolved()) for o in recipe.overrides
    )
    return recipe.model_copy(update={"quantize": _settings(recipe, bits), "overrides": overrides, "budget": None})


def _settings(recipe: Recipe, bits: int) -> Quantize:
    """In GGUF, the type changes with the width."""
    return Quantize(bits=bits).over(recipe.quantize)


def layers_at_width(recipe: Recipe, bits: int, source: StoredModel, survey: Survey) -> dict[str, Layer]:
    return select(at_width(recipe, bits), survey, source.specs(), source.config, kept={}).layers


def units(plan: Plan, survey: Survey) -> list[list[str]]:
    """The sets of layers that readers need at one width. What an override or a section of its own sets is in none."""
    stated = {name for match in plan.matches if match.key.startswith("overrides") for name in match.names}
    leaders = {name: names[0] for names in fused_sets(survey) for name in names}
    found: dict[str, list[str]] = {}
    for name in plan.layers:
        module, key = survey.module(name), leaders.get(name, name)
        if plan.one_scheme:
            key = ""
        elif module.role == Role.EXPERT:
            key = _pattern(name, survey, plan.target)
        elif not TARGETS[plan.target].joins_layers:
            key = name
        elif survey.family.renamed_in_vllm:  # it tells layers apart by their kind alone
            key = key.rpartition(".")[2]
        if not module.section:
            found.setdefault(key, []).append(name)
    return [names for names in found.values() if stated.isdisjoint(names)]


def with_widths(recipe: Recipe, widths: Mapping[int, Sequence[str]], survey: Survey, target: str) -> Recipe:
    """`widths` has the layers of each. The commonest becomes the main one, and the others become overrides."""
    (main, _), *_ = Counter({bits: len(names) for bits, names in widths.items()}).most_common()
    ordinary, overrides = at_width(recipe, main), []
    for bits in sorted(widths.keys() - {main}):
        patterns = (_pattern(name, survey, target) for name in widths[bits])
        overrides.append(Override(match=tuple(dict.fromkeys(patterns)), quantize=_settings(recipe, bits)))
    return ordinary.model_copy(update={"overrides": (*ordinary.overrides, *overrides)})


def _pattern(name: str, survey: Survey, target: str) -> str:
    """It matches a layer, or an expert and those that must share its width: all of them, or else those of its stack."""
    if survey.module(name).role != Role.EXPERT:
        return glob.escape(name)
    return _EXPERTS if TARGETS[target].joins_layers else re.sub(r"(?<=\.experts\.)\d+", "*", glob.escape(name))
