"""Launch the Hopper kernel of `cuda/tiled.cuh`."""

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit_kernels.codec import Codec, Operands
from lowbit_kernels.compiler import Kernel
from lowbit_kernels.launcher import CUDA_TYPES, launch, tensor_map

SHARED_BYTES = 228 << 10  # of a multiprocessor, of which each block reserves 1 KiB
_MOST_STAGES = 12
_FACTORS_BYTES = 12  # of `Factors` in cuda/product.cuh; each multiplying thread shares one


@dataclass(frozen=True)
class Block:
    """`groups` warpgroups, with `tiles` tiles for each warp, take `batch` rows. `resident` share a multiprocessor."""

    groups: int
    tiles: int
    batch: int
    resident: int

    @property
    def width(self) -> int:
        return self.groups * self.tiles * 64

    @property
    def multiplying_threads(self) -> int:
        return self.groups * 128

    def stage_bytes(self, codec: Codec) -> int:
        weights = self.width // 16 * (codec.code_bytes + codec.scale_bytes + codec.extra_bytes)
        return _in_kib(weights + self.batch * 128 * codec.input_bytes)

    def stages(self, codec: Codec) -> int:
        return min((SHARED_BYTES // self.resident - 2048) // self.stage_bytes(codec), _MOST_STAGES)

    def shared_bytes(self, codec: Codec) -> int:
        sums = _in_kib(4 * self.batch * (self.width + 4) + _FACTORS_BYTES * self.multiplying_threads)
        return max(self.stages(codec) * self.stage_bytes(codec), sums) + 16 * self.stages(codec)


@functools.cache
def kernel(codec: Codec, out: torch.dtype, block: Block, experts: bool = False) -> Kernel:
    numbers = block.groups, block.tiles, block.batch, block.stages(codec), block.resident, block.shared_bytes(codec)
    return Kernel(codec.source, f"tiled<{codec.name},{CUDA_TYPES[out]},{','.join(map(str, numbers))},{int(experts)}>")


def launch_tiled(
    codec: Codec,
    block: Block,
    splits: int,
    operands: Operands,
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor],
    out: torch.dtype,
    batches: int = 0,
) -> None:
    """`tensors` are the codes, scales, extra and x that `operands` points to. Only experts have `batches`."""
    codes, scales, extra, x = tensors
    tiles, device = block.width // 16, x.device

    def rows(tensor: Tensor | None, box: tuple[int, int], swizzle: bool = False) -> bytes:
        if tensor is None or box[1] == 0:
            return bytes(128)
        return tensor_map(device, tensor.data_ptr(), (1, len(tensor), tensor.nbytes // len(tensor)), (1, *box), swizzle)

    lines = codec.code_bytes // 128
    maps = [
        tensor_map(device, codes.data_ptr(), (len(codes), codes.shape[1] * lines, 128), (tiles, lines, 128), True),
        rows(scales, (tiles, codec.scale_bytes)),
        rows(extra, (tiles, codec.extra_bytes)),
        rows(x, (block.batch, 128), swizzle=True),
    ]
    across = -(-operands.N // block.width)
    launch(
        kernel(codec, out, block, batches > 0),
        device,
        grid=(across, 1, batches) if batches else (-(-operands.M // block.batch) * splits, across),
        threads=block.multiplying_threads + (128 if block.tiles * block.batch > 128 else 32),
        arguments=[ctypes.create_string_buffer(b"".join(maps), 512), operands, ctypes.c_int(splits)],
        shared_bytes=block.shared_bytes(codec),
        cluster=splits,
    )


def _in_kib(size: int) -> int:
    return size + -size % 1024
