"""The EXL3 layout against its definition, its layer against float64, and the search against known errors."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit_kernels import (
    ExpertLinear,
    PackedExperts,
    PackedLinear,
    SideBySide,
    TrellisLinear,
    UnsupportedError,
    dispatch,
    expert_product,
    tiling,
    trellis,
    viterbi,
)
from random_layers import BF16, FP16, LARGE, assert_matches, assert_replays, signed_scales

CPU = torch.device("cpu")
SYLVESTER = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double() / 128**0.5


def rings(bits, *shape, device="cpu"):
    return torch.randint(-(2**15), 2**15, (*shape, int(16 * bits)), dtype=torch.int16, device=device)


def coded(bits, n, k, device, book="mul1", biased=True):
    """A layer, and its weights in float64."""
    tall, wide = n + -n % 128, k + -k % 128
    codes, h = rings(bits, wide // 16, tall // 16, device=device), SYLVESTER.to(device)
    suh, svh = (signed_scales(wide, device=device) * 8).half(), (signed_scales(tall, device=device) * 500).half()
    q = trellis.values(codes, book).double().view(wide // 128, 128, tall // 128, 128)
    weights = torch.einsum("ij,ajbl,lm->bmai", h, q, h).reshape(tall, wide) * suh * svh[:, None]
    bias = torch.randn(tall, device=device) / 8 if biased else None
    return TrellisLinear(codes, suh, svh, bias, book=book, shape=(n, k)), weights[:n, :k]


@pytest.mark.parametrize(
    ("book", "known", "rms", "largest"),
    [
        ("3inst", [0x3A25, 0xBB5B, 0xC066, 0xB110], 1.2437, 3.97),
        ("mcg", [0x3F60, 0x304E, 0x3E0F, 0x3ACD], 1.2441, 3.95),
        ("mul1", [0xC2E8, 0x3921, 0xB89E, 0xB936], 1.0003, 3.45),
    ],
)
def test_code_books_have_their_known_values(device, book, known, rms, largest):
    values = trellis.code_book(book, torch.device(device)).cpu()
    assert values[[0, 1, 0x1234, 0xFFFF]].view(torch.uint16).tolist() == known
    assert values.double().square().mean().sqrt() == pytest.approx(rms, abs=5e-5)
    assert values.double().abs().max() == pytest.approx(largest, abs=5e-3)


def test_a_known_ring_has_its_known_states():
    ring = (0x2468 + 0x1357 * torch.arange(48)).short()
    assert trellis.unpack(ring[None, None])[0, 0, [0, 1, 5, 255]].tolist() == [0xF051, 0x828D, 0xDEFC, 0x9E0A]


@given(st.sampled_from(trellis.RATES), st.randoms(use_true_random=True))
def test_states_are_windows_on_the_ring_and_pack_into_it_again(bits, random):
    words = [random.getrandbits(32) for _ in range(int(8 * bits))]
    ring = "".join(f"{word:032b}" for word in words)
    expected = [int((ring[-16:] + ring)[int((p + 1) * bits) :][:16], 2) for p in range(256)]
    stored = torch.tensor([[words]]).int().view(torch.int16)
    assert trellis.unpack(stored).flatten().tolist() == expected
    assert torch.equal(trellis.pack(torch.tensor([[expected]], dtype=torch.int32), bits), stored)


def test_positions_have_their_places_in_a_tile():
    matrix = torch.randn(32, 48)
    t, j = torch.arange(256) // 8, torch.arange(256) % 8
    tiles = trellis.to_tiles(matrix)
    assert torch.equal(tiles[1, 2], matrix[16 + 2 * (t % 4) + (j & 1) + 4 * (j & 2), 32 + t // 4 + 2 * (j & 4)])
    assert torch.equal(trellis.from_tiles(tiles), matrix)


def test_decoding_rotates_and_scales_both_sides():
    codes, suh, svh = rings(3, 16, 24), torch.randn(256).half(), torch.randn(384).half()
    left, right = torch.block_diag(*[SYLVESTER] * 2), torch.block_diag(*[SYLVESTER] * 3)
    expected = suh[:, None] * (left @ trellis.values(codes, "mcg").double() @ right) * svh
    torch.testing.assert_close(trellis.decode(codes, suh, svh, "mcg"), expected.t().float(), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("book", "bits"), [*(("mul1", bits) for bits in trellis.RATES), ("mcg", 3), ("mcg", 8), ("3inst", 4), ("3inst", 5)]
)
def test_every_rate_and_code_book(device, book, bits):
    assert_matches(*coded(bits, 256, 640, device, book), FP16, batches=(1, 13, 50, 700))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_padded_and_large_layers(device, dtype):
    for n, k in [(1, 4), (17, 100), (330, 576), *LARGE * (device == "cuda")]:
        assert_matches(*coded(4, n, k, device, biased=n % 2), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_batch_of_2048(dtype):
    for n, k in [(330, 100), (4096, 14336)]:
        assert_matches(*coded(4, n, k, "cuda"), dtype, batches=[2048])


@pytest.mark.gpu
def test_large_batches_without_the_tiled_kernel(monkeypatch):
    monkeypatch.setattr(tiling, "prefers_tiled", lambda *_: False)
    layers, weights = zip(*(coded(3, n, 576, "cuda") for n in (384, 128)), strict=True)
    assert_matches(PackedLinear.joined(layers), torch.cat(weights), FP16)


@pytest.mark.parametrize("outputs", [(384, 128, 128), (256, 256)])
def test_joined_layers_keep_their_own_input_scales(device, outputs):
    sizes = [n * (17 if device == "cuda" else 1) for n in outputs]
    layers, weights = zip(*(coded(4, n, 384, device) for n in sizes), strict=True)
    joined = PackedLinear.joined([layers[0], PackedLinear.joined(layers[1:])])
    assert_matches(joined, torch.cat(weights), BF16, batches=(1, 2, 4, 16, 50, 500, 700))


def test_layers_that_differ_or_are_padded_do_not_join():
    for other in (coded(3, 128, 128, "cpu"), coded(4, 128, 128, "cpu", "mcg"), coded(4, 64, 128, "cpu")):
        assert PackedLinear.joined([coded(4, 128, 128, "cpu")[0], other[0]]) is None


@pytest.mark.parametrize("batch", [1, 4, 5, 40])
def test_rows_of_any_size_keep_their_precision(device, batch):
    """The product is in float16, whose range bfloat16 inputs leave on both sides."""
    layer, weights = coded(4, 128, 2304, device, biased=False)
    x = torch.randn(40, 2304, device=device) * torch.logspace(-25, 25, 40, device=device)[:, None]
    x[::3, 2301] *= 1e4
    x[7] = 0
    expected = x.to(BF16).double() @ weights.t()
    y = torch.cat([layer(rows) for rows in x.to(BF16).split(batch)])
    assert ((y - expected).norm(dim=1) <= 3e-3 * expected.norm(dim=1)).all()


def test_the_largest_inputs_and_scales_do_not_overflow(device):
    codes, suh, svh = rings(4, 8, 8, device=device), *torch.tensor([[65504.0], [2e-7]]).expand(2, 128).half().to(device)
    for batch in (1, 5, 20):
        x = torch.full((batch, 128), 3.99, device=device).half()
        expected = x.float() @ trellis.decode(codes, suh, svh).t()
        assert (TrellisLinear(codes, suh, svh)(x) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("batch", [2, 5, 20])
def test_nan_reaches_its_own_row_alone(device, batch):
    x = torch.randn(batch, 256, dtype=BF16, device=device)
    x[1, 200] = torch.nan
    y = coded(4, 256, 256, device)[0](x)
    assert y.isnan().sum(1).tolist() == [0, 256] + [0] * (batch - 2)


def test_an_empty_batch_and_a_cast_of_the_module(device):
    layer, weights = coded(4, 128, 128, device, biased=False)
    assert layer(torch.empty(0, 128, dtype=BF16, device=device)).shape == (0, 128)
    assert_matches(layer.to(BF16), weights, FP16, batches=[2])


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 16, 200, 600])
def test_a_chain_of_layers_in_a_cuda_graph(batch):
    """Launches overlap, and each reuses the memory of those before it."""
    layers = [coded(4, 4096, 4096, "cuda")[0] for _ in range(4)]
    assert_replays(layers * 3, torch.randn(batch, 4096, dtype=BF16, device="cuda"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"trellis": rings(4, 8, 8).int()}, "not torch.int32"),
        ({"trellis": rings(9, 8, 8)}, r"\[8, 8, 144\]"),
        ({"trellis": rings(4, 8, 4)}, "multiples of 128"),
        ({"shape": (128, 129)}, r"not \[128, 129\] padded"),
        ({"suh": torch.ones(128)}, "suh is torch.float32"),
        ({"svh": torch.ones(64).half()}, r"svh is torch.float16 \[64\]"),
        ({"svh": torch.full((128,), torch.inf).half()}, "svh holds NaN or infinity"),
        ({"bias": torch.ones(5)}, r"the bias is \[5\]"),
        ({"book": "mul2"}, "not 'mul2'"),
    ],
)
def test_bad_tensors_are_refused(change, words):
    good = {"trellis": rings(4, 8, 8), "suh": torch.ones(128).half(), "svh": torch.ones(128).half()}
    with pytest.raises(ValueError, match=words):
        TrellisLinear(**good | change)


@pytest.mark.parametrize(("book", "gate_bits", "dtype"), [("mul1", 3, BF16), ("mul1", 2.5, FP16), ("mcg", 3, BF16)])
def test_experts_each_have_their_own_scales(device, book, gate_bits, dtype):
    """The batches reach every path: unsorted rows, and sorted ones on either kernel. Some choices are no expert."""
    count, rows, columns = 9, 384, 200
    layers, weights = zip(*(coded(bits, rows, columns, device, book) for bits in (gate_bits, 3) * count), strict=True)
    stack = torch.cat(weights).view(count, -1, columns)
    biases = torch.cat([layer.bias for layer in layers]).view(count, -1).to(dtype)
    product = expert_product(layers, count)
    for tokens in (1, 5, 30, 100, 400, 1000) if device == "cuda" else (1, 5):
        x, choices = torch.randn(tokens, columns, device=device).to(dtype), torch.randint(-1, count, (tokens, 2))
        choices[0, 0] = count - 1
        choices = choices.to(device)
        inputs, routes = dispatch(x, choices, count)
        y = product(inputs, routes)
        found, chosen = y if routes.places is None else y[routes.places], choices.flatten() >= 0
        expected = (torch.einsum("tk,enk->ten", x.double(), stack) + biases).take_along_dim(choices.abs()[..., None], 1)
        errors = (found - expected.flatten(0, 1)).norm(dim=1) / expected.flatten(0, 1).norm(dim=1)
        assert errors[chosen].max() < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_a_mixture_in_a_cuda_graph_follows_new_choices(tokens):
    up, down = ([coded(4, n, k, "cuda")[0] for _ in range(count)] for n, k, count in ((256, 512, 32), (512, 256, 16)))
    mixture = PackedExperts(ExpertLinear(up, 16), ExpertLinear(down, 16), "silu")
    x, gains = torch.randn(tokens, 512, device="cuda").to(BF16) / 8, torch.rand(tokens, 4, device="cuda")
    scores = torch.randn(tokens, 16, device="cuda")
    mixture(x, scores.topk(4).indices, gains)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = mixture(x, scores.topk(4).indices, gains)
    for _ in range(3):
        scores.normal_()
        graph.replay()
        expected = copy.deepcopy(mixture).cpu()(x.cpu(), scores.topk(4).indices.cpu(), gains.cpu()).float()
        assert (captured.cpu() - expected).norm() < 0.01 * expected.norm()


def test_padded_experts_are_refused():
    with pytest.raises(UnsupportedError, match="multiple of 128"):
        ExpertLinear([coded(4, 64, 128, "cpu")[0] for _ in range(2)], 2)


def test_unlike_layers_run_side_by_side(device):
    layers, weights = zip(*(coded(bits, n, 128, device, biased=False) for bits, n in ((3, 128), (4, 70))), strict=True)
    assert_matches(SideBySide.of(layers, torch.randn(198, device=device)), torch.cat(weights), FP16, batches=(1, 13))


def test_a_layer_gives_its_weights(device):
    layer, weights = coded(3, 330, 200, device)
    assert (layer.dense(FP16) - weights).norm() < 1e-3 * weights.norm()


def squared_errors(tiles, bits):
    """The states, which must survive packing as only closed rings do, and their errors."""
    states = viterbi.encode(tiles, bits)
    assert torch.equal(trellis.unpack(trellis.pack(states, bits)), states)
    return states, (trellis.code_book("mul1", tiles.device)[states] - tiles).square()


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "scale", "known"), [(2, 1, 0.068), (3, 0.95, 0.0171), (4, 0.92, 0.0043)])
def test_the_search_comes_near_the_known_error_on_gaussians(bits, scale, known):
    tiles = torch.randn(1, 3000, 256, device="cuda") * scale
    assert squared_errors(tiles, bits)[1].mean().item() / scale**2 == pytest.approx(known, rel=0.05)


@pytest.mark.parametrize("bits", [2, 4, 6])
def test_no_ring_through_the_same_node_is_nearer_in_float64(device, bits):
    tiles = torch.randn(1, 50 if device == "cuda" else 1, 256, device=device).double().mul(0.9).clamp(-3.4, 3.4)
    states, errors = squared_errors(tiles, bits)
    book, seam = trellis.code_book("mul1", tiles.device).view(2**bits, -1, 2**bits), states[0, :, :1].long() >> bits
    costs = tiles.new_full((len(seam), 2 ** (16 - bits)), torch.inf).scatter(1, seam, 0)
    for target in tiles[0].t():
        costs = (costs.view(len(seam), 2**bits, -1, 1) + (book - target.view(-1, 1, 1, 1)) ** 2).amin(1).flatten(1)
    assert errors.sum().item() == pytest.approx(costs.gather(1, seam).sum().item(), rel=0.01)


def test_the_search_finds_a_ring_that_fits_exactly(device):
    tiles = trellis.code_book("mul1", CPU)[trellis.unpack(rings(3, 1, 1))].float()
    assert squared_errors(tiles.to(device), 3)[1].max() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("bits", range(1, 9))
def test_the_search_finds_what_its_twin_does(bits):
    """Also for zeros and for values far outside the code book, and in a block's later tiles."""
    tiles = torch.randn(1, 4, 256) * torch.tensor([1, 0.9, 0, 1e3])[:, None]
    found = viterbi.encode(tiles.cuda().repeat(300, 1, 1), bits).cpu()
    assert torch.equal(found, viterbi.encode(tiles, bits).expand_as(found))
    assert torch.equal(trellis.unpack(trellis.pack(found, bits)), found)


@pytest.mark.parametrize(("shape", "bits", "words"), [((256,), 2.5, "whole number"), ((16, 16), 2, "256 weights")])
def test_the_search_refuses_bad_arguments(shape, bits, words):
    with pytest.raises(ValueError, match=words):
        viterbi.encode(torch.zeros(shape), bits)
