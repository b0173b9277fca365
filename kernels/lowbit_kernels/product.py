"""A product with packed weights: on the kernel of `cuda/product.cuh`, or for larger batches on the tiled one."""

import torch
from torch import Tensor

from lowbit_kernels import tiling
from lowbit_kernels.codec import Codec, Operands, Packed, RouteOperands
from lowbit_kernels.compiler import Kernel
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import CUDA_TYPES, architecture, launch, multiprocessors, pointer
from lowbit_kernels.layout import STEP_COLUMNS, TILE_ROWS, aligned
from lowbit_kernels.rounding import round_activations
from lowbit_kernels.routing import Routes
from lowbit_kernels.tiled import launch_tiled

_MOST_BATCHES = 65535  # the depth of a grid


def kernel(
    codec: Codec, out: torch.dtype, shape: tiling.Tiling, ragged: bool, rounds: bool, experts: bool = False
) -> Kernel:
    numbers = shape.tiles, shape.batch8, shape.warps, shape.resident, shape.unroll, *map(int, (ragged, rounds, experts))
    return Kernel(codec.source, f"product<{codec.name},{CUDA_TYPES[out]},{','.join(map(str, numbers))}>")


def product(
    codec: Codec,
    x: Tensor,
    codes: Tensor,
    n: int,
    *,
    scales: Tensor | None = None,
    extra: Tensor | None = None,
    bias: Tensor | None = None,
    x_scales: Tensor | None = None,
    out: torch.dtype | None = None,
) -> Tensor:
    """x W^T + bias, where `codes` is uint8 [tiles, steps, bytes].

    For a codec with 8-bit activations, x is either rounded already, with a scale for each row in
    `x_scales`, or is rounded here, to the one scale in `x_scales` or else to each row's own.
    """
    x = aligned(x)
    m, k = x.shape
    y = torch.empty(m, n, dtype=out or x.dtype, device=x.device)
    if m == 0:
        return y
    rounds = codec.activations not in (None, x.dtype)
    if rounds and not tiling.fuses_rounding(m, k):
        (x, x_scales), rounds = round_activations(x, codec.activations, x_scales), False
    operands = Operands(*map(pointer, (codes, scales, extra, x, x_scales, bias, y)), m, n, k)
    if tiling.prefers_tiled(codec, m, architecture(x.device)):
        block, splits = tiling.choose_block(m, n, k, multiprocessors(x.device))
        launch_tiled(codec, block, splits, operands, (codes, scales, extra, x), y.dtype)
    else:
        launch_product(codec, operands, codes, y.dtype, rounds)
    return y


def launch_product(codec: Codec, operands: Operands, codes: Tensor, out: torch.dtype, rounds: bool = False) -> None:
    m, k, (tiles, steps) = operands.M, operands.K, codes.shape[:2]
    shape = tiling.choose_tiling(codec, m, tiles, steps, multiprocessors(codes.device))
    launch(
        kernel(codec, out, shape, k % (STEP_COLUMNS * shape.unroll) != 0, rounds),
        codes.device,
        grid=(-(-tiles // shape.tiles), -(-m // (8 * shape.batch8))),
        threads=32 * shape.warps,
        arguments=[operands],
        shared_bytes=k if rounds else 0,
    )


def launch_routed(
    weights: Packed, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, y: Tensor, routes: Routes, settled: bool
) -> None:
    """The product of a stack of experts, into `y`. Rotated weights have as many rows of `x` as `y` for each part."""
    codec, codes, scales, extra = weights
    (total, n), m, k = y.shape, min(len(x), len(y)), x.shape[1]
    if routes.batches is None:
        batches, parts = m, total // m
    else:
        batches, parts = len(routes.batches), -(-routes.batch_size // tiling.LARGEST_BATCH)
    if batches > _MOST_BATCHES:
        raise UnsupportedError(f"{len(routes.choices)} tokens are too many for one expert product; pass them in parts")
    where = RouteOperands(pointer(routes.batches), pointer(routes.choices), routes.experts, settled)
    operands = Operands(*map(pointer, (codes, scales, extra, x, x_scales, bias, y)), m, n, k, where)
    if tiling.prefers_tiled(codec, routes.batch_size, architecture(x.device)):
        block = tiling.choose_expert_block(codec, routes.batch_size)
        launch_tiled(codec, block, 1, operands, (codes, scales, extra, x), y.dtype, batches)
        return
    tiles, steps = n // TILE_ROWS, codes.shape[1]
    all_tiles = batches * parts * tiles
    shape = tiling.choose_expert_tiling(codec, routes.batch_size, all_tiles, steps, multiprocessors(x.device))
    chosen = kernel(codec, y.dtype, shape, k % (STEP_COLUMNS * shape.unroll) != 0, rounds=False, experts=True)
    launch(chosen, x.device, (-(-tiles // shape.tiles), parts, batches), 32 * shape.warps, [operands])
