"""compressed-tensors' `pack-quantized`: each row is a little-endian stream of 2- to 8-bit integers, in int32 words."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.checkpoint.header import Spec
from lowbit.formats import Format
from lowbit.formats.ternary import ternary_weights
from lowbit.quant.grid import IntGrid
from lowbit.quant.pieces import pieces, reinterpret
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights


class PackQuantized(Format):
    name, row_by_row = "pack-quantized", True

    def holds(self, scheme: Scheme) -> bool:
        if scheme.weights is None or scheme.weights.block.rows != 1:
            return False
        if scheme.is_ternary:
            return not scheme.is_static
        return isinstance(scheme.weights, IntGrid) and (scheme.is_weight_only or scheme.weights.bits < 8)

    def specs(self, layer: Layer) -> dict[str, Spec]:
        grid = layer.grid
        specs = {
            "weight_packed": Spec(torch.int32, (layer.rows, words_for(layer.columns, grid.bits))),
            "weight_scale": Spec(grid.scale_dtype, layer.scale_shape),
            "weight_shape": Spec(torch.int64, (2,)),
        }
        if grid.zero_points:
            specs["weight_zero_point"] = Spec(torch.int32, (words_for(layer.rows, grid.bits), layer.scale_shape[1]))
        return specs

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": pack_rows(weights.codes, layer.grid.bits),
            "weight_scale": weights.block_scales,
            "weight_shape": torch.tensor(layer.shape),
        }
        if weights.zeros is not None:  # packed down the columns
            tensors["weight_zero_point"] = pack_rows(weights.zeros.t(), layer.grid.bits).t()
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        grid, scales, zeros = layer.grid, tensors["weight_scale"], None
        codes = unpack_rows(tensors["weight_packed"], grid.bits, layer.columns)
        if layer.scheme.is_ternary:
            return ternary_weights(codes, scales, layer)
        if grid.zero_points:
            zeros = unpack_rows(tensors["weight_zero_point"].t(), grid.bits, layer.rows).t().contiguous()
        return Weights(codes, grid, scales, zeros)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def pack_rows(codes: Tensor, bits: int) -> Tensor:
    """int8 [N, K] -> int32 [N, ceil(K * bits / 32)]. Each code is stored plus 2^(bits - 1); the tail is zero."""
    count = codes.shape[1]
    packed = codes.new_empty((len(codes), 4 * words_for(count, bits)), dtype=torch.uint8)
    for rows in pieces(packed):
        fields = reinterpret(codes[rows], torch.uint8) + (1 << bits - 1)
        if count % 32:
            fields = pad(fields, (0, -count % 32))
        packed[rows] = _pack_fields(fields, bits)[:, : packed.shape[1]]
    return packed.view(torch.int32)


def unpack_rows(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as int8."""
    codes = packed.new_empty((len(packed), count), dtype=torch.uint8)
    stream = reinterpret(packed, torch.uint8)
    for rows in pieces(stream):
        torch.sub(_unpack_fields(stream[rows], bits)[:, :count], 1 << bits - 1, out=codes[rows])
    return codes.view(torch.int8)


def _pack_fields(fields: Tensor, bits: int) -> Tensor:
    """One field to a byte -> the packed bytes. Viewing bytes as wider integers avoids strided access."""
    if bits == 8:
        return fields
    if bits in (2, 4):
        pairs = fields.view(torch.int16)
        return _pack_fields((pairs | pairs >> 8 - bits).to(torch.uint8), 2 * bits)
    eights = fields.view(torch.int64)
    joined = eights & 0xFF
    for i in range(1, 8):
        joined |= (eights >> 8 * i & 0xFF) << bits * i
    return joined.view(torch.uint8).view(len(joined), -1, 8)[..., :bits].flatten(1)


def _unpack_fields(stream: Tensor, bits: int) -> Tensor:
    """The packed bytes -> one field to a byte."""
    if bits == 8:
        return stream
    mask = (1 << bits) - 1
    if bits in (2, 4):
        wide = _unpack_fields(stream, 2 * bits).to(torch.int16)
        return ((wide | wide << 8 - bits) & mask * 0x0101).view(torch.uint8)
    runs = pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))  # eight fields each
    joined = reinterpret(pad(runs, (0, 8 - bits)).flatten(1), torch.int64)
    eights = joined & mask
    for i in range(1, 8):
        eights |= (joined >> bits * i & mask) << 8 * i
    return eights.view(torch.uint8)
