"""2:4 sparse weights in bf16, fp16, int8 or FP8, on the sparse tensor cores (`cuda/sparse24.cu`)."""

import torch
from torch import Tensor

from lowbit_kernels.codec import Codec, Packed
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES, FP8_ARCH, require
from lowbit_kernels.layout import Layout, join_fields, split_fields
from lowbit_kernels.ops import HALF_TYPES, PackedLinear, define
from lowbit_kernels.product import product
from lowbit_kernels.rounding import rescale, rounding_twin

# A column of these layouts is a group of four weights: two values, or two 2-bit positions. A step is
# two halves (w) of 16 groups, ordered so that each lane reads 16 adjacent bytes of x. The 16-bit tensor
# core takes a half in two operands (h), and knows a group as 4 kh + 2 a + b. The int8 one takes it
# whole, and knows a group as 8 kh + 4 a + 2 b + h. FP8 is loaded as int8 is, and multiplied as fp16.
_SIZES = dict.fromkeys(("rh", "kh", "a", "b", "w", "h"), 2) | {"g": 8}


def _layouts(columns: str, values: str, positions: str) -> tuple[Layout, Layout]:
    rows, columns = "tile rh g", f"step w {columns}"
    return (
        Layout(rows, columns, f"tile step {values}", **_SIZES),
        Layout(rows, columns, f"tile step {positions}", **_SIZES),
    )


_LAYOUTS = {
    **dict.fromkeys(HALF_TYPES, _layouts("h b kh a", "w h g a b kh rh", "g h kh w rh a b")),
    torch.float8_e4m3fn: _layouts("b h kh a", "w g a b h kh rh", "g h kh w rh a b"),
    torch.int8: _layouts("b h kh a", "w g a b kh rh h", "g kh rh w a b h"),
}
_PAIRS = {2: torch.int32, 1: torch.int16}
_FIRST_TWO = 0b0100  # padding keeps columns 0 and 1, since the tensor core wants rising positions


class Sparse24Linear(PackedLinear):
    """A layer whose `weights` [N, K] are zero outside `mask`, which keeps two columns of every four.

    16-bit weights take inputs of their own type. int8 and float8_e4m3fn weights have a scale for each
    row or for all, and their inputs are rounded: to `input_scale` if there is one, else token by token.
    """

    values: Tensor
    positions: Tensor

    def __init__(
        self,
        weights: Tensor,
        mask: Tensor,
        scales: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__(weights, bias)
        self.value_dtype, size = weights.dtype, weights.itemsize
        if weights.dtype not in _LAYOUTS:
            raise UnsupportedError(f"the sparse tensor cores take 8-bit and 16-bit weights, not {weights.dtype}")
        if (size == 1) != (scales is not None):
            raise ValueError("8-bit sparse weights need scales, and 16-bit ones take none")
        if weights.dtype == torch.float8_e4m3fn:
            require(weights.device, FP8_ARCH, "FP8 products")
        if mask.shape != weights.shape or self.in_features % 4 or (mask.reshape(-1, 4).sum(1) != 2).any():
            raise ValueError("the mask does not keep exactly two of every four columns")
        bits = weights.view(torch.int16 if size == 2 else torch.int8).reshape(self.out_features, -1, 4)
        a, b, c, d = mask.reshape(bits.shape).unbind(-1)
        first = torch.where(a, bits[..., 0], torch.where(b, bits[..., 1], bits[..., 2]))
        second = torch.where(d, bits[..., 3], torch.where(c, bits[..., 2], bits[..., 1]))
        pairs = torch.stack([first, second], -1).view(_PAIRS[size]).squeeze(-1)
        places = (~a).byte() + (~a & ~b).byte() | 3 - (~d).byte() - (~d & ~c).byte() << 2
        value_order, position_order = _LAYOUTS[weights.dtype]
        self.hold(
            values=value_order.arrange(pairs).view(torch.uint8),
            positions=join_fields(position_order.arrange(places ^ _FIRST_TWO) ^ _FIRST_TWO, 4),
        )
        self.hold_floats(scales=None if scales is None else self.row_scales(scales), input_scale=input_scale)

    def check_input(self, x: Tensor) -> None:
        super().check_input(x)
        if x.is_cuda and self.value_dtype in HALF_TYPES and x.dtype != self.value_dtype:
            raise ValueError(f"the input is {x.dtype}, but the sparse weights are {self.value_dtype}")

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._call(x, self.floats("input_scale"), bias, x.dtype)

    def packed(self, dtype: torch.dtype) -> Packed:
        return Packed(codec(self.value_dtype), self.values, self.floats("scales"), self.positions)

    @property
    def rounds_to(self) -> torch.dtype | None:
        return self.value_dtype if self.value_dtype.itemsize == 1 and self.input_scale is None else None

    def from_rounded(self, x: Tensor, x_scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The output for activations [M, K] of the weights' 8-bit type, with float32 scales [M]."""
        self.check_rounded(x, x_scales, self.value_dtype)
        return self._call(x, x_scales.contiguous(), self.bias_as(dtype), dtype)

    def _call(self, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, out: torch.dtype) -> Tensor:
        weights = self.values, self.positions, self.floats("scales")
        y: Tensor = _op(x, *weights, x_scales, bias, self.value_dtype, out, self.out_features)
        return y


def codec(dtype: torch.dtype) -> Codec:
    name, rounded = f"Sparse24<{CUDA_TYPES[dtype]}>", dtype if dtype.itemsize == 1 else None
    return Codec("sparse24.cu", name, 1024 * dtype.itemsize, extra_bytes=256, activations=rounded, sparse=True)


def _cuda(
    x: Tensor,
    values: Tensor,
    positions: Tensor,
    scales: Tensor | None,
    x_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: torch.dtype,
    n: int,
) -> Tensor:
    return product(codec(dtype), x, values, n, scales=scales, extra=positions, bias=bias, x_scales=x_scales, out=out)


def _twin(
    x: Tensor,
    values: Tensor,
    positions: Tensor,
    scales: Tensor | None,
    x_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: torch.dtype,
    n: int,
) -> Tensor:
    value_order, position_order = _LAYOUTS[dtype]
    kept = value_order.restore(values.view(_PAIRS[dtype.itemsize])).view(dtype).float().unflatten(1, (-1, 2))
    places = split_fields(position_order.restore(split_fields(positions, 4))[..., None], 2)[..., :2]
    weights = kept.new_zeros(*kept.shape[:2], 4).scatter_(2, places.long(), kept).flatten(1)[:n, : x.shape[1]]
    if scales is None:
        return torch.nn.functional.linear(x.float(), weights, None if bias is None else bias.float()).to(x.dtype)
    if x.dtype != dtype or x_scales is None:
        x, x_scales = rounding_twin(x, dtype, x_scales)
    return rescale(x.float() @ weights.t(), x_scales, scales, bias, out)


_op = define(
    "sparse24(Tensor x, Tensor values, Tensor positions, Tensor? scales, Tensor? x_scales, Tensor? bias,"
    " ScalarType dtype, ScalarType out, int n) -> Tensor",
    cuda=_cuda,
    twin=_twin,
    meta=lambda x, *rest: x.new_empty(x.shape[0], rest[-1], dtype=rest[-2]),
)
