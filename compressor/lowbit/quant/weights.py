"""The value in which methods and formats meet: a compressed matrix, not yet packed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.quant.grid import Grid
from lowbit.quant.pieces import all_finite, copied_pieces, empty, has_fp8_nan, portable_sum_, reinterpret

_GOLDEN = -0x61C8864680B583EB  # 2^64 over the golden ratio, as a signed number


@dataclass(frozen=True)
class Weights:
    """`codes` [N, K] on a grid, with `scales` and `zeros` for each of its blocks. With no grid, they are the values.

    The matrix is zero outside `mask`. `input_scale` is the calibrated scale of the layer's activations.
    `global_scale` divides every weight. Scales that a file holds as bytes are float32 here.

    It may be several layers of one shape, joined by rows. Each then has its own global scale.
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
        """[N, groups]: the scales of each row's equal runs of weights."""
        assert self.grid is not None
        return self.grid.block.by_row(self.block_scales, self.codes.shape)

    def decoded_pieces(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
        """The matrix, a run of rows at a time, in a buffer that the next run overwrites."""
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
        """|these - source| / |source| in the Frobenius norm, to six digits on which all devices agree."""
        return self.errors(source, 1)[0]

    def errors(self, source: Tensor, layers: int) -> list[float]:
        norms = self._squared_norms(source, layers, torch.float32)
        in_range = (norms[:, 1:] > 1e-20) & (norms[:, 1:] < 1e30)
        if not in_range.all():  # squares left float32's range
            norms = norms.where(in_range, self._squared_norms(source, layers, torch.float64))
        return [float(f"{math.sqrt(lost / total if total else lost):.6g}") for lost, total in norms.tolist()]

    def _squared_norms(self, source: Tensor, layers: int, dtype: torch.dtype) -> Tensor:
        """[layers, 2]: of the difference, and of the source."""
        lost, total = [], []
        for (_, values), (_, exact) in zip(self.decoded_pieces(dtype), copied_pieces(source, dtype), strict=True):
            lost.append(portable_sum_(values.sub_(exact).mul_(values), 1))
            total.append(portable_sum_(exact.mul_(exact), 1))
        return torch.cat(lost + total).view(2, layers, -1).sum(2).t().cpu()

    def fingerprint(self) -> str:
        """A 64-bit checksum of every number and its place, whatever format they are packed in."""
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
