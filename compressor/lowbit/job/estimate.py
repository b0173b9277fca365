"""The time and the memory that a job will take, roughly, from its sizes and from two brief trials on its device."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from lowbit.checkpoint.data import CPU
from lowbit.job import Job
from lowbit.methods import QUANTIZERS, Needs
from lowbit.methods.gptq import Statistics
from lowbit.methods.two_sided import TURNS
from lowbit.models.families import text_config
from lowbit.models.roles import Role
from lowbit.quant.grid import Grid
from lowbit.quant.scheme import Layer
from lowbit.reporting.reports import Estimate
from lowbit.workers import free_memory, usable_cores
from lowbit_kernels import trellis, viterbi

_PROCESS_BYTES, _TRANSFORMERS_BYTES = 350e6, 300e6
_DISK_BYTES_PER_SECOND = 700e6  # of the source, which is read, written and verified
_EFFICIENCY = {"cpu": 0.7, "cuda": 0.15}  # of a whole model, beside one large product
# A GPU waits for Python while it works on a small model. These are the least seconds for one of each.
_BLOCK_CALL, _SWEEP, _TRAINED_LAYER = 1e-3, 1e-2, 3e-4


@dataclass(frozen=True)
class _Cost:
    seconds: float
    memory: float


def estimate(job: Job) -> Estimate:
    costs = list(_Estimator(job).costs())
    seconds, memory = sum(cost.seconds for cost in costs), _PROCESS_BYTES + max(cost.memory for cost in costs)
    return Estimate(seconds=math.ceil(seconds), memory_bytes=int(memory), device=job.settings.device.type)


def slow_cpu_warnings(job: Job) -> list[str]:
    """A warning, if this is one of the jobs that keep a CPU busy for long."""
    is_slow = job.settings.device == CPU and (job.distilled or _trellis_layers(job))
    return [f"Running on this CPU takes {estimate(job)}. A GPU is far quicker."] if is_slow else []


def _trellis_layers(job: Job) -> list[Layer]:
    layers = (layer for name, layer in job.plan.layers.items() if job.plan.methods[name].quantize)
    return [layer for layer in layers if layer.grid.rotated]


class _Estimator:
    def __init__(self, job: Job) -> None:
        self.job, self.plan, self.device = job, job.plan, job.settings.device
        specs, survey, config = job.source.model.specs(), job.source.survey, text_config(job.source.model.config)
        experts = sum(specs[f"{name}.weight"].size for name in survey.names(Role.EXPERT))
        shared = sum(specs[f"{name}.weight"].size for name in survey.names(Role.LINEAR))
        count = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
        self.weights = sum(spec.size for spec in specs.values())
        self.outside = self.weights - experts - shared
        self.active = shared + experts * (config.get("num_experts_per_tok") or count) / count  # for each token
        self.blocks, self.width = config.get("num_hidden_layers") or 1, config.get("hidden_size") or 1
        self.block, self.vocabulary = (experts + shared) / self.blocks, config.get("vocab_size") or 1

    def costs(self) -> Iterator[_Cost]:
        job = self.job
        yield self._rounding()
        yield self._trellis_search()
        if job.calibrated:
            yield self._generation(job.calibrated.mix.to_write, job.calibrated.mix.shape[1])
            yield self._calibration(*job.calibrated.mix.shape)
        if job.distilled:
            mix, settings = job.distilled.training_set.mix, job.distilled.settings
            yield self._generation(mix.to_write, mix.shape[1])
            yield self._forward(math.prod(mix.shape))
            yield self._training(settings.steps, settings.batch * mix.shape[1], job.distilled.trains == "all")
        if job.gate.evaluation:
            yield self._forward(2 * sum(sample.length for sample in job.gate.evaluation.samples))

    def _rounding(self) -> _Cost:
        """One trial is timed for all the layers that are rounded alike."""
        sizes: Counter[tuple[Grid, bool, bool]] = Counter()
        matrix = torch.randn(64 if self.device == CPU else 8192, 1024, generator=torch.Generator().manual_seed(0))
        matrix, inputs = matrix.to(self.device), Statistics.empty(1024, self.device, with_hessian=False)
        inputs.add(matrix)
        for name, layer in self.plan.layers.items():
            methods, grid = self.plan.methods[name], layer.scheme.weights
            if grid and not grid.rotated and methods.quantize in ("rtn", "imatrix", "gptq"):
                sizes[grid, bool(methods.quantizer_needs), methods.clip] += layer.size
        seconds = 0.0
        for (grid, needs_inputs, clip), size in sizes.items():
            trial = partial(QUANTIZERS["rtn"].run, matrix, grid, inputs if needs_inputs else None, None, clip)
            seconds += self._seconds(trial) * size / matrix.numel()
        workers = usable_cores() if self.device == CPU and torch.get_num_threads() == 1 else 1
        seconds /= 1 if self.job.calibrated else workers
        largest = max(step.memory() for step in self.job.output.steps)
        return _Cost(3 + seconds + 2 * self.weights / _DISK_BYTES_PER_SECOND, 2 * largest)

    def _trellis_search(self) -> _Cost:
        """Error feedback leaves a GPU only a diagonal of tiles at a time, however few those are."""
        if not (layers := _trellis_layers(self.job)):
            return _Cost(0, 0)
        tiles = torch.zeros(4 if self.device == CPU else 256, trellis.POSITIONS, device=self.device)
        calls = sum(max(x.size / tiles.numel(), (x.rows + x.columns) / trellis.TILE) for x in layers)
        return _Cost(calls * self._seconds(partial(viterbi.encode, tiles, 4)), 20 * max(x.size for x in layers))

    def _forward(self, tokens: int) -> _Cost:
        held = 4 * (self.outside + 2 * self.block) + 8 * min(tokens, 1024) * self.vocabulary
        return _Cost(5 + 2 * tokens * (self.active + self.outside) / self._rate, _TRANSFORMERS_BYTES + held)

    def _generation(self, windows: int, length: int) -> _Cost:
        """The source writes its own text."""
        from lowbit.calibration.sampling import CACHE_BYTES

        if not windows:
            return _Cost(0, 0)
        cache = windows * (length * self.blocks * self.width * 2 + 32 * self.vocabulary)
        room = min(CACHE_BYTES[self.device.type], free_memory(self.device) / 2)
        calls = math.ceil(cache / room) * length * self.blocks
        seconds = 6 * windows * length * (self.active + self.outside) / self._rate + calls * _BLOCK_CALL
        weights = min(self.weights * (4 if self.device == CPU else 2), free_memory(self.device) / 2)
        return _Cost(seconds, _TRANSFORMERS_BYTES + weights + min(cache, room))

    def _calibration(self, windows: int, length: int) -> _Cost:
        """A pass forward takes 2 operations a weight and token. The one backward costs 4 of those, and GPTQ 6 more."""
        methods, layers, tokens = self.plan.methods, self.plan.layers, windows * length
        needs = {name: one.needs for name, one in methods.items()}
        solved = [layers[name] for name in needs if needs[name] == Needs.HESSIAN]
        epochs = max(one.refine for one in methods.values())
        passes = 2 + 4 * any(needs.values()) + 6 * bool(solved) + 3 * epochs
        operations = 2 * tokens * (passes * self.active + 2 * self.outside)
        operations += sum(3 * layer.size * layer.columns + layer.columns**3 for layer in solved)
        sweeps = sum(1 if ".experts." in layer.name else TURNS for layer in solved)
        waits = sweeps * _SWEEP + 6 * epochs * windows * self.blocks * _BLOCK_CALL
        widest = max((layer.columns for layer in solved), default=0)
        streams = tokens * (20 * self.width + 2 * widest if solved else 4 * self.width)
        hessians = 20 * widest**2 + min(sum(8192 * layer.rows for layer in solved), self._hessian_room)
        held = 4 * self.block * (5 if epochs else 2) + max(streams + hessians, 4 * self.outside)
        return _Cost(5 + operations / self._rate + waits, _TRANSFORMERS_BYTES + held)

    def _training(self, steps: int, tokens: int, trains_codes: bool) -> _Cost:
        operations = tokens * (6 * self.active + 8 * self.outside) + 200 * self.weights
        step = operations / self._rate + len(self.plan.layers) * _TRAINED_LAYER
        student = 4 * self.outside + self.block * self.blocks * (16 if trains_codes else 1)
        passing = min(tokens, 1024 if self.device == CPU else 8192)
        wanted = passing * (24 * self.vocabulary + 100 * self.blocks * self.width) + 12 * self.weights
        room = max(free_memory(self.device) - student, 0) * 0.6
        return _Cost(1.05 * steps * step, _TRANSFORMERS_BYTES + student + min(wanted, room))

    @property
    def _hessian_room(self) -> float:
        return min(free_memory(self.device) / 8, 512e6 if self.device == CPU else math.inf)

    @cached_property
    def _rate(self) -> float:
        """Operations a second, in a model."""
        from lowbit.calibration.blocks import fast_products

        matrix = torch.ones(2 * [1024 if self.device == CPU else 4096], device=self.device)
        with fast_products():
            return _EFFICIENCY[self.device.type] * 2 * len(matrix) ** 3 / self._seconds(lambda: matrix @ matrix)

    def _seconds(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            work()
            if self.device != CPU:
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - start)
        return min(times)
