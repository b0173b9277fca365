"""bitsandbytes' layouts, which lowbit only reads."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats.base import Format
from lowbit.formats.read_only import OpaqueLayer
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights


@dataclass(frozen=True, kw_only=True)
class CodeBook(Scheme):
    """NF4 or FP4: a table of 16 numbers, scaled for each block of the flattened matrix. It is none of our grids."""

    type: str
    block: int
    nested_block: int | None = None  # if the blocks' scales are themselves quantized: how many share a scale
    nested_offset: float = 0.0

    def __str__(self) -> str:
        return f"{self.type}, blocks of {self.block}"


class BitsAndBytes4(Format):
    """Two codes in a byte, the first in its high half. A weight is `quant_map[code] * absmax[block]`.

    Nested, `absmax` holds 8-bit codes, which are decoded in the same way and then moved by an offset.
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
    """The last block may be cut short."""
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
