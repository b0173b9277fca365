"""Round activations to int8 or FP8: each token to its own scale, or all to a fixed one."""

import ctypes

import torch
from torch import Tensor

from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import CUDA_TYPES, FP8_ARCH, architecture, launch, multiprocessors, pointer
from lowbit_kernels.layout import aligned
from lowbit_kernels.ops import define

_THREADS = 512
_RANGES = {torch.int8: (-128, 127), torch.float8_e4m3fn: (-448, 448)}


def rounding_twin(x: Tensor, dtype: torch.dtype, fixed_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Codes [M, K] and float32 scales [M], whose product is close to x. `fixed_scale` may have an entry a row."""
    low, high = _RANGES[dtype]
    x = x.float()
    if fixed_scale is None:
        largest = x.abs().amax(1).clamp(min=1e-5)
        top = torch.full_like(largest, high)  # with a plain number, torch would not divide exactly
        scales, factors = largest / top, top / largest
    else:
        scales = fixed_scale.float().reshape(-1).expand(len(x)).contiguous()
        factors = scales.reciprocal()
    codes = (x * factors[:, None]).clamp(low, high)
    return (codes if dtype.is_floating_point else codes.round()).to(dtype), scales


def rounding_kernel(source: torch.dtype, target: torch.dtype) -> Kernel:
    return Kernel("rounding.cuh", f"round_rows<{CUDA_TYPES[source]},{CUDA_TYPES[target]},{_THREADS}>")


def _cuda(x: Tensor, dtype: torch.dtype, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if len(x) == 0 or (dtype.is_floating_point and architecture(x.device) < FP8_ARCH):
        return rounding_twin(x, dtype, fixed_scale)
    rows = aligned(x)
    codes, scales = _meta(rows, dtype, fixed_scale)
    arguments = [*map(pointer, (rows, fixed_scale, codes, scales)), ctypes.c_int(rows.shape[1])]
    parts = max(1, min(-(-rows.shape[1] // (8 * _THREADS)), multiprocessors(x.device) // len(x)))
    launch(rounding_kernel(x.dtype, dtype), x.device, (len(x), parts), _THREADS, arguments)
    return codes[:, : x.shape[1]].contiguous(), scales


def _meta(x: Tensor, dtype: torch.dtype, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[0], dtype=torch.float32)


round_activations = define(
    "round_activations(Tensor x, ScalarType dtype, Tensor? fixed_scale) -> (Tensor, Tensor)",
    cuda=_cuda,
    twin=rounding_twin,
    meta=_meta,
)


def rescale(sums: Tensor, x_scales: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Turn the sums of an 8-bit product into the layer's output."""
    y = sums.float() * scales * x_scales[:, None]
    return (y if bias is None else y + bias).to(dtype)
