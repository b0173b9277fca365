"""The product of one row with the steps around it, against float64."""

import pytest
import torch

from lowbit_kernels import Sparse24Linear, W2A8Linear, pointwise, rounding_twin, row
from lowbit_kernels.compiler import HOPPER
from lowbit_kernels.launcher import architecture
from random_layers import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    TOLERANCE,
    eight_bit,
    fp4,
    signed_scales,
    two_of_four,
    weight_only,
)


def ternary(n, k, device):
    codes, scales = torch.randint(-1, 2, (n, k), dtype=INT8, device=device), signed_scales(n, 1, device=device) * 8
    return W2A8Linear(codes, scales, torch.randn(n, device=device)), codes.double() * scales.double()


def sparse(dtype, n, k, device):
    mask = two_of_four(n, k, device)
    if dtype == BF16:
        values = (torch.randn(n, k, device=device) / 50 * mask).to(dtype)
        return Sparse24Linear(values, mask), values.double()
    values, scales = eight_bit(dtype, n, k, device=device), signed_scales(n, 1, device=device)
    return Sparse24Linear(values, mask, scales), values.double() * mask * scales.double()


LAYERS = {
    "int4": (BF16, lambda n, k, device: weight_only(4, n, k, 128, False, BF16, device)),
    "int4-zeros-32": (FP16, lambda n, k, device: weight_only(4, n, k, 32, True, FP32, device)),
    "int3-384": (BF16, lambda n, k, device: weight_only(3, n, k, 384, True, BF16, device)),
    "fp8-row": (BF16, lambda n, k, device: weight_only("fp8", n, k, k, False, BF16, device)),
    "nvfp4": (BF16, lambda n, k, device: fp4(16, n, k, device)),
    "ternary": (BF16, ternary),
    "sparse-bf16": (BF16, lambda *size: sparse(BF16, *size)),
    "sparse-fp8": (BF16, lambda *size: sparse(FP8, *size)),
}
# Fewer units than warps; a ragged tile; rings that wrap around; more blocks than multiprocessors; the widest rows.
SHAPES = {"cpu": [(96, 384), (75, 1152)], "cuda": [(96, 384), (75, 1152), (8640, 3456), (70016, 384), (320, 32640)]}


def check(layer, weights, dtype):
    (n, k), device = weights.shape, weights.device
    x, residual, gains = (torch.randn(rows, k, device=device).to(dtype) for rows in (1, 1, 2))
    if layer.bias is not None:
        layer.bias = layer.bias.to(dtype)
    assert row.takes(layer, x) == (x.is_cuda and architecture(device) == HOPPER)

    def assert_product(found, given):
        codes, scales = rounding_twin(given, layer.rounds_to) if layer.rounds_to else (given, 1)
        expected = codes.double() * scales @ weights.t() + (0 if layer.bias is None else layer.bias.double())
        assert ((found - expected).abs() / (expected.abs() + weights.norm(dim=1))).max() < TOLERANCE[dtype], (n, k)

    assert_product(row.product(layer, x)[0], x)
    norm, earlier = pointwise.Norm(gains[0], 1e-5), {"branch_gain": gains[1], "residual": residual}
    (y, total), alone = row.product(layer, x, norm, **earlier), pointwise.rms_norm(x, norm, **earlier)
    assert torch.equal(total, alone.residual)
    assert_product(y, alone.values)
    if n % 32 == 0:
        gated, expected = row.product(layer, x, norm, then_gate="silu", **earlier)[0], pointwise.gated(y, "silu")
        assert (gated - expected).float().norm() <= 1e-3 * expected.float().norm()


@pytest.mark.parametrize("name", LAYERS)
def test_a_product_with_the_steps_around_it(device, name):
    torch.manual_seed(0)
    dtype, build = LAYERS[name]
    for n, k in SHAPES[device]:
        check(*build(n, k, device), dtype)


@pytest.mark.parametrize("name", ["int4-zeros-32", "ternary"])
def test_a_width_that_is_no_whole_step(device, name):
    torch.manual_seed(0)
    dtype, build = LAYERS[name]
    check(*build(64, 8672, device), dtype)
