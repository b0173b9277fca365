"""W1.58A8: ternary weights times int8 activations (`cuda/w2a8.cu`)."""

import torch
from torch import Tensor

from lowbit_kernels.codec import Codec, Packed
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.layout import Layout, join_fields, split_fields
from lowbit_kernels.ops import PackedLinear, define
from lowbit_kernels.product import product
from lowbit_kernels.rounding import rescale, rounding_twin

CODEC = Codec("w2a8.cu", "W2A8", 512, activations=torch.int8)
WIDEST = 2**17 - 1  # the kernel sums 64 times the products, in 32 bits

# Lane 4g + t holds rows g and g + 8 (rh), and columns 16t to 16t + 15 of each 64-column chunk (c).
# Those are two operands (j) of two registers a row (kh), a word each, whose four bytes (p) lie 8 bits apart.
_CRUMBS = Layout("tile rh g", "step c t j kh p", "tile step g t j kh p c rh", rh=2, g=8, c=2, t=4, j=2, kh=2, p=4)


class W2A8Linear(PackedLinear):
    """A layer with int8 `codes` [N, K] from -2 to 1, and a scale for each row or for all.

    Each token of the input is rounded to int8.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(codes, bias)
        if self.in_features > WIDEST:
            raise UnsupportedError(f"the ternary kernel takes up to {WIDEST} inputs, not {self.in_features}")
        self.hold(codes=join_fields(_CRUMBS.arrange(codes), 2))
        self.hold_floats(scales=self.row_scales(scales))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _op(x, None, self.codes, self.floats("scales"), bias, x.dtype)
        return y

    def packed(self, dtype: torch.dtype) -> Packed:
        return Packed(CODEC, self.codes, self.scales, None)

    @property
    def rounds_to(self) -> torch.dtype:
        return torch.int8

    def from_rounded(self, x: Tensor, x_scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The output for int8 activations [M, K] with float32 scales [M]."""
        self.check_rounded(x, x_scales, torch.int8)
        y: Tensor = _op(x, x_scales.contiguous(), self.codes, self.floats("scales"), self.bias_as(dtype), dtype)
        return y


def _cuda(
    x: Tensor, x_scales: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return product(CODEC, x, codes, len(scales), scales=scales, bias=bias, x_scales=x_scales, out=dtype)


def _twin(
    x: Tensor, x_scales: Tensor | None, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if x_scales is None:
        x, x_scales = rounding_twin(x, torch.int8)
    weights = (_CRUMBS.restore(split_fields(codes, 2)) << 6).view(torch.int8) >> 6
    sums = x.float() @ weights[: len(scales), : x.shape[1]].float().t()
    return rescale(sums, x_scales, scales, bias, dtype)


_op = define(
    "w2a8(Tensor x, Tensor? x_scales, Tensor codes, Tensor scales, Tensor? bias, ScalarType dtype) -> Tensor",
    cuda=_cuda,
    twin=_twin,
    meta=lambda x, x_scales, codes, scales, bias, dtype: x.new_empty(x.shape[0], len(scales), dtype=dtype),
)
