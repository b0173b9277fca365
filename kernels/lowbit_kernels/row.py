"""A product of one row, in one launch with the steps around it (`cuda/row.cuh`)."""

import torch
from torch import Tensor

from lowbit_kernels import pointwise
from lowbit_kernels.codec import Codec, Operands
from lowbit_kernels.compiler import HOPPER, Kernel
from lowbit_kernels.launcher import CUDA_TYPES, architecture, launch, multiprocessors, pointer
from lowbit_kernels.layout import STEP_COLUMNS, TILE_ROWS, aligned
from lowbit_kernels.ops import PackedLinear
from lowbit_kernels.pointwise import Norm, RowOperands

_WARPS, _DEPTH, _LATE, _AHEAD = 16, 2, 0, 4096
_SHARED_BYTES = 109 << 10  # with the 4 KiB of a block's other arrays, half of what a multiprocessor has
_MOST_UNITS = 8
_WIDEST = 1 << 15


def takes(layer: torch.nn.Module, x: Tensor, gated: bool = False) -> bool:
    """Whether `product` runs this layer on `x` [rows, width]."""
    if len(x) != 1 or not isinstance(layer, PackedLinear) or not layer.takes_plain_rows:
        return False
    return (
        x.is_cuda
        and architecture(x.device) == HOPPER
        and layer.packed(x.dtype).codec.tiles_well
        and layer.in_features % 16 == 0
        and layer.in_features <= _WIDEST
        and (layer.bias is None or layer.bias.dtype == x.dtype)
        and not (gated and layer.out_features % (2 * TILE_ROWS))
    )


def kernel(codec: Codec, dtype: torch.dtype, steps: int, before: tuple[bool, bool, bool], gate: str | None) -> Kernel:
    """`before` says whether there is a branch's norm, a residual and a norm."""
    for_weights = _SHARED_BYTES - steps * STEP_COLUMNS * codec.input_bytes
    units = min(
        for_weights // (_WARPS * (codec.code_bytes + codec.scale_bytes + codec.extra_bytes)), _MOST_UNITS * _DEPTH
    )
    depth = min(units, _DEPTH)
    numbers = ",".join(map(str, (_WARPS, steps, units // depth, depth, *map(int, before))))
    return Kernel(
        codec.source,
        f"row_product<{codec.name},{CUDA_TYPES[dtype]},{numbers},Activation::{gate or 'none'},{_LATE},{_AHEAD}>",
    )


def product(
    layer: PackedLinear,
    x: Tensor,
    norm: Norm | None = None,
    *,
    branch_gain: Tensor | None = None,
    residual: Tensor | None = None,
    then_gate: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`pointwise.rms_norm` if there is a norm, the layer, and `pointwise.gated` if there is a gate.

    Returns the output, and the residual as `rms_norm` does. A layer that the kernel does not take runs step by step.
    """
    layer.check_input(x)
    if not takes(layer, x, then_gate is not None):
        values, _, x = pointwise.rms_norm(x, norm, branch_gain=branch_gain, residual=residual) if norm else (x, None, x)
        y = layer(values)
        return pointwise.gated(y, then_gate) if then_gate else y, x
    codec, codes, scales, extra = layer.packed(x.dtype)
    (tiles, steps), halves = codes.shape[:2], 2 if then_gate else 1
    x, y = aligned(x), x.new_empty(1, layer.out_features // halves)
    residual, total = (None, x) if residual is None else (residual.contiguous(), torch.empty_like(x))
    gain, eps, offset = norm or (None, 0, 0)
    weights = Operands(
        *map(pointer, (codes, scales, extra, None, None, layer.bias, y)), 1, layer.out_features, layer.in_features
    )
    inputs = RowOperands(*map(pointer, (x, residual, branch_gain, gain, total)), layer.in_features // 8, eps, offset)
    before = branch_gain is not None, residual is not None, norm is not None
    blocks = max(min(tiles // halves, multiprocessors(x.device)), -(-tiles // (2 * _WARPS)))
    chosen = kernel(codec, x.dtype, steps, before, then_gate)
    launch(chosen, x.device, (blocks, 1), 32 * _WARPS, [weights, inputs], _SHARED_BYTES)
    return y, total
