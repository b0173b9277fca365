"""Round to nearest."""

import torch
from torch import Tensor

from lowbit.methods.search import search_scales
from lowbit.quant.ggml import GGMLGrid
from lowbit.quant.grid import Grid
from lowbit.quant.pieces import INTEGERS, copied_pieces, empty, portable_sum_
from lowbit.quant.weights import Weights


def round_to_nearest(matrix: Tensor, grid: Grid, clip: bool = False, importance: Tensor | None = None) -> Weights:
    scales, zeros = fit_scales(matrix, grid, clip, importance)
    codes = empty(matrix.shape, grid.code_dtype, matrix.device)
    steps = grid.block.by_row(scales.float(), matrix.shape)[..., None]
    offsets = None if zeros is None else zeros.float()[..., None]
    for rows, values in copied_pieces(matrix):
        groups = values.view(len(values), steps.shape[1], -1)
        grid.encode_(groups, steps[rows], None if offsets is None else offsets[rows])
        codes[rows] = values
    return Weights(codes, grid, scales, zeros)


def fit_scales(
    matrix: Tensor, grid: Grid, clip: bool = False, importance: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points. With `clip`, each group takes whichever of the grid's ranges rounds it best.

    `importance` is the energy of each column's inputs. It allows a wider search, since it shows what is safe to clip.
    llama.cpp's groups are small enough to gain from that search even without it.
    """
    if clip and grid.block.rows == 1 and (importance is not None or isinstance(grid, GGMLGrid)):
        return search_scales(matrix, grid, importance)
    if not (clip and grid.clips) or grid.block.rows != 1:
        return grid.fit(*_extremes(matrix, grid))
    shares = matrix.new_tensor([1, *grid.clips], dtype=torch.float32)[:, None]
    size = grid.block.group_size(matrix.shape[1])
    # With a group in each column, every step runs along rows, which a CPU does several times as fast for small groups.
    chosen = [_best_range(values.view(-1, size).t().contiguous(), grid, shares) for _, values in copied_pieces(matrix)]
    scales = torch.cat([scales for scales, _ in chosen]).view(len(matrix), -1)
    zeros = [zeros for _, zeros in chosen if zeros is not None]
    return scales, torch.cat(zeros).view_as(scales) if zeros else None


def _best_range(groups: Tensor, grid: Grid, shares: Tensor) -> tuple[Tensor, Tensor | None]:
    """`groups` is [size, count]. Of ranges that round a group equally well, it takes the first."""
    scales, zeros = grid.fit(groups.amin(0).clamp_(max=0) * shares, groups.amax(0).clamp_(min=0) * shares)
    steps, sums = scales.float(), []
    for i in range(len(shares)):
        errors = groups / steps[i]
        if zeros is not None:
            errors += zeros[i]
        errors -= grid.nearest_(errors.clamp(*grid.limits))
        sums.append(portable_sum_(errors.square_(), 0))
    best = (torch.stack(sums) * steps.double().square()).min(0, keepdim=True).indices
    return scales.gather(0, best)[0], None if zeros is None else zeros.gather(0, best)[0]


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
