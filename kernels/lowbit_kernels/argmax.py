"""The greedy choice of a token (`cuda/argmax.cu`). For one row, torch's own takes several times as long."""

import ctypes

import torch
from torch import Tensor

from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import launch, pointer

_THREADS = 1024
KERNEL = Kernel("argmax.cu", f"argmax<{_THREADS}>")


def argmax(logits: Tensor) -> Tensor:
    """[batch, 1]: where each row of `logits` first has its largest value."""
    if not logits.is_cuda or logits.dtype.itemsize != 2:
        return logits.argmax(1, keepdim=True)
    logits, tokens = logits.contiguous(), logits.new_empty(len(logits), 1, dtype=torch.long)
    arguments = [pointer(logits), pointer(tokens), ctypes.c_int(logits.shape[1])]
    launch(KERNEL, logits.device, (len(logits), 1), _THREADS, arguments)
    return tokens
