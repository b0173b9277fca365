"""A checkpoint seen as a model: compressed layers, and plain tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.models.experts import unstack
from lowbit.models.matrix import Matrix, Stack
from lowbit.models.merged import Merged
from lowbit.models.roles import Survey
from lowbit.models.survey import survey
from lowbit.quant.scheme import PRUNED, Layer
from lowbit.quant.weights import Weights
from lowbit.reporting.wording import natural, some
from lowbit.sources.fp8 import FP8
from lowbit.sources.gptq import GPTQAndAWQ
from lowbit.sources.modelopt import ModelOpt
from lowbit.sources.older_bitnet import to_native
from lowbit.targets import TARGETS
from lowbit.targets.base import QUANTIZATION_CONFIG, BitNetSettings, Container, Declared

# A checkpoint is read by the first that recognises it.
CONTAINERS: tuple[Container, ...] = (*TARGETS.values(), FP8(), ModelOpt(), GPTQAndAWQ())
_OTHER_BLOCKS = ("compression_config", "quantization")
_PACKED_SUFFIXES = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "bitmask", "absmax", "SCB")


def layer_specs(layer: Layer) -> dict[str, Spec]:
    """A layer's tensors by their full names."""
    return {f"{layer.name}.{suffix}": spec for suffix, spec in FORMATS[layer.format].specs(layer).items()}


@dataclass(frozen=True)
class StoredModel:
    checkpoint: Checkpoint
    declared: Declared
    layers: dict[str, Layer]
    parts: dict[str, dict[str, Location]]  # each layer's tensors, by suffix
    plain: dict[str, Location]  # the other tensors, but for stacks of experts
    matrices: Mapping[str, Matrix | Merged]  # the dense weight of each module that has one, experts included
    stacks: dict[str, Stack]  # stored stacks that transformers would not build again from `matrices`
    _largest: dict[str, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def config(self) -> dict[str, Any]:
        return self.declared.config

    @property
    def bitnet(self) -> BitNetSettings:
        return self.declared.bitnet

    def dense_specs(self) -> dict[str, Spec]:
        """The tensors that are not compressed."""
        specs = {name: location.spec for name, location in self.plain.items()}
        return specs | {f"{name}.weight": matrix.spec for name, matrix in self.matrices.items()}

    def specs(self) -> dict[str, Spec]:
        """The tensors that the model would have if it were dense."""
        specs = self.dense_specs() | {f"{x.name}.weight": Spec(x.dtype, x.shape) for x in self.layers.values()}
        return {name: specs[name] for name in sorted(specs, key=natural)}

    def survey(self) -> Survey:
        found = survey(self.config, self.specs())
        return replace(found, stacks=self.stacks) if self.stacks else found

    def stored_ties(self, survey: Survey) -> dict[str, str]:
        """Tied tensors that are both stored dense: the copy -> the original."""
        return {copy: original for copy, original in survey.ties.items() if {copy, original} <= self.plain.keys()}

    def weights(self, name: str, device: torch.device) -> Weights:
        layer = self.layers[name]
        tensors = {suffix: read(location, device) for suffix, location in self.parts[name].items()}
        return FORMATS[layer.format].decode(tensors, layer)

    def matrix(self, name: str, device: torch.device) -> Tensor:
        """The weight of the module `name`: in its stored type, or decoded to float32."""
        return self.weights(name, device).dense() if name in self.layers else self.matrices[name].read(device)

    def matrix_location(self, name: str) -> Location | None:
        """Where `matrix` lies, if a file holds it as it is."""
        matrix = self.matrices.get(name)
        return matrix.location if isinstance(matrix, Matrix) else None

    def largest(self, name: str, device: torch.device) -> float:
        """The largest magnitude in a module's weight. It is kept, since fused layers ask for each other's."""
        if name not in self._largest:
            self.note_largest([name], self.matrix(name, device))
        return self._largest[name]

    def note_largest(self, names: Sequence[str], joined: Tensor) -> None:
        """Find `largest` for modules whose matrices are at hand, joined by rows."""
        rows = joined.reshape(len(names), -1)
        largest = torch.maximum(rows.amax(1), -rows.amin(1)).nan_to_num(0, 0, 0)  # its own step reports a NaN
        self._largest.update(zip(names, largest.tolist(), strict=True))

    def has_bias(self, name: str) -> bool:
        return f"{name}.bias" in self.plain

    def is_verbatim(self, name: str) -> bool:
        """Whether a tensor is stored under this name, and means what its bytes say."""
        return name in self.plain and not (self.plain[name].rewrite or self._is_scaled_bias(name))

    def _is_scaled_bias(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return self.bitnet.scaled_biases and leaf == "bias" and module in self.layers

    def tensor(self, name: str, device: torch.device) -> Tensor:
        """One of the tensors of `specs`."""
        module = name.rpartition(".")[0]
        if name not in self.plain and module in self.layers:
            return self.weights(module, device).dense(self.layers[module].dtype)
        if name not in self.plain:
            return self.matrices[module].read(device)
        tensor = read(self.plain[name], device)
        return tensor.mul_(read(self.parts[module]["weight_scale"], device)) if self._is_scaled_bias(name) else tensor


def compression_of(checkpoint: Checkpoint) -> str | None:
    """What shows that a checkpoint is compressed, if anything does."""
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        for key in (QUANTIZATION_CONFIG, *_OTHER_BLOCKS):
            if isinstance(config, dict) and (block := config.get(key)):
                method = block.get("quant_method") if isinstance(block, dict) else None
                return f"config.json has {key}" + (f" '{method}'" if method else "")
    packed = [name for name in checkpoint.tensors if name.rpartition(".")[2] in _PACKED_SUFFIXES]
    return f"it holds {some(packed, 1)}" if packed else None


def container_of(checkpoint: Checkpoint) -> Container | None:
    return next((container for container in CONTAINERS if container.recognises(checkpoint)), None)


def open_model(checkpoint: Checkpoint, pruned: Iterable[str] = ()) -> StoredModel:
    """Read the layers from the config and the headers, and check that the two agree.

    Layers in the dense format look like any other, so `pruned` has to name them.
    """
    container = container_of(checkpoint)
    declared = to_native(container.read(checkpoint) if container else Declared(checkpoint.config, checkpoint.tensors))
    layers = list(declared.layers)
    if not layers and not (container and declared.bitnet.master_weights) and (sign := compression_of(checkpoint)):
        raise InputError(
            f"{checkpoint.folder} is already compressed, in a way that lowbit cannot read ({sign}). "
            "Use the original model."
        )
    unstacked = unstack(declared.config, dict(declared.tensors))
    plain, matrices = unstacked.rest, unstacked.matrices
    for name in pruned:
        if (found := plain.get(f"{name}.weight")) and len(found.spec.shape) == 2:
            (rows, columns), dtype = found.spec.shape, found.spec.dtype
            layers.append(Layer(name, rows, columns, dtype, PRUNED, "dense"))
    parts = {layer.name: _take_parts(layer, plain) for layer in layers}
    problems = [problem for layer in layers for problem in _mismatches(layer, parts[layer.name], plain)]
    if stray := [name for name, tensor in plain.items() if layers and _looks_packed(name, tensor)]:
        problems.append(f"config.json does not account for {some(stray)}. Compress again.")
    if problems:
        raise InputError(*problems)
    for name, location in plain.items():
        if name.endswith(".weight") and len(location.spec.shape) == 2:
            matrices[name.removesuffix(".weight")] = Matrix(location)
    by_name = {layer.name: layer for layer in layers}
    return StoredModel(checkpoint, declared, by_name, parts, plain, matrices, unstacked.stacks)


def _looks_packed(name: str, tensor: Location) -> bool:
    suffix, dtype = name.rpartition(".")[2], tensor.spec.dtype
    return suffix in (*_PACKED_SUFFIXES, "weight_zero_point", "weight_shape") or dtype == torch.float8_e4m3fn


def _take_parts(layer: Layer, tensors: dict[str, Location]) -> dict[str, Location]:
    names = {suffix: f"{layer.name}.{suffix}" for suffix in FORMATS[layer.format].specs(layer)}
    return {suffix: tensors.pop(name) for suffix, name in names.items() if name in tensors}


def _mismatches(layer: Layer, parts: Mapping[str, Location], plain: Mapping[str, Location]) -> list[str]:
    needed = FORMATS[layer.format].specs(layer)
    found = {suffix: location.spec for suffix, location in parts.items()}
    if bias := plain.get(f"{layer.name}.bias"):
        needed["bias"], found["bias"] = Spec(bias.spec.dtype, (layer.rows,)), bias.spec
    return [
        f"{layer.name}.{suffix} is {found.get(suffix, 'missing')}, but a "
        f"{layer.rows} x {layer.columns} layer in {layer.scheme} needs {spec}. Compress again."
        for suffix, spec in needed.items()
        if found.get(suffix) != spec
    ]
