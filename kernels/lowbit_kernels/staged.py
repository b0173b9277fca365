"""A norm and the ternary product of its one row, in one launch (`cuda/staged.cu`)."""

import torch
from torch import Tensor

from lowbit_kernels.codec import Operands
from lowbit_kernels.compiler import HOPPER, Kernel
from lowbit_kernels.launcher import CUDA_TYPES, architecture, launch, multiprocessors, pointer
from lowbit_kernels.layout import aligned
from lowbit_kernels.pointwise import Norm, RowOperands, gated, rms_norm
from lowbit_kernels.w2a8 import CODEC, W2A8Linear

_MOST_BYTES = 160 << 10  # of a multiprocessor's 228 KiB, which leaves room for the kernel before it
_MOST_TILES, _MOST_STEPS = 16, 128  # a thread writes one output, and the block's registers hold the row


def _threads(steps: int) -> int:
    return 512 if steps <= 32 else 1024


def kernel(
    dtype: torch.dtype, tiles: int, steps: int, branch_norm: bool, residual: bool, norm: bool, gate: str | None
) -> Kernel:
    numbers = ",".join(str(int(number)) for number in (_threads(steps), tiles, steps, branch_norm, residual, norm))
    return Kernel("staged.cu", f"staged_product<{CUDA_TYPES[dtype]},{numbers},Activation::{gate or 'none'}>")


def _share(layer: W2A8Linear, parts: int) -> int:
    """How many tiles a block takes, from each of the equal parts of the outputs."""
    return -(-len(layer.codes) // (parts * multiprocessors(layer.codes.device)))


def takes(layer: torch.nn.Module, dtype: torch.dtype) -> bool:
    """Whether the layer is ternary and fits in the GPU's shared memory, with a gate or without, for rows of `dtype`."""
    if not isinstance(layer, W2A8Linear) or layer.in_features % 16:
        return False
    if layer.bias is not None and layer.bias.dtype != dtype:  # the kernel would read it while it is being converted
        return False
    if not layer.codes.is_cuda:
        return True
    tiles, steps = 2 * _share(layer, 2), layer.codes.shape[1]
    fits = tiles <= _MOST_TILES and steps <= _MOST_STEPS and tiles * steps * CODEC.code_bytes <= _MOST_BYTES
    return fits and architecture(layer.codes.device) == HOPPER


def product(
    layer: W2A8Linear,
    x: Tensor,
    norm: Norm | None,
    *,
    branch_gain: Tensor | None = None,
    residual: Tensor | None = None,
    gate: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The layer's output for `rms_norm` of the one row `x`, or for `x`, and the residual as `rms_norm` leaves that.

    `gate` activates the first half of the output and multiplies the second by that. Each half is whole tiles.
    """
    layer.check_input(x)
    if not x.is_cuda:
        values, _, total = rms_norm(x, norm, branch_gain=branch_gain, residual=residual) if norm else (x, None, x)
        return gated(layer(values), gate) if gate else layer(values), total
    (n, k), parts = (layer.out_features, layer.in_features), 2 if gate else 1
    tiles, steps = _share(layer, parts), layer.codes.shape[1]
    x, y = aligned(x), x.new_empty(1, n // parts)
    residual, total = (None, x) if residual is None else (aligned(residual), torch.empty_like(x))
    gain, eps, offset = norm or (None, 0, 0)
    launch(
        kernel(x.dtype, tiles, steps, branch_gain is not None, residual is not None, norm is not None, gate),
        x.device,
        grid=(-(-len(layer.codes) // (parts * tiles)), 1),
        threads=_threads(steps),
        arguments=[
            RowOperands(*map(pointer, (x, residual, branch_gain, gain, total)), k // 8, eps, offset),
            Operands(*map(pointer, (layer.codes, layer.scales, None, None, None, layer.bias, y)), 1, n, k),
        ],
        shared_bytes=parts * tiles * steps * CODEC.code_bytes,
    )
    return y, total
