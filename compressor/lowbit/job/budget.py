"""Turn a recipe with a budget into an ordinary one, by measuring what each width or type would cost each layer."""

import contextlib
import glob
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowbit.calibration.mix import plan_mix
from lowbit.calibration.sampling import check_own_code, longest_context
from lowbit.checkpoint.staging import journal_of
from lowbit.equalize.balance import EqualizedModel
from lowbit.errors import InputError
from lowbit.job.planning import PlannedOutput, Source
from lowbit.methods import LayerMethods, Needs, compress_layer
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import layer_specs
from lowbit.plan import Plan
from lowbit.plan.selection import select
from lowbit.quant.pieces import copied_pieces, require_finite
from lowbit.quant.scheme import Layer
from lowbit.recipe.load import load_recipe
from lowbit.recipe.schema import TYPES, Budget, Calibration, Override, Quantize, Recipe
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import size
from lowbit.runtime.language import require_language_model
from lowbit.runtime.lazy_model import LazyModel
from lowbit.targets import TARGETS, settled
from lowbit.targets.base import Target
from lowbit.targets.rules import fused_sets
from lowbit.training.sensitivity import fisher_information, in_groups
from lowbit.workers import Task, run_tasks

WINDOWS, LENGTH = 32, 256  # of the text that sensitivity is measured on, at most
NEAR = 0.02  # a result that is further under its budget is warned of
SAFE_BITS = 4
_ENTRY = "sensitivity"  # in the journal
_EXPERTS = "*.experts.[0-9]*"
_MOST_BINS = 1 << 17
_SAMPLED_WEIGHTS = 1 << 16  # of each set of layers that share a choice, at most, on which every choice is tried
_LEFT_BY_GPTQ = 0.5  # about this share of plain rounding's loss
Sets = Sequence[Sequence[str]]  # of the layers that share a choice
Options = Sequence[Mapping[str, Layer]]  # the layers under each choice


def plan_within(budget: Budget, source: Source, progress: Progress) -> tuple[PlannedOutput, str | None]:
    """The plan whose widths or types lose the least within the budget, and advice in case it ruins the model.

    A budget that cannot be met is refused before any work.
    """
    survey, target, choices = source.survey, source.target, _choices(budget, source.recipe)
    recipe, tables = _with_tables(budget, source)
    uniform = [with_choices(recipe, {}, dict.fromkeys(tables.values(), choice), choice) for choice in choices]
    narrowest = PlannedOutput(source, uniform[0])
    sets = tied_sets(narrowest.plan, survey) + [[name] for name in tables]
    measure = _Size(budget.size) if budget.size else _MeanBits(budget, narrowest.plan, sets)
    if (least := measure.used(narrowest)) > measure.limit(narrowest):
        raise InputError(f"{measure.refusal(narrowest)} {measure.safe_choice(source, recipe)}")
    if not (sets := [names for names in sets if measure.uncounted.isdisjoint(names)]):
        raise InputError("Overrides set every layer, so the budget has nothing to choose. Remove it, or some of them.")
    options = [select(target, one, source.model, survey, {}).layers for one in uniform]
    entry = _sensitivity(narrowest, sets, options, progress)
    costs = [[sum(entry["losses"][name][i] for name in names) for i in range(len(options))] for names in sets]
    sizes = [[sum(measure.of(layers[name]) for name in names) for layers in options] for names in sets]

    smallest = sum(map(min, sizes))
    room = measure.limit(narrowest) - least
    while True:  # overrides lengthen the config, the recipe and the card, so the first choice may be too large
        picked = zip(sets, cheapest(sizes, costs, smallest + max(room, 0)), strict=True)
        chosen = {name: choices[index] for names, index in picked for name in names}
        patterns = {_pattern(name, survey, target): choice for name, choice in chosen.items() if name not in tables}
        ((main, _),) = Counter([chosen[name] for name in chosen if name not in tables] or choices).most_common(1)
        sections = {section: chosen[name] for name, section in tables.items()}
        planned = PlannedOutput(source, with_choices(recipe, patterns, sections, main))
        if (excess := measure.used(planned) - measure.limit(planned)) <= 0:
            break
        if room < 0:
            raise InputError(measure.refusal(planned))
        spent = sum(measure.of(planned.plan.layers[name]) for names in sets for name in names) - smallest
        room = min(room, spent) - excess
    if (short := 1 - measure.used(planned) / measure.limit(planned)) > NEAR:
        planned.warnings.append(
            f"The result is {short:.0%} under its budget. Nothing more fits: experts and fused layers share a width, "
            f"and the widest is {budget.widths[-1]} bits."
        )
    planned.journal_entries[_ENTRY] = entry
    is_risky = min(planned.plan.layers[name].grid.bits for name in chosen) < SAFE_BITS <= budget.widths[-1]
    return planned, measure.safe_choice(source, recipe) if is_risky else None


def _choices(budget: Budget, recipe: Recipe) -> list[Quantize]:
    """The keys that each choice sets, from the smallest up: a width, or one of the types that have those widths."""
    assert recipe.quantize is not None
    types = [Quantize(type=name) for name in TYPES[recipe.quantize.type].alternatives()]
    return [one for one in types if one.resolved().bits in budget.widths] or [Quantize(bits=n) for n in budget.widths]


def _with_tables(budget: Budget, source: Source) -> tuple[Recipe, dict[str, str]]:
    """The recipe with the target's embedding and head, and those of them that the budget chooses for: name -> section.

    A size chooses for them unless the recipe does. A mean leaves them as they would be beside at most 4 bits.
    """
    assert source.recipe.quantize is not None
    bits = max(budget.widths[0], min(source.recipe.quantize.resolved().bits or SAFE_BITS, SAFE_BITS))
    sections = source.target.completed(with_choices(source.asked, {}, {}, Quantize(bits=bits)), source.survey).sections
    recipe = source.recipe.model_copy(update=sections)
    if not budget.size or source.asked.sections:
        return recipe, {}
    packed = select(source.target, recipe, source.model, source.survey, {}).layers
    return recipe, {name: section for name in packed if (section := source.survey.module(name).section)}


class _Size:
    """Counts bytes, of every file in the folder."""

    def __init__(self, most: int) -> None:
        self.most, self.uncounted = most, set[str]()

    def of(self, layer: Layer) -> int:
        return sum(spec.nbytes for spec in layer_specs(layer).values())

    def limit(self, planned: PlannedOutput) -> int:
        return self.most

    def used(self, planned: PlannedOutput) -> int:
        return planned.most_bytes()

    def refusal(self, planned: PlannedOutput) -> str:
        return (
            f"The model cannot fit in {size(self.most)}. The smallest that this recipe gives is {_megabytes(planned)}."
        )

    def safe_choice(self, source: Source, recipe: Recipe) -> str:
        safe = PlannedOutput(source, with_choices(recipe, {}, {}, Quantize(bits=SAFE_BITS)))
        advice = f"--size {_megabytes(safe)} leaves room for {SAFE_BITS} bits in every layer."
        for name in (target.safe_recipe for target in TARGETS if target.packs_tables):
            with contextlib.suppress(InputError):  # that target may not know the family
                other = Source(source.origin, settled(load_recipe(name)[1], has_text=False), source.settings)
                if (packed := PlannedOutput(other, other.recipe)).most_bytes() < safe.most_bytes():
                    advice += (
                        f" --recipe {name} with no --size packs the embedding too, and takes {_megabytes(packed)}."
                    )
        return advice


def _megabytes(planned: PlannedOutput) -> str:
    return f"{math.ceil(planned.most_bytes() / 10**4) / 100:.2f}MB"


class _MeanBits:
    """Counts the bits of the codes, in the blocks' layers. Those whose shape allows no type so narrow are left out."""

    def __init__(self, budget: Budget, narrowest: Plan, sets: Sets) -> None:
        self.mean, names = budget.bits or 0, {name for names in sets for name in names}
        too_wide = {name for name in names if narrowest.layers[name].grid.bits > max(self.mean, budget.widths[0])}
        self.uncounted = set() if too_wide == names else too_wide

    def of(self, layer: Layer) -> int:
        return round(layer.size * (layer.grid.nominal_bits or layer.grid.bits))

    def limit(self, planned: PlannedOutput) -> int:
        return math.floor(self.mean * sum(layer.size for layer in self._layers(planned)))

    def used(self, planned: PlannedOutput) -> int:
        return sum(map(self.of, self._layers(planned)))

    def refusal(self, planned: PlannedOutput) -> str:
        least = math.ceil(100 * self.used(planned) / sum(layer.size for layer in self._layers(planned))) / 100
        return f"The mean width cannot be {self.mean:g} bits. The least that this recipe gives is {least:g}."

    def safe_choice(self, source: Source, recipe: Recipe) -> str:
        return "Raise --bits." + (f" A mean of {SAFE_BITS} is safe." if self.mean < SAFE_BITS else "")

    def _layers(self, planned: PlannedOutput) -> list[Layer]:
        counted = (x for x in planned.plan.layers.values() if x.scheme.weights and x.name not in self.uncounted)
        return [x for x in counted if not planned.source.survey.module(x.name).section]


def _sensitivity(planned: PlannedOutput, sets: Sets, options: Options, progress: Progress) -> dict[str, Any]:
    """The journal entry with each layer's losses. An earlier run's is reused if nothing has changed."""
    settings, wanted = planned.source.settings, planned.source.recipe.calibration or Calibration()
    lazy, text, seed = LazyModel(planned.source.model, settings.device), settings.text, wanted.seed
    require_language_model(lazy.model, "A budget needs that to choose widths. Leave it out, and set 'bits'.")
    check_own_code(lazy)
    number, length = min(wanted.samples, WINDOWS), min(wanted.length, LENGTH, longest_context(lazy) or LENGTH)
    mix = plan_mix(lazy, text, number, length, wanted.own)
    schemes = [[*map(str, layers.values())] for layers in options]
    key = planned.identity(seed, mix.shape, schemes, mix.given.tolist())
    if (entry := journal_of(settings.destination).get(_ENTRY)) and entry["key"] == key:
        return dict(entry)
    tokens = mix.windows(lazy, seed, progress)
    return {"key": key, "losses": _losses(planned, tokens, seed, sets, options, progress)}


def _losses(
    planned: PlannedOutput, tokens: Tensor, seed: int, sets: Sets, options: Options, progress: Progress
) -> dict[str, list[float]]:
    """For each layer, its squared rounding errors under each choice, weighted by the Fisher information."""
    model, plan, device = planned.model, planned.plan, planned.source.settings.device
    if isinstance(model, EqualizedModel):
        model.balance(device, progress)
    sizes = {name: plan.layers[name].size for names in sets for name in names}
    shares = {name: min(_SAMPLED_WEIGHTS / len(names), sizes[name] / 8) for names in sets for name in names}
    fisher = fisher_information(model, set(shares), tokens, seed, device, progress)
    typical = torch.stack([squares.mean() for squares in fisher.values()]).median()  # for what no token reached

    def sample(name: str) -> tuple[Tensor, Tensor]:
        matrix = model.matrix(name, device)
        require_finite(f"{name}.weight", matrix)
        left = _LEFT_BY_GPTQ if plan.methods[name].quantizer_needs == Needs.HESSIAN else 1
        return sampled_rows(matrix, fisher.get(name, typical) * left, math.ceil(shares[name] / matrix.shape[1]))

    def measure(layers: Mapping[str, Layer]) -> dict[str, float]:
        """The samples of layers that are rounded alike go as one tall matrix."""
        kinds: dict[tuple[Layer, bool], list[str]] = {}
        for name in samples:
            kinds.setdefault((replace(layers[name], name="", rows=0), plan.methods[name].clip), []).append(name)
        found: dict[str, float] = {}
        for (layer, clip), names in kinds.items():
            matrix, weighing = (torch.cat([samples[name][i] for name in names]) for i in (0, 1))
            rounded = compress_layer(model, layer, LayerMethods(quantize="rtn", clip=clip), matrix)
            by_row = _weighted_squares(rounded.dense() - matrix, weighing).cpu()
            parts = by_row.split([len(samples[name][0]) for name in names])
            found |= {name: float(part.sum()) for name, part in zip(names, parts, strict=True)}
        return found

    tried = math.ceil(sum(shares.values()))
    progress.start("Trying widths", 2 * (sum(sizes.values()) + tried * len(options)))
    tasks = [Task(partial(sample, name), 2 * count, 4 * count) for name, count in sizes.items()]
    samples = dict(zip(sizes, run_tasks(tasks, device, progress), strict=True))
    losses = list(run_tasks([Task(partial(measure, x), 2 * tried, 16 * tried) for x in options], device, progress))
    return {name: [found[name] for found in losses] for name in samples}


def sampled_rows(matrix: Tensor, fisher: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` rows, and their Fisher information, scaled so that their loss estimates the whole matrix's.

    A row is drawn in proportion to its weighted energy, which its loss follows closely. The draws are evenly spaced.
    """
    fisher = fisher.expand(in_groups(matrix).shape[:2])
    energies = torch.cat([_weighted_squares(piece, fisher[rows]) for rows, piece in copied_pieces(matrix)]).double()
    totals = energies.cumsum(0)
    step = totals[-1] / count
    rows = torch.searchsorted(totals, (torch.arange(count, device=matrix.device) + 0.5) * step)
    return matrix[rows], fisher[rows] * (step / energies[rows, None]).nan_to_num(0).float()


def _weighted_squares(values: Tensor, fisher: Tensor) -> Tensor:
    """For each row. It overwrites `values`."""
    return (in_groups(values.square_()).sum(2) * fisher).sum(1)


def with_choices(
    recipe: Recipe, patterns: Mapping[str, Quantize], sections: Mapping[str, Quantize], main: Quantize
) -> Recipe:
    """The recipe with no budget. `main` goes wherever no override or section states other keys."""
    overrides = [
        Override(match=o.match, quantize=o.quantize.over(recipe.quantize).resolved()) for o in recipe.overrides
    ]
    for choice in dict.fromkeys(patterns.values()):
        if choice != main:
            match = tuple(pattern for pattern in patterns if patterns[pattern] == choice)
            overrides.append(Override(match=match, quantize=choice.over(recipe.quantize)))
    update = {section: choice.over(recipe.sections[section]) for section, choice in sections.items()}
    layers = {"quantize": main.over(recipe.quantize), "shared": None, "overrides": tuple(overrides)}
    return recipe.model_copy(update={**layers, **update, "budget": None})


def tied_sets(plan: Plan, survey: Survey) -> list[list[str]]:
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
        elif not plan.target.joins_layers:
            key = name
        elif survey.family.renamed_in_vllm:  # it tells layers apart by their kind alone
            key = key.rpartition(".")[2]
        if not module.section:
            found.setdefault(key, []).append(name)
    return [names for names in found.values() if stated.isdisjoint(names)]


def _pattern(name: str, survey: Survey, target: Target) -> str:
    """It matches a layer, or an expert and those that must share its width: all of them, or else those of its stack."""
    if survey.module(name).role != Role.EXPERT:
        return glob.escape(name)
    return _EXPERTS if target.joins_layers else re.sub(r"(?<=\.experts\.)\d+", "*", glob.escape(name))


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], capacity: int) -> list[int]:
    """Multiple-choice knapsack: the index of one option from each list, for the least total cost within `capacity`.

    The smallest options must fit together. It is a dynamic program over bins of size.
    Sizes are rounded up to whole bins, so the capacity is never passed.
    """
    extras = [[size - min(options) for size in options] for options in sizes]
    room = min(capacity - sum(map(min, sizes)), sum(map(max, extras)) * 2)
    bin_size = max(math.gcd(*(extra for options in extras for extra in options)), math.ceil(room / _MOST_BINS), 1)
    bins = [[math.ceil(extra / bin_size) for extra in options] for options in extras]
    least = np.zeros(room // bin_size + 1)  # the least cost so far, for each number of bins that may be used
    choices = []
    for option_bins, prices in zip(bins, costs, strict=True):
        totals = np.full((len(option_bins), len(least)), np.inf)
        for row, used, price in zip(totals, option_bins, prices, strict=True):
            row[used:] = least[: max(len(least) - used, 0)] + price
        choices.append(totals.argmin(0).astype(np.int8))
        least = totals.min(0)
    left, chosen = len(least) - 1, []
    for option_bins, choice in zip(bins[::-1], choices[::-1], strict=True):
        chosen.append(int(choice[left]))
        left -= option_bins[chosen[-1]]
    return chosen[::-1]
