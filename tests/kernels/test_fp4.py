"""NVFP4 and MXFP4 layers against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit_kernels import FP4Linear, PackedLinear, UnsupportedError
from random_layers import BF16, E2M1, E8M0, FP8, FP16, assert_matches, fp4, shapes


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("group", [16, 32])
def test_fp4(device, group, dtype):
    for n, k in [(1, 32), (17, 3 * group), *shapes(device)]:
        if k % group == 0:
            assert_matches(*fp4(group, n, k, device), dtype)


def weights_of(layer, dtype, batch):
    identity = torch.eye(layer.in_features, dtype=dtype, device=layer.codes.device)
    return torch.cat([layer(rows) for rows in identity.split(batch)]).t().double()


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_code_meets_every_e4m3_scale_exactly(device, dtype):
    """Zero, negative and subnormal scales too, each in a row with the largest."""
    codes = ((torch.arange(256)[:, None] + torch.arange(128)) % 16).byte()
    scales = torch.arange(256).byte().view(FP8).float().nan_to_num(1)[:, None].repeat(1, 8)
    scales[:, 3] = 448
    layer = FP4Linear(codes.to(device), scales.to(device, FP8))
    for batch in (8, 16, 128):
        assert torch.equal(weights_of(layer, dtype, batch).cpu(), E2M1[codes.long()] * scales.repeat_interleave(16, 1))


def test_exponents_are_exact_within_29_of_the_rows_largest_and_else_zero(device):
    codes = torch.randint(16, (200, 32 * 32), dtype=torch.uint8)
    exponents = torch.arange(40, 240)[:, None] - torch.arange(32)
    expected = E2M1[codes.long()] * (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1)
    expected[:, 30 * 32 :] = 0
    layer = FP4Linear(codes.to(device), exponents.byte().view(E8M0).to(device))
    for batch in (16, 128):
        assert torch.equal(weights_of(layer, BF16, batch).cpu(), expected)


@given(st.sampled_from([16, 32]), st.integers(1, 40), st.integers(1, 11))
def test_repacking_loses_nothing(group, n, groups):
    layer, weights = fp4(group, n, groups * group, "cpu")
    layer.bias = None
    torch.testing.assert_close(weights_of(layer, torch.float32, 512), weights, rtol=2**-22, atol=0)


def test_joined_layers_keep_their_own_global_scales(device):
    layers, weights = zip(*(fp4(16, n, 160, device) for n in (48, 96, 48)), strict=True)
    assert_matches(PackedLinear.joined(layers), torch.cat(weights), BF16)


@pytest.mark.parametrize(
    ("scales", "error", "words"),
    [
        (torch.ones(4, 4), ValueError, "float8_e8m0fnu"),
        (torch.ones(4, 3).to(FP8), ValueError, "into groups"),
        (torch.ones(4, 1).to(FP8), UnsupportedError, "16 or 32, not 64"),
        (torch.full((4, 2), 255, dtype=torch.uint8).view(E8M0), ValueError, "NaN"),
    ],
)
def test_bad_scales_are_refused(scales, error, words):
    with pytest.raises(error, match=words):
        FP4Linear(torch.zeros(4, 64, dtype=torch.uint8), scales)
