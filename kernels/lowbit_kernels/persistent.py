"""All the decoder blocks of a model for one token, in one launch (`cuda/persistent.cu`)."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from lowbit_kernels.attention import WIDEST_HEAD, Heads, rotated_twin
from lowbit_kernels.codec import Codec
from lowbit_kernels.compiler import HOPPER, Kernel
from lowbit_kernels.launcher import CUDA_TYPES, architecture, launch, multiprocessors, pointer
from lowbit_kernels.layout import TILE_ROWS, aligned
from lowbit_kernels.pointwise import ACTIVATIONS, Norm, gated
from lowbit_kernels.w2a8 import W2A8Linear
from lowbit_kernels.weight_only import WeightOnlyLinear

_CONSUMERS, _SHARED_BYTES = 512, (227 << 10) - 256
_MOST_SPLITS = 8  # of a head's tokens
_MOST_BLOCKS = 160  # their addresses fill a launch's 32 KiB of arguments
_NO_WINDOW = 2**30  # longer than any sequence
# Past these, a layer's input and its sums would leave the ring too little shared memory.
_WIDEST, _MOST_BYTES = 32768, 1 << 20  # the bytes are those of one multiprocessor


class Product(NamedTuple):
    norm: Norm | None  # of its input
    layer: Any


class Block(NamedTuple):
    """`up` is the gate and the up projection, joined."""

    qkv: Product
    out: Product
    up: Product
    down: Product
    heads: Heads
    gate: str


class Pages(NamedTuple):
    """One sequence's cache. `position`, `start` and `place` are int64 on the device, with one entry each."""

    caches: Sequence[Tensor]  # for each block, [pages, kv heads, tokens, a padded key and a padded value]
    table: Tensor | None  # the sequence's pages, as int32, or None for the first alone
    position: Tensor  # of the new token
    start: Tensor | None  # the first position that is no padding
    place: Tensor  # the new token's slot, counted through all pages. If negative, the cache is left alone


class _Weights(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("gain", "codes", "scales", "extra", "bias"))


class _Block(ctypes.Structure):
    _fields_ = (
        *((name, _Weights) for name in ("qkv", "out", "up", "down")),
        *((name, ctypes.c_void_p) for name in ("q_gain", "k_gain", "cache")),
        ("window", ctypes.c_longlong),
    )


@functools.cache
def _step_type(blocks: int) -> type[ctypes.Structure]:
    class Step(ctypes.Structure):
        _fields_ = (
            *((name, ctypes.c_void_p) for name in ("x", "cos", "sin", "position", "start", "place", "table", "rows")),
            *((name, ctypes.c_longlong) for name in ("page_stride", "head_stride")),
            ("page_size", ctypes.c_int),
            *((name, ctypes.c_float) for name in ("eps", "scale")),
            ("blocks", _Block * blocks),
        )

    return Step


def _splits(heads: Heads, grid: int) -> int:
    return min(grid // heads.queries, _MOST_SPLITS)


def kernel(
    dtype: torch.dtype, codec: Codec, gate: str, hidden: int, inner: int, heads: Heads, blocks: int, grid: int
) -> Kernel:
    sizes = ",".join(map(str, (hidden, inner, heads.queries, heads.keys, heads.dim, grid, _splits(heads, grid))))
    model = f"Decoder<{CUDA_TYPES[dtype]},{codec.name},Activation::{gate},{sizes},{_SHARED_BYTES}>"
    return Kernel("persistent.cu", f"decode<{model},{blocks}>")


def takes(blocks: Sequence[Block], dtype: torch.dtype) -> bool:
    """Whether the blocks are alike but for their windows, and have one kind of ternary or grouped weights."""
    products = [product for block in blocks for product in block[:4]]
    if not all(_takes_layer(product.layer, dtype) for product in products):
        return False
    first, device = blocks[0], products[0].layer.codes.device
    norms = [product.norm for product in products] + [norm for block in blocks for norm in block.heads.norms or ()]
    plain = all(n.offset == 0 and n.weight.dtype == dtype and n.eps == _eps(first) for n in norms if n)
    shapes = {(*(product.layer.codes.shape for product in b[:4]), b.heads[:4], b.gate) for b in blocks}
    if not plain or len(shapes) > 1 or first.gate not in ACTIVATIONS or first.heads.dim > WIDEST_HEAD:
        return False
    if device.type != "cuda":
        return True
    codecs, grid = {product.layer.packed(dtype).codec for product in products}, multiprocessors(device)
    fits = all(
        p.layer.codes.nbytes <= grid * _MOST_BYTES and p.layer.out_features <= grid * _CONSUMERS for p in products
    )
    has_room = fits and len(blocks) <= _MOST_BLOCKS and first.heads.queries <= grid
    return has_room and len(codecs) == 1 and architecture(device) == HOPPER


def _takes_layer(layer: Any, dtype: torch.dtype) -> bool:
    is_grouped = isinstance(layer, WeightOnlyLinear) and layer.group in (32, 64, 128) and layer.activations is None
    if not (is_grouped or isinstance(layer, W2A8Linear)) or layer.in_features > _WIDEST:
        return False
    is_whole = layer.in_features % TILE_ROWS == layer.out_features % TILE_ROWS == 0
    return is_whole and (layer.bias is None or layer.bias.dtype == dtype)


def _eps(block: Block) -> float:
    assert block.qkv.norm is not None
    return block.qkv.norm.eps


def decode(blocks: Sequence[Block], x: Tensor, cos: Tensor, sin: Tensor, pages: Pages) -> Tensor:
    """The residual stream [1, hidden] after blocks that `takes` accepts, from that before them.

    `cos` and `sin` start with the token's dim / 2 rotations. Its keys and values are added to the cache.
    """
    if not x.is_cuda:
        return _twin(blocks, x, cos, sin, pages)
    first, cache, grid, x = blocks[0], pages.caches[0], multiprocessors(x.device), aligned(x)
    heads, hidden, inner = first.heads, x.shape[1], first.down.layer.in_features
    # `Rows` in the kernel, which starts with the block's output.
    parts = heads.queries * _splits(heads, grid) * (cache.shape[3] // 2 + 2)
    width = 2 * hidden + inner + first.out.layer.in_features + first.qkv.layer.out_features + 2 * parts
    rows = torch.full((len(blocks), width + -width % 64), -1, dtype=torch.int16, device=x.device)
    step = _step_type(len(blocks))(
        *map(pointer, (x, cos, sin, pages.position, pages.start, pages.place, pages.table, rows)),
        *(stride * cache.itemsize for stride in cache.stride()[:2]),
        cache.shape[2],
        _eps(first),
        heads.scale,
        tuple(_addresses(block, own, x.dtype) for block, own in zip(blocks, pages.caches, strict=True)),
    )
    chosen = kernel(x.dtype, first.qkv.layer.packed(x.dtype).codec, first.gate, hidden, inner, heads, len(blocks), grid)
    launch(chosen, x.device, (grid, 1), _CONSUMERS + 32, [step], _SHARED_BYTES, cooperative=True)
    return rows[-1:, :hidden].view(x.dtype)


def _addresses(block: Block, cache: Tensor, dtype: torch.dtype) -> _Block:
    def weights(norm: Norm | None, layer: Any) -> _Weights:
        return _Weights(*map(pointer, (norm.weight if norm else None, *layer.packed(dtype)[1:], layer.bias)))

    gains = [norm.weight for norm in block.heads.norms] if block.heads.norms else [None, None]
    products = block.qkv, block.out, block.up, block.down
    return _Block(*(weights(*p) for p in products), *map(pointer, (*gains, cache)), block.heads.window or _NO_WINDOW)


def _twin(blocks: Sequence[Block], x: Tensor, cos: Tensor, sin: Tensor, pages: Pages) -> Tensor:
    def run(product: Product, row: Tensor) -> Tensor:
        y: Tensor = product.layer(product.norm.twin(row) if product.norm else row)
        return y

    cos, sin = (both.flatten()[: blocks[0].heads.dim // 2].repeat(1, 1, 2) for both in (cos, sin))
    for block, cache in zip(blocks, pages.caches, strict=True):
        x = x + run(block.out, _attend_twin(block.heads, run(block.qkv, x), cos, sin, cache, pages))
        x = x + run(block.down, gated(run(block.up, x), block.gate))
    return x


def _attend_twin(heads: Heads, qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, pages: Pages) -> Tensor:
    query, key, value = (pad(x[0], (0, -heads.dim % 8)) for x in rotated_twin(heads, qkv[None], cos, sin))
    newest, place, size = torch.cat([key, value], -1), int(pages.place), cache.shape[2]
    position, start = int(pages.position) if place >= 0 else 0, 0 if pages.start is None else int(pages.start)
    earlier = torch.arange(position)[max(start, position + 1 - (heads.window or _NO_WINDOW)) :]
    held = cache[earlier // size if pages.table is None else pages.table[earlier // size], :, earlier % size]
    keys, values = torch.cat([held.transpose(0, 1), newest], 1).chunk(2, -1)
    if place >= 0:
        cache[place // size, :, place % size] = newest[:, 0]
    mixed = scaled_dot_product_attention(query, keys, values, scale=heads.scale, enable_gqa=True)
    return mixed[..., : heads.dim].reshape(1, -1)
