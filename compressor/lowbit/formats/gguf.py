"""Pack and unpack ggml's block types, such as Q4_K. A block holds the scales and codes of 32 or 256 weights."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.gguf import Blocks, block_of
from lowbit.checkpoint.header import Spec
from lowbit.formats import Format, gguf_codebooks
from lowbit.formats.microscaled import FP4_VALUES, from_exponents, nibbles, to_exponents
from lowbit.quant.ggml import GGML_GRIDS, IQ4_LEVELS, CodeBook, GGMLGrid
from lowbit.quant.grid import Block, Grid, MXFP4Grid
from lowbit.quant.pieces import empty, pieces, reinterpret
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights

_TINY_SCALE = 2.0**-60  # replaces a zero scale, so that the zero point, minimum / scale, is finite


@dataclass(frozen=True)
class BitPlane:
    """A field with `bits` bits of each code, from bit `first` up. In each `run` bytes, weight i is in byte i % run."""

    bits: int
    run: int
    first: int = 0

    def pack(self, codes: Tensor) -> Tensor:
        """uint8 [blocks, weights] -> [blocks, bytes]"""
        fields = (codes >> self.first & (1 << self.bits) - 1).view(len(codes), -1, 8 // self.bits, self.run)
        return (fields << self._shifts(codes)).sum(2, dtype=torch.uint8).flatten(1)

    def unpack(self, data: Tensor) -> Tensor:
        fields = torch.unflatten(data, 1, (-1, 1, self.run)) >> self._shifts(data) & (1 << self.bits) - 1
        return (fields << self.first).flatten(1)

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=like.device)[:, None]


@dataclass(frozen=True)
class ScaleField:
    """The field of a block that holds its scales and minima, each [blocks, groups]: w = scale * code - minimum."""

    nbytes: int
    pack: Callable[[Any, Tensor, Any], list[Tensor]]  # grid, scales, minima -> fields, each of its own type
    unpack: Callable[[Tensor], tuple[Tensor, Tensor | None]]


def _as_float16(data: Tensor) -> Tensor:
    return reinterpret(data.clone(), torch.float16)  # the copy is aligned


def _unpack_with_minimum(data: Tensor) -> tuple[Tensor, Tensor]:
    scales, added = _as_float16(data).float().split(1, 1)
    return scales, -added


def _pack_six_bits(grid: Any, scales: Tensor, minima: Tensor) -> list[Tensor]:
    """Q4_K's and Q5_K's 6-bit scales and minima. Groups 0-3 get a byte each; 4-7 a nibble and those bytes' top bits."""
    super_scales, integers = grid.split(torch.cat([scales, minima], 1))
    first, second = integers.to(torch.uint8).split(4, 2)
    nibble_pairs = second[:, 0] & 15 | second[:, 1] << 4
    return [super_scales.flatten(1).half(), (first | second >> 4 << 6).flatten(1), nibble_pairs]


def _unpack_six_bits(data: Tensor) -> tuple[Tensor, Tensor]:
    first, nibble_pairs = data[:, 4:12].unflatten(1, (2, 4)), data[:, 12:]
    second = torch.stack([nibble_pairs & 15, nibble_pairs >> 4], 1) | first >> 6 << 4
    scales, minima = (_as_float16(data[:, :4]).float()[..., None] * torch.cat([first & 63, second], 2)).unbind(1)
    return scales, minima


def _pack_bytes(grid: Any, scales: Tensor, _: None) -> list[Tensor]:
    super_scales, integers = grid.split(scales)
    return [integers.flatten(1).to(torch.int8), super_scales.flatten(1).half()]


def _pack_nibbles(grid: Any, scales: Tensor, minima: Tensor) -> list[Tensor]:
    """Q2_K's 4-bit scales, each in a byte under its group's minimum."""
    super_scales, integers = grid.split(torch.cat([scales, minima], 1))
    low, high = integers.to(torch.uint8).unbind(1)
    return [super_scales.flatten(1).half(), low | high << 4]


def _unpack_nibbles(data: Tensor) -> tuple[Tensor, Tensor]:
    super_scales, super_minima = _as_float16(data[:, :4]).float().split(1, 1)
    return super_scales * (data[:, 4:] & 15), super_minima * (data[:, 4:] >> 4)


def _signed_six_bits(groups: int, *fields: BitPlane | None) -> ScaleField:
    """Scales whose integers are stored plus 32, in two planes. None marks the place of the super-block's scale."""
    sizes = [groups * field.bits // 8 if field else 2 for field in fields]

    def pack(grid: Any, scales: Tensor, _: None) -> list[Tensor]:
        super_scales, integers = grid.split(scales)
        unsigned = (integers.flatten(1) + 32).to(torch.uint8)
        return [field.pack(unsigned) if field else super_scales.flatten(1).half() for field in fields]

    def unpack(data: Tensor) -> tuple[Tensor, None]:
        parts = dict(zip(fields, data.split(sizes, 1), strict=True))
        first, second = (field.unpack(parts[field]) for field in fields if field)
        return _as_float16(parts[None]) * ((first | second).float() - 32), None

    return ScaleField(sum(sizes), pack, unpack)


_HALF = ScaleField(2, lambda _, scales, __: [scales.half()], lambda data: (_as_float16(data), None))
_EXPONENT = ScaleField(1, lambda _, scales, __: [to_exponents(scales)], lambda data: (from_exponents(data), None))
_WITH_MINIMUM = ScaleField(4, lambda _, scales, minima: [scales.half(), (0 - minima).half()], _unpack_with_minimum)
_SIX_BITS = ScaleField(16, _pack_six_bits, _unpack_six_bits)
_NIBBLES = ScaleField(20, _pack_nibbles, _unpack_nibbles)
_Q3_K_SCALES = _signed_six_bits(16, BitPlane(4, 8), BitPlane(2, 4, first=4), None)
_IQ4_XS_SCALES = _signed_six_bits(8, None, BitPlane(2, 1, first=4), BitPlane(4, 1))
_BYTES = ScaleField(
    18, _pack_bytes, lambda data: (data[:, :16].view(torch.int8) * _as_float16(data[:, 16:]).float(), None)
)


@dataclass(frozen=True)
class Packing:
    """The byte layout of one block type."""

    fields: tuple[ScaleField | BitPlane, ...]  # in the order of their bytes
    bias: int = 0  # added to a signed code before it is stored
    levels: tuple[float, ...] = ()  # if given, a code is stored as its index among these
    start: int = 0  # the byte at which the fields start; what passes the block's end comes at its beginning


_PACKINGS = {
    "Q4_0": Packing((_HALF, BitPlane(4, 16)), bias=8),
    "Q4_1": Packing((_WITH_MINIMUM, BitPlane(4, 16))),
    "Q5_0": Packing((_HALF, BitPlane(1, 1, first=4), BitPlane(4, 16)), bias=16),
    "Q8_0": Packing((_HALF, BitPlane(8, 32))),
    "IQ4_NL": Packing((_HALF, BitPlane(4, 16)), levels=IQ4_LEVELS),
    "IQ4_XS": Packing((_IQ4_XS_SCALES, BitPlane(4, 16)), levels=IQ4_LEVELS),
    "Q2_K": Packing((BitPlane(2, 32), _NIBBLES), start=16),
    "Q3_K": Packing((BitPlane(1, 32, first=2), BitPlane(2, 32), _Q3_K_SCALES), bias=4),
    "Q4_K": Packing((_SIX_BITS, BitPlane(4, 32))),
    "Q5_K": Packing((_SIX_BITS, BitPlane(1, 32, first=4), BitPlane(4, 32))),
    "Q6_K": Packing((BitPlane(4, 64), BitPlane(2, 32, first=4), _BYTES), bias=32),
    "MXFP4": Packing((_EXPONENT, BitPlane(4, 16)), levels=FP4_VALUES),
    "TQ2_0": Packing((BitPlane(2, 32), _HALF), bias=1),
}


@dataclass(frozen=True)
class OtherType(Scheme):
    """One of llama.cpp's types that lowbit has no grid for. The `gguf` package decodes it."""

    type: str = ""

    def __str__(self) -> str:
        return self.type


def scheme_of(type: str) -> Scheme:
    if type.lower() in GGML_GRIDS:
        return Scheme(GGML_GRIDS[type.lower()].standard())
    return Scheme(MXFP4Grid(4, Block(1, 32))) if type == "MXFP4" else OtherType(type=type)


def type_of(scheme: Scheme) -> str:
    if isinstance(scheme, OtherType):
        return scheme.type
    assert scheme.weights is not None
    return scheme.weights.type.upper()


class GGUFBlocks(Format):
    name = "gguf"

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, GGMLGrid | MXFP4Grid) and scheme.is_weight_only and not scheme.sparse

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"blocks": Blocks.of(type_of(layer.scheme), layer.shape)}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        grid, block_size = layer.grid, block_of(type_of(layer.scheme))[0]
        blocks = empty(self.specs(layer)["blocks"].shape, torch.uint8, weights.codes.device)
        for rows in pieces(weights.codes):
            codes = weights.codes[rows].reshape(-1, block_size)
            scales = weights.block_scales[rows].float().reshape(len(codes), -1)
            minima = None if weights.zeros is None else weights.zeros[rows].reshape(scales.shape) * scales
            blocks[rows] = _pack(codes, scales, minima, grid).view(-1, blocks.shape[1])
        return {"blocks": blocks}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        blocks = tensors["blocks"]
        if isinstance(layer.scheme, OtherType):
            return Weights(Blocks.of(type_of(layer.scheme), layer.shape).decode(blocks).to(blocks.device))
        grid, nbytes = layer.grid, block_of(type_of(layer.scheme))[1]
        codes = empty(layer.shape, grid.code_dtype, blocks.device)
        scales = empty(layer.scale_shape, grid.scale_dtype, blocks.device)
        zeros = empty(layer.scale_shape, torch.float32, blocks.device) if grid.zero_points else None
        for rows in pieces(codes):
            block_codes, group_scales, minima = _unpack(blocks[rows].reshape(-1, nbytes), grid)
            if zeros is not None and minima is not None:
                group_scales = group_scales.where(group_scales != 0, _TINY_SCALE)
                zeros[rows] = (minima / group_scales + 0).view(-1, scales.shape[1])
            scales[rows] = group_scales.reshape(-1, scales.shape[1])
            codes[rows] = block_codes.view(-1, layer.columns)
        return Weights(codes, grid, scales, zeros)


def _pack(codes: Tensor, scales: Tensor, minima: Tensor | None, grid: Grid) -> Tensor:
    """Every tensor has a row for each block."""
    if isinstance(grid, CodeBook):
        return gguf_codebooks.pack(codes, scales, grid)
    packing, fields = _PACKINGS[grid.type.upper()], []
    unsigned = _unsigned(codes, packing)
    for field in packing.fields:
        fields += [field.pack(unsigned)] if isinstance(field, BitPlane) else field.pack(grid, scales, minima)
    blocks = torch.cat([reinterpret(field, torch.uint8) for field in fields], 1)
    return blocks.roll(packing.start, 1) if packing.start else blocks


def _unpack(blocks: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor | None]:
    """The blocks' codes, scales and minima."""
    if isinstance(grid, CodeBook):
        return *gguf_codebooks.unpack(blocks, grid), None
    packing, block_size = _PACKINGS[grid.type.upper()], block_of(grid.type.upper())[0]
    sizes = [block_size * field.bits // 8 if isinstance(field, BitPlane) else field.nbytes for field in packing.fields]
    blocks, unsigned = blocks.roll(-packing.start, 1) if packing.start else blocks, blocks.new_zeros(())
    for field, data in zip(packing.fields, blocks.split(sizes, 1), strict=True):
        if isinstance(field, BitPlane):
            unsigned = unsigned | field.unpack(data)
        else:
            scales, minima = field.unpack(data)
    return _signed(unsigned, packing, grid.code_dtype), scales, minima


def _unsigned(codes: Tensor, packing: Packing) -> Tensor:
    if packing.levels == FP4_VALUES:
        return nibbles(codes)
    if packing.levels:
        return torch.bucketize(codes, codes.new_tensor(packing.levels), out_int32=True).to(torch.uint8)
    return (codes + packing.bias).view(torch.uint8)


def _signed(unsigned: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    if packing.levels:
        return _table(packing.levels, dtype, unsigned.device).index_select(0, unsigned.flatten().int())
    return unsigned.view(torch.int8) - packing.bias


@functools.cache
def _table(levels: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept on the device, since a CUDA graph of a training step cannot hold a copy from the host."""
    return torch.tensor(levels, dtype=dtype, device=device)
