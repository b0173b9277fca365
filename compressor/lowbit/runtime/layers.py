"""Modules that stand in for transformers' own, and the kernel that serves each scheme."""

import torch
from torch import Tensor, nn

from lowbit.quant.grid import FP8Grid, IntGrid, TernaryGrid
from lowbit.quant.scheme import Scheme
from lowbit.quant.weights import Weights
from lowbit_kernels import (
    PackedLinear,
    Sparse24Linear,
    UnsupportedError,
    W2A8Linear,
    W8A8Linear,
    WeightOnlyLinear,
    rounding_twin,
)


def packed_linear(weights: Weights, scheme: Scheme, bias: Tensor | None = None) -> PackedLinear:
    """A layer on the device that `weights` are on."""
    codes, input_scale = weights.codes, weights.input_scale
    if scheme.sparse:
        assert weights.mask is not None
        codes = codes.bfloat16() if codes.itemsize == 4 else codes  # there are no fp32 tensor cores
        return Sparse24Linear(codes, weights.mask, weights.scales, bias, input_scale=input_scale)
    match scheme.weights:
        case TernaryGrid():
            return W2A8Linear(codes, weights.block_scales, bias)
        case IntGrid() | FP8Grid() if scheme.activations:
            return W8A8Linear(codes, weights.block_scales, bias, input_scale=input_scale)
        case IntGrid(bits=bits) | FP8Grid(bits=bits):
            return WeightOnlyLinear(codes, weights.row_scales, weights.zeros, bias, bits=bits)
    raise UnsupportedError("no kernel serves this scheme")


class RoundingLinear(nn.Module):
    """Decoded weights, and inputs that are rounded to 8 bits as the layer's format says."""

    def __init__(self, weight: Tensor, bias: Tensor | None, code_dtype: torch.dtype, input_scale: Tensor | None):
        super().__init__()
        self.weight, self.bias, self.code_dtype, self.input_scale = weight, bias, code_dtype, input_scale

    def forward(self, x: Tensor) -> Tensor:
        codes, scales = rounding_twin(x.reshape(-1, x.shape[-1]), self.code_dtype, self.input_scale)
        return nn.functional.linear((codes.float() * scales[:, None]).to(x.dtype).view(x.shape), self.weight, self.bias)
