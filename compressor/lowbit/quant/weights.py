"""`Weights`, a quantized but unpacked matrix that methods make and formats store; lossless regridding; 2:4 masks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowbit.quant.grid import Block, Grid
from lowbit.quant.pieces import (
    INTEGERS,
    all_finite,
    copied_pieces,
    empty,
    has_fp8_nan,
    pieces,
    portable_sum_,
    reinterpret,
)

_GOLDEN = -0x61C8864680B583EB  # 2^64 over the golden ratio, as a signed number


@dataclass(frozen=True)
class Weights:
    """`codes` [N, K] on a grid, with `scales` and `zeros` for each block. With no grid, `codes` are the values.

    The matrix is zero outside `mask`. `input_scale` is the calibrated scale of the layer's activations.
    `global_scale` divides every weight. Scales that a file holds as bytes are float32 here.

    Several layers of one shape may be concatenated by rows. Each then has its own global scale.
    """

    codes: Tensor
    grid: Grid | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    mask: Tensor | None = None
    input_scale: Tensor | None = None
    global_scale: Tensor | None = None

    @property
    def block_scales(self) -> Tensor:
        """The scales, for callers that know the weights to be quantized."""
        assert self.scales is not None
        return self.scales

    @property
    def row_scales(self) -> Tensor:
        """The scales as [N, groups], with one for each group of each row."""
        assert self.grid is not None
        return self.grid.block.by_row(self.block_scales, self.codes.shape)

    def decoded_pieces(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
        """The dequantized matrix, a few rows at a time, in a buffer that the next piece overwrites."""
        if self.grid is None:
            yield from copied_pieces(self.codes, dtype)
            return
        scales = self.row_scales.to(dtype)[..., None]
        if self.global_scale is not None:
            by_layer = self.global_scale.to(dtype).view(-1, 1, 1, 1)
            scales = (scales.unflatten(0, (len(by_layer), -1)) / by_layer).flatten(0, 1)
        zeros = None if self.zeros is None else self.zeros.to(dtype)[..., None]
        for rows, values in copied_pieces(self.codes, dtype):
            groups = values.view(len(values), scales.shape[1], -1)
            self.grid.decode_(groups, scales[rows], None if zeros is None else zeros[rows])
            yield rows, values

    def is_finite(self) -> bool:
        if self.codes.dtype == torch.float8_e4m3fn and has_fp8_nan(self.codes):
            return False
        inverse = None if self.global_scale is None else self.global_scale.reciprocal()
        floats = (self.scales, self.input_scale, self.global_scale, inverse, self.codes if self.grid is None else None)
        zeros = self.zeros if self.grid and self.grid.real_zeros else None
        return all(part is None or all_finite(part) for part in (*floats, zeros))

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        matrix = empty(self.codes.shape, dtype, self.codes.device)
        for rows, values in self.decoded_pieces():
            matrix[rows] = values
        return matrix

    def error(self, source: Tensor) -> float:
        """|dequantized - source| / |source| in the Frobenius norm, to six digits on which all devices agree."""
        return self.errors(source, 1)[0]

    def errors(self, source: Tensor, layers: int) -> list[float]:
        norms = self._squared_norms(source, layers, torch.float32)
        in_range = (norms[:, 1:] > 1e-20) & (norms[:, 1:] < 1e30)
        if not in_range.all():  # squares left float32's range
            norms = norms.where(in_range, self._squared_norms(source, layers, torch.float64))
        return [float(f"{math.sqrt(lost / total if total else lost):.6g}") for lost, total in norms.tolist()]

    def _squared_norms(self, source: Tensor, layers: int, dtype: torch.dtype) -> Tensor:
        """[layers, 2]: the squared norms of the difference and of the source."""
        lost, total = [], []
        for (_, values), (_, exact) in zip(self.decoded_pieces(dtype), copied_pieces(source, dtype), strict=True):
            lost.append(portable_sum_(values.sub_(exact).mul_(values), 1))
            total.append(portable_sum_(exact.mul_(exact), 1))
        return torch.cat(lost + total).view(2, layers, -1).sum(2).t().cpu()

    def fingerprint(self) -> str:
        """A 64-bit checksum of all codes and scales and their positions, independent of the storage format."""
        return self.fingerprints(1)[0]

    def fingerprints(self, layers: int) -> list[str]:
        totals = self.codes.new_zeros(layers, dtype=torch.int64)
        for part in (self.codes, self.scales, self.zeros, self.input_scale, self.global_scale):
            if part is not None:
                numbers = part.float() if part.itemsize > 1 and part is not self.codes else part
                totals = totals * _GOLDEN + _checksums(numbers, layers)
        return [f"{total % 2**64:016x}" for total in totals.tolist()]


def _checksums(matrix: Tensor, layers: int) -> Tensor:
    """Wrapping integer sums, which give the same result in any order and on any device."""
    data = reinterpret(matrix, torch.uint8)
    if data.shape[1] % 8:
        data = torch.nn.functional.pad(data, (0, -data.shape[1] % 8))
    words = data.view(torch.int64)
    odd = (torch.arange(max(words.shape), device=words.device) * 2 + 1) * _GOLDEN
    sums = []
    for _, mixed in copied_pieces(words, torch.int64):
        mixed.mul_(odd[: words.shape[1]])
        sums.append(mixed.bitwise_xor_(mixed >> 32).sum(1))
    return (torch.cat(sums).view(layers, -1) * odd[: len(words) // layers]).sum(1)


def can_represent(new: Grid, old: Grid, shape: Sequence[int]) -> bool:
    """Whether `new` can represent every matrix on `old` exactly, provided that the scales keep their dtype."""
    if old.rotated:
        return new == old
    if new.type != old.type or new.positive_scales:  # nothing says that the old scales are positive
        return False
    needed = old.bits + (old.zero_points and not new.zero_points)  # a code less its zero point takes one more bit
    dims = zip((new.block.rows, new.block.columns), (old.block.rows, old.block.columns), shape, strict=True)
    return new.bits >= needed and all(_within(inner or n, outer or n, n) for inner, outer, n in dims)


def _within(inner: int, outer: int, length: int) -> bool:
    return outer >= length or outer % inner == 0


def regrid(weights: Weights, grid: Grid) -> Weights:
    """The same matrix on a grid that can represent it. The input scale of the old activations is dropped."""
    assert weights.grid is not None
    if grid.rotated:
        return weights
    codes, old, zeros = weights.codes, weights.grid.block, weights.zeros
    scales = _spread(weights.block_scales, old, grid.block, codes.shape).to(grid.scale_dtype)
    if zeros is not None and grid.zero_points:
        zeros = _spread(zeros, old, grid.block, codes.shape)
    elif zeros is not None:
        codes, zeros = codes - _spread(zeros, old, Block(1, 1), codes.shape), None
    elif grid.zero_points:
        zeros = torch.zeros_like(scales, dtype=torch.int8)
    return replace(weights, codes=codes, grid=grid, scales=scales, zeros=zeros, input_scale=None)


def _spread(values: Tensor, old: Block, new: Block, shape: Sequence[int]) -> Tensor:
    """Expand per-block values from `old` blocks to `new` ones. Each takes the value at its first element."""
    for dim, (inner, outer) in enumerate(((new.rows, old.rows), (new.columns, old.columns))):
        starts = torch.arange(0, shape[dim], inner or shape[dim], device=values.device)
        values = values.index_select(dim, starts // (outer or shape[dim]))
    return values


def keep_largest(scores: Tensor) -> Tensor:
    """The 2:4 mask that keeps the two highest scores of every four columns. Ties go to the earlier column."""
    mask = torch.empty_like(scores, dtype=torch.bool)
    for rows in pieces(scores):
        a, b, c, d = scores[rows].reshape(-1, 4).t().float().contiguous()
        ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
        wins = ((ab, ac, ad), (~ab, bc, bd), (~ac, ~bc, cd), (~ad, ~bd, ~cd))
        mask[rows] = torch.stack([x & y | z & (x | y) for x, y, z in wins], 1).view(-1, scores.shape[1])
    return mask


def kept_of_four(mask: Tensor) -> Tensor:
    """[N, K] -> [N, K/4]: how many of every four are set. The multiplication sums an int32's bytes in its top byte."""
    return reinterpret(mask, torch.int32) * 0x01010101 >> 24


def is_two_of_four(matrix: Tensor) -> bool:
    return all(kept_of_four(matrix[rows] != 0).max() <= 2 for rows in pieces(matrix))


def masked(matrix: Tensor, mask: Tensor) -> Tensor:
    """The matrix with exactly +0 outside the mask, in any dtype."""
    return (matrix.view(INTEGERS[matrix.itemsize]) * mask).view(matrix.dtype)
