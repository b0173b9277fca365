"""Turn a recipe with a budget into an ordinary one, by measuring what each width would cost each layer."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowbit.api.job import Job, digest
from lowbit.calibration.sampling import check_own_code, filled_up, longest_context, sample_windows
from lowbit.checkpoint.staging import journal_of
from lowbit.errors import InputError
from lowbit.methods import Treatment
from lowbit.methods.knapsack import cheapest
from lowbit.plan.preparing import fitted_to
from lowbit.plan.widths import at_width, layers_at_width, units, with_widths
from lowbit.quant.scheme import Layer
from lowbit.recipe.load import load_recipe
from lowbit.recipe.schema import Budget, Calibration, Recipe
from lowbit.reporting.wording import size
from lowbit.run.equalized import EqualizedModel
from lowbit.run.pool import Task, run_tasks
from lowbit.run.steps import require_finite
from lowbit.runtime.language import require_language_model
from lowbit.runtime.lazy_model import LazyModel
from lowbit.sources.model import layer_specs
from lowbit.training.sensitivity import fisher_information, in_runs

WINDOWS, LENGTH = 32, 256  # of the text that sensitivity is measured on, at most
NEAR = 0.02  # a result that is further under its budget is warned of
SAFE_BITS = 4
_NOTE = "sensitivity"
Options = Mapping[int, Mapping[str, Layer]]  # width -> the layers at that width


def job_within(budget: Budget, recipe: Recipe, job_of: Callable[[Recipe], Job]) -> Job:
    """The job whose widths lose the least within the budget. One that cannot be met is refused before any work."""
    narrowest = job_of(at_width(recipe, budget.widths[0]))
    survey = narrowest.survey
    tables = fitted_to(at_width(recipe, budget.widths[0]), survey)[0].sections  # GGUF's would follow the main width
    recipe = recipe.model_copy(update=tables)
    fitted, _ = fitted_to(recipe, survey)
    target = _Size(budget.size) if budget.size else _MeanWidth(budget.bits or 0)
    if (least := target.used(narrowest)) > target.limit(narrowest):
        raise InputError(f"{target.refusal(narrowest)} {target.safe_choice(recipe, job_of)}")
    if not (sets := units(narrowest.plan, survey)):
        raise InputError("Overrides set every layer, so the budget has nothing to choose. Remove it, or some of them.")
    options = {bits: layers_at_width(fitted, bits, narrowest.source, survey) for bits in budget.widths}
    note = _sensitivity(narrowest, recipe.calibration or Calibration(), [*itertools.chain(*sets)], options)
    costs = [[sum(note["losses"][name][i] for name in names) for i in range(len(options))] for names in sets]
    sizes = [[sum(target.of(layers[name]) for name in names) for layers in options.values()] for names in sets]

    smallest = sum(map(min, sizes))
    room = target.limit(narrowest) - least
    while True:  # overrides lengthen the config, the recipe and the card, so the first choice may be too large
        widths: dict[int, list[str]] = {}
        for names, index in zip(sets, cheapest(sizes, costs, smallest + max(room, 0)), strict=True):
            widths.setdefault(budget.widths[index], []).extend(names)
        job = job_of(with_widths(recipe, widths, survey, narrowest.plan.target))
        if (excess := target.used(job) - target.limit(job)) <= 0:
            break
        if room < 0:
            raise InputError(target.refusal(job))
        room = min(room, sum(target.of(job.plan.layers[name]) for names in sets for name in names) - smallest) - excess
    if (short := 1 - target.used(job) / target.limit(job)) > NEAR:
        job.warnings.append(
            f"The result is {short:.0%} under its budget. Nothing more fits: experts and fused layers share a width, "
            f"and the widest is {budget.widths[-1]} bits."
        )
    job.uses_text, job.notes[_NOTE] = True, note
    if min(widths) < SAFE_BITS <= budget.widths[-1]:
        job.advice = partial(target.safe_choice, recipe, job_of)
    return job


class _Size:
    """Counts bytes, of every file in the folder."""

    def __init__(self, most: int) -> None:
        self.most = most

    def of(self, layer: Layer) -> int:
        return sum(spec.nbytes for spec in layer_specs(layer).values())

    def limit(self, job: Job) -> int:
        return self.most

    def used(self, job: Job) -> int:
        return job.most_bytes()

    def refusal(self, job: Job) -> str:
        return f"The model cannot fit in {size(self.most)}. The smallest that this recipe gives is {_megabytes(job)}."

    def safe_choice(self, recipe: Recipe, job_of: Callable[[Recipe], Job]) -> str:
        safe = job_of(at_width(recipe, SAFE_BITS))
        advice = f"--size {_megabytes(safe)} leaves room for {SAFE_BITS} bits in every layer."
        with contextlib.suppress(InputError):  # llama.cpp may not know the family
            if (gguf := job_of(load_recipe("gguf-q4")[1].settled(has_text=False))).most_bytes() < safe.most_bytes():
                advice += f" --recipe gguf-q4 with no --size packs the embedding too, and takes {_megabytes(gguf)}."
        return advice


def _megabytes(job: Job) -> str:
    return f"{math.ceil(job.most_bytes() / 10**4) / 100:.2f}MB"


class _MeanWidth:
    """Counts the bits of the codes, in the blocks' layers."""

    def __init__(self, mean: float) -> None:
        self.mean = mean

    def of(self, layer: Layer) -> int:
        return layer.size * layer.grid.bits

    def limit(self, job: Job) -> int:
        return math.floor(self.mean * sum(layer.size for layer in self._layers(job)))

    def used(self, job: Job) -> int:
        return sum(map(self.of, self._layers(job)))

    def refusal(self, job: Job) -> str:
        least = math.ceil(100 * self.used(job) / sum(layer.size for layer in self._layers(job))) / 100
        return f"The mean width cannot be {self.mean:g} bits. The least that this recipe gives is {least:g}."

    def safe_choice(self, recipe: Recipe, job_of: Callable[[Recipe], Job]) -> str:
        return f"Raise --bits. A mean of {SAFE_BITS} is safe."

    def _layers(self, job: Job) -> list[Layer]:
        return [x for x in job.plan.layers.values() if x.scheme.weights and not job.survey.module(x.name).section]


def _sensitivity(job: Job, settings: Calibration, names: Sequence[str], options: Options) -> dict[str, Any]:
    """The journal entry with each layer's losses. An earlier run's is reused if nothing has changed."""
    lazy, data = LazyModel(job.original, job.settings.device), job.settings.calibration
    require_language_model(lazy.model, "A budget needs that to choose widths. Leave it out, and set 'bits'.")
    check_own_code(lazy)
    number, length = min(settings.samples, WINDOWS), min(settings.length, LENGTH, longest_context(lazy) or LENGTH)
    given = sample_windows(lazy, data.text, number, length, settings.seed, job.progress) if data else None
    key = digest([job.identity(), settings.seed, number, length, [*options], None if given is None else given.tolist()])
    if (note := journal_of(job.settings.destination).get(_NOTE)) and note["key"] == key:
        return dict(note)
    tokens = filled_up(lazy, given, number, length, settings.seed, job.progress)  # a short text misleads the choice
    return {"key": key, "losses": _losses(job, tokens, settings.seed, names, options)}


def _losses(job: Job, tokens: Tensor, seed: int, names: Sequence[str], options: Options) -> dict[str, list[float]]:
    """For each layer, its squared rounding errors at each width, weighted by the Fisher information."""
    device, progress = job.settings.device, job.progress
    if isinstance(job.source, EqualizedModel):
        job.source.balance(device, progress)
    fisher = fisher_information(job.source, set(names), tokens, seed, device, progress)
    typical = torch.stack([squares.mean() for squares in fisher.values()]).median()  # for what no token reached

    def measure(name: str) -> list[float]:
        matrix = job.source.matrix(name, device)
        require_finite(f"{name}.weight", matrix)
        is_slow_to_search = job.plan.target == "gguf"  # and all its widths gain alike
        rounding = Treatment(quantize="rtn", clip=job.plan.treatments[name].clip and not is_slow_to_search)
        rounded = (rounding.quantize_matrix(matrix, None, layers[name]) for layers in options.values())
        return [_loss(weights.dense() - matrix, fisher.get(name, typical)) for weights in rounded]

    sizes = [job.plan.layers[name].size for name in names]
    progress.start("Trying widths", 2 * sum(sizes))
    tasks = [Task(partial(measure, name), 2 * count, 16 * count) for name, count in zip(names, sizes, strict=True)]
    return dict(zip(names, run_tasks(tasks, device, progress), strict=True))


def _loss(errors: Tensor, fisher: Tensor) -> float:
    return float((in_runs(errors.square_()).sum(2) * fisher).sum())
