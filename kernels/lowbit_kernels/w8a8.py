"""W8A8: int8 or FP8 weights and activations, through torch's 8-bit products."""

import torch
from torch import Tensor

from lowbit_kernels.activations import ActivationFormat
from lowbit_kernels.launcher import FP8_ARCH, require
from lowbit_kernels.layout import pad
from lowbit_kernels.ops import PackedLinear
from lowbit_kernels.rounding import rescale, round_activations
from lowbit_kernels.weight_only import WeightOnlyLinear


class W8A8Linear(PackedLinear):
    """A layer with int8 or float8_e4m3fn `codes` [N, K], and a scale for each row or for all.

    Inputs are rounded to the codes' type: to `input_scale` if there is one, and else token by token.
    """

    codes: Tensor
    scales: Tensor
    input_scale: Tensor | None

    def __init__(
        self, codes: Tensor, scales: Tensor, bias: Tensor | None = None, *, input_scale: Tensor | None = None
    ) -> None:
        super().__init__(codes, bias)
        self.code_dtype = codes.dtype
        if codes.is_floating_point():
            require(codes.device, FP8_ARCH, "FP8 products")
        self.hold(codes=pad(codes.view(torch.uint8), 16, 16))  # cuBLAS wants multiples of 16
        self.hold_floats(scales=self.row_scales(scales), input_scale=input_scale)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rounded, x_scales = round_activations(x, self.code_dtype, self.floats("input_scale"))
        rounded = pad(rounded.view(torch.uint8), 32, 16).view(self.code_dtype)
        weights = self.codes.view(self.code_dtype).t()
        if not x.is_cuda or len(x) == 0:
            sums = rounded.float() @ weights.float()
        elif self.code_dtype == torch.int8:
            sums = torch._int_mm(rounded, weights)
        else:
            one = x_scales.new_ones(())
            sums = torch._scaled_mm(rounded, weights, one, one, out_dtype=torch.float32)
        scales = self.scales.view(torch.float32)
        return rescale(sums[: len(x), : self.out_features], x_scales, scales, bias, x.dtype)

    def as_weight_only(self) -> WeightOnlyLinear:
        """The same weights on the product kernels, which round the input to 8 bits and multiply in 16."""
        codes = self.codes.view(self.code_dtype)[: self.out_features, : self.in_features]
        scales, input_scale = self.scales.view(torch.float32)[:, None], self.floats("input_scale")
        activations = ActivationFormat(
            "fp8" if codes.is_floating_point() else "int8", scale="input" if input_scale is None else "fixed"
        )
        return WeightOnlyLinear(
            codes, scales, None, self.bias, bits=8, activations=activations, input_scale=input_scale
        )
