"""Ternary layers on Microsoft's BitBLAS, a second backend that takes the exported bytes as they are."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from lowbit_kernels.errors import KernelError
from lowbit_kernels.launcher import architecture
from lowbit_kernels.ops import PackedLinear
from lowbit_kernels.rounding import rescale, round_activations

_building = threading.Lock()  # TVM keeps its compiler state in globals


def load_bitblas() -> Any:
    try:
        import bitblas
    except Exception as error:  # it fails in many ways: no package, no CUDA 12 libraries, no GPU
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise KernelError(
            f"BitBLAS cannot be loaded ({reason}). It needs `pip install 'lowbit[bitblas]'`, nvcc, "
            "and CUDA 12's libcudart and libnvrtc on the library path"
        ) from error
    return bitblas


@functools.cache
def matmul(n: int, k: int, device: torch.device) -> Any:
    """BitBLAS's int8 x int2 product for one row of input, with exact sums as float32."""
    bitblas = load_bitblas()
    config = bitblas.MatmulConfig(
        M=1, N=n, K=k, A_dtype="int8", W_dtype="int2", accum_dtype="int32", out_dtype="float32"
    )
    # On Hopper only the "tir" backend builds this product, and only for the plain sm_90 target.
    target = f"cuda -arch=sm_{architecture(device)}"
    try:
        operator = bitblas.Matmul(config, target=target, backend="tir", enable_tuning=False)
    except Exception as error:
        raise KernelError(f"BitBLAS could not build a {n} x {k} product: {error}") from error
    if operator.lib is None:
        raise KernelError(
            f"BitBLAS could not compile a {n} x {k} product; put nvcc on PATH, and libcuda.so "
            "(the CUDA toolkit's lib64/stubs) on LIBRARY_PATH"
        )
    return operator


class BitBLASLinear(PackedLinear):
    """A layer with BitBLAS's int8 `qweight` [N, K/4], and a scale for each row that multiplies.

    Rows of the input go through one at a time. For a fixed larger batch BitBLAS expects the weights in
    another tile order, and gives wrong results with these.
    """

    qweight: Tensor

    def __init__(self, qweight: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(qweight, bias)
        self.in_features *= 4
        with _building:
            self.operator = matmul(self.out_features, self.in_features, qweight.device)
        self.hold(qweight=qweight)
        self.hold_floats(scales=self.row_scales(scales))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rounded, x_scales = round_activations(x, torch.int8, None)
        sums = x_scales.new_empty(len(x), self.out_features)
        for row, out in zip(rounded, sums, strict=True):
            self.operator(row, self.qweight, output=out)
        return rescale(sums, x_scales, self.get_buffer("scales").view(torch.float32), bias, x.dtype)
