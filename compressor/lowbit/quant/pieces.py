"""Work on a matrix a few rows at a time, with results that are the same on every device."""

from collections.abc import Iterator

import torch
from torch import Tensor

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size, for moving values without converting them
_PIECE = {"cpu": 1 << 18, "cuda": 1 << 24}  # elements: within a core's L2 cache, or enough to fill a GPU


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
    """Each row's bytes as another type. `Tensor.view` alone fails on the stride of a side of length 1."""
    return matrix.contiguous().view(-1).view(dtype).view(len(matrix), -1)


def all_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())  # the sum is quick, but can overflow


def portable_sum_(values: Tensor, dim: int | None = None) -> Tensor:
    """A float64 sum, of everything or of the last dimension, on which all devices agree. It overwrites `values`.

    Devices order a float32 sum differently, and float64 is slow. So halves are first added in a fixed order.
    """
    if values.shape[-1] % 8 == 0:
        for _ in range(3):
            values = Tensor.add_(*values.chunk(2, -1))
    return values.sum(dim, dtype=torch.float64)
