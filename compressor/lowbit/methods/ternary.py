"""BitNet b1.58's absmean rounding: each weight becomes -1, 0 or 1, times the matrix's mean magnitude."""

import torch
from torch import Tensor

from lowbit.quant.grid import Grid, TernaryGrid
from lowbit.quant.pieces import copied_pieces, pieces, portable_sum_
from lowbit.quant.weights import Weights

LEAST_SCALE = 1e-5  # the floor that BitNet's training puts on a scale


def ternarize(matrix: Tensor, grid: Grid) -> Weights:
    if not isinstance(grid, TernaryGrid):
        return _in_groups(matrix, grid)
    scales = exact_scales(matrix, by_row=grid.block.rows == 1)
    if scales is None:
        total = torch.stack([portable_sum_(values.abs_()) for _, values in copied_pieces(matrix)]).sum()
        scales = matrix.new_full((1, 1), max(float(total) / matrix.numel(), LEAST_SCALE), dtype=torch.float32)
    factors = scales.reciprocal().expand(len(matrix), 1)
    codes = torch.empty_like(matrix, dtype=torch.int8)
    for rows, values in copied_pieces(matrix):
        codes[rows] = values.mul_(factors[rows]).round_().clamp_(-1, 1)
    return Weights(codes, grid, _as_stored(scales, grid).expand(grid.block.counts(matrix.shape)).contiguous())


def _in_groups(matrix: Tensor, grid: Grid) -> Weights:
    """Each group's scale starts as its mean magnitude, and is refitted to the weights that do not round to zero."""
    scales, codes = [], torch.empty_like(matrix, dtype=torch.int8)
    for rows, values in copied_pieces(matrix):
        groups = values.view(len(values), -1, grid.block.group_size(matrix.shape[1]))
        magnitudes = groups.abs()
        means = magnitudes.mean(2, keepdim=True)
        for _ in range(3):
            kept = magnitudes >= means / 2
            means = (magnitudes * kept).sum(2, keepdim=True) / kept.sum(2, keepdim=True)
        scales.append(grid.stored_scales(means))
        codes[rows] = groups.div_(scales[-1]).round_().clamp_(-1, 1).view_as(values)
    return Weights(codes, grid, torch.cat(scales)[..., 0])


def exact_scales(matrix: Tensor, by_row: bool) -> Tensor | None:
    """The float32 scales of a matrix that is ternary already, else None. Absmean would shrink such a matrix."""
    largest = []
    for rows in pieces(matrix):
        magnitudes = matrix[rows].abs()
        largest.append(magnitudes.amax(1, keepdim=True))
        if not ((magnitudes == largest[-1]) | (magnitudes == 0)).all():
            return None
    scales = torch.cat(largest).float()
    scales = torch.where(scales == 0, float(scales.max()) or 1, scales)
    if by_row:
        return scales
    return scales[:1] if (scales == scales[0]).all() else None


def _as_stored(scales: Tensor, grid: Grid) -> Tensor:
    """The scales as a reader will find them, after the format has rounded them or their inverses."""
    if not grid.inverse_scales:
        return grid.stored_scales(scales) if grid.fixed_group else scales.to(grid.scale_dtype)
    inverses = scales.reciprocal().clamp(max=torch.finfo(grid.scale_dtype).max)
    return inverses.to(grid.scale_dtype).float().reciprocal()
