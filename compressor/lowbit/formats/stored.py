"""A checkpoint seen as a model: compressed layers, and plain tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.formats.dialects import DIALECTS
from lowbit.formats.dialects.base import BLOCK, Declared
from lowbit.formats.dialects.older_bitnet import to_native
from lowbit.formats.dialects.stacked_experts import unstack
from lowbit.models import Survey
from lowbit.quant.scheme import PRUNED, Layer
from lowbit.quant.weights import Weights
from lowbit.reporting.wording import natural, some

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
    plain: dict[str, Location]

    @property
    def config(self) -> dict[str, Any]:
        return self.declared.config

    def specs(self) -> dict[str, Spec]:
        """The tensors that the model would have if it were dense."""
        specs = {name: location.spec for name, location in self.plain.items()}
        specs |= {f"{x.name}.weight": Spec(x.dtype, (x.rows, x.columns)) for x in self.layers.values()}
        return {name: specs[name] for name in sorted(specs, key=natural)}

    def weights(self, name: str, device: torch.device) -> Weights:
        layer = self.layers[name]
        tensors = {suffix: read(location, device) for suffix, location in self.parts[name].items()}
        return FORMATS[layer.format].decode(tensors, layer)

    def matrix(self, name: str, device: torch.device) -> Tensor:
        """The weight of the module `name`: as it is stored, or decoded to float32."""
        if name in self.layers:
            return self.weights(name, device).dense()
        return read(self.plain[f"{name}.weight"], device)

    def first_rows(self, name: str, rows: int) -> Tensor:
        """A sample of the plain weight of the module `name`."""
        whole = self.plain[f"{name}.weight"]
        return read(whole.part(Spec(whole.spec.dtype, (min(rows, whole.spec.shape[0]), whole.spec.shape[1]))))

    def rounded_at_each_call(self, survey: Survey) -> list[str]:
        """The modules that hold BitNet master weights."""
        training = self.declared.training
        names = (module.name for module in survey.modules.values() if module.role.compressible)
        return [name for name in names if training.ternary and not training.leaves_dense(name)]

    def is_verbatim(self, name: str) -> bool:
        """Whether a plain tensor means what its bytes say."""
        module, _, leaf = name.rpartition(".")
        return not (self.declared.scaled_biases and leaf == "bias" and module in self.layers)

    def tensor(self, name: str, device: torch.device) -> Tensor:
        """One of the tensors of `specs`."""
        module = name.rpartition(".")[0]
        if name not in self.plain:
            return self.weights(module, device).dense(self.layers[module].dtype)
        tensor = read(self.plain[name], device)
        return tensor if self.is_verbatim(name) else tensor.mul_(read(self.parts[module]["weight_scale"], device))


def compression_of(checkpoint: Checkpoint) -> str | None:
    """What shows that a checkpoint is compressed, if anything does."""
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        for key in (BLOCK, *_OTHER_BLOCKS):
            if isinstance(config, dict) and (block := config.get(key)):
                method = block.get("quant_method") if isinstance(block, dict) else None
                return f"config.json has {key}" + (f" '{method}'" if method else "")
    packed = [name for name in checkpoint.tensors if name.rpartition(".")[2] in _PACKED_SUFFIXES]
    return f"it holds {some(packed, 1)}" if packed else None


def open_model(checkpoint: Checkpoint, pruned: Iterable[str] = ()) -> StoredModel:
    """Read the layers from the config and the headers, and check that the two agree.

    Layers in the dense format look like any other, so `pruned` has to name them.
    """
    dialect = next((dialect for dialect in DIALECTS.values() if dialect.recognises(checkpoint)), None)
    declared = dialect.read(checkpoint) if dialect else Declared(checkpoint.config, checkpoint.tensors)
    declared = unstack(to_native(declared))
    layers = list(declared.layers)
    if not layers and not (dialect and declared.training.ternary) and (sign := compression_of(checkpoint)):
        raise InputError(
            f"{checkpoint.folder} is already compressed, in a way that lowbit cannot read ({sign}). "
            "Use the original model."
        )
    plain = dict(declared.tensors)
    for name in pruned:
        if (found := plain.get(f"{name}.weight")) and len(found.spec.shape) == 2:
            (rows, columns), dtype = found.spec.shape, found.spec.dtype
            layers.append(Layer(name, rows, columns, dtype, PRUNED, "dense", dtype))
    parts = {layer.name: _take_parts(layer, plain) for layer in layers}
    problems = [problem for layer in layers for problem in _mismatches(layer, parts[layer.name])]
    if stray := [name for name, tensor in plain.items() if layers and _looks_packed(name, tensor)]:
        problems.append(f"config.json does not account for {some(stray)}. Compress again.")
    if problems:
        raise InputError(*problems)
    return StoredModel(checkpoint, declared, {layer.name: layer for layer in layers}, parts, plain)


def _looks_packed(name: str, tensor: Location) -> bool:
    suffix, dtype = name.rpartition(".")[2], tensor.spec.dtype
    return suffix in (*_PACKED_SUFFIXES, "weight_zero_point", "weight_shape") or dtype == torch.float8_e4m3fn


def _take_parts(layer: Layer, tensors: dict[str, Location]) -> dict[str, Location]:
    names = {suffix: f"{layer.name}.{suffix}" for suffix in FORMATS[layer.format].specs(layer)}
    return {suffix: tensors.pop(name) for suffix, name in names.items() if name in tensors}


def _mismatches(layer: Layer, parts: Mapping[str, Location]) -> list[str]:
    return [
        f"{layer.name}.{suffix} is {parts[suffix].spec if suffix in parts else 'missing'}, but a "
        f"{layer.rows} x {layer.columns} layer in {layer.scheme} needs {spec}. Compress again."
        for suffix, spec in FORMATS[layer.format].specs(layer).items()
        if suffix not in parts or parts[suffix].spec != spec
    ]
