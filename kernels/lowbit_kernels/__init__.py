"""Linear layers whose weights stay packed: CUDA kernels on a GPU, and torch twins on the CPU."""

from lowbit_kernels.activations import ActivationFormat, fake_quantize
from lowbit_kernels.errors import KernelError, UnsupportedError
from lowbit_kernels.experts import ExpertLinear, PackedExperts, expert_product
from lowbit_kernels.fp4 import FP4Linear
from lowbit_kernels.launcher import check_gpu
from lowbit_kernels.ops import PackedLinear, SideBySide
from lowbit_kernels.rounding import rounding_twin
from lowbit_kernels.routing import Routes, combine, dispatch
from lowbit_kernels.sparse24 import Sparse24Linear
from lowbit_kernels.trellis_linear import TrellisLinear
from lowbit_kernels.w2a8 import W2A8Linear
from lowbit_kernels.w8a8 import W8A8Linear
from lowbit_kernels.weight_only import WeightOnlyLinear

__all__ = [
    "ActivationFormat",
    "ExpertLinear",
    "FP4Linear",
    "KernelError",
    "PackedExperts",
    "PackedLinear",
    "Routes",
    "SideBySide",
    "Sparse24Linear",
    "TrellisLinear",
    "UnsupportedError",
    "W2A8Linear",
    "W8A8Linear",
    "WeightOnlyLinear",
    "check_gpu",
    "combine",
    "dispatch",
    "expert_product",
    "fake_quantize",
    "rounding_twin",
]
