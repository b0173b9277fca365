"""Rotary attention over a static cache (`cuda/attention.cu`). Sequences are padded on the left."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from lowbit_kernels.compiler import HOPPER, Kernel
from lowbit_kernels.launcher import CUDA_TYPES, Sides, architecture, launch, multiprocessors, pointer
from lowbit_kernels.pointwise import Norm

WIDEST_HEAD = 256
_WARPS, _THREADS = 4, 256
_SLOTS_PER_SPLIT = 64
_LARGEST_CLUSTER, _LONGEST_CLUSTERED = 8, 4096  # more slots gain more from further blocks than from a quick merge
_POINTERS = (
    "qkv",
    "cos",
    "sin",
    "q_gain",
    "k_gain",
    "slot",
    "starts",
    "queries",
    "cache",
    "partial",
    "finished",
    "out",
)


class _Operands(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in ("tokens", "heads", "kv_heads", "capacity", "window")),
        *((name, ctypes.c_float) for name in ("eps", "offset", "scale")),
    )


def padded_dim(dim: int) -> int:
    """A head is stored in whole vectors of 16 bytes."""
    return dim + -dim % 8


def store_kernel(dtype: torch.dtype, dim: int) -> Kernel:
    return Kernel("attention.cu", f"rotate_and_store<{CUDA_TYPES[dtype]},{dim},{_WARPS}>")


def attend_kernel(dtype: torch.dtype, dim: int, cluster: bool, resident: int) -> Kernel:
    return Kernel("attention.cu", f"attend<{CUDA_TYPES[dtype]},{dim},{_THREADS},{resident},{int(cluster)}>")


def _divide(heads: int, slots: int, device: torch.device) -> tuple[int, int, int]:
    """The blocks that share a head's slots, those in a cluster, and those that must fit on a multiprocessor."""
    units = multiprocessors(device)
    splits = max(1, min(2 * units // heads, -(-slots // _SLOTS_PER_SPLIT)))
    if architecture(device) != HOPPER or splits == 1 or (splits > _LARGEST_CLUSTER and slots > _LONGEST_CLUSTERED):
        return splits, 1, 3
    # Clusters that fill the GPU could not all start while the product before them runs.
    cluster = min(splits, _LARGEST_CLUSTER, max(3 * units // (2 * heads), 2))
    return cluster, cluster, 2


class Heads(NamedTuple):
    """One layer's attention. With `norms`, queries and keys are normalised before they are rotated."""

    queries: int
    keys: int
    dim: int
    scale: float
    window: int | None = None  # how many tokens each one sees, itself included
    norms: tuple[Norm, Norm] | None = None


class AttentionCache:
    """One layer's keys and values.

    `slot` [1] is where the next token goes, and `starts` [batch] is each sequence's first real slot. Both are
    int64 on the device, and the caller advances them, so that one CUDA graph serves every step.

    The methods take `qkv` [batch, tokens, q + k + v] with `cos` and `sin` [batch, tokens, dim]. They append the keys
    and values, and return [batch, tokens, q].
    """

    def __init__(self, heads: Heads, slot: Tensor, starts: Tensor, capacity: int, dtype: torch.dtype) -> None:
        self.heads, self.slot, self.starts, self.window = heads, slot, starts, heads.window or capacity
        self.cache = slot.new_zeros(len(starts), heads.keys, capacity, 2 * padded_dim(heads.dim), dtype=dtype)
        self.keys, self.values = self.cache.chunk(2, -1)
        self.finished = slot.new_zeros(len(starts) * heads.queries, dtype=torch.int32)

    def prefill(self, qkv: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        """For tokens from slot 0 on. `mask` is the result of `prompt_mask`."""
        queries = (self._store if qkv.is_cuda else self._store_twin)(qkv, cos, sin)
        return self._attend_densely(queries, 0, qkv.shape[1], mask)

    def prompt_mask(self, tokens: int, padded: bool) -> Tensor | None:
        """None where each token sees all before it. Layers with the same window can share it."""
        if not padded and tokens <= self.window:
            return None
        slots = torch.arange(tokens, device=self.slot.device)
        back = slots[:, None] - slots
        visible = (back >= 0) & (back < self.window) & (slots >= self.starts[:, None, None])
        return (visible | (back == 0))[:, None]  # padding sees itself, or it would be NaN

    def decode(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """For one token."""
        (batch, _, capacity, padded), heads = self.keys.shape, self.heads
        if not qkv.is_cuda:
            end = int(self.slot) + 1
            first = max(end - self.window, 0)
            mask = (torch.arange(first, end) >= self.starts[:, None])[:, None, None]
            return self._attend_densely(self._store_twin(qkv, cos, sin), first, end, mask)
        blocks = batch * heads.queries
        splits, cluster, resident = _divide(blocks, min(capacity, self.window), qkv.device)
        out = qkv.new_empty(batch, 1, heads.queries * heads.dim)
        partial = qkv.new_empty(blocks * splits * (padded + 2), dtype=torch.float32)
        kernel, grid = attend_kernel(qkv.dtype, heads.dim, cluster > 1, resident), (splits, heads.queries, batch)
        self._launch(kernel, grid, _THREADS, cluster, qkv, cos=cos, sin=sin, partial=partial, out=out)
        return out

    def _attend_densely(self, queries: Tensor, first: int, end: int, mask: Tensor | None) -> Tensor:
        keys, values = self.keys[:, :, first:end], self.values[:, :, first:end]
        out = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=self.heads.scale, enable_gqa=True
        )
        return out[..., : self.heads.dim].transpose(1, 2).flatten(2)

    def _store(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Returns the rotated queries [batch, heads, tokens, padded dim]."""
        (batch, tokens, _), heads = qkv.shape, self.heads
        queries = qkv.new_empty(batch, heads.queries, tokens, self.keys.shape[3])
        grid = batch * tokens, -(-(heads.queries + 2 * heads.keys) // _WARPS), 1
        self._launch(store_kernel(qkv.dtype, heads.dim), grid, 32 * _WARPS, 1, qkv, cos=cos, sin=sin, queries=queries)
        return queries

    def _launch(self, kernel: Kernel, grid: Sides, threads: int, cluster: int, qkv: Tensor, **tensors: Tensor) -> None:
        heads, eps, offset = self.heads, 0.0, 0.0
        tensors = {name: tensor.contiguous() for name, tensor in (tensors | {"qkv": qkv}).items()}
        if heads.norms:
            (tensors["q_gain"], eps, offset), (tensors["k_gain"], _, _) = heads.norms
        addresses = (pointer(tensors.get(name, getattr(self, name, None))) for name in _POINTERS)
        sizes = qkv.shape[1], heads.queries, heads.keys, self.keys.shape[2], self.window
        launch(
            kernel,
            qkv.device,
            grid,
            threads,
            [_Operands(*addresses, *sizes, eps, offset, heads.scale)],
            cluster=cluster,
        )

    def _store_twin(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        queries, keys, values = rotated_twin(self.heads, qkv, cos, sin)
        slots, dim = slice(int(self.slot), int(self.slot) + qkv.shape[1]), self.heads.dim
        self.keys[:, :, slots, :dim], self.values[:, :, slots, :dim] = keys, values
        return pad(queries, (0, -dim % 8))


def rotated_twin(heads: Heads, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [batch, heads, tokens, dim]."""
    by_head = qkv.view(*qkv.shape[:2], -1, heads.dim).transpose(1, 2)
    q, k, v = by_head.split([heads.queries, heads.keys, heads.keys], 1)
    if heads.norms:
        q, k = heads.norms[0].twin(q), heads.norms[1].twin(k)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.float().chunk(2, -1)
        return (x.float() * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]).to(x.dtype)

    return rotate(q), rotate(k), v
