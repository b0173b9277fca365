"""The kernel that runs all of a model's blocks for one token, against float64."""

import pytest
import torch

import tiny
from lowbit_kernels import W2A8Linear, WeightOnlyLinear, persistent
from lowbit_kernels.attention import Heads, padded_dim
from lowbit_kernels.persistent import Block, Pages, Product
from lowbit_kernels.pointwise import Norm

PAGE = 16


class Model:
    """Random blocks, and their weights in float64. A `group` of 0 makes them ternary, with BitNet's inner norms."""

    def __init__(self, device, dtype, hidden, inner, heads, bits, group, blocks=2):
        self.device, self.dtype, self.bits, self.group, self.exact = device, dtype, bits, group, {}
        torch.manual_seed(0)
        if group == 64:
            heads = heads._replace(norms=(self.norm(heads.dim), self.norm(heads.dim)))
        mixed, ternary = heads.queries * heads.dim, not group
        shapes = [(mixed + 2 * heads.keys * heads.dim, hidden, True), (hidden, mixed, ternary)]
        shapes += [(2 * inner, hidden, True), (hidden, inner, ternary)]
        self.blocks = [Block(*(self.product(*shape) for shape in shapes), heads, "silu") for _ in range(blocks)]

    def random(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def norm(self, width):
        return Norm(1 + self.random(width) / 8, 1e-5)

    def product(self, n, k, has_norm):
        top = 2 ** (self.bits - 1)
        codes = torch.randint(1 - top, top, (n, k), dtype=torch.int8, device=self.device)
        scales, bias = (2 + self.random(n, k // (self.group or k)) / 4) / top / k**0.5, self.random(n) / 4
        zeros = torch.randint_like(scales, -1, 2, dtype=torch.int8) if self.group == 64 else None
        layer = WeightOnlyLinear(codes, scales, zeros, bias, bits=self.bits) if self.group else None
        layer = layer or W2A8Linear(codes, scales, bias)
        centred = codes.double().view(*scales.shape, -1) - (0 if zeros is None else zeros[..., None])
        self.exact[layer] = (centred * scales.double()[..., None]).flatten(1)
        return Product(self.norm(k) if has_norm else None, layer)

    def in_float64(self, x, angles, earlier):
        """The output, and each block's new keys and values. `earlier` has each block's [tokens, kv heads, 2, dim]."""

        def normalised(row, norm):
            return row * (row.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight if norm else row

        def run(product, row):
            return self.exact[product.layer] @ normalised(row, product.norm) + product.layer.bias

        def rotated(row, norm):
            turned = torch.complex(*normalised(row, norm).chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        x, added = x[0].double(), []
        for block, held in zip(self.blocks, earlier, strict=True):
            heads, (q_norm, k_norm) = block.heads, block.heads.norms or (None, None)
            q, k, v = run(block.qkv, x).view(-1, heads.dim).split([heads.queries, heads.keys, heads.keys])
            added.append(torch.stack([rotated(k, k_norm), v], 1))
            tokens = torch.cat([held, added[-1][None]])[-(heads.window or 2**30) :]
            keys, values = tokens.repeat_interleave(heads.queries // heads.keys, 1).unbind(2)
            weights = (torch.einsum("hd,thd->ht", rotated(q, q_norm), keys) * heads.scale).softmax(1)
            x = x + run(block.out, torch.einsum("ht,thd->hd", weights, values).flatten())
            gate, up = run(block.up, x).chunk(2)
            x = x + run(block.down, gate * gate.sigmoid() * up)
        return x[None], added


def taken(model):
    if model.device != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the persistent kernel needs Hopper")
    assert persistent.takes(model.blocks, model.dtype)
    return model


def sequence(model, length, start):
    """Scattered pages that hold `length` tokens, and NaN wherever the kernel must not read."""
    heads, count = model.blocks[0].heads, length // PAGE + 1
    table = torch.randperm(count + 3, device=model.device)[:count].int()
    shape = len(model.blocks), count + 3, heads.keys, PAGE, 2, padded_dim(heads.dim)
    caches = torch.full(shape, torch.nan, dtype=model.dtype, device=model.device)
    earlier = model.random(len(model.blocks), length - start, heads.keys, 2, heads.dim)
    tokens = torch.arange(start, length, device=model.device)
    for cache, held in zip(caches, earlier, strict=True):
        cache[table[tokens // PAGE], :, tokens % PAGE] = torch.nn.functional.pad(held, (0, -heads.dim % 8))
    numbers = torch.tensor([[length], [start], [int(table[-1]) * PAGE + length % PAGE]], device=model.device)
    return Pages(caches.flatten(4), table, *numbers), earlier.double()


SMALL = [
    (torch.bfloat16, 64, 144, Heads(4, 2, 16, 0.25), 2, 0, 0, 0),
    (torch.float16, 400, 1040, Heads(4, 4, 100, 0.2), 2, 0, 4500, 7),
    (torch.bfloat16, 192, 3392, Heads(9, 3, 64, 0.3, 40), 4, 64, 300, 0),
    (torch.float16, 256, 1792, Heads(2, 1, 256, 0.1), 3, 128, 79, 78),
    (torch.bfloat16, 96, 160, Heads(70, 10, 32, 0.4), 8, 32, 33, 0),
]
REAL = [
    (torch.bfloat16, 3200, 8640, Heads(32, 32, 100, 0.2), 2, 0, 1023, 0),
    (torch.bfloat16, 4096, 14336, Heads(32, 8, 128, 0.2), 4, 128, 272, 0),
]


@pytest.mark.parametrize("case", [*SMALL, *REAL], ids=lambda case: f"{case[1]}-wide")
def test_a_step_is_as_near_to_float64_as_its_rounding_allows(device, case):
    if device == "cpu" and case in REAL:
        pytest.skip("a real model's shapes need a GPU")
    dtype, *sizes, length, start = case
    model = taken(Model(device, dtype, *sizes))
    (pages, earlier), dim = sequence(model, length, start), sizes[2].dim
    x, angles = model.random(1, sizes[0]), model.random(dim // 2).double()
    step = x, angles.cos().to(dtype), angles.sin().to(dtype), pages
    found, (expected, added) = persistent.decode(model.blocks, *step), model.in_float64(x, angles, earlier)
    bound = 4 * torch.finfo(dtype).eps if model.group else 0.05  # the reference does not round activations to int8
    assert tiny.distance(found, expected) < bound
    written = pages.caches[:, pages.table[-1], :, length % PAGE].unflatten(2, (2, -1))
    assert tiny.distance(written[..., :dim], torch.stack(added)) < bound and not written[..., dim:].any()
    assert all(torch.equal(persistent.decode(model.blocks, *step), found) for _ in range(3))


def test_a_dummy_run_leaves_the_cache_alone_and_a_nan_does_not_hang(device):
    model = taken(Model(device, *SMALL[0][:6]))
    pages, x = sequence(model, 20, 0)[0], model.random(1, 64)
    before, ones = pages.caches.clone(), torch.ones(8, dtype=x.dtype, device=device)
    pages.place.fill_(-1), pages.position.fill_(10**6)
    assert persistent.decode(model.blocks, x, ones, ones, pages).isfinite().all()
    x.view(torch.int16).fill_(-1)  # the NaN that marks an entry as missing
    assert persistent.decode(model.blocks, x, ones, ones, pages).isnan().all()
    assert torch.equal(pages.caches.view(torch.int16), before.view(torch.int16))


def test_what_the_kernel_does_not_take(device):
    blocks = taken(Model(device, *SMALL[0][:6])).blocks
    block, dtype = blocks[0], torch.bfloat16
    changes = [
        {"down": Product(None, torch.nn.Linear(144, 64))},
        {"down": block.down._replace(norm=block.down.norm._replace(offset=1))},
        {"down": block.down._replace(norm=block.down.norm._replace(eps=1))},
        {"gate": "relu2"},
    ]
    assert not any(persistent.takes([block, block._replace(**change)], dtype) for change in changes)
    assert not persistent.takes(blocks, torch.float16)
    assert not persistent.takes(Model(device, dtype, 64, 136, block.heads, 2, 0).blocks, dtype)
