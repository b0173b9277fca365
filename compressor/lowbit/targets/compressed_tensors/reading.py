"""Read each layer's format and scheme from a `quantization_config` and the tensors' headers."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, TypeVar

import torch
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location
from lowbit.errors import InputError
from lowbit.formats.eight_bit import FloatQuantized, IntQuantized
from lowbit.formats.microscaled import MXFP4, MXFP8, NVFP4
from lowbit.formats.pack_quantized import PackQuantized
from lowbit.formats.read_only import SUFFIXES, FP8Blocks, LibraryDecoded, OpaqueLayer, Reordered
from lowbit.formats.sparse24 import Dense, Sparse24
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, dense_config, loaded_dtype
from lowbit.quant.grid import CHANNEL, GRIDS, TENSOR, Block, Grid, IntGrid, TernaryGrid
from lowbit.quant.scheme import PRUNED, Layer, Scheme
from lowbit.recipe.patterns import Expression, check_config_patterns
from lowbit.reporting.wording import natural
from lowbit.targets.base import cache_scales, without_cache_scales

SPARSE: Final = "sparse-24-bitmask"
OWN_FORMATS = {
    format.name: format
    for format in (Sparse24(), PackQuantized(), IntQuantized(), FloatQuantized(), NVFP4(), MXFP4(), MXFP8(), Dense())
}


class QuantizationArgs(BaseModel):
    type: Literal["int", "float"] = "int"
    num_bits: int = Field(8, ge=2, le=8)
    symmetric: bool = True
    strategy: Literal["group", "channel", "tensor", "token", "block", "tensor_group"]
    group_size: int | None = None
    dynamic: bool | Literal["local"] = False
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    scale_dtype: str | None = None


class ConfigGroup(BaseModel):
    targets: list[str]
    format: str | None = None
    weights: QuantizationArgs
    input_activations: QuantizationArgs | None = None


class SparsityConfig(BaseModel):
    format: Literal["sparse-24-bitmask", "dense"]
    sparsity_structure: str | None = None
    targets: list[str] | None = None
    ignore: list[str] | None = None


class QuantizationConfig(BaseModel):
    quantization_status: Literal["compressed"]
    format: str
    ignore: list[str] | None = None
    config_groups: dict[str, dict[str, Any]]  # each a ConfigGroup, or a scheme that only compressed-tensors knows


Parsed = TypeVar("Parsed", bound=BaseModel)


def read_declared(checkpoint: Checkpoint) -> Declared:
    tensors = without_cache_scales(checkpoint.tensors)
    groups, sparse = _declared_modules(checkpoint.config[QUANTIZATION_CONFIG], tensors)
    names = sorted(groups.keys() | sparse, key=natural)
    layers = [_read_layer(name, groups.get(name), name in sparse, checkpoint.config, tensors) for name in names]
    cached = cache_scales(checkpoint.tensors) if checkpoint.config[QUANTIZATION_CONFIG].get("kv_cache_scheme") else {}
    return Declared(dense_config(checkpoint.config), tensors, layers, cache_scales=cached)


def _declared_modules(declared: dict[str, Any], tensors: Mapping[str, Location]) -> tuple[dict[str, Any], set[str]]:
    """The config group of each module that is stored with scales, and the modules that are stored sparse."""
    if declared.get("transform_config"):
        raise InputError("config.json has a transform_config, whose rotations lowbit cannot undo. Use the original.")
    groups: dict[str, Any] = {}
    if scaled := [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        config = _parse(QuantizationConfig, declared, QUANTIZATION_CONFIG)
        stated = [group | {"format": group.get("format") or config.format} for group in config.config_groups.values()]
        targets = {str(target): group for group in stated for target in group.get("targets") or ()}
        groups = _look_up(scaled, targets, config.ignore)
    if masked := [name.removesuffix(".bitmask") for name in tensors if name.endswith(".bitmask")]:
        sparsity = _parse(SparsityConfig, declared.get("sparsity_config"), f"{QUANTIZATION_CONFIG}.sparsity_config")
        _look_up(masked, dict.fromkeys(sparsity.targets or ["Linear"], sparsity.format == SPARSE), sparsity.ignore)
    return groups, set(masked)


def _parse(model: type[Parsed], declared: Any, where: str) -> Parsed:
    try:
        return model.model_validate(declared)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join([where, *map(str, fault["loc"])])
        raise InputError(f"config.json: lowbit cannot read {key} ({fault['msg']}). Use the original model.") from None


def _look_up(names: list[str], entries: Mapping[str, Any], ignore: list[str] | None) -> dict[str, Any]:
    """Each module's entry. Every module must have one, and none may be ignored."""
    targets, ignored = _Targets(entries), _Targets(dict.fromkeys(ignore or (), True))
    found = {name: targets.find(name) for name in names}
    for name, entry in found.items():
        if not entry or ignored.find(name):
            raise InputError(f"{name} is stored compressed, but config.json declares it dense. Compress again.")
    return found


class _Targets:
    """Looks a module up as transformers does: by name, then by pattern, then by class."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = entries
        check_config_patterns(sum(key.startswith("re:") for key in entries))
        try:
            self.patterns = [(Expression(key[3:]), entries[key]) for key in entries if key.startswith("re:")]
        except re.error as error:
            raise InputError(f"config.json: '{error.pattern!s}' is no regular expression. Correct it.") from None

    def find(self, name: str) -> Any:
        by_pattern = (value for pattern, value in self.patterns if pattern.match(name))
        return self.entries.get(name) or next(by_pattern, self.entries.get("Linear"))


def _read_layer(
    name: str, group: dict[str, Any] | None, sparse: bool, config: Mapping[str, Any], tensors: dict[str, Location]
) -> Layer:
    rows, columns = _shape(name, tensors)
    if group is None:
        if (kept := tensors.get(f"{name}.compressed")) is None:
            raise InputError(f"{name}.compressed is missing. Fetch it again, or compress again.")
        return _checked(Layer(name, rows, columns, _float_dtype(kept), PRUNED, SPARSE))

    parts = {suffix: tensors[f"{name}.{suffix}"].spec for suffix in SUFFIXES if f"{name}.{suffix}" in tensors}
    index = parts.pop("weight_g_idx", None)
    scale_dtype = _float_dtype(tensors[f"{name}.weight_scale"])
    dtype, scheme = loaded_dtype(config, scale_dtype), declared_scheme(group, scale_dtype, sparse)
    format = OWN_FORMATS.get(SPARSE if sparse else str(group["format"]))
    if scheme and format and format.holds(scheme):
        layer = _checked(Layer(name, rows, columns, dtype, scheme, format.name))
        if sparse or parts.keys() <= format.specs(layer).keys():
            return Reordered.adopt(layer, format, "weight_g_idx", tensors)
    if index:
        raise InputError(
            f"lowbit cannot read reordered groups (g_idx) in the scheme of {name}. Use the original model."
        )
    if sparse:
        raise InputError(f"lowbit cannot read the scheme of the sparse layer {name}. Use the original model.")
    if "weight" in parts and parts["weight"].dtype == torch.float8_e4m3fn and parts["weight_scale"].dtype in FLOATS:
        weights = group.get("weights") or {}
        block = weights.get("block_structure") or [1, weights.get("group_size") or 1]
        return FP8Blocks.adopt(name, dtype, block, tensors)
    known = Scheme(activations=scheme.activations if scheme and not scheme.has_input_scale else None)
    return OpaqueLayer(name, rows, columns, dtype, known, LibraryDecoded.name, tuple(parts.items()), json.dumps(group))


def _float_dtype(tensor: Location) -> torch.dtype:
    return tensor.spec.dtype if tensor.spec.dtype in FLOATS else torch.bfloat16


def _checked(layer: Layer) -> Layer:
    group = layer.scheme.group_size if layer.scheme.weights and layer.grid.block.rows == 1 else None
    if layer.columns % (group or OWN_FORMATS[layer.format].multiples[1]):
        raise InputError(
            f"{layer.name} states {layer.columns} inputs, which {layer.scheme} cannot have. Compress again."
        )
    return layer


def declared_scheme(declared: dict[str, Any], scale_dtype: torch.dtype, sparse: bool) -> Scheme | None:
    """The scheme of a config group, or None if lowbit has no grid for it."""
    try:
        group = ConfigGroup.model_validate(declared)
    except ValidationError:
        return None
    weights, inputs = _grid(group.weights, scale_dtype), group.input_activations
    if weights is None or group.weights.strategy == "token" or declared.get("output_activations"):
        return None
    if inputs is None:
        return Scheme(weights, None, sparse)
    activations = _grid(inputs, scale_dtype)
    if activations is None or activations.zero_points or bool(inputs.dynamic) == (inputs.strategy == "tensor"):
        return None
    if isinstance(weights, IntGrid) and weights.bits == 2 and weights.block == CHANNEL:
        weights = TernaryGrid(2, CHANNEL, scale_dtype)
    scheme = Scheme(weights, activations, sparse)
    is_known = activations.bits == 8 or activations.fixed_group
    # Only the formats for W8A8 and NVFP4 have a place for an input scale.
    has_place = not scheme.has_input_scale or scheme.is_w8a8 or weights.has_global_scale
    return scheme if is_known and has_place and activations.block.columns in (None, 16, 32, 64, 128, 256) else None


def _grid(arguments: QuantizationArgs, scale_dtype: torch.dtype) -> Grid | None:
    size = arguments.group_size if "group" in arguments.strategy and (arguments.group_size or 0) > 0 else None
    is_microscaled = size and (arguments.num_bits == 4 or arguments.scale_dtype == "torch.uint8")
    wanted = arguments.type == "float", size if arguments.type == "float" and is_microscaled else None
    kind = next(
        (g for g in GRIDS.values() if (g.is_float, g.fixed_group) == wanted and arguments.num_bits in g.allowed_bits),
        None,
    )
    if kind is None or kind.has_global_scale != (arguments.strategy == "tensor_group"):
        return None
    block = TENSOR if arguments.strategy == "tensor" else Block(1, size)
    if arguments.strategy == "block":
        if arguments.block_structure is None or arguments.block_structure[0] == 1 or not kind.is_float:
            return None
        block = Block(*arguments.block_structure)
    return kind(arguments.num_bits, block, torch.float32 if kind.fixed_group else scale_dtype, not arguments.symmetric)


def _shape(name: str, tensors: Mapping[str, Location]) -> tuple[int, int]:
    shape: Sequence[int] = ()
    if (stated := tensors.get(f"{name}.weight_shape") or tensors.get(f"{name}.shape")) and stated.spec.size == 2:
        shape = read(stated).long().flatten().tolist()
    elif weight := tensors.get(f"{name}.weight"):
        shape = weight.spec.shape
    elif (fp4 := tensors.get(f"{name}.weight_packed")) and fp4.spec.dtype == torch.uint8 and len(fp4.spec.shape) == 2:
        shape = fp4.spec.shape[0], 2 * fp4.spec.shape[1]
    if len(shape) != 2 or min(shape) < 1:
        raise InputError(f"{name} has no usable shape. Fetch it again, or compress again.")
    return shape[0], shape[1]
