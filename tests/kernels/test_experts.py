"""Routing against its definition, and expert products against float64."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit_kernels import (
    ActivationFormat,
    ExpertLinear,
    PackedExperts,
    Sparse24Linear,
    UnsupportedError,
    W2A8Linear,
    W8A8Linear,
    combine,
    dispatch,
    fake_quantize,
    rounding_twin,
)
from random_layers import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT8,
    TOLERANCE,
    affine,
    eight_bit,
    fp4,
    integers,
    signed_scales,
    two_of_four,
    weight_only,
)

NVFP4 = ActivationFormat("fp4", 16, "e4m3")
TOKENS = (1, 7, 20, 50, 130, 600)  # with two choices among six experts, these reach every batch size


def top_k(tokens, k, experts, device):
    """Some experts are chosen far more often than others."""
    return (torch.randn(tokens, experts, device=device) + torch.linspace(2, 0, experts, device=device)).topk(k).indices


def unrounded(layer, weights):
    return layer, weights, lambda x: x


def rounded(layer, weights, activations, scale=None):
    return layer, weights, lambda x: fake_quantize(x.cpu(), activations, scale).to(x.device)


def eight_bit_inputs(dtype, scale=None):
    def seen(x):
        codes, scales = rounding_twin(x, dtype, scale)
        return codes.double() * scales[:, None]

    return seen


def nvfp4_w4a4(n, k, device):
    scale = 300 + 300 * torch.rand(1)
    return rounded(*fp4(16, n, k, device, activations=NVFP4, input_scale=scale), NVFP4, scale)


def w8a8(dtype, static, n, k, device):
    codes, scales = eight_bit(dtype, n, k, device=device), signed_scales(n, 1, device=device)
    scale = torch.tensor([0.03]) if static else None
    activations = ActivationFormat("fp8" if dtype == FP8 else "int8", scale="fixed" if static else "input")
    return rounded(W8A8Linear(codes, scales, input_scale=scale), codes.double() * scales, activations, scale)


def ternary(n, k, device):
    codes, scales = integers(2, n, k, device=device), signed_scales(n, 1, device=device) * 30
    return W2A8Linear(codes, scales), codes.double() * scales, eight_bit_inputs(INT8)


def sparse(dtype, static, n, k, device):
    mask = two_of_four(n, k, device)
    if dtype == BF16:
        weights = torch.randn(n, k, device=device).to(BF16) * mask
        return unrounded(Sparse24Linear(weights, mask), weights.double())
    codes = (eight_bit(dtype, n, k, device=device).view(INT8) * mask).view(dtype)
    scales = signed_scales(n, 1, device=device)
    scale = 0.02 + torch.rand(1, device=device) / 50 if static else None
    layer = Sparse24Linear(codes, mask, scales, input_scale=scale)
    return layer, codes.double() * scales, eight_bit_inputs(dtype, scale)


# Each gives a layer, its weights, and what its product sees of an input.
SCHEMES = {
    "int4": lambda n, k, device: unrounded(*weight_only(4, n, k, 64, False, BF16, device)),
    "int2-zeros": lambda n, k, device: unrounded(*weight_only(2, n, k, 32, True, BF16, device)),
    "int4-offsets": lambda n, k, device: unrounded(*affine(4, n, k, 64, BF16, device)),
    "int3": lambda n, k, device: unrounded(*weight_only(3, n, k, 64, False, BF16, device)),
    "int8-groups-of-16": lambda n, k, device: unrounded(*weight_only(8, n, k, 16, True, BF16, device)),
    "mxfp4": lambda n, k, device: unrounded(*fp4(32, n, k, device)),
    "nvfp4-w4a4": nvfp4_w4a4,
    "fp8-dynamic": lambda *shape: w8a8(FP8, False, *shape),
    "int8-static": lambda *shape: w8a8(INT8, True, *shape),
    "ternary": ternary,
    "sparse-bf16": lambda *shape: sparse(BF16, False, *shape),
    "sparse-int8-static": lambda *shape: sparse(INT8, True, *shape),
    "sparse-fp8": lambda *shape: sparse(FP8, False, *shape),
}


def assert_experts_match(scheme, experts, n, k, dtype, device, token_counts, choices_each=2):
    parts = [SCHEMES[scheme](n, k, device) for _ in range(experts)]
    product = ExpertLinear([layer for layer, _, _ in parts], experts)
    for tokens in token_counts:
        x, choices = torch.randn(tokens, k, device=device).to(dtype), top_k(tokens, choices_each, experts, device)
        rows, routes = dispatch(x, choices, experts)
        y = product(rows, routes)
        y = (y if routes.places is None else y[routes.places]).view(tokens, choices_each, n)
        for expert in choices.unique().tolist():
            (layer, weights, seen), chosen = parts[expert], choices == expert
            expected = seen(x[chosen.any(1)]).double() @ weights.t()
            expected += 0 if layer.bias is None else layer.bias.to(dtype)
            error = (y[chosen] - expected).abs() / (expected.abs() + weights.norm(dim=1))
            assert error.max() < TOLERANCE[dtype], f"{tokens} tokens, expert {expert}"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_codec(device, scheme):
    assert_experts_match(scheme, 6, 144, 320, BF16, device, TOKENS)


def test_float16(device):
    assert_experts_match("mxfp4", 6, 16, 96, FP16, device, TOKENS)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(1536, 2048), (2048, 768)])
def test_many_experts_of_a_real_size(n, k):
    assert_experts_match("int4", 128, n, k, BF16, "cuda", (1, 3, 16, 100, 256, 2000), choices_each=8)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int4", "ternary"])
def test_the_path_of_older_gpus(monkeypatch, scheme):
    monkeypatch.setattr("lowbit_kernels.tiling.HOPPER", None)
    assert_experts_match(scheme, 6, 144, 320, BF16, "cuda", TOKENS[-3:])


@given(st.integers(2, 300), st.integers(1, 4), st.integers(1, 7), st.integers(0, 1 << 30))
def test_batches_cover_each_chosen_row_once(tokens, k, experts, seed):
    choices = torch.randint(-1, experts + 1, (tokens, k), generator=torch.Generator().manual_seed(seed))
    x = torch.arange(tokens, dtype=FP32)[:, None]
    rows, routes = dispatch(x, choices, experts)
    assert torch.equal(rows[routes.places].view(tokens, k), x.expand(-1, k))
    covered = torch.full((tokens * k,), -1)
    for expert, first, end, _ in routes.batches.tolist():
        assert end - first <= routes.batch_size and (covered[first:end] == -1).all()
        covered[first:end] = expert
    assert torch.equal(covered[routes.places].view(tokens, k), choices.where(choices < experts, -1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "width"), [(2, 1, 1, 8), (37, 3, 5, 100), (256, 8, 128, 2048), (3000, 6, 700, 2880)]
)
def test_the_routing_kernels_are_their_twins(tokens, k, experts, width):
    x, weights = torch.randn(tokens, width).to(BF16), torch.rand(tokens, k)
    for choices in (torch.randint(-1, experts + 1, (tokens, k)), torch.zeros(tokens, k, dtype=torch.int32)):
        (rows, routes), (twin_rows, twin) = dispatch(x.cuda(), choices.cuda(), experts), dispatch(x, choices, experts)
        assert torch.equal(rows.cpu(), twin_rows)
        for name in ("row_experts", "places", "batches"):
            assert torch.equal(getattr(routes, name).cpu(), getattr(twin, name)), name
        torch.testing.assert_close(combine(rows, routes, weights.cuda()).cpu(), combine(twin_rows, twin, weights))


def mixture(experts, hidden, inner, device, activation="silu"):
    (up, up_weights), (down, down_weights) = (
        weight_only(4, experts * n, k, 32, False, BF16, device) for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    layer = PackedExperts(ExpertLinear([up], experts), ExpertLinear([down], experts), activation)
    return layer, up_weights.view(experts, -1, hidden), down_weights.view(experts, -1, inner)


@pytest.mark.parametrize("activation", ["silu", lambda x: torch.nn.functional.silu(x[:, :64]) * x[:, 64:]])
def test_a_mixture_is_that_of_transformers(device, activation):
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    layer, up, down = mixture(8, 128, 64, device, activation)
    config = Qwen3MoeConfig(num_experts=8, hidden_size=128, moe_intermediate_size=64, experts_implementation="eager")
    dense = Qwen3MoeExperts(config)
    dense.gate_up_proj.data, dense.down_proj.data = up, down
    for tokens in (1, 5, 200):
        x, weights = (torch.randn(tokens, width, device=device).to(BF16) for width in (128, 3))
        choices = top_k(tokens, 3, 8, device)
        found = layer(x, choices.index_fill(1, choices.new_ones(1), 8), weights)  # the second choice is no expert
        expected = dense(x.double(), choices[:, ::2], weights[:, ::2].double())
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert layer(x[:0], choices[:0], weights[:0]).shape == (0, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_graph_follows_new_choices(tokens):
    layers = [mixture(32, 1024, 512, "cuda")[0] for _ in range(3)]
    x, weights = torch.randn(tokens, 1024, device="cuda").to(BF16), torch.rand(tokens, 4, device="cuda") * 4

    def one_at_a_time(layer, x, choices, weights):
        rows, routes = dispatch(x, choices, 32)
        for step in (partial(layer.up, routes=routes), layer.activation, partial(layer.down, routes=routes)):
            torch.cuda.synchronize()
            rows = step(rows)
        return combine(rows, routes, weights)

    def run(call):
        y = x
        for layer in layers:
            y = call(layer, y, y[:, :32].topk(4).indices, weights)
        return y

    run(PackedExperts.forward)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(PackedExperts.forward)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(captured, run(one_at_a_time))


def test_gate_and_up_of_one_expert_may_be_two_layers():
    layers, weights = zip(*(fp4(16, 32, 64, "cpu") for _ in range(6)), strict=True)
    x = torch.randn(2, 64)
    torch.testing.assert_close(ExpertLinear(layers, 3).expert(1)(x), x @ torch.cat(weights[2:4]).t().float())


def test_experts_that_cannot_be_stacked_are_refused():
    int4, int8, ragged = (weight_only(b, n, 64, 32, False, BF16, "cpu")[0] for b, n in ((4, 32), (8, 32), (4, 40)))
    with pytest.raises(UnsupportedError, match="one scheme"):
        ExpertLinear([int4, int8], 2)
    with pytest.raises(UnsupportedError, match="multiple of 16"):
        ExpertLinear([ragged, ragged], 1)
    with pytest.raises(UnsupportedError, match="one input scale"):
        ExpertLinear([nvfp4_w4a4(32, 64, "cpu")[0] for _ in range(4)], 2)
    with pytest.raises(ValueError, match="among 3 experts"):
        ExpertLinear([int4], 3)


def test_inputs_that_do_not_fit_are_refused():
    layer, x, choices = mixture(4, 64, 32, "cpu")[0], torch.randn(5, 64), top_k(5, 2, 4, "cpu")
    with pytest.raises(ValueError, match=r"choices \[T, top_k\]"):
        layer(x, choices[:4], torch.ones(4, 2))
    with pytest.raises(ValueError, match="must be integers"):
        layer(x, choices.float(), torch.ones(5, 2))
    with pytest.raises(ValueError, match="do not fit choices"):
        layer(x, choices, torch.ones(5, 3))
    with pytest.raises(ValueError, match="not what `dispatch` gives"):
        layer.up(x, dispatch(x, choices, 4)[1])
    with pytest.raises(UnsupportedError, match="pass a function"):
        PackedExperts(layer.up, layer.down, "tanh")
