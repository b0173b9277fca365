"""Write an output that needs calibration: a block at a time, in order and on one device."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowbit.calibration.calibrator import BlockResult, Calibrator
from lowbit.calibration.gradients import NoGradients, differentiable
from lowbit.calibration.importance import Importance, measure_importance, output_shapes
from lowbit.calibration.mix import plan_mix
from lowbit.calibration.sampling import check_own_code, hidden_size
from lowbit.calibration.walks import Streams, dense_inputs
from lowbit.checkpoint import data
from lowbit.checkpoint.header import Location
from lowbit.checkpoint.journal import Journal, SavePacer, stored_checksum
from lowbit.checkpoint.staging import Staging
from lowbit.data.text import Text
from lowbit.equalize.balance import input_levels
from lowbit.errors import InputError
from lowbit.job.output import Output, Records, records_from_json, records_to_json, run_steps
from lowbit.job.steps import CacheScale, Compress, read_back, store
from lowbit.methods import Needs
from lowbit.models.roles import Role
from lowbit.models.stored import StoredModel
from lowbit.quant.grid import TENSOR, FP8Grid
from lowbit.quant.pieces import require_finite
from lowbit.quant.scheme import Fold, Layer
from lowbit.recipe.schema import Calibration
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import condensed, count, some
from lowbit.runtime.language import longest_context, reads_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.readouts import readout_of
from lowbit.runtime.samples import Sample
from lowbit.workers import return_free_memory

CACHE_HEADROOM = 2  # other text has larger keys, and a float type loses next to nothing by leaving room
_STATE, _IMPORTANCE, _WRITTEN = "calibration.safetensors", "importance.safetensors", "written"
_WINDOWS_FOR_LEVELS = 32  # a channel's size needs far less text than a Hessian does


@dataclass
class _State:
    """All that the next block needs. It is saved between blocks."""

    blocks_done: int = 0
    streams: Streams | None = None
    records: Records = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    written: list[tuple[list[str], int]] = field(default_factory=list)  # sets of the output's tensors, with checksums

    def note_written(self, names: list[str], places: Mapping[str, Location]) -> None:
        self.written.append((names, stored_checksum(places[name] for name in names)))

    def save(self, journal: Journal) -> None:
        tensors: dict[str, Tensor] = {}
        if self.streams:
            for name, stream in vars(self.streams).items():
                tensors |= {f"{name}.{i}": hidden.contiguous() for i, hidden in enumerate(stream)}
        progress = [self.blocks_done, records_to_json(self.records), self.unreached, self.written]
        journal.put_tensors(_STATE, tensors, progress)

    @classmethod
    def load(cls, journal: Journal, places: Mapping[str, Location], device: torch.device) -> "_State | None":
        """None if the state is absent or damaged, or if what it says was written is."""
        if not (saved := journal.get_tensors(_STATE)):
            return None
        tensors, (done, records, unreached, written) = saved
        if any(stored_checksum(places[name] for name in names) != checksum for names, checksum in written):
            return None
        streams = Streams([])
        for name, stream in vars(streams).items():
            keys = (f"{name}.{i}" for i in range(len(tensors)))
            stream += [tensors[key].to(device, copy=True) for key in keys if key in tensors]
        return cls(done, streams if streams.compressed else None, records_from_json(records), unreached, written)


class CalibratedRun:
    """The constructor checks the model and reads the data. The heavy work is in `write`."""

    def __init__(
        self,
        source: StoredModel,
        settings: Calibration,
        text: Text | None,
        device: torch.device,
        cache_scales: Iterable[str],
        calibrates_towers: bool,
    ) -> None:
        self.lazy, self.settings = LazyModel(source, device), settings
        self.lazy.walks_towers = calibrates_towers
        self.lazy.check_blocks()
        if not (reads_text(self.lazy.model) or readout_of(self.lazy)):
            name = type(self.lazy.model).__name__
            raise InputError(f"lowbit has no samples for {name}. Use a recipe with no calibration, such as rtn4-hq.")
        self.attentions = {name: self.lazy.attention(name) for name in {s.rpartition(".")[0] for s in cache_scales}}
        length = min(settings.length, longest_context(self.lazy.model) or settings.length)
        self.warnings = check_own_code(self.lazy)
        self.mix = plan_mix(self.lazy, text, settings.samples, length, settings.own)
        self.warnings += self.mix.warnings
        if calibrates_towers and not any(sample.media for sample in self.mix.separate):
            raise InputError("towers: their method needs images or audio. Give some with --calibration, or use rtn.")

    @property
    def scratch_bytes(self) -> int:
        """Two saved states, each with two streams."""
        return 4 * math.prod(self.mix.shape) * hidden_size(self.lazy) * self.lazy.dtype.itemsize

    def input_levels(self, folds: Iterable[Fold], staging: Staging, progress: Progress) -> dict[str, bytes]:
        """For `equalize`, by each fold's producer."""
        if (saved := staging.journal.get("input-levels")) is not None:
            return {producer: bytes.fromhex(levels) for producer, levels in saved.items()}
        by_consumer = {fold.shared_consumer: fold for fold in folds if fold.shared_consumer}
        if self.mix.to_write:  # a NaN would spoil the text, and not be traced to its tensor
            for name in (name for name in self.lazy.parameter_of if name.endswith(".weight")):
                require_finite(name, self.lazy.stored.tensor(name, self.lazy.device))
        samples, found = self._samples(staging, progress)[:_WINDOWS_FOR_LEVELS], {}
        for name, inputs in dense_inputs(self.lazy, samples, by_consumer, progress, with_hessians=False):
            fold = by_consumer[name]
            found[fold.producer] = input_levels(inputs.squares, fold.head, fold.repeats)
        staging.journal.put("input-levels", {producer: levels.hex() for producer, levels in found.items()})
        return found

    def write(self, output: Output, staging: Staging, progress: Progress) -> tuple[Records, int]:
        """The record of each compressed layer, and the number of blocks that were reused."""
        steps = {step.name: step for step in output.steps if isinstance(step, Compress)}
        state = self._resume(output, staging) or self._begin(output, staging, progress)
        places, reused, device = output.places(staging.folder), state.blocks_done, self.lazy.device
        layers, methods = {n: s.layer for n, s in steps.items()}, {n: s.methods for n, s in steps.items()}
        heads = self.lazy.names_of(self.lazy.model.get_output_embeddings())
        head = next((name for name in heads if name in layers and methods[name].quantizer_needs), None)
        samples = self._samples(staging, progress)
        importance = self._importance(samples, steps, head, staging.journal, progress)
        progress.start("Calibrating", sum(steps[name].dense_spec().nbytes for name in steps.keys() - state.records))
        calibrator = Calibrator(self.lazy, samples, layers, methods, self.settings.seed, importance, self.attentions)
        if calibrator.walk.is_chain:  # any other walk catches up by running the finished blocks again
            state.streams = calibrator.walk.streams = state.streams or calibrator.walk.streams
        pacer = SavePacer()

        def keep(result: BlockResult) -> None:
            for name, weights in result.weights.items():
                error = weights.error(output.source.matrix(name, device))
                state.records[name] = store(layers[name], weights, error, places)
            for name, largest in result.cache_ranges.items():
                grid = FP8Grid(8, TENSOR, places[name].spec.dtype)
                data.write(places[name], grid.stored_scales(largest.reshape(1) * CACHE_HEADROOM / grid.limits[1]))
            packed = [tensor for name in result.weights for tensor in steps[name].specs()]
            state.note_written([*packed, *result.cache_ranges], places)
            state.unreached += result.unreached
            state.blocks_done += 1
            if pacer.is_due():
                state.save(staging.journal)
                pacer.saved()
            progress.advance(sum(steps[name].dense_spec().nbytes for name in result.weights))
            result.weights.clear()
            return_free_memory()

        for index, calls in calibrator.walk.blocks(reused):
            if state.records.keys().isdisjoint(linears := calibrator.linears(index)):
                keep(calibrator.compress_block(index, calls))
            else:
                calibrator.repeat_block(index, calls, ((n, read_back(layers[n], places, device)) for n in linears))
        for name in [name for name in layers if name not in state.records]:
            keep(calibrator.compress_head(name) if name == head else calibrator.compress_unreached(name))
        output.seal(staging.folder)
        if state.unreached:
            names = f"{count(len(state.unreached), 'layer')} ({some(condensed(state.unreached), 2)})"
            self.warnings.append(
                f"No calibration token reached {names}. They were treated from their weights and their fellow "
                "experts alone. More text may reach them."
            )
        return state.records, reused

    def _resume(self, output: Output, staging: Staging) -> _State | None:
        if not all(shard.exists(staging.folder) for shard in output.shards) or not staging.journal.get(_WRITTEN):
            return None
        return _State.load(staging.journal, output.places(staging.folder), self.lazy.device)

    def _begin(self, output: Output, staging: Staging, progress: Progress) -> _State:
        source, device, places = output.source, self.lazy.device, output.places(staging.folder)
        staging.journal.discard(_STATE)
        for shard in output.shards:
            shard.create(staging.folder)
        progress.start("Copying and checking", sum(step.dense_spec().nbytes for step in output.steps))
        dense = [step for step in output.steps if not isinstance(step, Compress)]
        run_steps(dense, source, places, device, progress)
        for step in output.steps:
            if isinstance(step, Compress):  # a NaN is reported now, and not after hours of work
                require_finite(f"{step.name}.weight", source.matrix(step.name, device))
                progress.advance(step.dense_spec().nbytes)
        state = _State()
        final = [name for step in dense if not isinstance(step, CacheScale) for name in step.specs()]
        state.note_written(final, places)
        state.save(staging.journal)
        return state

    def _samples(self, staging: Staging, progress: Progress) -> list[Sample]:
        """The user's data and the model's own text, which is written once."""
        if (written := staging.journal.get(_WRITTEN)) is None:
            staging.journal.discard(_IMPORTANCE)
            staging.journal.put(_WRITTEN, written := self.mix.write(self.lazy, self.settings.seed, progress))
        return self.mix.samples(written)

    def _importance(
        self,
        samples: list[Sample],
        steps: Mapping[str, Compress],
        head: str | None,
        journal: Journal,
        progress: Progress,
    ) -> Importance:
        needs = {name: step.methods.needs for name, step in steps.items()}
        if not (any(needs.values()) and readout_of(self.lazy)):
            return Importance()
        if saved := journal.get_tensors(_IMPORTANCE):
            return Importance.from_tensors(saved[0], self.lazy.device)
        layers = [name for name in steps if needs[name]]
        two_sided = (steps[name].layer for name in layers if needs[name] == Needs.HESSIAN)
        shapes = output_shapes({x.name: x.rows for x in two_sided if self._takes_row_feedback(x)}, self.lazy.device)
        lazy = differentiable(self.lazy.stored, self.lazy.device, self.lazy.walks_towers)
        try:
            found = measure_importance(lazy, samples, layers, shapes, head, self.settings.seed, progress)
        except NoGradients as reason:
            self.warnings.append(f"{reason} So all tokens count alike.")
            found = Importance()
        journal.put_tensors(_IMPORTANCE, found.tensors())
        return found

    def _takes_row_feedback(self, layer: Layer) -> bool:
        """Rows must have scales of their own. Experts are too many for their outputs' Hessians to be kept."""
        is_by_row = layer.scheme.weights is None or layer.grid.block.rows == 1
        return is_by_row and self.lazy.survey.module(layer.name).role in (Role.LINEAR, Role.TOWER)
