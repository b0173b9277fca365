"""The kernels between the products, against float64."""

import pytest
import torch

from lowbit_kernels import pointwise, rounding_twin, routing
from lowbit_kernels.argmax import argmax
from lowbit_kernels.attention import AttentionCache, Heads
from lowbit_kernels.pointwise import Norm

DTYPES = [torch.bfloat16, torch.float16]


def assert_close(found, expected):
    eps = torch.finfo(found.dtype).eps
    torch.testing.assert_close(found.double(), expected, rtol=2 * eps, atol=2 * eps)


def normalised(x, gain):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain.double()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 576, 4096, 8640])
def test_norm_and_gate(device, dtype, width):
    torch.manual_seed(0)
    x, gain = (torch.randn(shape, device=device).to(dtype) for shape in ((6, 2 * width), width))
    gate, up = x.double().chunk(2, -1)
    assert_close(pointwise.rms_norm(x[..., :width], Norm(gain, 1e-5)).values, normalised(gate, gain))
    assert_close(pointwise.gated(x, "silu"), gate * gate.sigmoid() * up)
    assert_close(pointwise.gated(x, "relu2"), gate.relu() ** 2 * up)
    assert_close(pointwise.gated(x, "gelu_pytorch_tanh"), torch.nn.functional.gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "offset"), [(8, 1), (3200, 0), (8640, 1)])
def test_the_steps_around_a_norm_equal_the_steps_alone(device, dtype, width, offset):
    x, residual, gains = (
        torch.randn(shape, device=device).to(dtype) for shape in ((3, 2 * width), (3, width), (2, width))
    )
    norm = Norm(gains[0], 1e-5, offset)
    branch = pointwise.rms_norm(pointwise.gated(x, "silu"), Norm(gains[1], 1e-5, offset)).values
    steps = {"gate": "silu", "branch_gain": gains[1], "residual": residual}
    found = pointwise.rms_norm(x, norm, **steps)
    assert torch.equal(found.residual, branch + residual)
    assert_close(found.values, normalised(found.residual, offset + gains[0].double()))
    for codes in (torch.int8, torch.float8_e4m3fn):
        values, scales, _ = pointwise.rms_norm(x, norm, codes=codes, **steps)
        expected = rounding_twin(found.values, codes)
        assert torch.equal(values.float(), expected[0].float()) and torch.equal(scales, expected[1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width", "experts"), [(1, 2048, 128), (5, 72, 3), (16, 6144, 60), (17, 256, 8)])
def test_scoring_experts(device, dtype, tokens, width, experts):
    x, residual, gain = (torch.randn(rows, width, device=device).to(dtype) for rows in (tokens, tokens, 1))
    router = (torch.randn(experts, width, device=device) / width**0.5).to(dtype)
    y, logits, total = routing.score(x, residual, Norm(gain[0], 1e-5), router)
    assert torch.equal(total, x + residual)
    assert_close(y, normalised(total, gain))
    assert_close(logits, y.double() @ router.double().t())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 777, 32002, 262208])
def test_argmax_takes_the_first_of_the_largest(device, dtype, width):
    logits = (torch.randn(4, width, device=device).mul(2).round() + 0.5).to(dtype)  # with ties
    logits[1] -= 100
    logits[2, -1], logits[3] = 100, -torch.inf
    assert argmax(logits)[:, 0].tolist() == [row.index(max(row)) for row in logits.tolist()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("experts", "top_k"), [(2, 2), (8, 1), (128, 8), (300, 32), (70, 40)])
def test_choosing_experts(device, dtype, experts, top_k):
    logits = ((torch.randn(9, experts, device=device) * 8).round() / 4 + 0.125).to(dtype)  # with ties
    order = (logits.double() - torch.arange(experts, device=device) * 1e-6).topk(top_k).indices
    shares = logits.double().softmax(1).gather(1, order)
    for renormalise, expected in ((False, shares), (True, shares / shares.sum(1, keepdim=True))):
        choices, weights = routing.choose(logits, top_k, renormalise)
        assert torch.equal(choices, order)
        torch.testing.assert_close(weights.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "dim", "length", "window"),
    [
        (1, 4, 2, 16, 3, None),
        (3, 9, 3, 64, 70, None),
        (3, 2, 2, 32, 20, 1),
        (1, 8, 8, 100, 700, None),
        (1, 2, 1, 32, 4100, None),
        (20, 16, 4, 128, 150, 130),
        (2, 2, 1, 256, 300, 200),
    ],
)
def test_attention(device, dtype, batch, heads, kv_heads, dim, length, window):
    qkv = torch.randn(batch, length, (heads + 2 * kv_heads) * dim, device=device).to(dtype)
    angles = torch.randn(batch, length, dim // 2, device=device).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    gains = tuple(torch.rand(2, dim, device=device).to(dtype)) if batch == 3 else None
    slot, starts = torch.zeros(1, dtype=torch.long, device=device), torch.arange(batch, device=device) * 3
    norms = tuple(Norm(gain, 1e-5) for gain in gains) if gains else None
    cache = AttentionCache(Heads(heads, kv_heads, dim, dim**-0.5, window, norms), slot, starts, length + 99, dtype)
    cache.keys.fill_(50), cache.values.fill_(50)  # unused slots must not count
    cache.keys[..., dim:] = 0
    found = [cache.prefill(qkv[:, :-2], cos[:, :-2], sin[:, :-2], cache.prompt_mask(length - 2, batch > 1))[:, -1:]]
    for i in (length - 2, length - 1):  # the second reads what the first stored, and reuses its counters
        slot.fill_(i)
        found.append(cache.decode(*(x[:, i : i + 1] for x in (qkv, cos, sin))))

    q, k, v = qkv.double().view(batch, length, -1, dim).split([heads, kv_heads, kv_heads], 2)
    q, k = (normalised(q, gains[0]), normalised(k, gains[1])) if gains else (q, k)
    turn = torch.complex(cos.double(), sin.double())[:, :, None, : dim // 2]
    q, k = (torch.view_as_real(torch.complex(*x.chunk(2, -1)) * turn).flatten(3) for x in (q, k))
    k, v = (x.repeat_interleave(heads // kv_heads, 2) for x in (k, v))
    slots = torch.arange(length, device=device)
    back = slots[-3:, None] - slots
    hidden = (slots < starts[:, None, None, None]) | (back < 0) | (back >= (window or length))
    scores = (torch.einsum("bqhd,bthd->bhqt", q[:, -3:], k) / dim**0.5).masked_fill(hidden, -torch.inf)
    assert_close(torch.cat(found, 1), torch.einsum("bhqt,bthd->bqhd", scores.softmax(3), v).flatten(2))
