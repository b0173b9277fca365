"""Move a matrix from one grid to another that holds every one of its numbers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lowbit.quant.grid import Block, Grid
from lowbit.quant.weights import Weights


def holds(new: Grid, old: Grid, shape: Sequence[int]) -> bool:
    """Whether any matrix on `old` is on `new` too, if its scales keep their type."""
    if new.type != old.type or new.positive_scales:  # nothing says that the old scales are positive
        return False
    needed = old.bits + (old.zero_points and not new.zero_points)  # a code less its zero point takes one more bit
    sides = zip((new.block.rows, new.block.columns), (old.block.rows, old.block.columns), shape, strict=True)
    return new.bits >= needed and all(_within(inner or side, outer or side, side) for inner, outer, side in sides)


def _within(inner: int, outer: int, side: int) -> bool:
    return outer >= side or outer % inner == 0


def regrid(weights: Weights, grid: Grid) -> Weights:
    """The same matrix on a grid that `holds` it. An input scale belongs to the old activations, and is dropped."""
    assert weights.grid is not None
    codes, old, zeros = weights.codes, weights.grid.block, weights.zeros
    scales = _spread(weights.block_scales, old, grid.block, codes.shape).to(grid.scale_dtype)
    if zeros is not None and grid.zero_points:
        zeros = _spread(zeros, old, grid.block, codes.shape)
    elif zeros is not None:
        codes, zeros = codes - _spread(zeros, old, Block(1, 1), codes.shape), None
    elif grid.zero_points:
        zeros = torch.zeros_like(scales, dtype=torch.int8)
    return replace(weights, codes=codes, grid=grid, scales=scales, zeros=zeros, input_scale=None)


def _spread(values: Tensor, old: Block, new: Block, shape: Sequence[int]) -> Tensor:
    """A value for each old block -> one for each new block, which takes that of the block in which it begins."""
    for dim, (inner, outer) in enumerate(((new.rows, old.rows), (new.columns, old.columns))):
        starts = torch.arange(0, shape[dim], inner or shape[dim], device=values.device)
        values = values.index_select(dim, starts // (outer or shape[dim]))
    return values
