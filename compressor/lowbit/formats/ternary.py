"""The two layouts that hold only ternary weights, two bits each: transformers' and BitBLAS's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.quant.grid import CHANNEL, TENSOR, TernaryGrid
from lowbit.quant.pieces import pieces, reinterpret
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights


class BitNet(Format):
    """The rows are cut into four slabs, and each byte holds one weight of each."""

    name = "bitnet"
    multiples = (4, 1)

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, TernaryGrid) and scheme.weights.block == TENSOR

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {
            "weight": Spec(torch.uint8, (layer.rows // 4, layer.columns)),
            "weight_scale": Spec(layer.grid.scale_dtype, (1,)),
        }

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        slabs = weights.codes.view(torch.uint8).view(4, -1, layer.columns)
        packed = torch.full_like(slabs[0], 0b01010101)  # each field's offset of 1; a code of -1 wraps it to 0
        for rows in pieces(packed):
            for i, slab in enumerate(slabs):
                packed[rows].add_(slab[rows], alpha=4**i)
        return {"weight": packed, "weight_scale": _stored_scales(weights, layer)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        packed = tensors["weight"]
        slabs = packed.new_empty(4, *packed.shape)
        for rows in pieces(packed):
            for i, slab in enumerate(slabs):
                torch.sub(packed[rows] >> 2 * i & 3, 1, out=slab[rows])
        return ternary_weights(slabs.view(torch.int8).flatten(0, 1), tensors["weight_scale"], layer)


class BitBLAS(Format):
    """In each run of 16 columns, column i goes to byte i % 4, at bit 2 * (i // 4)."""

    name = "bitblas"
    multiples = (1, 16)

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, TernaryGrid) and scheme.weights.block == CHANNEL

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {
            "qweight": Spec(torch.int8, (layer.rows, layer.columns // 4)),
            "sw": Spec(layer.grid.scale_dtype, (layer.rows,)),
        }

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"qweight": interleave(weights.codes), "sw": _stored_scales(weights, layer)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        runs = reinterpret(tensors["qweight"], torch.int32)
        codes = runs.new_empty(layer.shape, dtype=torch.int8)
        for rows in pieces(codes):
            fields = torch.stack([runs[rows] >> shift & 0x03030303 for shift in (0, 2, 4, 6)], 2)
            torch.sub(reinterpret(fields, torch.int8), 2, out=codes[rows])
        return ternary_weights(codes, tensors["sw"], layer)


def interleave(codes: Tensor) -> Tensor:
    """int8 [N, K] -> BitBLAS's `qweight`. Each 16 columns are four int32 words, shifted and ORed into one."""
    packed = codes.new_empty((len(codes), codes.shape[1] // 16), dtype=torch.int32)
    for rows in pieces(codes):
        a, b, c, d = reinterpret(codes[rows] + 2, torch.int32).view(-1, packed.shape[1], 4).unbind(2)
        packed[rows] = a | b << 2 | c << 4 | d << 6
    return reinterpret(packed, torch.int8)


def ternary_weights(codes: Tensor, stored_scales: Tensor, layer: Layer) -> Weights:
    """`Weights` from unpacked codes. Refuses the fourth value that two bits can hold, and non-finite scales."""
    if codes.min() < -1 or codes.max() > 1:
        row, column = (codes.abs() > 1).nonzero()[0].tolist()
        raise InputError(
            f"{layer.name} holds the code {int(codes[row, column])} at row {row}, column {column}, which is no "
            f"ternary value. It is damaged, or not in the {layer.format} format. Fetch or export it again."
        )
    scales = stored_scales.float().reciprocal() if layer.grid.inverse_scales else stored_scales
    if not scales.isfinite().all():
        raise InputError(f"{layer.name} has a scale that makes its weights NaN or Inf. Fetch or export it again.")
    return Weights(codes, layer.grid, scales.view(layer.scale_shape))


def _stored_scales(weights: Weights, layer: Layer) -> Tensor:
    scales = weights.block_scales.reciprocal() if layer.grid.inverse_scales else weights.block_scales
    return scales.to(layer.grid.scale_dtype).flatten()
