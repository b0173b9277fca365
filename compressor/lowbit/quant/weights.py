"""The value in which methods and formats meet: a compressed matrix, not yet packed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_PIECE = {"cpu": 1 << 18, "cuda": 1 << 24}  # elements: within a core's L2 cache, or enough to fill a GPU
_GOLDEN = -0x61C8864680B583EB  # 2^64 over the golden ratio, as a signed number


def pieces(matrix: Tensor) -> Iterator[slice]:
    """Runs of rows to work on one at a time, so that temporaries stay small and in cache."""
    threads = 1 if matrix.is_cuda else torch.get_num_threads()
    step = max(1, _PIECE[matrix.device.type] * threads // max(1, matrix.shape[1]))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def copied_pieces(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
    """A copy of each piece in one reused buffer, which is twice as fast as a new one since it stays in cache."""
    buffer = None
    for rows in pieces(matrix):
        piece = matrix[rows]
        if buffer is None or buffer.shape != piece.shape:
            buffer = torch.empty(piece.shape, dtype=dtype, device=piece.device)
        yield rows, buffer.copy_(piece)


def reinterpret(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's bytes as another type. `Tensor.view` alone trips on the stride of a side of length 1."""
    return matrix.contiguous().view(-1).view(dtype).view(len(matrix), -1)


@dataclass(frozen=True)
class Weights:
    """The matrix (codes - zeros) * scales.

    `codes` is [N, K]. `scales` is [N, groups], or [1, 1] for the whole matrix. `zeros` is like `scales`.
    Codes are zero outside `mask`. `input_scale` is the fixed scale of 8-bit activations.
    """

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    mask: Tensor | None = None
    input_scale: Tensor | None = None

    @property
    def factors(self) -> Tensor:
        """The scales, for callers that know the weights to be quantized."""
        assert self.scales is not None
        return self.scales

    def decoded_pieces(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
        """The matrix, a run of rows at a time, in a buffer that the next run overwrites."""
        if self.scales is None:
            yield from copied_pieces(self.codes, dtype)
            return
        scales = self.scales.to(dtype).expand(len(self.codes), -1)[..., None]
        zeros = None if self.zeros is None else self.zeros.to(dtype)[..., None]
        for rows, values in copied_pieces(self.codes, dtype):
            groups = values.view(values.shape[0], scales.shape[1], -1)
            if zeros is not None:
                groups.sub_(zeros[rows])
            groups.mul_(scales[rows])
            yield rows, values

    def is_finite(self) -> bool:
        if self.codes.dtype == torch.float8_e4m3fn and (self.codes.view(torch.uint8) | 0x80).max() == 0xFF:
            return False
        floats = (self.scales, self.input_scale, self.codes if self.codes.itemsize > 1 else None)
        return all(part is None or all_finite(part) for part in floats)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        matrix = torch.empty_like(self.codes, dtype=dtype)
        for rows, values in self.decoded_pieces():
            matrix[rows] = values
        return matrix

    def error(self, source: Tensor) -> float:
        """|these - source| / |source| in the Frobenius norm, to six digits on which all devices agree."""
        lost, total = self._squared_norms(source, torch.float32)
        if not 1e-20 < total < 1e30:  # squares left float32's range
            lost, total = self._squared_norms(source, torch.float64)
        return float(f"{math.sqrt(lost / total if total else lost):.6g}")

    def _squared_norms(self, source: Tensor, dtype: torch.dtype) -> tuple[float, float]:
        lost, total = [], []
        for (_, values), (_, exact) in zip(self.decoded_pieces(dtype), copied_pieces(source, dtype), strict=True):
            lost.append(portable_sum_(values.sub_(exact).mul_(values)))
            total.append(portable_sum_(exact.mul_(exact)))
        return float(torch.stack(lost).sum()), float(torch.stack(total).sum())

    def fingerprint(self) -> str:
        """A 64-bit checksum of every number and its place, whatever format they are packed in."""
        total = 0
        for part in (self.codes, self.scales, self.zeros, self.input_scale):
            if part is not None:
                numbers = part.float() if part.itemsize > 1 and part is not self.codes else part
                total = (total * _GOLDEN + _checksum(numbers)) % 2**64
        return f"{total:016x}"


def all_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # the sum is quick, but can overflow


def portable_sum_(matrix: Tensor) -> Tensor:
    return folded_(matrix).sum(dtype=torch.float64)


def folded_(values: Tensor) -> Tensor:
    """Devices order a float32 sum differently, and float64 is slow. So first fold the rows, in a fixed order."""
    if values.shape[-1] % 8 == 0:
        for _ in range(3):
            values = Tensor.add_(*values.chunk(2, -1))
    return values


def _checksum(matrix: Tensor) -> int:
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
    return int((torch.cat(sums) * odd[: len(words)]).sum())
