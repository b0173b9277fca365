"""Our kernels and their peers, each as a function that builds a product with fresh random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timing import Product
from torch import Tensor

from lowbit_kernels import (
    ActivationFormat,
    FP4Linear,
    PackedLinear,
    Sparse24Linear,
    TrellisLinear,
    W2A8Linear,
    WeightOnlyLinear,
    bitblas_backend,
)

Settings = dict[str, object]

BF16, FP16, INT8, FP8 = torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn
HUMMING_NVFP4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
HUMMING_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
# The outputs of q, k and v, and of gate and up, in Llama-3.1-8B. Trellis codes rotate the input for each of them.
PARTS = {(6144, 4096): (4096, 1024, 1024), (28672, 4096): (14336, 14336)}


@dataclass(frozen=True)
class Contender:
    build: Callable[[int, int], Product]
    bits: float  # read for each weight
    takes: torch.dtype = BF16
    largest_batch: int | None = None
    smallest_batch: int = 1  # smaller ones are padded, at no charge


def random(dtype: torch.dtype, *shape: int, bits: int = 8) -> Tensor:
    if dtype == INT8:
        return torch.randint(-(1 << bits - 1), 1 << bits - 1, shape, dtype=INT8, device="cuda")
    return torch.randn(shape, device="cuda").to(dtype)


def weight_only(bits: int, group: int, zeros: bool, n: int, k: int) -> Product:
    zero_points = random(INT8, n, k // group, bits=bits) if zeros else None
    return WeightOnlyLinear(random(INT8, n, k, bits=bits), random(BF16, n, k // group), zero_points, bits=bits)


def affine(n: int, k: int) -> Product:
    codes, (scales, offsets) = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda"), random(BF16, 2, n, k // 64)
    return WeightOnlyLinear(codes, scales, bits=4, offsets=offsets)


def powers_of_two(*shape: int) -> Tensor:
    return torch.randint(118, 124, shape, dtype=torch.uint8, device="cuda").view(torch.float8_e8m0fnu)


def fp4(group: int, activations: ActivationFormat | None, n: int, k: int) -> Product:
    scales = random(FP8, n, k // 16) if group == 16 else powers_of_two(n, k // 32)
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device="cuda")
    return FP4Linear(codes, scales, activations=activations, input_scale=torch.tensor(500.0) if activations else None)


def block_fp8(n: int, k: int) -> Product:
    return WeightOnlyLinear(random(FP8, n, k), random(BF16, -(-n // 128), -(-k // 128)), bits=8, block=(128, 128))


def mxfp8(n: int, k: int) -> Product:
    return WeightOnlyLinear(random(FP8, n, k), powers_of_two(n, k // 32), bits=8)


def ternary(n: int, k: int) -> W2A8Linear:
    return W2A8Linear(torch.randint(-1, 2, (n, k), dtype=INT8, device="cuda"), random(BF16, n))


def trellis(bits: float, book: str, n: int, k: int) -> Product:
    def part(outputs: int) -> TrellisLinear:
        wide, tall = k + -k % 128, outputs + -outputs % 128
        codes = random(INT8, wide // 16, tall // 16, int(32 * bits)).view(torch.int16)
        return TrellisLinear(codes, random(FP16, wide), random(FP16, tall) / 64, book=book, shape=(outputs, k))

    return PackedLinear.joined([*map(part, PARTS[n, k])]) if (n, k) in PARTS else part(n)


def from_rounded(build: Callable[[int, int], Any], n: int, k: int) -> Product:
    layer, scales = build(n, k), torch.ones(1 << 14, device="cuda")
    return lambda x: layer.from_rounded(x, scales[: len(x)], BF16)


def pruned(dtype: torch.dtype, n: int, k: int) -> tuple[Tensor, Tensor]:
    patterns = torch.tensor([[i >> j & 1 for j in range(4)] for i in (3, 5, 6, 9, 10, 12)], device="cuda")
    mask = patterns.bool()[torch.randint(6, (n, k // 4), device="cuda")].view(n, k)
    return (random(dtype, n, k).float() * mask).to(dtype), mask


def sparse(dtype: torch.dtype, n: int, k: int) -> Product:
    return Sparse24Linear(*pruned(dtype, n, k), None if dtype == BF16 else random(BF16, n))


def cublas(dtype: torch.dtype, n: int, k: int) -> Product:
    weights, one = random(dtype, n, k).t(), torch.ones((), device="cuda")
    if dtype == FP8:
        return lambda x: torch._scaled_mm(x, weights, one, one, out_dtype=BF16)
    if dtype == INT8:
        return lambda x: torch._int_mm(x, weights)
    return lambda x: x @ weights


def cusparselt(dtype: torch.dtype, n: int, k: int) -> Product:
    weights = torch._cslt_compress(pruned(dtype, n, k)[0])
    return lambda x: torch._cslt_sparse_mm(weights, x.t(), out_dtype=None if dtype == BF16 else BF16)


def humming(weights: Settings, inputs: Settings | None, n: int, k: int) -> Product:
    layer = humming_layer(weights, inputs, n, k)
    return lambda x: layer(x, tuning_config=humming_tuning(layer, len(x), "dense"))


def humming_layer(weights: Settings, inputs: Settings | None, n: int, k: int, experts: int | None = None) -> Any:
    from humming.layer import HummingLayer

    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    layer = HummingLayer(n, k, weights, inputs, num_experts=experts, torch_dtype=BF16, **padding)
    layer.cuda().load_from_unquantized(random(BF16, experts, n, k) if experts else random(BF16, n, k))
    layer.transform()
    return layer


def humming_tuning(layer: Any, rows: int, kind: str) -> dict[str, Any]:
    """Humming's own choice for this many rows. Left to choose, it first compiles its choices for every batch."""
    from humming.tune import get_heuristics_config

    table = get_heuristics_config(layer.humming_config, gemm_type=kind)
    return next(choice for above, up_to, choice in table if above < rows <= up_to)


def exllamav3(bits: int, n: int, k: int) -> Product:
    """With one input scale for the whole product, which spares it the launches for q, k and v apart."""
    from exllamav3.modules.quant.exl3 import LinearEXL3

    codes, marker = random(INT8, k // 16, n // 16, 32 * bits).view(torch.int16), torch.tensor(0x83DCD12D).int()
    layer = LinearEXL3(None, k, n, suh=random(FP16, k), svh=random(FP16, n) / 64, trellis=codes, mul1=marker)
    return lambda x: layer.forward(x, {})


def bitblas(n: int, k: int) -> Product:
    operator, weights = bitblas_backend.matmul(n, k, torch.device("cuda", 0)), random(INT8, n, k // 4)
    return lambda x: operator(x, weights)


CONTENDERS = {
    "cublas-bf16": Contender(partial(cublas, BF16), 16),
    "int4": Contender(partial(weight_only, 4, 128, False), 4.125),
    "int4-g64": Contender(partial(weight_only, 4, 64, False), 4.25),
    "int4-zeros": Contender(partial(weight_only, 4, 128, True), 4.1875),
    "int4-offsets": Contender(affine, 4.5),
    "humming-int4": Contender(partial(humming, {"dtype": "int4", "group_size": 128}, None), 4.125),
    "int8": Contender(partial(weight_only, 8, 128, False), 8.125),
    "humming-int8": Contender(partial(humming, {"dtype": "int8", "group_size": 128}, None), 8.125),
    "int3": Contender(partial(weight_only, 3, 128, False), 3.125),
    "int2": Contender(partial(weight_only, 2, 128, False), 2.125),
    "nvfp4": Contender(partial(fp4, 16, None), 4.5),
    "nvfp4-w4a4": Contender(partial(fp4, 16, ActivationFormat("fp4", 16, "e4m3")), 4.5),
    "humming-nvfp4": Contender(partial(humming, HUMMING_NVFP4, None), 4.5),
    "mxfp4": Contender(partial(fp4, 32, None), 4.25),
    "humming-mxfp4": Contender(partial(humming, HUMMING_MXFP4, None), 4.25),
    "fp8-block": Contender(block_fp8, 8.125),
    "mxfp8": Contender(mxfp8, 8.5),
    "trellis4": Contender(partial(trellis, 4, "mul1"), 4),
    "trellis4-fp16": Contender(partial(trellis, 4, "mul1"), 4, FP16),
    "trellis4-mcg": Contender(partial(trellis, 4, "mcg"), 4),
    "trellis3": Contender(partial(trellis, 3, "mul1"), 3),
    "trellis2": Contender(partial(trellis, 2, "mul1"), 2),
    "exllamav3": Contender(partial(exllamav3, 4), 4, FP16),
    "ternary": Contender(ternary, 2),
    "ternary-from-int8": Contender(partial(from_rounded, ternary), 2, INT8),
    "humming-w2a8": Contender(partial(humming, {"dtype": "int2", "group_size": 0}, {"dtype": "int8"}), 2),
    "bitblas": Contender(bitblas, 2, INT8, largest_batch=1),
    "sparse-bf16": Contender(partial(sparse, BF16), 9),
    "sparse-int8": Contender(partial(sparse, INT8), 5),
    "sparse-fp8": Contender(partial(sparse, FP8), 5),
    "sparse-from-int8": Contender(partial(from_rounded, partial(sparse, INT8)), 5, INT8),
    "sparse-from-fp8": Contender(partial(from_rounded, partial(sparse, FP8)), 5, FP8),
    "cublas-int8": Contender(partial(cublas, INT8), 8, INT8, smallest_batch=32),
    "cublas-fp8": Contender(partial(cublas, FP8), 8, FP8),
    "cusparselt-bf16": Contender(partial(cusparselt, BF16), 9, smallest_batch=16),
    "cusparselt-int8": Contender(partial(cusparselt, INT8), 5, INT8, smallest_batch=16),
    "cusparselt-fp8": Contender(partial(cusparselt, FP8), 5, FP8, smallest_batch=16),
}
