"""Find the MUL1 trellis codes that lie nearest to tiles of weights (`cuda/viterbi.cu`).

A *node* is the 16 - `bits` bits that two neighbouring states share. A tile's path has to end at the node where it
began. So a first search, with free ends, goes round from position 128. A second one starts and ends at the node at
which the first crossed from 255 to 0. Costs are integers, so the kernel and its twin find the same path.
"""

import ctypes

import torch
from torch import Tensor

from lowbit_kernels.compiler import Kernel
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.launcher import OLDEST_ARCH, launch, multiprocessors, pointer, require
from lowbit_kernels.trellis import MUL1_START, MUL1_STEP, POSITIONS, STATES, byte_sums

_FREE, _UNREACHED = -(2**31), 2**30  # the kernel's unsigned costs, moved into int32
_LARGEST_SUM = 1020
# For each number of bits: a block's threads, and the words that hold a thread's choices at one position.
_BLOCKS = {1: (1024, 1), 2: (512, 2), 3: (512, 2), 4: (512, 1), 5: (512, 1), 6: (256, 1), 7: (256, 1), 8: (256, 1)}


def kernel(bits: int, positions: int = POSITIONS) -> Kernel:
    return Kernel("viterbi.cu", "viterbi<{},{},{},{}>".format(bits, *_BLOCKS[bits], positions))


def encode(tiles: Tensor, bits: int) -> Tensor:
    """The int32 states of a ring for each row of `tiles` [..., 256], with a small squared error.

    The code book suits values of about unit variance. Those past its ends, at 3.45, count as lying there, and NaN
    as zero, so that the host never waits to check them.
    """
    if bits not in _BLOCKS:
        raise ValueError(f"the search takes a whole number of bits from 1 to 8, not {bits}")
    if tiles.shape[-1:] != (POSITIONS,):
        raise ValueError(f"a tile has {POSITIONS} weights, but the tiles are {[*tiles.shape]}")
    bits = int(bits)
    sums = (tiles.float().nan_to_num() - MUL1_START) * (1 / MUL1_STEP) - 1024  # the byte sums that would fit exactly
    targets = (sums.clamp(0, _LARGEST_SUM) * 2).round().int().reshape(-1, POSITIONS) << (bits + 1) // 2
    if len(targets) == 0:
        return targets.view(tiles.shape)
    if tiles.is_cuda:
        return search(targets.contiguous(), bits).view(tiles.shape)
    return torch.cat([_search_twin(few, bits) for few in targets.split(4)]).view(tiles.shape)


def search(targets: Tensor, bits: int) -> Tensor:
    """The kernel alone, for int32 `targets` [tiles, positions] as `encode` scales them."""
    device, (threads, words), shared = targets.device, _BLOCKS[bits], 4 * STATES >> bits
    require(device, OLDEST_ARCH, "lowbit's kernels")
    room = torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    if shared > room:
        raise UnsupportedError(f"the search at {bits} bit needs {shared >> 10} KiB of shared memory; use more bits")
    blocks = min(len(targets), multiprocessors(device) * 1024 // threads)
    states, trail = torch.empty_like(targets), targets.new_empty(blocks, targets.shape[1], words, threads)
    arguments = [*map(pointer, (targets, states, trail)), ctypes.c_int(len(targets))]
    launch(kernel(bits, targets.shape[1]), device, (blocks, 1), threads, arguments, shared_bytes=shared)
    return states


def _search_twin(targets: Tensor, bits: int) -> Tensor:
    ways, nodes = 1 << bits, torch.arange(STATES >> bits, dtype=torch.int32)
    book = (byte_sums(targets.device) * 2 << (bits + 1) // 2).int().view(ways, -1, ways)
    trail = torch.empty(POSITIONS, len(targets), len(nodes), dtype=torch.uint8)

    def advance(costs: Tensor, positions: range) -> Tensor:
        for p in positions:
            tagged = (costs | nodes >> 16 - 2 * bits).view(len(targets), ways, -1, 1)
            errors = (book - targets[:, p, None, None, None]).square_()
            best = errors.add_(tagged).amin(1).flatten(1).clamp_(max=_UNREACHED)
            trail[p], costs = best & ways - 1, best & -ways
        return costs

    def trace(node: Tensor, end: int) -> Tensor:
        states = []
        for p in reversed(range(end)):
            states.append(trail[p].gather(1, node).long() * len(nodes) + node)
            node = states[-1] >> bits
        return torch.cat(states[::-1], 1)

    half = POSITIONS // 2
    free = advance(nodes.new_full((len(targets), len(nodes)), _FREE), range(-half, half))
    seam = trace(free.argmin(1, keepdim=True), half)[:, :1] >> bits
    advance(torch.where(nodes == seam, _FREE, _UNREACHED).int(), range(POSITIONS))
    return trace(seam, POSITIONS).int()
