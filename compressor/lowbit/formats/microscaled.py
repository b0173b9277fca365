"""FP4 and FP8 in small groups, each with a byte for its scale: NVFP4, MXFP4 and MXFP8."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats import Format
from lowbit.quant.grid import MXFP4Grid, MXFP8Grid, NVFP4Grid
from lowbit.quant.pieces import empty, pieces, reinterpret
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)  # by E2M1 code
_GLOBAL_SCALE = Spec(torch.float32, (1,))


class NVFP4(Format):
    name, row_by_row = "nvfp4-pack-quantized", True

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, NVFP4Grid)

    def specs(self, layer: Layer) -> dict[str, Spec]:
        specs = {
            "weight_packed": Spec(torch.uint8, (layer.rows, layer.columns // 2)),
            "weight_scale": Spec(torch.float8_e4m3fn, layer.scale_shape),
            "weight_global_scale": _GLOBAL_SCALE,
        }
        return specs | {"input_global_scale": _GLOBAL_SCALE} if layer.scheme.activations else specs

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": pack_fp4(weights.codes),
            "weight_scale": weights.block_scales.to(torch.float8_e4m3fn),
            "weight_global_scale": weights.global_scale,
            "input_global_scale": weights.input_scale,
        }
        return {suffix: tensor for suffix, tensor in tensors.items() if tensor is not None}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return Weights(
            unpack_fp4(tensors["weight_packed"]),
            layer.grid,
            tensors["weight_scale"].float(),
            input_scale=tensors.get("input_global_scale"),
            global_scale=tensors["weight_global_scale"],
        )


class MXFP4(Format):
    name, row_by_row = "mxfp4-pack-quantized", True

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, MXFP4Grid)

    def specs(self, layer: Layer) -> dict[str, Spec]:
        packed = Spec(torch.uint8, (layer.rows, layer.columns // 2))
        return {"weight_packed": packed, "weight_scale": Spec(torch.uint8, layer.scale_shape)}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"weight_packed": pack_fp4(weights.codes), "weight_scale": to_exponents(weights.block_scales)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return Weights(unpack_fp4(tensors["weight_packed"]), layer.grid, from_exponents(tensors["weight_scale"]))


class MXFP4Blocks(Format):
    """gpt-oss's own layout. A layer is one expert's slice of a stack, and so has a first dimension of 1."""

    name, row_by_row = "mxfp4", True

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, MXFP4Grid) and scheme.is_weight_only

    def specs(self, layer: Layer) -> dict[str, Spec]:
        groups = (1, *layer.scale_shape)
        return {"blocks": Spec(torch.uint8, (*groups, 16)), "scales": Spec(torch.uint8, groups)}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        blocks = pack_fp4(weights.codes).view(1, layer.rows, -1, 16)
        return {"blocks": blocks, "scales": to_exponents(weights.block_scales)[None]}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        codes = unpack_fp4(tensors["blocks"].view(layer.rows, -1))
        return Weights(codes, layer.grid, from_exponents(tensors["scales"][0]))


class MXFP8(Format):
    name, row_by_row = "mxfp8-quantized", True

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, MXFP8Grid)

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"weight": Spec(torch.float8_e4m3fn, layer.shape), "weight_scale": Spec(torch.uint8, layer.scale_shape)}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"weight": weights.codes, "weight_scale": to_exponents(weights.block_scales)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return Weights(tensors["weight"], layer.grid, from_exponents(tensors["weight_scale"]))


def to_exponents(scales: Tensor) -> Tensor:
    """Powers of two in float32 -> E8M0, which is their exponent field."""
    return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def from_exponents(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def nibbles(codes: Tensor) -> Tensor:
    """FP4 values in bfloat16 -> E2M1 codes, one to a byte: the sign in bit 3, the magnitude's index in bits 0 to 2."""
    bits = codes.view(torch.int16)
    magnitudes = bits >> 6 & 0x1FF  # the exponent and one bit of mantissa: 0.5 is 252, and 1 is 254
    indexes = torch.maximum(magnitudes - 252, magnitudes.clamp(max=1))
    return (indexes | bits >> 12 & 8).to(torch.uint8)


def pack_fp4(codes: Tensor) -> Tensor:
    """[N, K] -> uint8 [N, K / 2], with the even column in the low nibble."""
    packed = codes.new_empty((len(codes), codes.shape[1] // 2), dtype=torch.uint8)
    for rows in pieces(codes):
        pairs = reinterpret(nibbles(codes[rows]), torch.int16)
        packed[rows] = pairs | pairs >> 4
    return packed


def unpack_fp4(packed: Tensor) -> Tensor:
    pairs, table = empty(packed.shape, torch.int32, packed.device), _value_pairs().to(packed.device)
    for rows in pieces(packed):
        torch.index_select(table, 0, packed[rows].flatten().int(), out=pairs[rows].view(-1))
    return reinterpret(pairs, torch.bfloat16)


@functools.cache
def _value_pairs() -> Tensor:
    """A table from each byte to its two bfloat16 values, joined in an int32. Minus zero becomes zero."""
    values = torch.tensor(FP4_VALUES, dtype=torch.bfloat16)
    return torch.cartesian_prod(values, values).flip(1).contiguous().view(torch.int32).flatten()
