"""Turn a recipe with a budget into an ordinary one, by measuring what each width would cost each layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lowbit.api.job import Job
from lowbit.calibration.sampling import longest_context, sample_windows
from lowbit.checkpoint.manifest import LayerRecord
from lowbit.checkpoint.names import RECIPE
from lowbit.errors import InputError
from lowbit.methods import Treatment
from lowbit.methods.knapsack import cheapest
from lowbit.plan.preparing import fitted_to
from lowbit.plan.widths import at_width, layers_at_width, units, with_widths
from lowbit.quant.scheme import Layer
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
_OWN_CARD = 8192  # bytes for the card's metadata and our own text in it, and for figures that are measured later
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
        raise InputError(target.refusal(narrowest))
    if not (sets := units(narrowest.plan, survey)):
        raise InputError("Overrides set every layer, so the budget has nothing to choose. Remove it, or some of them.")
    options = {bits: layers_at_width(fitted, bits, narrowest.source, survey) for bits in budget.widths}
    losses = _losses(
        narrowest, recipe.calibration or Calibration(), [name for names in sets for name in names], options
    )
    costs = [[sum(losses[name][bits] for name in names) for bits in options] for names in sets]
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
        room = min(room, sum(target.of(job.plan.layers[name]) for names in sets for name in names) - smallest) - excess
    if (short := 1 - target.used(job) / target.limit(job)) > NEAR:
        job.warnings.append(
            f"The result is {short:.0%} under its budget. Nothing more fits: experts and fused layers share a width, "
            f"and the widest is {budget.widths[-1]} bits."
        )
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
        """An upper bound, since the card and the manifest hold figures that are not known yet."""
        records = {
            name: LayerRecord(format=layer.format, scheme=str(layer.scheme), error=1.23456e-5, fingerprint="0" * 16)
            for name, layer in job.plan.layers.items()
        }
        names = [*job.output.files, *(shard.name for shard in job.output.shards)]
        manifest = job.manifest(records).with_files(dict.fromkeys(names, "0" * 64))
        levels = {x.producer: bytes(job.plan.layers[x.consumers[0]].columns) for x in job.plan.measured_folds}
        manifest = manifest.model_copy(update={"input_levels": levels})
        norms = sum(len(name) + 10 for name in job.plan.plain) if job.plan.distill else 0
        card = len(job.base_card.text.encode()) + len(job.plan.documents[RECIPE])
        return job.output.nbytes + len(manifest.to_bytes()) + norms + card + _OWN_CARD

    def refusal(self, job: Job) -> str:
        return (
            f"The model cannot fit in {size(self.most)}. The smallest that this recipe gives is "
            f"{math.ceil(self.used(job) / 10**4) / 100:.2f}MB. Raise the size, or add 'embeddings' and 'head' sections."
        )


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
        return f"The mean width cannot be {self.mean:g} bits. The least that this recipe gives is {least:g}. Raise it."

    def _layers(self, job: Job) -> list[Layer]:
        return [x for x in job.plan.layers.values() if x.scheme.weights and not job.survey.module(x.name).section]


def _losses(job: Job, settings: Calibration, names: Sequence[str], options: Options) -> dict[str, dict[int, float]]:
    """For each layer and width, its squared rounding errors weighted by the Fisher information."""
    device, progress, lazy = job.settings.device, job.progress, LazyModel(job.original, job.settings.device)
    require_language_model(lazy.model)
    length = min(settings.length, LENGTH, longest_context(lazy) or LENGTH)
    text = job.settings.text(settings)
    tokens = sample_windows(lazy, text, min(settings.samples, WINDOWS), length, settings.seed, progress)
    if isinstance(job.source, EqualizedModel):
        job.source.balance(device, progress)
    fisher = fisher_information(job.source, set(names), tokens, settings.seed, device, progress)
    typical = torch.stack([squares.mean() for squares in fisher.values()]).median()  # for what no token reached

    def measure(name: str) -> dict[int, float]:
        matrix = job.source.matrix(name, device)
        require_finite(f"{name}.weight", matrix)
        is_slow_to_search = job.plan.target == "gguf"  # and all its widths gain alike
        rounding = Treatment(quantize="rtn", clip=job.plan.treatments[name].clip and not is_slow_to_search)
        rounded = ((bits, rounding.quantize_matrix(matrix, None, layers[name])) for bits, layers in options.items())
        return {bits: _loss(weights.dense() - matrix, fisher.get(name, typical)) for bits, weights in rounded}

    sizes = [job.plan.layers[name].size for name in names]
    progress.start("Trying widths", 2 * sum(sizes))
    tasks = [Task(partial(measure, name), 2 * count, 16 * count) for name, count in zip(names, sizes, strict=True)]
    return dict(zip(names, run_tasks(tasks, device, progress), strict=True))


def _loss(errors: Tensor, fisher: Tensor) -> float:
    return float((in_runs(errors.square_()).sum(2) * fisher).sum())
