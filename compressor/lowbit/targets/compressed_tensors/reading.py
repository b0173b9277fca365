"""A `quantization_config` and the headers -> each layer's format and scheme."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location
from lowbit.errors import InputError
from lowbit.formats import WRITABLE
from lowbit.formats.read_only import SUFFIXES, ByLibrary, FP8Blocks, OpaqueLayer
from lowbit.quant.grid import GRIDS, TENSOR, TOKEN, Block, Grid, TernaryGrid
from lowbit.quant.scheme import PRUNED, Layer, Scheme
from lowbit.recipe.patterns import Expression, check_config_patterns
from lowbit.reporting.wording import natural
from lowbit.targets.base import (
    QUANTIZATION_CONFIG,
    Declared,
    dense_config,
    loaded_dtype,
    without_cache_scales,
)
from lowbit.targets.compressed_tensors.schema import (
    SPARSE,
    ConfigGroup,
    QuantizationArgs,
    QuantizationConfig,
    SparsityConfig,
)

Parsed = TypeVar("Parsed", bound=BaseModel)


def read_declared(checkpoint: Checkpoint) -> Declared:
    tensors = without_cache_scales(checkpoint.tensors)
    groups, sparse = _declared_modules(checkpoint.config[QUANTIZATION_CONFIG], tensors)
    names = sorted(groups.keys() | sparse, key=natural)
    layers = [_read_layer(name, groups.get(name), name in sparse, checkpoint.config, tensors) for name in names]
    return Declared(dense_config(checkpoint.config), tensors, layers)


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
    if "weight_g_idx" in parts:
        raise InputError(f"{name} has its groups reordered (g_idx), which lowbit cannot read. Use the original model.")
    scale_dtype = _float_dtype(tensors[f"{name}.weight_scale"])
    dtype, scheme = loaded_dtype(config, scale_dtype), _scheme(group, scale_dtype, sparse)
    format = WRITABLE.get(SPARSE if sparse else str(group["format"]))
    if scheme and format and format.holds(scheme):
        layer = _checked(Layer(name, rows, columns, dtype, scheme, format.name))
        if sparse or parts.keys() <= format.specs(layer).keys():
            return layer
    if sparse:
        raise InputError(f"lowbit cannot read the scheme of the sparse layer {name}. Use the original model.")
    if "weight" in parts and parts["weight"].dtype == torch.float8_e4m3fn and parts["weight_scale"].dtype in FLOATS:
        weights = group.get("weights") or {}
        block = weights.get("block_structure") or [1, weights.get("group_size") or 1]
        return FP8Blocks.adopt(name, dtype, block, tensors)
    return OpaqueLayer(name, rows, columns, dtype, Scheme(), ByLibrary.name, tuple(parts.items()), json.dumps(group))


def _float_dtype(tensor: Location) -> torch.dtype:
    return tensor.spec.dtype if tensor.spec.dtype in FLOATS else torch.bfloat16


def _checked(layer: Layer) -> Layer:
    if layer.columns % (layer.scheme.group_size or WRITABLE[layer.format].multiples[1]):
        raise InputError(
            f"{layer.name} states {layer.columns} inputs, which {layer.scheme} cannot have. Compress again."
        )
    return layer


def _scheme(declared: dict[str, Any], scale_dtype: torch.dtype, sparse: bool) -> Scheme | None:
    """None if it is not one that lowbit writes."""
    try:
        group = ConfigGroup.model_validate(declared)
    except ValidationError:
        return None
    weights, inputs = group.weights, group.input_activations
    grid = _grid_class(weights)
    group_size = weights.group_size if weights.strategy == "group" and (weights.group_size or 0) > 0 else None
    if grid is None or weights.strategy == "token" or (group_size and (inputs or grid.fixed_group == "channel")):
        return None
    activations = None
    if inputs:
        input_grid = _grid_class(inputs)
        if input_grid is None or inputs.strategy != ("token" if inputs.dynamic else "tensor") or not inputs.symmetric:
            return None
        activations = input_grid(inputs.num_bits, TOKEN if inputs.dynamic else TENSOR, scale_dtype)
        if weights.num_bits == 2:
            grid = TernaryGrid
    block = TENSOR if weights.strategy == "tensor" else Block(1, group_size)
    return Scheme(grid(weights.num_bits, block, scale_dtype, zero_points=not weights.symmetric), activations, sparse)


def _grid_class(arguments: QuantizationArgs) -> type[Grid] | None:
    is_float = arguments.type == "float"
    return next((g for g in GRIDS.values() if g.is_float == is_float and arguments.num_bits in g.widths), None)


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
