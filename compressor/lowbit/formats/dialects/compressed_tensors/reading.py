"""Read the layers back from a `quantization_config` block and the stored tensors."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.formats.dialects.base import BLOCK, loaded_dtype, parts_of
from lowbit.formats.dialects.compressed_tensors.schema import SPARSE, Block, Group, Sparsity
from lowbit.formats.foreign import ByLibrary, ForeignLayer, ScaledFP8
from lowbit.quant.scheme import PRUNED, UNQUANTIZED, Layer, Scheme
from lowbit.reporting.wording import natural

Parsed = TypeVar("Parsed", bound=BaseModel)


def declared_layers(checkpoint: Checkpoint) -> list[Layer]:
    declaration, tensors = checkpoint.config[BLOCK], checkpoint.tensors
    if declaration.get("transform_config"):
        raise InputError("config.json has a transform_config, whose rotations lowbit cannot undo. Use the original.")
    scaled, masked = (
        [n.removesuffix(end) for n in tensors if n.endswith(end)] for end in (".weight_scale", ".bitmask")
    )
    groups: dict[str, dict[str, Any]] = {}
    if scaled:
        block = _parse(Block, declaration, BLOCK)
        stated = [group | {"format": group.get("format") or block.format} for group in block.config_groups.values()]
        targets = {str(target): group for group in stated for target in group.get("targets") or ()}
        groups = dict(_look_up(scaled, targets, block.ignore))
    sparse: dict[str, bool] = {}
    if masked:
        sparsity = _parse(Sparsity, declaration.get("sparsity_config"), f"{BLOCK}.sparsity_config")
        covered = dict.fromkeys(sparsity.targets or ["Linear"], sparsity.format == SPARSE)
        sparse = dict(_look_up(masked, covered, sparsity.ignore))
    return [_layer(name, groups.get(name), name in sparse, checkpoint) for name in sorted(groups | sparse, key=natural)]


def _parse(model: type[Parsed], declaration: Any, where: str) -> Parsed:
    try:
        return model.model_validate(declaration)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join([where, *map(str, fault["loc"])])
        raise InputError(f"config.json: lowbit cannot read {key} ({fault['msg']}). Use the original model.") from None


def _look_up(names: list[str], entries: Mapping[str, Any], ignore: list[str] | None) -> Iterator[tuple[str, Any]]:
    targets, ignored = _Targets(entries), _Targets(dict.fromkeys(ignore or (), True))
    for name in names:
        if ignored.find(name) or not (entry := targets.find(name)):
            raise InputError(f"{name} is stored compressed, but config.json declares it dense. Compress again.")
        yield name, entry


class _Targets:
    """Looks a module up as transformers does: by name, then by pattern, then by class."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = entries
        try:
            self.patterns = [(re.compile(key[3:]), entries[key]) for key in entries if key.startswith("re:")]
        except re.error as error:
            raise InputError(f"config.json: '{error.pattern!s}' is no regular expression. Correct it.") from None

    def find(self, name: str) -> Any:
        by_pattern = (value for pattern, value in self.patterns if pattern.match(name))
        return self.entries.get(name) or next(by_pattern, self.entries.get("Linear"))


def _layer(name: str, group: dict[str, Any] | None, sparse: bool, checkpoint: Checkpoint) -> Layer:
    rows, columns = _shape(name, checkpoint)
    parts, scheme = parts_of(name, checkpoint.tensors), _scheme(group) if group else PRUNED
    floats = parts["weight_scale"] if group else _spec(f"{name}.compressed", checkpoint)
    format = group["format"] if group and not sparse else SPARSE
    stored = floats.dtype if floats.dtype in FLOATS else torch.bfloat16
    dtype = loaded_dtype(checkpoint.config, stored) if group else stored
    scheme = scheme and replace(scheme, sparse=sparse)
    layer = Layer(name, rows, columns, dtype, scheme or UNQUANTIZED, str(format), stored)
    if "weight_g_idx" in parts:
        raise InputError(f"{name} has its groups reordered (g_idx), which lowbit cannot read. Use the original model.")
    if scheme and layer.format in FORMATS and FORMATS[layer.format].holds(scheme):
        if columns % (scheme.group if isinstance(scheme.group, int) else FORMATS[layer.format].multiples[1]):
            raise InputError(f"{name} states {columns} inputs, which {scheme} cannot have. Compress again.")
        if sparse or parts.keys() <= FORMATS[layer.format].specs(layer).keys():
            return layer
    if sparse or group is None:
        raise InputError(f"lowbit cannot read the scheme of the sparse layer {name}. Use the original model.")
    if "weight" in parts and parts["weight"].dtype == torch.float8_e4m3fn and floats.dtype in FLOATS:
        weights = group.get("weights") or {}
        return ScaledFP8.layer(layer, parts, weights.get("block_structure") or [1, weights.get("group_size") or 1])
    fields = vars(replace(layer, scheme=UNQUANTIZED, format=ByLibrary.name))
    return ForeignLayer(**fields, parts=tuple(parts.items()), declaration=json.dumps(group))


def _scheme(declared: dict[str, Any]) -> Scheme | None:
    """None if it is not one of lowbit's."""
    try:
        group = Group.model_validate(declared)
    except ValidationError:
        return None
    weights, inputs = group.weights, group.input_activations
    if weights.strategy == "token" or (weights.type == "float" and weights.num_bits != 8):
        return None
    if inputs and (inputs.strategy != ("token" if inputs.dynamic else "tensor") or not inputs.symmetric):
        return None
    size = weights.group_size or -1
    if weights.strategy == "group" and (inputs or weights.type == "float") and size > 0:
        return None
    return Scheme(
        type="fp8" if weights.type == "float" else "ternary" if inputs and weights.num_bits == 2 else "int",
        bits=weights.num_bits,
        group=weights.strategy if weights.strategy != "group" else size if size > 0 else "channel",
        symmetric=weights.symmetric,
        activations="none" if inputs is None else "token" if inputs.dynamic else "tensor",
    )


def _shape(name: str, checkpoint: Checkpoint) -> tuple[int, int]:
    tensors = checkpoint.tensors
    shape: Sequence[int] = ()
    if (stated := tensors.get(f"{name}.weight_shape") or tensors.get(f"{name}.shape")) and stated.spec.size == 2:
        shape = read(stated).long().flatten().tolist()
    elif weight := tensors.get(f"{name}.weight"):
        shape = weight.spec.shape
    elif (nibbles := tensors.get(f"{name}.weight_packed")) and nibbles.spec.dtype == torch.uint8:  # FP4
        shape = [side * (i + 1) for i, side in enumerate(nibbles.spec.shape)]
    if len(shape) != 2 or min(shape) < 1:
        raise InputError(f"{name} has no usable shape. Fetch it again, or compress again.")
    return shape[0], shape[1]


def _spec(tensor: str, checkpoint: Checkpoint) -> Spec:
    if tensor not in checkpoint.tensors:
        raise InputError(f"{tensor} is missing. Fetch it again, or compress again.")
    return checkpoint.tensors[tensor].spec
