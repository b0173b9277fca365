"""Round to nearest."""

import torch
from torch import Tensor

from lowbit.quant.grid import Grid
from lowbit.quant.pieces import INTEGERS, copied_pieces, portable_sum_
from lowbit.quant.weights import Weights


def round_to_nearest(matrix: Tensor, grid: Grid, clip: bool = False) -> Weights:
    return round_to(matrix, grid, *fit_scales(matrix, grid, clip))


def round_to(matrix: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None) -> Weights:
    """The nearest codes under scales and zero points that are already chosen."""
    codes = torch.empty_like(matrix, dtype=grid.code_dtype)
    steps = grid.block.by_row(scales.float(), matrix.shape)[..., None]
    offsets = None if zeros is None else zeros.float()[..., None]
    for rows, values in copied_pieces(matrix):
        groups = values.view(len(values), steps.shape[1], -1)
        grid.encode_(groups, steps[rows], None if offsets is None else offsets[rows])
        codes[rows] = values
    return Weights(codes, grid, scales, zeros)


def fit_scales(matrix: Tensor, grid: Grid, clip: bool = False) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points. With `clip`, each group takes whichever of the grid's ranges rounds it best."""
    low, high = _extremes(matrix, grid)
    scales, zeros = grid.fit(low, high)
    if not (clip and grid.clips) or grid.block.rows != 1:
        return scales, zeros
    least = _squared_errors(matrix, grid, scales, zeros)
    for share in grid.clips:
        new_scales, new_zeros = grid.fit(low * share, high * share)
        errors = _squared_errors(matrix, grid, new_scales, new_zeros)
        scales = torch.where(errors < least, new_scales, scales)
        if zeros is not None and new_zeros is not None:
            zeros = torch.where(errors < least, new_zeros, zeros)
        least = torch.minimum(errors, least)
    return scales, zeros


def _squared_errors(matrix: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None) -> Tensor:
    steps, sums = scales.float()[..., None], []
    for rows, values in copied_pieces(matrix):
        groups = values.view(len(values), scales.shape[1], -1).div_(steps[rows])
        if zeros is not None:
            groups += zeros[rows, :, None]
        groups -= grid.nearest_(groups.clamp(*grid.limits))
        sums.append(portable_sum_(groups.square_(), -1))
    return torch.cat(sums) * scales.double().square()


def _extremes(matrix: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The least and the greatest of zero and each block's weights.

    Positive floats order as their bits do, and integer maxima need no conversion to float32.
    """
    integers, columns = INTEGERS[matrix.itemsize], matrix.shape[1]
    groups = columns // grid.block.group_size(columns)
    largest = matrix.new_empty((2, len(matrix), groups), dtype=integers)
    for rows, bits in copied_pieces(matrix.view(integers), integers):
        bits = bits.view(len(bits), groups, -1)
        torch.amax(bits, 2, out=largest[0, rows])
        torch.amax(bits.bitwise_xor_(torch.iinfo(integers).min), 2, out=largest[1, rows])  # signs flipped
    high, minus_low = largest.clamp_(min=0).view(matrix.dtype).float()
    return -grid.block.largest(minus_low, columns), grid.block.largest(high, columns)
