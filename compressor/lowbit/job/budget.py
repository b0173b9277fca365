"""Turn a recipe with a budget into an ordinary one, by measuring what each bit width would cost each layer."""

import contextlib
import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowbit.calibration.sampling import check_own_code, longest_context, pad_with_own_text, sample_windows
from lowbit.checkpoint.staging import journal_of
from lowbit.equalize.balance import EqualizedModel
from lowbit.errors import InputError
from lowbit.job.planning import PlannedOutput, Source
from lowbit.methods import LayerMethods, compress_layer
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import layer_specs
from lowbit.plan import Plan
from lowbit.plan.selection import select
from lowbit.quant.pieces import require_finite
from lowbit.quant.scheme import Layer
from lowbit.recipe.load import load_recipe
from lowbit.recipe.schema import Budget, Calibration, Override, Quantize, Recipe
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
Options = Mapping[int, Mapping[str, Layer]]  # bits -> the layers with that many


def plan_within(budget: Budget, source: Source, progress: Progress) -> tuple[PlannedOutput, str | None]:
    """The plan whose bit widths lose the least within the budget, and advice in case it ruins the model.

    A budget that cannot be met is refused before any work.
    """
    recipe, survey, target = source.recipe, source.survey, source.target
    tables = target.completed(at_bits(source.asked, budget.widths[0]), survey).sections  # defaults follow the width
    recipe = recipe.model_copy(update=tables)
    narrowest = PlannedOutput(source, at_bits(recipe, budget.widths[0]))
    measure = _Size(budget.size) if budget.size else _MeanBits(budget.bits or 0)
    if (least := measure.used(narrowest)) > measure.limit(narrowest):
        raise InputError(f"{measure.refusal(narrowest)} {measure.safe_choice(source, recipe)}")
    if not (sets := tied_sets(narrowest.plan, survey)):
        raise InputError("Overrides set every layer, so the budget has nothing to choose. Remove it, or some of them.")
    options = {bits: select(target, at_bits(recipe, bits), source.model, survey, {}).layers for bits in budget.widths}
    entry = _sensitivity(narrowest, [*itertools.chain(*sets)], options, progress)
    costs = [[sum(entry["losses"][name][i] for name in names) for i in range(len(options))] for names in sets]
    sizes = [[sum(measure.of(layers[name]) for name in names) for layers in options.values()] for names in sets]

    smallest = sum(map(min, sizes))
    room = measure.limit(narrowest) - least
    while True:  # overrides lengthen the config, the recipe and the card, so the first choice may be too large
        widths: dict[int, list[str]] = {}
        for names, index in zip(sets, cheapest(sizes, costs, smallest + max(room, 0)), strict=True):
            widths.setdefault(budget.widths[index], []).extend(names)
        planned = PlannedOutput(source, with_bits(recipe, widths, survey, target))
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
    return planned, measure.safe_choice(source, recipe) if min(widths) < SAFE_BITS <= budget.widths[-1] else None


class _Size:
    """Counts bytes, of every file in the folder."""

    def __init__(self, most: int) -> None:
        self.most = most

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
        safe = PlannedOutput(source, at_bits(recipe, SAFE_BITS))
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
    """Counts the bits of the codes, in the blocks' layers."""

    def __init__(self, mean: float) -> None:
        self.mean = mean

    def of(self, layer: Layer) -> int:
        return layer.size * layer.grid.bits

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
        return [
            x
            for x in planned.plan.layers.values()
            if x.scheme.weights and not planned.source.survey.module(x.name).section
        ]


def _sensitivity(planned: PlannedOutput, names: Sequence[str], options: Options, progress: Progress) -> dict[str, Any]:
    """The journal entry with each layer's losses. An earlier run's is reused if nothing has changed."""
    settings, wanted = planned.source.settings, planned.source.recipe.calibration or Calibration()
    lazy, text, seed = LazyModel(planned.source.model, settings.device), settings.text, wanted.seed
    require_language_model(lazy.model, "A budget needs that to choose widths. Leave it out, and set 'bits'.")
    check_own_code(lazy)
    number, length = min(wanted.samples, WINDOWS), min(wanted.length, LENGTH, longest_context(lazy) or LENGTH)
    given = sample_windows(lazy, text, number, length, seed, progress) if text else None
    key = planned.identity(seed, number, length, [*options], None if given is None else given.tolist())
    if (entry := journal_of(settings.destination).get(_ENTRY)) and entry["key"] == key:
        return dict(entry)
    tokens = pad_with_own_text(lazy, given, number, length, seed, progress)  # a short text misleads the choice
    return {"key": key, "losses": _losses(planned, tokens, seed, names, options, progress)}


def _losses(
    planned: PlannedOutput, tokens: Tensor, seed: int, names: Sequence[str], options: Options, progress: Progress
) -> dict[str, list[float]]:
    """For each layer, its squared rounding errors at each width, weighted by the Fisher information."""
    model, plan, device = planned.model, planned.plan, planned.source.settings.device
    if isinstance(model, EqualizedModel):
        model.balance(device, progress)
    fisher = fisher_information(model, set(names), tokens, seed, device, progress)
    typical = torch.stack([squares.mean() for squares in fisher.values()]).median()  # for what no token reached

    def measure(name: str) -> list[float]:
        matrix = model.matrix(name, device)
        require_finite(f"{name}.weight", matrix)
        # The full search of scales is skipped: it is slow, and helps every bit width equally.
        clip = plan.methods[name].clip and not plan.layers[name].grid.has_full_search
        rounding = LayerMethods(quantize="rtn", clip=clip)
        rounded = (compress_layer(model, layers[name], rounding, matrix) for layers in options.values())
        return [_loss(weights.dense() - matrix, fisher.get(name, typical)) for weights in rounded]

    sizes = [plan.layers[name].size for name in names]
    progress.start("Trying widths", 2 * sum(sizes))
    tasks = [Task(partial(measure, name), 2 * count, 16 * count) for name, count in zip(names, sizes, strict=True)]
    return dict(zip(names, run_tasks(tasks, device, progress), strict=True))


def _loss(errors: Tensor, fisher: Tensor) -> float:
    return float((in_groups(errors.square_()).sum(2) * fisher).sum())


def at_bits(recipe: Recipe, bits: int) -> Recipe:
    """With no budget, and this width wherever no override states other keys."""
    overrides = tuple(
        Override(match=o.match, quantize=o.quantize.over(recipe.quantize).resolved()) for o in recipe.overrides
    )
    return recipe.model_copy(update={"quantize": _settings(recipe, bits), "overrides": overrides, "budget": None})


def _settings(recipe: Recipe, bits: int) -> Quantize:
    """Where each width is a type of its own, the type changes too."""
    return Quantize(bits=bits).over(recipe.quantize)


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


def with_bits(recipe: Recipe, widths: Mapping[int, Sequence[str]], survey: Survey, target: Target) -> Recipe:
    """`widths` has the layers of each. The commonest becomes the main one, and the others become overrides."""
    (main, _), *_ = Counter({bits: len(names) for bits, names in widths.items()}).most_common()
    ordinary, overrides = at_bits(recipe, main), []
    for bits in sorted(widths.keys() - {main}):
        patterns = (_pattern(name, survey, target) for name in widths[bits])
        overrides.append(Override(match=tuple(dict.fromkeys(patterns)), quantize=_settings(recipe, bits)))
    return ordinary.model_copy(update={"overrides": (*ordinary.overrides, *overrides)})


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
