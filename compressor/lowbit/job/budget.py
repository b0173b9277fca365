"""Turn a recipe with a budget into an ordinary one, by measuring what each width or type would cost each layer."""

import contextlib
import glob
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowbit.calibration.mix import plan_mix
from lowbit.calibration.sampling import check_own_code
from lowbit.checkpoint.journal import Receipt
from lowbit.checkpoint.staging import journal_of
from lowbit.equalize.balance import EqualizedModel
from lowbit.errors import InputError
from lowbit.job.limits import Limit, Memory, Size, limit_of
from lowbit.job.planning import PlannedOutput, Source
from lowbit.methods import LayerMethods, Needs, compress_layer
from lowbit.models.roles import Role, Survey
from lowbit.plan import Plan
from lowbit.plan.selection import select
from lowbit.quant.pieces import copied_pieces, require_finite
from lowbit.quant.scheme import Layer
from lowbit.readers.needs import packed_tables, taken_widths
from lowbit.recipe.load import load_recipe, with_choices
from lowbit.recipe.schema import TYPES, Budget, Calibration, Quantize, Recipe
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Fit, Quality
from lowbit.reporting.wording import stack_pattern
from lowbit.runtime.language import longest_context
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.readouts import readout_of
from lowbit.runtime.samples import Sample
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


class Search:
    """Finds the plan whose widths or types lose the least within a budget. An impossible one is refused at once."""

    def __init__(self, budget: Budget, source: Source, progress: Progress) -> None:
        choices = taken_widths(source.settings.reader, budget.widths) or budget.choices  # if none, the reader refuses
        self.budget = budget = budget.model_copy(update={"choices": choices})
        self.progress = progress
        usual = _SearchSpace(budget, source)
        self.spaces = [usual, *_with_packed_tables(budget, source, source.settings.reader)]
        self.limit = limit_of(budget, usual.narrowest.plan, [name for names in usual.sets for name in names])
        if self.limit.room(smallest := min((space.narrowest for space in self.spaces), key=self.limit.used)) < 0:
            raise InputError(f"{self.limit.refusal(smallest)} {self._safe_choice()}")
        if not usual.counted_sets(self.limit):
            raise InputError(
                "Overrides set every layer, so the budget has nothing to choose. Remove it, or some of them."
            )
        self.has_measured = False

    def plan(self) -> PlannedOutput:
        planned = self.spaces[0].widest(self.limit)
        if self.limit.room(planned) < 0:
            _, planned = self.cheapest()
        if (short := self.limit.room(planned) / self.limit.capacity(planned)) > NEAR:
            reason = "experts and fused layers share a width, and " * self.has_measured
            planned.warnings.append(
                f"The result is {short:.0%} under its budget. Nothing more fits: {reason}the widest choice is "
                f"{self.budget.widths[-1]} bits."
            )
        return planned

    def revised(self, quality: Quality | None) -> PlannedOutput | None:
        """Another plan to try, now that the last has been carried out and measured."""
        return None

    @cached_property
    def sensitivity(self) -> dict[str, Any]:
        """The journal entry with each layer's losses, which are measured on first use."""
        self.has_measured = True
        return _sensitivity(self.spaces[-1], self.progress)

    def cheapest(self, enough: float = 0) -> tuple[float, PlannedOutput]:
        """The least loss within the limit, and its plan. Of plans whose loss is `enough`, the smallest is taken."""
        fitting = (space for space in self.spaces if self.limit.room(space.narrowest) >= 0)
        found = (space.cheapest(self.sensitivity["losses"], self.limit, enough) for space in fitting)
        loss, planned = min(found, key=lambda one: (max(one[0], enough), one[1].output.nbytes))
        planned.journal_entries[_ENTRY] = self.sensitivity
        return loss, planned

    def advice(self, plan: Plan) -> str | None:
        """What to change if the plan ruins the model."""
        narrowest = min(plan.layers[name].grid.bits for names in self.spaces[0].sets for name in names)
        return self._safe_choice() if narrowest < SAFE_BITS <= self.budget.widths[-1] else None

    def fit(self, planned: PlannedOutput) -> Fit | None:
        return self.limit.fit(planned) if isinstance(self.limit, Memory) else None

    def _safe_choice(self) -> str:
        """The least budget that has room for safe widths, and the other programs for which a smaller one has."""
        if not isinstance(limit := self.limit, Size):
            return "Raise --bits." + (f" A mean of {SAFE_BITS} is safe." if (self.budget.bits or 0) < SAFE_BITS else "")
        source = self.spaces[0].source
        safe = min((space.safe() for space in self.spaces), key=limit.used)
        advice = f"{limit.option} {limit.needed(safe)} leaves room for {SAFE_BITS} bits in every layer."
        for options, other in _other_programs(self.budget, source):
            with contextlib.suppress(InputError):
                if limit.used(other) < limit.used(safe):
                    advice += f" With {options}, which packs the embedding too, {limit.needed(other)} does."
        return advice


class _SearchSpace:
    """The layers whose widths a budget chooses, in the sets that share one, and what each choice makes of them."""

    def __init__(self, budget: Budget, source: Source, table_widths: Mapping[str, Sequence[int]] | None = None) -> None:
        self.source, self.table_widths = source, table_widths or {}
        self.choices = _choices(budget, source.recipe)
        self.recipe, self.tables = _with_tables(budget, source, is_stated=not table_widths)
        self.narrowest = PlannedOutput(source, self._uniform(self.choices[0]))
        self.sets = _same_width_sets(self.narrowest.plan, source.survey) + [[name] for name in self.tables]

    @cached_property
    def options(self) -> Options:
        source = self.source
        return [select(source.target, self._uniform(x), source.model, source.survey, {}).layers for x in self.choices]

    def counted_sets(self, limit: Limit) -> Sets:
        return [names for names in self.sets if not any(name in limit.uncounted for name in names)]

    def safe(self) -> PlannedOutput:
        return PlannedOutput(self.source, self._uniform(Quantize(bits=SAFE_BITS), is_safe=True))

    def widest(self, limit: Limit) -> PlannedOutput:
        return self._planned({name: self.choices[-1] for names in self.counted_sets(limit) for name in names})

    def cheapest(
        self, losses: Mapping[str, Sequence[float]], limit: Limit, enough: float
    ) -> tuple[float, PlannedOutput]:
        """As `Search.cheapest`, within this space. Its narrowest plan must fit."""
        sets = self.counted_sets(limit)
        costs = [[sum(losses[name][i] for name in names) for i in range(len(self.choices))] for names in sets]
        sizes = [[sum(limit.size_of(layers[name]) for name in names) for layers in self.options] for names in sets]
        smallest, room = sum(map(min, sizes)), limit.room(self.narrowest)
        while True:  # overrides lengthen the config, the recipe and the card, so the first choice may be too large
            picked = knapsack(sizes, costs, smallest + max(room, 0), enough)
            planned = self._planned(
                {name: self.choices[i] for names, i in zip(sets, picked, strict=True) for name in names}
            )
            if (left := limit.room(planned)) >= 0:
                return sum(prices[i] for prices, i in zip(costs, picked, strict=True)), planned
            if room < 0:
                raise InputError(limit.refusal(planned))
            spent = sum(limit.size_of(planned.plan.layers[name]) for names in sets for name in names) - smallest
            room = min(room, spent) + left

    def _planned(self, chosen: Mapping[str, Quantize]) -> PlannedOutput:
        source, layers = self.source, {name: choice for name, choice in chosen.items() if name not in self.tables}
        patterns = {_pattern(name, source.survey, source.target): choice for name, choice in layers.items()}
        ((main, _),) = Counter([*layers.values()] or self.choices).most_common(1)
        sections = {section: self._for_table(section, chosen[name]) for name, section in self.tables.items()}
        return PlannedOutput(source, with_choices(self.recipe, patterns, sections, main))

    def _uniform(self, choice: Quantize, is_safe: bool = False) -> Recipe:
        """One choice for all. Beside safe layers, the tables stay as the target would have them."""
        tables = self.table_widths if is_safe else self.tables.values()
        return with_choices(self.recipe, {}, {section: self._for_table(section, choice) for section in tables}, choice)

    def _for_table(self, section: str, choice: Quantize) -> Quantize:
        """A choice, widened to the next that the reader takes."""
        widths = self.table_widths.get(section)
        return Quantize(bits=min(bits for bits in widths if bits >= (choice.bits or 0))) if widths else choice


def _choices(budget: Budget, recipe: Recipe) -> list[Quantize]:
    """The keys that each choice sets, from the smallest up: a width, or one of the types that have those widths."""
    assert recipe.quantize is not None
    types = [Quantize(type=name) for name in TYPES[recipe.quantize.type].alternatives()]
    return [one for one in types if one.resolved().bits in budget.widths] or [Quantize(bits=n) for n in budget.widths]


def _with_tables(budget: Budget, source: Source, is_stated: bool) -> tuple[Recipe, dict[str, str]]:
    """The recipe with the target's embedding and head, and those of them that the budget chooses for: name -> section.

    It does not choose for those that the user has stated. A mean leaves them as they would be beside at most 4 bits.
    """
    assert source.recipe.quantize is not None
    bits = max(budget.widths[0], min(source.recipe.quantize.resolved().bits or SAFE_BITS, SAFE_BITS))
    sections = source.target.completed(with_choices(source.asked, {}, {}, Quantize(bits=bits)), source.survey).sections
    recipe = source.recipe.model_copy(update=sections)
    if budget.bits or (is_stated and source.asked.sections):
        return recipe, {}
    packed = select(source.target, recipe, source.model, source.survey, {}).layers
    return recipe, {name: section for name in packed if (section := source.survey.module(name).section)}


def _with_packed_tables(budget: Budget, source: Source, program: str | None) -> list[_SearchSpace]:
    """A second space, if the program loads the embedding or the head packed. A tied table is then stored twice."""
    asked, widths = source.asked, packed_tables(program, source.model.config)
    if budget.bits or asked.sections or program not in source.target.programs or not widths:
        return []
    table = Quantize(bits=8, clip=asked.quantize.clip if asked.quantize else None)
    with contextlib.suppress(InputError):
        recipe, settings = (
            asked.model_copy(update=dict.fromkeys(widths, table)),
            replace(source.settings, reader=program),
        )
        space = _SearchSpace(budget, Source(source.origin, recipe, settings), widths)
        space.narrowest.check_readers()
        return [space] if space.tables.keys() <= space.narrowest.plan.layers.keys() else []
    return []


def _other_programs(budget: Budget, source: Source) -> Iterator[tuple[str, PlannedOutput]]:
    """Options of the command under which the tables are packed too, each with its plan of safe widths."""
    for program in [] if source.settings.reader else source.target.programs:
        spaces = _with_packed_tables(budget, source, program)
        yield from ((f"--for {program}", space.safe()) for space in spaces if "embeddings" in space.table_widths)
    for target in (target for target in TARGETS if target.packs_tables and target != source.target):
        with contextlib.suppress(InputError):  # that target may not know the family
            other = Source(source.origin, settled(load_recipe(target.safe_recipe)[1], has_text=False), source.settings)
            yield (
                f"--for {next(iter(target.programs))} --recipe {target.safe_recipe}",
                PlannedOutput(other, other.recipe),
            )


def _sensitivity(space: _SearchSpace, progress: Progress) -> dict[str, Any]:
    """The journal entry with each layer's losses. An earlier run's is reused if nothing has changed."""
    planned, sets, options = space.narrowest, space.sets, space.options
    settings, wanted = planned.source.settings, planned.source.recipe.calibration or Calibration()
    lazy, text, seed = LazyModel(planned.source.model, settings.device), settings.text, wanted.seed
    if readout_of(lazy) is None:
        raise InputError(f"A budget needs a measure, and lowbit has none for {type(lazy.model).__name__}. Set 'bits'.")
    check_own_code(lazy)
    number, length = min(wanted.samples, WINDOWS), min(wanted.length, LENGTH, longest_context(lazy.model) or LENGTH)
    mix = plan_mix(lazy, text, number, length, wanted.own)
    schemes = [[*map(str, layers.values())] for layers in options]
    key = planned.identity(seed, mix.shape, schemes, mix.identity())
    for earlier in (journal_of(settings.destination), Receipt(settings.destination)):
        if (entry := earlier.get(_ENTRY)) and entry["key"] == key:
            return dict(entry)
    samples = mix.samples(mix.write(lazy, seed, progress))
    return {"key": key, "losses": _losses(planned, samples, seed, sets, options, progress)}


def _losses(
    planned: PlannedOutput, data: Sequence[Sample], seed: int, sets: Sets, options: Options, progress: Progress
) -> dict[str, list[float]]:
    """For each layer, the KL that each choice would add: half its squared errors, weighted by Fisher information."""
    model, plan, device = planned.model, planned.plan, planned.source.settings.device
    if isinstance(model, EqualizedModel):
        model.balance(device, progress)
    sizes = {name: plan.layers[name].size for names in sets for name in names}
    shares = {name: min(_SAMPLED_WEIGHTS / len(names), sizes[name] / 8) for names in sets for name in names}
    fisher = fisher_information(model, set(shares), data, seed, device, progress)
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
            matrix, row_fisher = (torch.cat([samples[name][i] for name in names]) for i in (0, 1))
            if share := layer.grid.known_error:
                errors = matrix.float() * share
            else:
                errors = compress_layer(model, layer, LayerMethods(quantize="rtn", clip=clip), matrix).dense() - matrix
            by_row = _weighted_squares(errors, row_fisher).cpu()
            parts = by_row.split([len(samples[name][0]) for name in names])
            found |= {name: float(part.sum()) for name, part in zip(names, parts, strict=True)}
        return found

    tokens = len(data) * max(1, *(one.length for one in data))
    tried = math.ceil(sum(shares.values()))
    progress.start("Trying widths", 2 * (sum(sizes.values()) + tried * len(options)))
    tasks = [Task(partial(sample, name), 2 * count, 4 * count) for name, count in sizes.items()]
    samples = dict(zip(sizes, run_tasks(tasks, device, progress), strict=True))
    losses = run_tasks([Task(partial(measure, x), 2 * tried, 16 * tried) for x in options], device, progress)
    return {name: [found[name] / (2 * tokens) for found in losses] for name in samples}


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
    """Each row's sum of squares, weighted by Fisher information. It overwrites `values`."""
    return (in_groups(values.square_()).sum(2) * fisher).sum(1)


def _same_width_sets(plan: Plan, survey: Survey) -> list[list[str]]:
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
    return _EXPERTS if target.joins_layers else stack_pattern(glob.escape(name))


def knapsack(
    sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], capacity: int, enough: float = 0
) -> list[int]:
    """Multiple-choice knapsack: the index of one option from each list, for the least total cost within `capacity`.

    The smallest options must fit together. If a cost of `enough` can be reached, it takes no more room than that needs.
    It is a dynamic program over bins of size. Sizes are rounded up to whole bins, so the capacity is never passed.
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
    left, chosen = int(np.argmax(least <= enough)) if 0 < least[-1] <= enough else len(least) - 1, []
    for option_bins, choice in zip(bins[::-1], choices[::-1], strict=True):
        chosen.append(int(choice[left]))
        left -= option_bins[chosen[-1]]
    return chosen[::-1]
