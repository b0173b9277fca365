"""A checkpoint seen as a model: compressed layers, and plain tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.names import MANIFEST
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.models.experts import unstack
from lowbit.models.matrix import Matrix, Stack
from lowbit.models.merged import Merged, read_trained
from lowbit.models.roles import Survey
from lowbit.models.survey import survey
from lowbit.quant.scheme import PRUNED, Layer
from lowbit.quant.weights import Weights
from lowbit.reporting.wording import natural, some
from lowbit.sources.bitsandbytes import BitsAndBytes
from lowbit.sources.fp8 import FP8, stacked_layers
from lowbit.sources.gptq import GPTQAndAWQ
from lowbit.sources.modelopt import ModelOpt
from lowbit.sources.older_bitnet import to_native
from lowbit.targets import TARGETS
from lowbit.targets.base import QUANTIZATION_CONFIG, BitNetSettings, Container, Declared

# A checkpoint is read by the first that recognises it.
CONTAINERS: tuple[Container, ...] = (*TARGETS.values(), FP8(), ModelOpt(), GPTQAndAWQ(), BitsAndBytes())
_OTHER_BLOCKS = ("compression_config", "quantization")
_ROUNDED_AT_RUN_TIME = ("bitnet", "fp_quant")  # whose floats are not the weights that are computed with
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
    views: Mapping[str, Mapping[str, Matrix]] = field(default_factory=dict, kw_only=True)  # of parts within stacks
    bias_updates: Mapping[str, tuple[Location, float]] = field(default_factory=dict, kw_only=True)  # with scales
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
        layer, parts, views = self.layers[name], self.parts[name], self.views.get(name)
        tensors = {suffix: views[suffix].read(device) if views else read(parts[suffix], device) for suffix in parts}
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
        is_changed = name in self.bias_updates or self._is_scaled_bias(name)
        return name in self.plain and not (self.plain[name].rewrite or is_changed)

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
        if name in self.bias_updates:
            update, scale = self.bias_updates[name]
            return (tensor.double() + scale * read_trained(update, device).double()).to(tensor.dtype)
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
    declared = replace(declared, config=_as_base_model(declared, checkpoint))
    unstacked = unstack(declared.config, dict(declared.tensors))
    experts = dict(stacked_layers(checkpoint.config, unstacked))
    layers, is_bitnet = list(declared.layers), container and declared.bitnet.master_weights
    if not (layers or experts or is_bitnet) and (sign := compression_of(checkpoint)):
        if not _is_dense(checkpoint):
            raise InputError(
                f"{checkpoint.folder} is already compressed, in a way that lowbit cannot read ({sign}). "
                "Use the original model."
            )
        declared = replace(declared, config=_without_blocks(declared.config))
    plain, matrices = unstacked.rest, unstacked.matrices
    for name in pruned:
        if (found := plain.get(f"{name}.weight")) and len(found.spec.shape) == 2:
            (rows, columns), dtype = found.spec.shape, found.spec.dtype
            layers.append(Layer(name, rows, columns, dtype, PRUNED, "dense"))
    parts = {layer.name: _take_parts(layer, plain) for layer in layers}
    problems = [problem for layer in layers for problem in _mismatches(layer, parts[layer.name], plain)]
    if stray := [name for name, tensor in plain.items() if (layers or experts) and _looks_packed(name, tensor)]:
        remedy = "Compress again." if MANIFEST in checkpoint.files else "Use the original model."
        problems.append(f"config.json does not account for {some(stray)}. {remedy}")
    if problems:
        raise InputError(*problems)
    for name, location in plain.items():
        if name.endswith(".weight") and len(location.spec.shape) == 2:
            matrices[name.removesuffix(".weight")] = Matrix(location)
    by_name = {layer.name: layer for layer in layers}
    model = StoredModel(checkpoint, declared, by_name, parts, plain, matrices, unstacked.stacks)
    return _with_experts(model, experts) if experts else model


def _with_experts(model: StoredModel, experts: Mapping[Layer, Mapping[str, Matrix]]) -> StoredModel:
    """Experts of quantized stacks become layers, and a stack that is written again takes their decoded type."""
    layers, views = {x.name: x for x in experts}, {x.name: parts for x, parts in experts.items()}
    stacks = {
        name: replace(stack, spec=Spec(layers[stack.modules[0]].dtype, stack.spec.shape))
        for name, stack in model.stacks.items()
        if stack.modules[0] in layers
    }
    return replace(
        model,
        declared=replace(model.declared, layers=[*model.declared.layers, *experts]),
        layers=model.layers | layers,
        parts=model.parts | {name: {suffix: x.stored for suffix, x in parts.items()} for name, parts in views.items()},
        views=views,
        matrices={name: matrix for name, matrix in model.matrices.items() if name not in layers},
        stacks=model.stacks | stacks,
    )


def _as_base_model(declared: Declared, checkpoint: Checkpoint) -> dict[str, Any]:
    """The config. If the class that it names would get a random head, it names the class of `AutoModel` instead.

    Names without the base model's prefix show that the head was left out on purpose, as does a folder of
    sentence-transformers. Otherwise the head is missing, which the survey reports.
    """
    config, names = declared.config, declared.tensors.keys()
    has_prefix = any(name.startswith(("model.", "transformer.", "language_model.")) for name in names)
    if "auto_map" in config or (has_prefix and "modules.json" not in checkpoint.files):
        return config
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        return config
    model, prefix = skeleton.model, f"{skeleton.model.base_model_prefix}."
    head = {name for name, _ in model.named_parameters() if not name.startswith(prefix)} - {
        *model.all_tied_weights_keys
    }
    has_prefix = any(name.startswith(prefix) for name in names) and "modules.json" not in checkpoint.files
    if model.base_model is model or has_prefix or not head or any(skeleton.destination(n)[0] in head for n in names):
        return config
    return config | {"architectures": [type(model.base_model).__name__]}


def _is_dense(checkpoint: Checkpoint) -> bool:
    """Whether the weights are plain floats, whatever the config says. Tools leave its block in when they decode."""
    block = checkpoint.config.get(QUANTIZATION_CONFIG)
    if isinstance(block, dict) and block.get("quant_method") in _ROUNDED_AT_RUN_TIME:
        return False
    plain = (*FLOATS, torch.float64, torch.int64, torch.bool)  # the last two are positions and masks
    return not any(
        _looks_packed(name, tensor) or (len(tensor.spec.shape) in (2, 3) and tensor.spec.dtype not in plain)
        for name, tensor in checkpoint.tensors.items()
    )


def _without_blocks(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in (QUANTIZATION_CONFIG, *_OTHER_BLOCKS)}
    return kept | {"text_config": _without_blocks(text)} if isinstance(text := kept.get("text_config"), dict) else kept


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
