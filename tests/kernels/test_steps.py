"""The kernels between the products, against float64."""

import pytest
import torch

from lowbit_kernels import pointwise
from lowbit_kernels.attention import AttentionCache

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
    x, gain = (torch.randn(shape, device=device).to(dtype) for shape in ((2, 3, 2 * width), width))
    gate, up = x.double().chunk(2, -1)
    assert_close(pointwise.rms_norm(x[..., :width], gain, 1e-5), normalised(gate, gain))
    assert_close(pointwise.gated(x, "silu"), gate * gate.sigmoid() * up)
    assert_close(pointwise.gated(x, "relu2"), gate.relu() ** 2 * up)
    assert_close(pointwise.gated(x, "gelu_pytorch_tanh"), torch.nn.functional.gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "dim", "length"),
    [(1, 4, 2, 16, 2), (3, 9, 3, 64, 70), (1, 8, 8, 100, 700), (20, 16, 4, 128, 150), (2, 2, 1, 256, 300)],
)
def test_attention(device, dtype, batch, heads, kv_heads, dim, length):
    torch.manual_seed(0)
    qkv = torch.randn(batch, length, (heads + 2 * kv_heads) * dim, device=device).to(dtype)
    angles = torch.randn(batch, length, dim // 2, device=device).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    gains = tuple(torch.rand(2, dim, device=device).to(dtype)) if batch == 3 else None
    slot, starts = torch.zeros(1, dtype=torch.long, device=device), torch.arange(batch, device=device) * 3
    cache = AttentionCache(slot, starts, length + 99, heads, kv_heads, dim, dtype)
    cache.keys.fill_(50), cache.values.fill_(50)  # unused slots must not count
    cache.keys[..., dim:] = 0
    cache.store(qkv[:, :-1], cos[:, :-1], sin[:, :-1], gains, 1e-5)
    slot += length - 1
    queries = cache.store(qkv[:, -1:], cos[:, -1:], sin[:, -1:], gains, 1e-5)

    q, k, v = qkv.double().view(batch, length, -1, dim).split([heads, kv_heads, kv_heads], 2)
    q, k = (normalised(q, gains[0]), normalised(k, gains[1])) if gains else (q, k)
    turn = torch.complex(cos.double(), sin.double())[:, :, None, : dim // 2]
    q, k = (torch.view_as_real(torch.complex(*x.chunk(2, -1)) * turn).flatten(3) for x in (q, k))
    k, v = (x.repeat_interleave(heads // kv_heads, 2) for x in (k, v))
    scores = torch.einsum("bhd,bthd->bht", q[:, -1], k) / dim**0.5
    scores.masked_fill_(torch.arange(length, device=device) < starts[:, None, None], -torch.inf)
    for _ in range(2):  # the counter that merges the splits resets itself
        assert_close(
            cache.attend(queries, dim**-0.5)[:, 0], torch.einsum("bht,bthd->bhd", scores.softmax(2), v).flatten(1)
        )
