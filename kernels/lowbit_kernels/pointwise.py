"""The steps between two products, in one launch (`cuda/pointwise.cu`). Widths are multiples of 8."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import CUDA_TYPES, launch, pointer
from lowbit_kernels.ops import define
from lowbit_kernels.rounding import rounding_twin

ACTIVATIONS = ("silu", "relu2", "gelu_pytorch_tanh")
_GATE_THREADS = 256


class Norm(NamedTuple):
    """An RMS norm whose gain is `offset` + `weight`."""

    weight: Tensor
    eps: float
    offset: float = 0

    def twin(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        if self.offset:
            return (wide * (self.offset + self.weight.float())).to(x.dtype)
        return self.weight * wide.to(x.dtype)


class Normalised(NamedTuple):
    values: Tensor
    scales: Tensor | None  # float32, one for each row of 8-bit values
    residual: Tensor  # the sum that was normalised if there was a residual, and else the input


class RowOperands(ctypes.Structure):
    """`Rows` in `cuda/pointwise.cuh`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "residual", "branch_gain", "gain", "sum")),
        ("count", ctypes.c_int),
        *((name, ctypes.c_float) for name in ("eps", "offset")),
    )


def _norm_threads(width: int) -> int:
    """Few enough to start beside the product before it, and enough that each holds about two vectors."""
    return 256 if width <= 4096 else 512


def norm_kernel(
    dtype: torch.dtype, out: torch.dtype, width: int, gate: str | None, branch_norm: bool, residual: bool
) -> Kernel:
    threads = _norm_threads(width)
    sizes = f"{CUDA_TYPES[dtype]},{CUDA_TYPES[out]},{threads},{-(-width // (8 * threads))}"
    return Kernel("pointwise.cu", f"rms_norm<{sizes},Activation::{gate or 'none'},{int(branch_norm)},{int(residual)}>")


def gate_kernel(dtype: torch.dtype, activation: str) -> Kernel:
    return Kernel("pointwise.cu", f"gated<{CUDA_TYPES[dtype]},{_GATE_THREADS},Activation::{activation}>")


def rms_norm(
    x: Tensor,
    norm: Norm,
    *,
    gate: str | None = None,
    branch_gain: Tensor | None = None,
    residual: Tensor | None = None,
    codes: torch.dtype | None = None,
) -> Normalised:
    """The norm of each row of `x` [rows, width].

    Before it, in this order: `gate` activates a row's first half and multiplies the second by that, a norm like this
    one applies `branch_gain`, and `residual` is added. After it, each row is rounded to the 8-bit type `codes`.
    """
    if not x.is_cuda:
        return _norm_twin(x, norm, gate, branch_gain, residual, codes)
    x, shape = x.contiguous(), (len(x), len(norm.weight))
    residual, total = (None, x) if residual is None else (residual.contiguous(), x.new_empty(shape))
    y, scales = x.new_empty(shape, dtype=codes), x.new_empty(len(x), dtype=torch.float32) if codes else None
    tensors = x, residual, branch_gain, norm.weight, total
    kernel = norm_kernel(x.dtype, y.dtype, shape[1], gate, branch_gain is not None, residual is not None)
    operands = RowOperands(*map(pointer, tensors), shape[1] // 8, norm.eps, norm.offset)
    launch(kernel, x.device, (len(x), 1), _norm_threads(shape[1]), [operands, pointer(y), pointer(scales)])
    return Normalised(y, scales, total)


def _norm_twin(
    x: Tensor,
    norm: Norm,
    gate: str | None,
    branch_gain: Tensor | None,
    residual: Tensor | None,
    codes: torch.dtype | None,
) -> Normalised:
    y = _gate_twin(x, gate) if gate else x
    if branch_gain is not None:
        y = norm._replace(weight=branch_gain).twin(y)
    if residual is not None:
        x = y = y + residual
    y = norm.twin(y)
    return Normalised(*rounding_twin(y, codes), x) if codes else Normalised(y, None, x)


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


gated = define("gated(Tensor x, str activation) -> Tensor", cuda=_gate, twin=_gate_twin, meta=_gate_meta)


def _rounded_norm(
    x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, gate: str | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    codes, scales, total = rms_norm(x, Norm(gain, eps), gate=gate, residual=residual, codes=torch.int8)
    return codes, scales, x.new_empty(0) if residual is None else total


def _rounded_norm_meta(x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, gate: str | None) -> object:
    codes, scales = x.new_empty(x.shape[0], len(gain), dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)
    return codes, scales, x.new_empty(0 if residual is None else x.shape)


# `rms_norm` to int8, as an operator that torch.compile can trace. Without a residual, the sum is empty.
rounded_norm = define(
    "rounded_norm(Tensor x, Tensor gain, float eps, Tensor? residual, str? gate) -> (Tensor, Tensor, Tensor)",
    cuda=_rounded_norm,
    twin=_rounded_norm,
    meta=_rounded_norm_meta,
)
