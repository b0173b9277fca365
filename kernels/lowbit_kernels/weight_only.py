"""W4A16 and W8A16: integer or FP8 weights times 16-bit activations (`cuda/weight_only.cu`)."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from lowbit_kernels import tiling
from lowbit_kernels.codec import Codec, Operands
from lowbit_kernels.compiler import Kernel
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES, architecture, launch, pointer
from lowbit_kernels.layout import STEP_COLUMNS, TILE_ROWS, Layout, join_fields, pad, split_fields
from lowbit_kernels.ops import PackedLinear, define
from lowbit_kernels.product import product

# Where the tiled kernel cannot run, larger batches unpack the matrix once and call cuBLAS.
_LARGEST_UNTILED_BATCH = 128
_EXPAND_WARPS = 4
_SCALE_LIMIT = 2.0**52  # see BF16 in cuda/common.cuh

# Lane 4g + t holds rows g and g + 8 (rh), and columns 8t to 8t + 7 of each 32-column chunk (c). Those
# are two operands (j) of two registers a row (kh), and the two halves of a register (p) lie 16 bits
# apart, so that one mask extracts both.
_SIZES = {"rh": 2, "g": 8, "t": 4, "j": 2, "kh": 2, "p": 2}
_NIBBLES = Layout("tile rh g", "step v c t j kh p", "tile step v g t j kh p c rh", v=2, c=2, **_SIZES)
_BYTES = Layout("tile rh g", "step c t j kh p", "tile step c g t j kh p rh", c=4, **_SIZES)
_GROUPS = Layout("tile rh g", "group", "tile group g rh", **_SIZES)
_OFFSETS = {"INT4": 8, "INT8": 128}


class WeightOnlyLinear(PackedLinear):
    """A layer with weights (codes - zeros) * scales.

    `codes` is [N, K]: float8_e4m3fn, or int8 holding signed `bits`-bit values. Widths other than 4 and 8
    use the next wider kernel. `scales` and the int8 `zeros` are [N, groups].
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None

    def __init__(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, bias: Tensor | None = None, *, bits: int
    ) -> None:
        super().__init__(codes, bias)
        n, k = codes.shape
        if scales.ndim != 2 or len(scales) != n or k % scales.shape[1]:
            raise ValueError(f"scales {list(scales.shape)} do not divide weights {[n, k]} into groups")
        if zeros is not None and zeros.shape != scales.shape:
            raise ValueError(f"zero points {list(zeros.shape)} do not match scales {list(scales.shape)}")
        self.group = 0 if scales.shape[1] == 1 else k // scales.shape[1]
        if self.group % 8:
            raise UnsupportedError(f"the kernel needs a group size that is a multiple of 8, not {self.group}")
        if scales.is_cuda and scales.abs().max().float() >= _SCALE_LIMIT:
            raise UnsupportedError(f"the kernel needs scales below {_SCALE_LIMIT:.1e}")
        self.kind = "FP8" if codes.is_floating_point() else "INT4" if bits <= 4 else "INT8"
        offset = _OFFSETS.get(self.kind, 0)
        unsigned = codes.view(torch.uint8) + offset
        groups = -(-(k + -k % STEP_COLUMNS) // self.group) if self.group else 1
        self.hold(
            codes=join_fields(_NIBBLES.arrange(unsigned), 4) if self.kind == "INT4" else _BYTES.arrange(unsigned),
            # As bytes, so that casting the module to another dtype leaves them alone.
            scales=_GROUPS.arrange(pad(scales, 1, groups)).view(torch.uint8),
            zeros=None if zeros is None else _GROUPS.arrange(pad(zeros.view(torch.uint8) + offset, 1, groups)),
        )
        self.scale_dtype = scales.dtype

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scales = self.scales.view(self.scale_dtype)
        y: Tensor = _op(x, self.codes, scales, self.zeros, bias, self.kind, self.group, self.out_features)
        return y


@functools.cache
def codec(dtype: torch.dtype, kind: str, scale_dtype: torch.dtype, group: int, zeros: bool) -> Codec:
    name = f"WeightOnly<{CUDA_TYPES[dtype]},{kind},{CUDA_TYPES[scale_dtype]},{group},{int(zeros)}>"
    entries = 16 * (128 // math.gcd(group, 128))
    return Codec(
        "weight_only.cu",
        name,
        code_bytes=1024 if kind == "INT4" else 2048,
        scale_bytes=entries * scale_dtype.itemsize,
        extra_bytes=entries * zeros,
        tiles_well=group in (32, 64) or group % 128 == 0,
    )


def expand_kernel(weights: Codec) -> Kernel:
    return Kernel(weights.source, f"expand<{weights.name},{_EXPAND_WARPS}>")


def _cuda(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int, n: int
) -> Tensor:
    weights = codec(x.dtype, kind, scales.dtype, group, zeros is not None)
    if len(x) <= _LARGEST_UNTILED_BATCH or tiling.prefers_tiled(weights, len(x), architecture(x.device)):
        return product(weights, x, codes, n, scales=scales, extra=zeros, bias=bias)
    tiles, steps = codes.shape[:2]
    dense = x.new_empty(tiles * TILE_ROWS, steps * STEP_COLUMNS)
    operands = Operands(*map(pointer, (codes, scales, zeros, None, None, None, dense)), 0, *dense.shape)
    launch(expand_kernel(weights), x.device, (tiles, -(-steps // _EXPAND_WARPS)), 32 * _EXPAND_WARPS, [operands])
    return linear(x, dense[:n, : x.shape[1]], bias)


def _twin(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int, n: int
) -> Tensor:
    k = x.shape[1]
    groups = k // (group or k)
    unsigned = _NIBBLES.restore(split_fields(codes, 4)) if kind == "INT4" else _BYTES.restore(codes)
    values = (unsigned.view(torch.float8_e4m3fn) if kind == "FP8" else unsigned)[:n, :k].float()
    values = values.reshape(n, groups, -1)
    values -= _OFFSETS.get(kind, 0) if zeros is None else _GROUPS.restore(zeros)[:n, :groups, None]
    values *= _GROUPS.restore(scales)[:n, :groups, None]
    return linear(x.float(), values.view(n, k), None if bias is None else bias.float()).to(x.dtype)


_op = define(
    "weight_only(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, str kind, int group, int n)"
    " -> Tensor",
    cuda=_cuda,
    twin=_twin,
    meta=lambda x, *rest: x.new_empty(x.shape[0], rest[-1]),
)
