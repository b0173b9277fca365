"""NVFP4 and MXFP4: E2M1 weights times 16-bit activations (`cuda/fp4.cu`)."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import linear

from lowbit_kernels.activations import ActivationFormat
from lowbit_kernels.codec import Codec, Packed
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES
from lowbit_kernels.layout import Layout
from lowbit_kernels.ops import define
from lowbit_kernels.unpacking import NIBBLES, SIZES, UnpackingLinear, unpacking_product

_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_SIGN = 0b1000
_SCALE_TYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu)

# For each group size: the scales of a chunk's groups (h), in the order of the codes that they meet.
_SCALES = {
    group: Layout("tile rh g", "step v c h", "tile step g h v rh c", v=2, c=2, h=32 // group, **SIZES)
    for group in (16, 32)
}
# Four nibbles share 16 bits. These are the lowest bit of each one's magnitude, and its sign.
_SLOTS = ((0, 13), (3, 12), (6, 15), (9, 14))


class FP4Linear(UnpackingLinear):
    """A layer with weights E2M1(codes) * scales / global_scale.

    `codes` is uint8 [N, K], a nibble in each. `scales` is [N, K / 16] or [N, K / 32]: float8_e4m3fn for NVFP4, and
    float8_e8m0fnu for MXFP4. A scale below 2^-29 of the largest in its row may count as zero.
    """

    codes: Tensor
    scales: Tensor

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        global_scale: Tensor | None = None,
        activations: ActivationFormat | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__(codes, bias, activations, input_scale)
        n, k = codes.shape
        if codes.dtype != torch.uint8 or scales.dtype not in _SCALE_TYPES:
            raise ValueError(f"FP4 takes uint8 codes and scales in {_SCALE_TYPES}, not {codes.dtype}, {scales.dtype}")
        if scales.ndim != 2 or len(scales) != n or k % scales.shape[1]:
            raise ValueError(f"scales {list(scales.shape)} do not divide weights {[n, k]} into groups")
        self.group = k // scales.shape[1]
        if self.group not in _SCALES:
            raise UnsupportedError(f"the FP4 kernel takes groups of 16 or 32, not {self.group}")
        scales = scales.to(codes.device).float()
        if scales.isnan().any():
            raise ValueError("the scales hold NaN")
        group_scales, row_scales = _split_scales(scales.abs())
        if global_scale is not None:
            row_scales = row_scales / self.row_scales(global_scale).to(codes.device)
        # The stored scales have no sign and no zero, so the codes take both.
        signed = codes.reshape(n, -1, self.group) ^ (scales < 0).byte()[..., None] * _SIGN
        signed.masked_fill_(group_scales[..., None] == 0, 0)
        self.hold(codes=_pack(signed.view(n, k)), scales=_SCALES[self.group].arrange(group_scales))
        self.hold_floats(factors=row_scales)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _op(self.rounded(x), self.codes, self.scales, self.floats("factors"), bias, self.group)
        return y

    def packed(self, dtype: torch.dtype) -> Packed:
        return Packed(codec(dtype, self.group), self.codes, self.scales, self.floats("factors"))


def _split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Scales as products of a byte, which is bits 7 to 14 of a normal float16 or else 0, and a power of two a row."""
    largest = scales.amax(1).clamp(min=2.0**-100)
    powers = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) * 2.0**-15
    relative = scales / powers[:, None]
    relative.masked_fill_(relative < 2.0**-14, 0)
    return (relative.half().view(torch.int16) >> 7).byte(), powers


def _pack(codes: Tensor) -> Tensor:
    nibbles: Tensor = NIBBLES.arrange(codes).unflatten(2, (-1, 4))
    packed = nibbles.new_zeros(nibbles.shape[:3], dtype=torch.int16)
    for slot, (magnitude, sign) in enumerate(_SLOTS):
        nibble = nibbles[..., slot].short()
        packed |= (nibble & 7) << magnitude | (nibble >> 3 & 1) << sign
    return packed.view(torch.uint8)


def _unpack(packed: Tensor) -> Tensor:
    words = packed.view(torch.int16)
    nibbles = [words >> magnitude & 7 | (words >> sign & 1) << 3 for magnitude, sign in _SLOTS]
    return NIBBLES.restore(torch.stack(nibbles, -1).byte())


@functools.cache
def codec(dtype: torch.dtype, group: int) -> Codec:
    name = f"FP4<{CUDA_TYPES[dtype]},{group}>"
    return Codec("fp4.cu", name, code_bytes=1024, scale_bytes=2048 // group, slow_to_unpack=True)


def _cuda(x: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, bias: Tensor | None, group: int) -> Tensor:
    return unpacking_product(codec(x.dtype, group), x, codes, len(factors), scales, factors, bias)


def _twin(x: Tensor, codes: Tensor, scales: Tensor, factors: Tensor, bias: Tensor | None, group: int) -> Tensor:
    n, k = len(factors), x.shape[1]
    values = factors.new_tensor(_VALUES)[_unpack(codes)[:n, :k].int()].view(n, -1, group)
    group_scales = (_SCALES[group].restore(scales)[:n, : k // group].short() << 7).view(torch.float16)
    values *= (group_scales * factors[:, None])[..., None]
    return linear(x.float(), values.view(n, k), None if bias is None else bias.float()).to(x.dtype)


_op = define(
    "fp4(Tensor x, Tensor codes, Tensor scales, Tensor factors, Tensor? bias, int group) -> Tensor",
    cuda=_cuda,
    twin=_twin,
    meta=lambda x, codes, scales, factors, *_: x.new_empty(x.shape[0], len(factors)),
)
