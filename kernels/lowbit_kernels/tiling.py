"""How a product is divided among blocks and warps. The rules were fitted on Hopper."""

import functools
from dataclasses import dataclass

from lowbit_kernels.codec import Codec
from lowbit_kernels.compiler import HOPPER
from lowbit_kernels.tiled import Block

# The tiled kernel's blocks for each batch: warpgroups, tiles for each warp, and blocks on a multiprocessor.
BLOCKS = {
    32: [(1, 1, 2), (2, 1, 2), (3, 1, 1)],
    64: [(1, 1, 2), (2, 1, 2), (3, 1, 1)],
    128: [(1, 1, 2), (2, 1, 1), (3, 1, 1), (2, 2, 1)],
}
LARGEST_BATCH = 32  # that a block of the other kernel takes
WIDEST_FUSED_ROW = 29 << 10  # beside the warps' sums, in the 48 KiB that a block gets without asking


@dataclass(frozen=True)
class Tiling:
    """The template arguments of `product` in `cuda/product.cuh`."""

    tiles: int
    batch8: int
    warps: int
    resident: int
    unroll: int


def prefers_tiled(codec: Codec, m: int, arch: int) -> bool:
    return arch == HOPPER and codec.tiles_well and m > 16


@functools.lru_cache(maxsize=4096)
def choose_block(m: int, n: int, k: int, multiprocessors: int, widths: tuple[int, ...] = ()) -> tuple[Block, int]:
    """The tiled kernel's block, and how many of them split K: whichever is cheapest by a model of its waves.

    If there are `widths`, the block has one of them.
    """
    batch, steps = next((size for size in BLOCKS if m <= size), 128), -(-k // 128)

    def cost(choice: tuple[Block, int]) -> float:
        block, splits = choice
        usable = multiprocessors if splits <= 2 else multiprocessors * 28 // 33  # a cluster lies within one GPC
        # A wave that is not full costs as much as one that is: after a small kernel, its blocks pair up all the same.
        waves = -(-(-(-n // block.width) * -(-m // batch) * splits) // (block.resident * usable))
        multiplying = block.resident * (block.width + 16) * steps / splits  # x costs as much as 16 outputs
        return waves * (multiplying + (4 if splits == 1 else 6) * (block.width + 128))

    blocks = [Block(groups, tiles, batch, resident) for groups, tiles, resident in BLOCKS[batch]]
    blocks = [block for block in blocks if not widths or block.width in widths]
    return min(((block, splits) for block in blocks for splits in range(1, min(steps, 6) + 1)), key=cost)


def choose_tiling(codec: Codec, m: int, tiles: int, steps: int, multiprocessors: int) -> Tiling:
    """For `m` rows of input and `tiles` x `steps` of weights: the most warps with which all blocks start at once."""
    if m > 16:
        return Tiling(tiles=2, batch8=LARGEST_BATCH // 8, warps=4, resident=2, unroll=1)
    # Two tiles share each load of x, and its rounding. `room` is in warps: 32 get 64 registers each, and 16 get 128.
    if codec.slow_to_unpack:
        shared, unroll, room = 1, 1, 32
    elif m > 8:
        shared, unroll, room = 2, 1, 32 if _is_ternary(codec) else 16
    elif codec.activations:
        shared, unroll, room = 2, 1, 32
    elif codec.sparse:
        shared, unroll, room = 2, 2, 16
    else:  # a warp needs about 1 KiB of weights in flight
        shared, unroll, room = 1, 2 if codec.code_bytes < 1024 else 1, 32
    resident = min(-(-tiles // (shared * multiprocessors)), room // 2)
    warps = max(count for count in (2, 4, 8, 16) if count == 2 or count <= min(room // resident, steps // unroll))
    return Tiling(shared, -(-m // 8), warps, resident, unroll)


def choose_few_rows(m: int, tiles: int, steps: int, multiprocessors: int) -> Tiling:
    """For `few_rows` in `cuda/trellis.cu`. More tiles share a warp's rotation of x, where that leaves enough warps."""
    shared = 8 if tiles * steps * m >= 256 * multiprocessors else 4
    warps, resident = (8, 4) if m <= 2 else (4, 6)
    return Tiling(shared, batch8=1, warps=warps, resident=resident, unroll=2)


def _is_ternary(codec: Codec) -> bool:
    return codec.activations is not None and codec.code_bytes == 512


def fuses_rounding(m: int, k: int) -> bool:
    """Each block then rounds the input itself, which saves a launch only for one row that fits in shared memory."""
    return m == 1 and k <= WIDEST_FUSED_ROW


def choose_batch_size(tokens: int, top_k: int, experts: int) -> int:
    """How many of an expert's rows a block takes: enough for most experts. At 1, the rows are not sorted."""
    mean = tokens * top_k / experts
    if tokens <= 1 or mean <= 0.25:  # too few tokens share an expert to pay for the sorting
        return 1
    return next((size for size, most in ((8, 4), (16, 8), (32, 32), (64, 160)) if mean <= most), 128)


def choose_expert_tiling(codec: Codec, batch_size: int, tiles: int, steps: int, multiprocessors: int) -> Tiling:
    """For `tiles` in all batches: enough warps to fill the GPU, each of which takes from 2 to 8 steps if it can."""
    if tiles <= 8 * multiprocessors:  # all blocks start at once, as those of a single matrix do
        return choose_tiling(codec, batch_size, tiles, steps, multiprocessors)
    filling = 24 * multiprocessors // -(-tiles // 2)
    most = max(min(filling, steps // 2), steps // 8, 1)
    each = -(-steps // min(most, 8))
    warps, batch8 = -(-steps // each), -(-min(batch_size, LARGEST_BATCH) // 8)
    return Tiling(tiles=2, batch8=batch8, warps=warps, resident=(16 if batch8 <= 2 else 8) // warps, unroll=1)


def choose_expert_block(codec: Codec, batch_size: int) -> Block:
    """An expert's blocks are short, so several share a multiprocessor: one multiplies while another starts or ends."""
    if codec.slow_to_unpack:
        return Block(groups=2, tiles=1, batch=batch_size, resident=2 if batch_size < 128 else 1)
    if batch_size == 32:
        return Block(groups=1, tiles=2, batch=32, resident=3 if codec.code_bytes <= 1024 else 2)
    return Block(2, 1, 64, 2) if batch_size == 64 else Block(2, 2, 128, 1)
