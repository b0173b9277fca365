"""Integer or FP8 weights times 16-bit activations (`cuda/weight_only.cu`)."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from lowbit_kernels.activations import ActivationFormat
from lowbit_kernels.codec import Codec, Packed
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES
from lowbit_kernels.layout import STEP_COLUMNS, Layout, join_fields, pad, split_fields
from lowbit_kernels.ops import define
from lowbit_kernels.unpacking import NIBBLES, SIZES, UnpackingLinear, unpacking_product

_SCALE_LIMIT = 2.0**52  # see BF16 in cuda/common.cuh
_BITS = {"INT2": 2, "INT3": 3, "INT4": 4, "INT8": 8, "FP8": 8}

# The factors are those of NIBBLES. 2-bit codes fold its two vectors into one, and 3-bit ones add their third bits.
_BYTES = Layout("tile rh g", "step c t j kh p", "tile step c g t j kh p rh", c=4, **SIZES)
_CRUMBS = Layout("tile rh g", "step v c t j kh p", "tile step g t j kh p c rh v", v=2, c=2, **SIZES)
_THIRD_BITS = Layout("tile rh g", "step v c t j kh p", "tile step g t j p c rh kh v", v=2, c=2, **SIZES)
_GROUPS = Layout("tile rh g", "group", "tile group g rh", **SIZES)
_FIELDS = {2: _CRUMBS, 4: NIBBLES}


class WeightOnlyLinear(UnpackingLinear):
    """A layer with weights (codes - zeros) * scales, or codes * scales + offsets.

    `codes` is [N, K]: float8_e4m3fn, or int8 holding signed `bits`-bit values. Widths of 5 to 7 bits use the 8-bit
    kernel. `scales` and the int8 `zeros` are [N, groups], or have an entry for each `block` of rows x columns, of
    which the last may be ragged. `offsets` have the scales' shape and type, and go with unsigned codes in uint8.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    offsets: Tensor | None

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        bits: int,
        offsets: Tensor | None = None,
        block: tuple[int, int] | None = None,
        activations: ActivationFormat | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__(codes, bias, activations, input_scale)
        n, k = codes.shape
        height, width = _checked_block(n, k, scales, block)
        if zeros is not None and zeros.shape != scales.shape:
            raise ValueError(f"zero points {list(zeros.shape)} do not match scales {list(scales.shape)}")
        if offsets is not None and (
            zeros is not None or (offsets.shape, offsets.dtype) != (scales.shape, scales.dtype)
        ):
            raise ValueError("offsets need the shape and type of the scales, and no zero points")
        self.group = 0 if scales.shape[1] == 1 else width
        if self.group % 8:
            raise UnsupportedError(f"the kernel needs a group size that is a multiple of 8, not {self.group}")
        if scales.dtype in (torch.float8_e8m0fnu, torch.float8_e4m3fn):
            scales = scales.bfloat16()  # which holds them exactly
        if not scales.is_floating_point():
            raise ValueError(f"the scales are {scales.dtype}; view exponents as torch.float8_e8m0fnu")
        if scales.is_cuda and scales.abs().max().float() >= _SCALE_LIMIT:
            raise UnsupportedError(f"the kernel needs scales below {_SCALE_LIMIT:.1e}")
        self.kind = "FP8" if codes.is_floating_point() else "INT8" if bits > 4 else f"INT{max(bits, 2)}"
        middle = _middle(self.kind) if offsets is None else 0
        groups = -(-(k + -k % STEP_COLUMNS) // self.group) if self.group else 1

        def by_tile(entries: Tensor) -> Tensor:
            return _GROUPS.arrange(pad(entries.repeat_interleave(height, 0)[:n], 1, groups))

        self.hold(
            codes=_pack(codes.view(torch.uint8) + middle, _BITS[self.kind]),
            scales=by_tile(scales).view(torch.uint8),  # as bytes, so that casting the module leaves them alone
            zeros=None if zeros is None else by_tile(zeros.view(torch.uint8) + middle),
            offsets=None if offsets is None else by_tile(offsets).view(torch.uint8),
        )
        self.scale_dtype = scales.dtype

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scales = self.scales.view(self.scale_dtype)
        extra = self.zeros if self.offsets is None else self.offsets.view(self.scale_dtype)
        y: Tensor = _op(self.rounded(x), self.codes, scales, extra, bias, self.kind, self.group, self.out_features)
        return y

    def packed(self, dtype: torch.dtype) -> Packed:
        chosen = codec(dtype, self.kind, self.scale_dtype, self.group, self.zeros is not None, self.offsets is not None)
        return Packed(chosen, self.codes, self.scales, self.zeros if self.offsets is None else self.offsets)


def _checked_block(n: int, k: int, scales: Tensor, block: tuple[int, int] | None) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    if block is None:
        if scales.ndim != 2 or len(scales) != n or k % scales.shape[1]:
            raise ValueError(f"scales {list(scales.shape)} do not divide weights {[n, k]} into groups")
        return 1, k // scales.shape[1]
    if min(block) < 1 or scales.shape != (-(-n // block[0]), -(-k // block[1])):
        raise ValueError(f"scales {list(scales.shape)} do not cover weights {[n, k]} in blocks of {list(block)}")
    return block


def _middle(kind: str) -> int:
    """What is added to a code, so that it has no sign."""
    return 0 if kind == "FP8" else 1 << _BITS[kind] - 1


def _pack(unsigned: Tensor, bits: int) -> Tensor:
    if bits == 3:
        return torch.cat([_pack(unsigned, 2), join_fields(_THIRD_BITS.arrange(unsigned >> 2), 1)], 2)
    return _BYTES.arrange(unsigned) if bits == 8 else join_fields(_FIELDS[bits].arrange(unsigned), bits)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 3:
        low, high = packed.split([512, 256], 2)
        return _unpack(low, 2) | _THIRD_BITS.restore(split_fields(high, 1)) << 2
    return _BYTES.restore(packed) if bits == 8 else _FIELDS[bits].restore(split_fields(packed, bits))


@functools.cache
def codec(
    dtype: torch.dtype, kind: str, scale_dtype: torch.dtype, group: int, zeros: bool, offsets: bool = False
) -> Codec:
    name = f"WeightOnly<{CUDA_TYPES[dtype]},{kind},{CUDA_TYPES[scale_dtype]},{group},{int(zeros)},{int(offsets)}>"
    entries = 16 * (128 // math.gcd(group, 128))
    return Codec(
        "weight_only.cu",
        name,
        code_bytes=256 * _BITS[kind],
        scale_bytes=entries * scale_dtype.itemsize,
        extra_bytes=entries * (scale_dtype.itemsize if offsets else zeros),
        tiles_well=group in (32, 64) or group % 128 == 0,
    )


def _cuda(
    x: Tensor, codes: Tensor, scales: Tensor, extra: Tensor | None, bias: Tensor | None, kind: str, group: int, n: int
) -> Tensor:
    """`extra` holds zero points as bytes, or offsets in the scales' type."""
    held = None if extra is None else extra.dtype
    weights = codec(x.dtype, kind, scales.dtype, group, held == torch.uint8, held == scales.dtype)
    return unpacking_product(weights, x, codes, n, scales, extra, bias)


def _twin(
    x: Tensor, codes: Tensor, scales: Tensor, extra: Tensor | None, bias: Tensor | None, kind: str, group: int, n: int
) -> Tensor:
    k = x.shape[1]
    groups, unsigned = -(-k // (group or k)), _unpack(codes, _BITS[kind])
    values = (unsigned.view(torch.float8_e4m3fn) if kind == "FP8" else unsigned)[:n, :k].float()
    values = pad(values, 1, group or k).reshape(n, groups, -1)

    def by_group(entries: Tensor) -> Tensor:
        return _GROUPS.restore(entries)[:n, :groups, None]

    if extra is not None and extra.is_floating_point():
        values.mul_(by_group(scales)).add_(by_group(extra))
    else:
        values.sub_(_middle(kind) if extra is None else by_group(extra)).mul_(by_group(scales))
    return linear(x.float(), values.view(n, -1)[:, :k], None if bias is None else bias.float()).to(x.dtype)


_op = define(
    "weight_only(Tensor x, Tensor codes, Tensor scales, Tensor? extra, Tensor? bias, str kind, int group, int n)"
    " -> Tensor",
    cuda=_cuda,
    twin=_twin,
    meta=lambda x, *rest: x.new_empty(x.shape[0], rest[-1]),
)
