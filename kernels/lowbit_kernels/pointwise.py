"""RMS norm and gated activation, one launch each (`cuda/pointwise.cu`). Widths are multiples of 8."""

import ctypes

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import CUDA_TYPES, launch, pointer
from lowbit_kernels.ops import define

ACTIVATIONS = ("silu", "relu2", "gelu_pytorch_tanh")
_NORM_THREADS, _GATE_THREADS = 512, 256


def norm_kernel(dtype: torch.dtype, width: int) -> Kernel:
    return Kernel("pointwise.cu", f"rms_norm<{CUDA_TYPES[dtype]},{_NORM_THREADS},{-(-width // (8 * _NORM_THREADS))}>")


def gate_kernel(dtype: torch.dtype, activation: str) -> Kernel:
    return Kernel("pointwise.cu", f"gated<{CUDA_TYPES[dtype]},{_GATE_THREADS},Activation::{activation}>")


def norm_twin(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    y = torch.empty_like(x)
    arguments = [*map(pointer, (x, weight, y)), ctypes.c_int(width // 8), ctypes.c_float(eps)]
    launch(norm_kernel(x.dtype, width), x.device, (x.numel() // width, 1), _NORM_THREADS, arguments)
    return y


def _gate_twin(x: Tensor, activation: str) -> Tensor:
    gate, up = x.chunk(2, -1)
    if activation == "relu2":
        return gate.relu().square() * up
    return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")) * up


def _gate_meta(x: Tensor, activation: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


def _gate(x: Tensor, activation: str) -> Tensor:
    x, y, count = x.contiguous(), _gate_meta(x, activation), x.shape[-1] // 16
    grid = x.numel() // x.shape[-1], -(-count // _GATE_THREADS)
    launch(
        gate_kernel(x.dtype, activation), x.device, grid, _GATE_THREADS, [pointer(x), pointer(y), ctypes.c_int(count)]
    )
    return y


rms_norm = define(
    "rms_norm(Tensor x, Tensor weight, float eps) -> Tensor",
    cuda=_norm,
    twin=norm_twin,
    meta=lambda x, weight, eps: torch.empty_like(x),
)
gated = define("gated(Tensor x, str activation) -> Tensor", cuda=_gate, twin=_gate_twin, meta=_gate_meta)
