"""Rounding with error feedback, the inner loop of GPTQ (`cuda/feedback.cu`)."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from lowbit_kernels.compiler import Kernel, known_architectures
from lowbit_kernels.launcher import OLDEST_ARCH, architecture, launch, pointer

_THREADS, _MOST_COLUMNS = 64, 128
KERNEL = Kernel("feedback.cu", f"round_in_turn<{_THREADS},{_MOST_COLUMNS}>")


def runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    return architecture(device) >= OLDEST_ARCH and architecture(device) in known_architectures()


def round_in_turn(values: Tensor, ranges: Tensor, factor: Tensor, table: Tensor | None = None) -> Tensor:
    """Round `values` [columns, N] to integer codes in place. After column i, take e_i factor[i] from the later ones.

    `ranges` [3, columns, N] has each value's step, and its least and greatest code. All are contiguous float32.
    Where codes are unevenly spaced, `table` has the nearest one in each interval of 0.5 from the least.
    Returns e, the rounding errors over `factor`'s diagonal.
    """
    if len(values) > _MOST_COLUMNS:
        raise ValueError(f"the kernel takes up to {_MOST_COLUMNS} columns, not {len(values)}")
    errors = torch.empty_like(values)
    arguments = [*map(pointer, (values, ranges, factor, errors, table)), *map(ctypes.c_int, values.shape)]
    launch(KERNEL, values.device, (-(-values.shape[1] // _THREADS), 1), _THREADS, arguments)
    return errors


def round_in_turn_twin(values: Tensor, ranges: Tensor, factor: Tensor, nearest: Callable[[Tensor], Tensor]) -> Tensor:
    """The same in torch, for any device and any rounding of the codes."""
    errors, diagonal = torch.empty_like(values), factor.diagonal()[:, None]
    shares = factor / diagonal
    for i, (value, error, share, step, least, most) in enumerate(zip(values, errors, shares, *ranges, strict=True)):
        codes = nearest((value / step).clamp_(least, most))
        torch.addcmul(value, codes, step, value=-1, out=error)
        values[i:].addr_(share[i:], error, alpha=-1)
    return errors.div_(diagonal)
