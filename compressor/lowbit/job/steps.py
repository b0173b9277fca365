"""The units of work. Each step writes a few tensors of the output, and depends on no other step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowbit.checkpoint import data
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.manifest import LayerRecord
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.methods import LayerMethods, compress_layer
from lowbit.models.matrix import Matrix, Stack
from lowbit.models.stored import Batch, StoredModel, in_batches, layer_specs
from lowbit.quant.pieces import all_finite, require_finite
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights

Places = Mapping[str, Location]


class Step(ABC):
    name: str

    @abstractmethod
    def specs(self) -> dict[str, Spec]: ...

    @abstractmethod
    def dense_spec(self) -> Spec:
        """The step's input, as a dense tensor."""

    @abstractmethod
    def run(self, source: StoredModel, places: Places, device: torch.device) -> LayerRecord | None: ...

    def memory(self) -> int:
        spec = self.dense_spec()
        return spec.nbytes + 2 * spec.size  # the matrix, its codes, and the packed codes


@dataclass(frozen=True)
class Dense(Step):
    """A tensor that is written dense: copied, or else decoded."""

    name: str
    spec: Spec
    copied: bool

    def specs(self) -> dict[str, Spec]:
        return {self.name: self.spec}

    def dense_spec(self) -> Spec:
        return self.spec

    def memory(self) -> int:
        return data.CHUNK_BYTES if self.copied else super().memory()

    def run(self, source: StoredModel, places: Places, device: torch.device) -> None:
        if self.copied and not places[self.name].rewrite:
            for old, new in zip(data.chunks(source.plain[self.name]), data.chunks(places[self.name]), strict=True):
                self._write(new, data.read(old))
        else:
            self._write(places[self.name], source.tensor(self.name, device))

    def _write(self, place: Location, tensor: Tensor) -> None:
        learned = self.name.endswith(("weight", ".bias")) or len(self.spec.shape) in (2, 3)
        if learned and tensor.dtype in FLOATS and "mask" not in self.name:  # masks hold infinities on purpose
            require_finite(self.name, tensor)
        data.write(place, tensor)


@dataclass(frozen=True)
class DenseStack(Step):
    """Dense experts, which are written into their stack one at a time."""

    name: str
    stack: Stack

    def specs(self) -> dict[str, Spec]:
        return {self.name: self.stack.spec}

    def dense_spec(self) -> Spec:
        return self.stack.spec

    def memory(self) -> int:
        return super().memory() // len(self.stack.experts)

    def run(self, source: StoredModel, places: Places, device: torch.device) -> None:
        for index, names in enumerate(self.stack.experts):
            expert = self.stack.join([source.tensor(f"{name}.weight", device) for name in names])
            require_finite(self.name, expert)
            data.write(Matrix.of_expert(places[self.name], index).stored, expert)


def dense_steps(source: StoredModel, specs: Mapping[str, Spec], stacks: Mapping[str, Stack]) -> list[Step]:
    """The steps that write the tensors of `specs`, with the experts of `stacks` in those."""
    stacked = {f"{name}.weight" for stack in stacks.values() for name in stack.modules}
    steps: list[Step] = [DenseStack(name, stack) for name, stack in stacks.items()]
    return steps + [Dense(name, spec, source.is_verbatim(name)) for name, spec in specs.items() if name not in stacked]


@dataclass(frozen=True)
class Compress(Step):
    name: str
    layer: Layer
    methods: LayerMethods

    def specs(self) -> dict[str, Spec]:
        return layer_specs(self.layer)

    def dense_spec(self) -> Spec:
        return Spec(self.layer.dtype, self.layer.shape)

    def run(self, source: StoredModel, places: Places, device: torch.device) -> LayerRecord:
        matrix = source.matrix(self.name, device)
        require_finite(f"{self.name}.weight", matrix)
        weights = compress_layer(source, self.layer, self.methods, matrix)
        error = weights.error(matrix)
        del matrix  # a large table sets the job's peak of memory, and packing makes one more copy of it
        return store(self.layer, weights, error, places)


@dataclass(frozen=True)
class CacheScale(Step):
    """A scale for an attention layer's keys or values. It is 1 until calibration has measured them."""

    name: str
    spec: Spec

    def specs(self) -> dict[str, Spec]:
        return {self.name: self.spec}

    def dense_spec(self) -> Spec:
        return self.spec

    def run(self, source: StoredModel, places: Places, device: torch.device) -> None:
        data.write(places[self.name], torch.ones(self.spec.shape, dtype=self.spec.dtype))


def store(layer: Layer, weights: Weights, error: float, places: Places) -> LayerRecord:
    """Pack and write a layer. Its record is taken before packing, for verification to compare with."""
    if not weights.is_finite():
        raise InputError(f"{layer.name}.weight is too large for {layer.dtype}. Correct dtype in config.json.")
    for suffix, tensor in FORMATS[layer.format].encode(weights, layer).items():
        data.write(places[f"{layer.name}.{suffix}"], tensor)
    return LayerRecord(format=layer.format, scheme=str(layer.scheme), error=error, fingerprint=weights.fingerprint())


def read_back(layer: Layer, places: Places, device: torch.device) -> Weights:
    format = FORMATS[layer.format]
    return format.decode({s: data.read(places[f"{layer.name}.{s}"], device) for s in format.specs(layer)}, layer)


def group_steps(steps: Sequence[Step], device: torch.device) -> list["StepGroup"]:
    """Join the small experts that are rounded alike. Groups keep the order of their first steps."""
    rounded: dict[bool, dict[str, Compress]] = {False: {}, True: {}}  # by `clip`
    for step in steps:
        if isinstance(step, Compress) and replace(step.methods, clip=False, fused=()) == LayerMethods(quantize="rtn"):
            rounded[step.methods.clip][step.name] = step
    groups = {step.name: StepGroup([step]) for step in steps}
    for alike in rounded.values():
        for batch in in_batches((step.layer for step in alike.values()), device):
            if len(batch.layers) > 1:
                first, *others = batch.names
                groups[first] = _ExpertBatch([alike[name] for name in batch.names])
                for name in others:
                    del groups[name]
    return list(groups.values())


@dataclass(frozen=True)
class StepGroup:
    """The steps that one thread takes at a time."""

    steps: Sequence[Step]

    @property
    def size(self) -> int:
        return sum(step.dense_spec().nbytes for step in self.steps)

    @property
    def memory(self) -> int:
        return sum(step.memory() for step in self.steps)

    def run(self, source: StoredModel, places: Places, device: torch.device) -> dict[str, LayerRecord]:
        return {step.name: record for step in self.steps if (record := step.run(source, places, device))}


@dataclass(frozen=True)
class _ExpertBatch(StepGroup):
    """Small experts that are rounded alike, as one tall matrix."""

    steps: Sequence[Compress]

    def run(self, source: StoredModel, places: Places, device: torch.device) -> dict[str, LayerRecord]:
        """Where a number is not finite, the steps run one by one, and so name the layer."""
        batch = Batch([step.layer for step in self.steps])
        matrix, joined, count = batch.matrix(source, device), batch.joined, len(self.steps)
        if not all_finite(matrix):
            return super().run(source, places, device)
        if joined.grid.has_global_scale:
            source.note_largest(batch.names, matrix)
        fused_sets = [step.methods.fused or [step.name] for step in self.steps]
        weights = compress_layer(source, joined, self.steps[0].methods, matrix, fused_sets=fused_sets)
        if not weights.is_finite():
            return super().run(source, places, device)
        batch.write(weights, places)
        found = zip(batch.names, weights.errors(matrix, count), weights.fingerprints(count), strict=True)
        return {
            name: LayerRecord(format=joined.format, scheme=str(joined.scheme), error=error, fingerprint=fingerprint)
            for name, error, fingerprint in found
        }
