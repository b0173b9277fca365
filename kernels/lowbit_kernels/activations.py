"""Round activations as a format says, and expand them again for a 16-bit product (`cuda/activations.cu`).

The results are those of compressed-tensors, which computes in the activations' own type.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lowbit_kernels.compiler import Kernel
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES, launch, pointer
from lowbit_kernels.layout import aligned, pad
from lowbit_kernels.ops import HALF_TYPES, define

_THREADS = 256
_GROUPS = (0, 8, 16, 32, 64, 128, 256)  # a group's lanes lie within one warp
_SCALES = ("input", "fixed", "e4m3", "e8m0")
_TOPS = {"int8": 127.5, "fp8": 448.0, "fp4": 6.0}  # what a group's largest magnitude is mapped to
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class ActivationFormat:
    """Elements of one type, with a scale for each `group` of columns, or for each token if that is 0.

    | `scale` | Is                                                     | Used by                      |
    | "input" | found at run time, in the input's type                 | W4A8, and block FP8 with 128 |
    | "e4m3"  | found at run time, and divided by a given global scale | NVFP4, with 16               |
    | "e8m0"  | found at run time, as a power of two                   | MXFP4 and MXFP8, with 32     |
    | "fixed" | given                                                  | static FP8 and int8          |
    """

    element: Literal["int8", "fp8", "fp4"]
    group: int = 0
    scale: Literal["input", "fixed", "e4m3", "e8m0"] = "input"

    def __post_init__(self) -> None:
        if self.element not in _TOPS or self.scale not in _SCALES:
            raise ValueError(f"{self} needs an element among {[*_TOPS]}, and a scale among {[*_SCALES]}")
        if self.group not in _GROUPS:
            raise UnsupportedError(f"activations are rounded in groups of {[*_GROUPS[1:]]}, not of {self.group}")

    def check_scale(self, input_scale: Tensor | None, rows: int = 1) -> None:
        if self.scale not in ("fixed", "e4m3"):
            if input_scale is not None:
                raise ValueError(f"{self} takes no input scale")
        elif input_scale is None or input_scale.numel() not in (1, rows):
            raise ValueError(f"{self} needs one input scale")


def fake_quantize(x: Tensor, activations: ActivationFormat, input_scale: Tensor | None = None) -> Tensor:
    """`x` [..., K], rounded. `input_scale` is the fixed or global scale: one, or one for each token.

    bfloat16 and float16 run on the kernel if they are on a GPU. All else runs on the twin.
    """
    rows = x.reshape(-1, x.shape[-1])
    activations.check_scale(input_scale, len(rows))
    given = None if input_scale is None else input_scale.to(x.device, torch.float32).reshape(-1).contiguous()
    run = _op if x.dtype in HALF_TYPES else twin
    y: Tensor = run(rows, given, activations.element, activations.group, activations.scale)
    return y.view(x.shape)


def twin(x: Tensor, given: Tensor | None, element: str, group: int, scale: str) -> Tensor:
    groups = pad(x, 1, group or 1).unflatten(1, (-1, group or x.shape[1]))
    scales = _scales(
        groups.abs().amax(2, keepdim=True), None if given is None else given[:, None, None], element, scale
    )
    rounded = _nearest(groups / scales, element) * scales
    return rounded.flatten(1)[:, : x.shape[1]].to(x.dtype).contiguous()


def _scales(largest: Tensor, given: Tensor | None, element: str, scale: str) -> Tensor:
    """Where a scale would be zero, each format has a stand-in."""
    dtype, eps = largest.dtype, torch.finfo(largest.dtype).eps
    if scale == "e8m0":
        one = round(1 / eps)
        power = (largest.view(_INTEGERS[dtype.itemsize]) + one // 4 & -one).view(dtype)  # upwards from 1.75
        scales = (power.float() / (1 << int(math.log2(_TOPS[element])))).clamp(min=2.0**-127).to(dtype)
        return scales.masked_fill(scales == 0, 1)
    scales = largest / torch.full_like(largest, _TOPS[element])  # with a plain number, torch would not divide exactly
    if given is None:
        return scales.masked_fill(scales == 0, eps)
    if scale == "fixed":
        return given.to(dtype)
    scales = _nearest(scales * given, "fp8")
    return scales.masked_fill(scales == 0, 0.125) / given


def _nearest(values: Tensor, element: str) -> Tensor:
    """Ties go to the even neighbour."""
    if element == "int8":
        return values.clamp(-128, 127).round()
    if element == "fp8":
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).to(values.dtype)
    sizes = values.abs()
    spacing = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1, 2)).to(values.dtype)
    return (values.clamp(-6, 6) / spacing).round() * spacing


def kernel(dtype: torch.dtype, element: str, group: int, scale: str) -> Kernel:
    return Kernel("activations.cu", f"fake_quantize<{CUDA_TYPES[dtype]},{element},{group},Scale::{scale},{_THREADS}>")


def _cuda(x: Tensor, given: Tensor | None, element: str, group: int, scale: str) -> Tensor:
    if len(x) == 0:
        return x.clone()
    rows = aligned(x)
    y, count, given_stride = torch.empty_like(rows), rows.shape[1] // 8, given is not None and len(given) > 1
    arguments = [*map(pointer, (rows, given, y)), *map(ctypes.c_int, (count, given_stride))]
    launch(kernel(x.dtype, element, group, scale), x.device, (len(x), -(-count // _THREADS)), _THREADS, arguments)
    return y[:, : x.shape[1]].contiguous()


_op = define(
    "fake_quantize(Tensor x, Tensor? given, str element, int group, str scale) -> Tensor",
    cuda=_cuda,
    twin=twin,
    meta=lambda x, *_: x.new_empty(x.shape),
)
