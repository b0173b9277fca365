"""Every layer against float64: the CUDA kernel on a GPU, and the torch twin on the CPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit_kernels import (
    ActivationFormat,
    Sparse24Linear,
    UnsupportedError,
    W2A8Linear,
    W8A8Linear,
    WeightOnlyLinear,
    rounding_twin,
)
from lowbit_kernels.rounding import round_activations
from lowbit_kernels.tiling import WIDEST_FUSED_ROW
from random_layers import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    SHAPES,
    TALL,
    affine,
    assert_matches,
    assert_replays,
    eight_bit,
    fp4,
    integers,
    powers_of_two,
    shapes,
    signed_scales,
    two_of_four,
    weight_only,
)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("group", [32, 64, 128, "channel"])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_weight_only(device, bits, asymmetric, group, dtype):
    for n, k in shapes(device):
        size = k if group == "channel" else group
        if k % size == 0:
            assert_matches(*weight_only(bits, n, k, size, asymmetric, dtype, device), dtype)


@pytest.mark.parametrize(
    ("group", "asymmetric", "dtype"), [(128, False, BF16), (64, True, BF16), (32, False, FP16), (0, True, FP16)]
)
@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_weights_take_their_own_width(device, bits, group, asymmetric, dtype):
    for n, k in shapes(device):
        if k % (group or k) == 0:
            assert_matches(*weight_only(bits, n, k, group or k, asymmetric, dtype, device), dtype)
    assert weight_only(bits, 64, 256, 128, asymmetric, dtype, device)[0].codes.nbytes * 8 == 64 * 256 * bits


@pytest.mark.parametrize(
    ("bits", "group", "scale_dtype", "dtype"),
    [(2, 32, FP16, FP16), (3, 128, BF16, BF16), (4, 64, BF16, BF16), (6, 32, FP32, BF16), (8, 64, FP16, FP16)],
)
def test_real_offsets(device, bits, group, scale_dtype, dtype):
    for n, k in shapes(device):
        if k % group == 0:
            assert_matches(*affine(bits, n, k, group, scale_dtype, device), dtype)


@pytest.mark.parametrize(
    ("block", "scale_dtype", "dtype"), [((128, 128), BF16, BF16), ((128, 128), FP32, BF16), ((24, 64), FP16, FP16)]
)
def test_fp8_in_blocks(device, block, scale_dtype, dtype):
    for n, k in SHAPES:
        codes = eight_bit(FP8, n, k, device=device)
        scales = signed_scales(-(-n // block[0]), -(-k // block[1]), device=device).to(scale_dtype)
        weights = codes.double() * scales.double().kron(torch.ones(block, device=device))[:n, :k]
        assert_matches(WeightOnlyLinear(codes, scales, bits=8, block=block), weights, dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_mxfp8(device, dtype):
    codes, scales = eight_bit(FP8, 330, 960, device=device), powers_of_two(330, 30, device=device)
    weights = codes.double() * scales.double().repeat_interleave(32, 1)
    assert_matches(WeightOnlyLinear(codes, scales, bits=8), weights, dtype)


def test_scales_of_the_wrong_shape_or_type_are_refused():
    codes = eight_bit(FP8, 130, 256, device="cpu")
    with pytest.raises(ValueError, match=r"in blocks of \[128, 128\]"):
        WeightOnlyLinear(codes, torch.ones(1, 2), bits=8, block=(128, 128))
    with pytest.raises(ValueError, match="float8_e8m0fnu"):
        WeightOnlyLinear(codes, torch.ones(130, 8, dtype=torch.uint8), bits=8)


@pytest.mark.parametrize(
    ("bits", "group", "asymmetric", "scale_dtype", "dtype"),
    [
        (2, 16, True, BF16, BF16),
        (3, 96, False, FP32, BF16),
        (4, 24, True, FP32, FP16),
        (5, 192, True, FP16, BF16),
        (7, 384, False, BF16, FP16),
        ("fp8", 1152, False, BF16, BF16),
        ("fp8", 1152, False, FP16, FP16),
    ],
)
def test_weight_only_in_other_widths_and_groups(device, bits, group, asymmetric, scale_dtype, dtype):
    assert_matches(*weight_only(bits, 75, 1152, group, asymmetric, scale_dtype, device), dtype)


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 2.0**-69), (BF16, 1), (BF16, 2.0**51), (FP16, 1)])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_every_code_and_zero_point_is_unpacked_exactly(device, bits, asymmetric, dtype, scale):
    every = (torch.arange(256, device=device) % 2**bits - 2 ** (bits - 1)).to(INT8)
    codes = every.repeat(512, 1)
    zeros = torch.cat([every, every.roll(8)])[:, None].repeat(1, 2)  # each in both halves of a tile
    scales = torch.full((512, 2), scale, dtype=dtype, device=device)
    layer = WeightOnlyLinear(codes, scales, zeros if asymmetric else None, bits=bits)
    expected = (codes.double() - zeros[:, :1] * asymmetric).t() * scale
    for m in (8, 16, 256):
        y = torch.cat([layer(rows) for rows in torch.eye(256, dtype=dtype, device=device).split(m)])
        assert torch.equal(y.double(), expected)


@pytest.mark.gpu
def test_scales_that_would_overflow_the_kernel_are_refused():
    with pytest.raises(UnsupportedError, match="scales below"):
        WeightOnlyLinear(integers(4, 16, 128, device="cuda"), torch.full((16, 1), -(2.0**52), device="cuda"), bits=4)


@given(st.integers(2, 8), st.integers(1, 40), st.integers(1, 9), st.sampled_from([8, 32, 40]), st.booleans())
def test_repacking_loses_nothing(bits, n, groups, group, asymmetric):
    layer, weights = weight_only(bits, n, groups * group, group, asymmetric, BF16, "cpu")
    layer.bias = None
    assert torch.equal(layer(torch.eye(groups * group)).double(), weights.t())


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("code", [INT8, FP8])
def test_w8a8(device, code, static):
    input_scale = torch.tensor([0.02], device=device) if static else None
    for n, k in SHAPES:
        codes, scales = eight_bit(code, n, k, device=device), signed_scales(n, 1, device=device)
        layer = W8A8Linear(codes, scales, torch.randn(n, device=device), input_scale=input_scale)
        assert_matches(layer, codes.double() * scales.double(), BF16, code, input_scale)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_w2a8(device, dtype):
    for n, k in shapes(device):
        codes, scales = integers(2, n, k, device=device), signed_scales(n, 1, device=device) * 30
        layer = W2A8Linear(codes, scales, torch.randn(n, device=device) if n % 3 == 0 else None)
        assert_matches(layer, codes.double() * scales.double(), dtype, INT8)


@pytest.mark.parametrize("m", [1, 16, 70])
def test_w2a8_sums_are_exact(device, m):
    for n, k in shapes(device):
        codes, x = integers(2, n, k, device=device), integers(8, m, k, device=device)
        codes[0], x[0] = -2, -128  # the largest sum there is
        ones = torch.ones(m, device=device)
        y = W2A8Linear(codes, ones[:1]).from_rounded(x, ones, FP32)
        assert torch.equal(y.double(), x.double() @ codes.double().t())


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_sparse_16_bit(device, dtype):
    for n, k in shapes(device):
        mask = two_of_four(n, k, device)
        weights = torch.randn(n, k, device=device).to(dtype) * mask
        layer = Sparse24Linear(weights, mask, bias=torch.randn(n, device=device) if n % 3 == 0 else None)
        assert_matches(layer, weights.double(), dtype)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("code", "dtype"), [(INT8, BF16), (FP8, BF16), (FP8, FP16)])
def test_sparse_8_bit(device, code, dtype, per_row, static):
    input_scale = torch.tensor([0.02], device=device) if static else None
    for n, k in shapes(device):
        mask = two_of_four(n, k, device)
        codes = (eight_bit(code, n, k, device=device).view(INT8) * mask).view(code)
        scales = signed_scales(n if per_row else 1, 1, device=device)
        layer = Sparse24Linear(codes, mask, scales, torch.randn(n, device=device), input_scale=input_scale)
        assert_matches(layer, codes.double() * scales.double(), dtype, code, input_scale)


@pytest.mark.parametrize("code", [INT8, FP8])
def test_sparse_from_rounded_inputs(device, code):
    mask = two_of_four(40, 576, device)
    layer = Sparse24Linear((eight_bit(code, 40, 576, device=device).view(INT8) * mask).view(code), mask, torch.ones(1))
    for m in (1, 16):
        x = torch.randn(m, 576, device=device).to(BF16)
        assert torch.equal(layer.from_rounded(*rounding_twin(x, code), BF16), layer(x))


def test_a_mask_that_is_not_2_of_4_is_refused():
    with pytest.raises(ValueError, match="two of every four"):
        Sparse24Linear(torch.ones(4, 8, dtype=BF16), torch.ones(4, 8, dtype=torch.bool))


@pytest.mark.parametrize(("code", "step"), [(INT8, 0.5 / 127), (FP8, 16 / 448)])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rounding_is_the_twins_and_is_nearest(device, dtype, code, step):
    for k in (4, 100, 4096, 28672):
        x = torch.randn(5, k, device=device).to(dtype)
        x[1] = 0
        codes, scales = round_activations(x, code, None)
        twin_codes, twin_scales = rounding_twin(x.cpu(), code)
        assert torch.equal(codes.float().cpu(), twin_codes.float())
        assert torch.equal(scales.cpu(), twin_scales)
        error = (codes.double() * scales[:, None] - x.double()).abs().amax(1)
        assert (error <= x.double().abs().amax(1) * step * 1.001).all()


def test_inputs_of_any_rank_and_stride(device):
    layer, weights = weight_only(4, 32, 128, 32, False, BF16, device)
    x = torch.randn(2, 3, 131, device=device).to(BF16)[..., 3:]
    torch.testing.assert_close(layer(x).double(), x.double() @ weights.t(), atol=2e-3, rtol=1e-2)
    torch.testing.assert_close(layer(x[0, 0]), layer(x)[0, 0], atol=2e-3, rtol=1e-2)
    assert layer(x[:0]).shape == (0, 3, 32)
    with pytest.raises(ValueError, match="64 wide"):
        layer(x[..., :64])


def test_casting_a_layer_leaves_its_weights_alone(device):
    layer, weights = weight_only(4, 32, 128, 32, False, FP32, device)
    assert_matches(layer.to(FP16), weights, FP16, batches=[2])


@pytest.mark.gpu
def test_a_tall_matrix_at_a_small_batch():
    assert_matches(*weight_only(4, *TALL, 128, False, BF16, "cuda"), BF16, batches=[1, 9, 16])


@pytest.mark.parametrize("k", [WIDEST_FUSED_ROW, WIDEST_FUSED_ROW + 1024])
def test_the_widest_row_that_the_product_rounds_itself(device, k):
    codes = integers(2, 64, k, device=device)
    assert_matches(W2A8Linear(codes, torch.ones(1)), codes.double(), BF16, INT8, batches=[1])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 40, 200])
def test_the_path_of_older_gpus(monkeypatch, m):
    monkeypatch.setattr("lowbit_kernels.tiling.HOPPER", None)
    mask, codes = two_of_four(330, 960, "cuda"), integers(2, 330, 960, device="cuda")
    weights = torch.randn(330, 960, device="cuda").to(BF16) * mask
    assert_matches(*weight_only(4, 330, 960, 64, True, BF16, "cuda"), BF16, batches=[m])
    assert_matches(*weight_only(3, 330, 960, 64, False, FP16, "cuda"), FP16, batches=[m])
    assert_matches(*fp4(16, 330, 960, "cuda"), BF16, batches=[m])
    assert_matches(*fp4(32, 330, 960, "cuda"), FP16, batches=[m])
    assert_matches(W2A8Linear(codes, torch.ones(1)), codes.double(), BF16, INT8, batches=[m])
    assert_matches(Sparse24Linear(weights, mask), weights.double(), BF16, batches=[m])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 100])
def test_a_chain_of_overlapping_launches_in_a_graph_equals_one_at_a_time(m):
    k, device = 2048, "cuda"
    mask = two_of_four(k, k, device)
    layers = [
        weight_only(4, k, k, 128, False, BF16, device)[0],
        fp4(32, k, k, device, activations=ActivationFormat("fp4", 32, "e8m0"))[0],
        W2A8Linear(integers(2, k, k, device=device), torch.tensor([0.02])),
        Sparse24Linear(torch.randn(k, k, device=device).to(BF16) * mask / 32, mask),
    ] * 4
    assert_replays(layers, torch.randn(m, k, device=device).to(BF16))
