"""Tensor helpers that work on a few rows at a time (a piece), and give the same results on every device."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lowbit.errors import InputError

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size, for moving values without converting them
_PIECE = {"cpu": 1 << 18, "cuda": 1 << 24}  # elements: within a core's L2 cache, or enough to fill a GPU


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor. numpy allocates it, since its huge pages cause far fewer page faults on Linux."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def in_float32(matrix: Tensor) -> Tensor:
    """The matrix in float32, with no copy if it has that type already."""
    return matrix if matrix.dtype == torch.float32 else empty(matrix.shape, torch.float32, matrix.device).copy_(matrix)


def pieces(matrix: Tensor) -> Iterator[slice]:
    """Slices of rows to process one at a time, so that temporaries stay small and in cache."""
    threads = 1 if matrix.is_cuda else torch.get_num_threads()
    step = max(1, _PIECE[matrix.device.type] * threads // max(1, matrix.shape[1]))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def copied_pieces(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
    """Each piece's rows, and a copy of them in one reused buffer, which stays in cache and so is twice as fast."""
    buffer = None
    is_slow_to_cast = matrix.dtype == torch.float8_e4m3fn and not matrix.is_cuda and not has_fp8_nan(matrix)
    for rows in pieces(matrix):
        piece = matrix[rows]
        if buffer is None or buffer.shape != piece.shape:
            buffer = torch.empty(piece.shape, dtype=dtype, device=piece.device)
        yield rows, buffer.copy_(_fp8_over_256(piece)).mul_(256) if is_slow_to_cast else buffer.copy_(piece)


def has_fp8_nan(codes: Tensor) -> bool:
    return bool(codes.view(torch.uint8).max() == 0xFF or codes.view(torch.int8).max() == 0x7F)


def _fp8_over_256(codes: Tensor) -> Tensor:
    """FP8 values / 256, exactly: the same bit fields in a float16, whose exponent bias is larger by 8."""
    return (codes.view(torch.int8).short() << 7).bitwise_and_(~0x4000).view(torch.float16)


def reinterpret(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's bytes as another type. `Tensor.view` alone fails on the stride of a dimension of length 1."""
    return matrix.contiguous().view(-1).view(dtype).view(len(matrix), -1)


def largest_magnitudes(joined: Tensor, parts: int) -> list[float]:
    """In each of the equal parts of a matrix. One that is not finite counts as 0, and is reported elsewhere."""
    rows = joined.reshape(parts, -1)
    return torch.maximum(rows.amax(1), -rows.amin(1)).nan_to_num(0, 0, 0).tolist()


def all_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # the sum is quick, but can overflow


def portable_sum_(values: Tensor, dim: int | None = None) -> Tensor:
    """A float64 sum, of everything or of one dimension, on which all devices agree. It overwrites `values`.

    Devices order a float32 sum differently, and float64 is slow. So halves are first added in a fixed order.
    """
    halved = -1 if dim is None else dim
    if values.shape[halved] % 8 == 0:
        for _ in range(3):
            values = Tensor.add_(*values.chunk(2, halved))
    return values.sum(dim, dtype=torch.float64)


def require_finite(name: str, tensor: Tensor) -> None:
    if not all_finite(tensor):
        kind = "NaN" if tensor.isnan().any() else "Inf"
        raise InputError(f"{name} holds {kind}, so the model is damaged. Fetch or export it again.")
