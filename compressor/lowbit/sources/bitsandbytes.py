"""Read bitsandbytes' NF4, FP4 and int8 checkpoints. Each layer's tensors describe it, so the config is not needed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FETCH_AGAIN, FLOATS, Location, Spec
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.formats.read_only import OpaqueLayer
from lowbit.models.stored import Declared, dense_config, loaded_dtype
from lowbit.quant.grid import CHANNEL, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.readers import Contents
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import some
from lowbit.sources.gptq import WITH_CONV1D
from lowbit.targets.base import Container

# The tensor that marks a module as quantized.
_MARK = re.compile(r"(?P<module>.+)\.(?P<suffix>SCB|weight\.quant_state\.bitsandbytes__(?P<type>nf4|fp4))")
_LARGEST_STATE = 10_000  # bytes of a `quant_state` that are read


@dataclass(frozen=True, kw_only=True)
class CodeBook(Scheme):
    """NF4 or FP4: a table of 16 values, scaled for each block of the flattened matrix. No `Grid` describes that."""

    type: str
    block: int
    nested_block: int | None = None  # if the blocks' scales are themselves quantized: how many share a scale
    nested_offset: float = 0.0

    def __str__(self) -> str:
        return f"{self.type}, blocks of {self.block}"


class _QuantState(BaseModel):
    """A 4-bit layer's settings, which a tensor of bytes holds as JSON."""

    shape: tuple[PositiveInt, PositiveInt]
    blocksize: int = Field(gt=0, le=1 << 20)
    nested_blocksize: int | None = Field(None, gt=0, le=1 << 20)
    nested_offset: FiniteFloat = 0.0


class BitsAndBytes4(Format):
    """Two codes in a byte, the first in its high half. A weight is `quant_map[code] * absmax[block]`.

    With double quantization, `absmax` holds 8-bit codes, which are decoded in the same way and then offset.
    """

    name = "bitsandbytes-4bit"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        scheme = layer.scheme
        assert isinstance(layer, OpaqueLayer) and isinstance(scheme, CodeBook)
        blocks = -(-layer.size // scheme.block)
        specs = dict(layer.parts) | {
            "weight": Spec(torch.uint8, (-(-layer.size // 2),)),
            "weight.quant_map": Spec(torch.float32, (16,)),
            "weight.absmax": Spec(torch.uint8 if scheme.nested_block else torch.float32, (blocks,)),
        }
        if scheme.nested_block:
            specs["weight.nested_quant_map"] = Spec(torch.float32, (256,))
            specs["weight.nested_absmax"] = Spec(torch.float32, (-(-blocks // scheme.nested_block),))
        return specs

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        scheme, scales, table = layer.scheme, tensors["weight.absmax"], tensors["weight.quant_map"]
        assert isinstance(scheme, CodeBook)
        if scheme.nested_block:
            scales = tensors["weight.nested_quant_map"].index_select(0, scales.int())
            scales = _scale_blocks_(scales, tensors["weight.nested_absmax"], scheme.nested_block) + scheme.nested_offset
        values = torch.cartesian_prod(table, table).index_select(0, tensors["weight"].int()).view(-1)[: layer.size]
        return Weights(_scale_blocks_(values, scales, scheme.block).view(layer.shape).to(layer.dtype))


def _scale_blocks_(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """Multiply each `block` values by their scale, in place. The last block may be partial."""
    whole = len(values) // block
    values[: whole * block].view(whole, block).mul_(scales[:whole, None])
    values[whole * block :].mul_(scales[-1])
    return values


class BitsAndBytes8(Format):
    """LLM.int8(): `SCB` is each row's largest magnitude, which the code 127 stands for."""

    name = "bitsandbytes-8bit"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"weight": Spec(torch.int8, layer.shape), "SCB": Spec(torch.float32, (layer.rows,))}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return Weights(tensors["weight"], layer.grid, layer.grid.stored_scales(tensors["SCB"][:, None] * (1 / 127)))


class BitsAndBytes(Container):
    name = "bitsandbytes"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return any(map(_MARK.fullmatch, checkpoint.tensors))

    def read(self, checkpoint: Checkpoint) -> Declared:
        if checkpoint.config.get("model_type") in WITH_CONV1D:
            raise InputError(f"{checkpoint.folder} has Conv1D layers in bitsandbytes. Use the original model.")
        tensors, layers = dict(checkpoint.tensors), []
        marks = [mark for name in tensors if (mark := _MARK.fullmatch(name))]
        packed = {f"{mark['module']}.weight" for mark in marks}
        dense = (t.spec for name, t in tensors.items() if name.endswith(".weight") and name not in packed)
        largest = max((x for x in dense if x.dtype in FLOATS), key=lambda x: x.size, default=Spec(torch.float32, ()))
        dtype = loaded_dtype(checkpoint.config, largest.dtype)
        for mark in marks:
            if f"{mark['module']}.weight" not in tensors:
                raise InputError(f"{mark['module']}.weight is missing. {FETCH_AGAIN}")
            layers.append((_four_bit if mark["type"] else _eight_bit)(mark, dtype, tensors))
        return Declared(dense_config(checkpoint.config), tensors, layers)

    def own_readers(self, contents: Contents) -> list[Reader]:
        return [Reader(name="transformers", loads=True, note="with bitsandbytes")]


def _four_bit(mark: re.Match[str], dtype: torch.dtype, tensors: dict[str, Location]) -> Layer:
    name, stored = mark["module"], tensors[mark.string]
    try:
        text = read(stored.part(Spec(torch.uint8, (min(stored.spec.nbytes, _LARGEST_STATE),)))).numpy().tobytes()
        state = _QuantState.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{mark.string} is damaged ({some([*map(str, fault['loc']), fault['msg']])}). {FETCH_AGAIN}"
        ) from None
    codes = tensors[f"{name}.weight"]  # for FSDP, their bytes may be stored as floats
    tensors[f"{name}.weight"] = codes.part(Spec(torch.uint8, (codes.spec.nbytes,)))
    scheme = CodeBook(
        type=mark["type"], block=state.blocksize, nested_block=state.nested_blocksize, nested_offset=state.nested_offset
    )
    return OpaqueLayer(name, *state.shape, dtype, scheme, BitsAndBytes4.name, ((mark["suffix"], stored.spec),), "{}")


def _eight_bit(mark: re.Match[str], dtype: torch.dtype, tensors: dict[str, Location]) -> Layer:
    name = mark["module"]
    order, shape = tensors.pop(f"{name}.weight_format", None), tensors[f"{name}.weight"].spec.shape
    if len(shape) != 2 or 0 in shape or (order and read(order).any()):
        raise InputError(f"{name} is not stored row by row, as bitsandbytes now saves it. Use the original model.")
    return Layer(name, shape[0], shape[1], dtype, Scheme(IntGrid(8, CHANNEL, torch.float32)), BitsAndBytes8.name)
