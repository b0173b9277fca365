"""Round to nearest."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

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
    Some grids have groups small enough to gain from that search even without it.
    """
    if clip and grid.block.rows == 1 and (importance is not None or grid.has_full_search):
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


FLOOR = 0.01  # of the mean importance, added to all, since other text may use a column that this text does not

Fit = tuple[Tensor, Tensor | None]  # scales and zero points


def search_scales(matrix: Tensor, grid: Grid, importance: Tensor | None = None) -> Fit:
    """For a grid whose groups lie within rows. Without `importance`, every column counts alike."""
    size = grid.block.group_size(matrix.shape[1])
    if importance is not None:
        importance = (importance / importance.mean()).nan_to_num(1) + FLOOR
        importance = importance.view(-1, size).t()[:, None]
    found = [_Groups(values, size, importance, grid).search() for _, values in copied_pieces(matrix)]
    zeros = [zeros for _, zeros in found if zeros is not None]
    return torch.cat([scales for scales, _ in found]), torch.cat(zeros) if zeros else None


class _Groups:
    """Some rows as [size, rows, groups], so that a group's sum adds whole planes, which a CPU does quickly."""

    def __init__(self, rows: Tensor, size: int, importance: Tensor | None, grid: Grid) -> None:
        self.grid, self.values = grid, rows.view(len(rows), -1, size).permute(2, 0, 1).contiguous()
        self.importance = None if importance is None else importance.expand_as(self.values).contiguous()
        self.codes, self.scratch = torch.empty_like(self.values), torch.empty_like(self.values)
        self.total = portable_sum_(self._weighted_(torch.ones_like(self.values)), 0)
        self.mean = portable_sum_(self._weighted_(self.values.clone()), 0) / self.total

    def search(self) -> Fit:
        best = _least(self._judge(*fit, refit=True) for fit in self._candidates())
        if self.grid.superblock == 1:
            return best
        best = self.grid.stored(*best)
        return _least(self._judge(*fit, refit=False) for fit in (best, *self.grid.neighbours(*best)))

    def _candidates(self) -> Iterator[Fit]:
        grid, low, high = self.grid, self.values.amin(0).clamp_(max=0), self.values.amax(0).clamp_(min=0)
        if grid.zero_points:
            yield from (grid.fit(low * a, high * b) for a, b in itertools.product(grid.spans, repeat=2))
            return
        least, most = grid.limits
        for span in grid.spans:
            scales, _ = grid.fit(low * span, high * span)
            yield scales, None
            if grid.signed_scales:  # the largest weight takes the greatest code, and not the least
                yield grid.stored_scales(scales.float() * (least / most)), None

    def _judge(self, scales: Tensor, zeros: Tensor | None, refit: bool) -> tuple[Tensor, Fit]:
        """Each group's error, less a constant, and the scale and zero point that give it."""
        grid, steps = self.grid, scales.float()
        codes = torch.div(self.values, steps, out=self.codes)
        if zeros is not None:
            codes += zeros.float()
        grid.nearest_(codes.clamp_(*grid.limits))
        if zeros is not None:
            codes -= zeros.float()
        along = portable_sum_(self._weighted_(torch.mul(codes, self.values, out=self.scratch)), 0)
        energy = portable_sum_(self._weighted_(torch.mul(codes, codes, out=self.scratch)), 0)
        if not (refit and grid.real_zeros):
            scales = self._rounded(_ratio(along, energy, steps), None)[0] if refit else scales
            return scales.double() * (scales.double() * energy - 2 * along), (scales, zeros)

        assert zeros is not None
        total, mean, centre = self.total, self.mean, portable_sum_(self._weighted_(codes), 0) / self.total
        along, energy = along - total * centre * mean, energy - total * centre * centre
        steps = _ratio(along, energy.where(energy > 1e-3 * total, 0), steps)
        scales, moved = self._rounded(steps, (zeros + centre - mean / steps).float().clamp_(min=0))
        assert moved is not None
        wide = scales.double()
        bias = wide * (centre + zeros - moved) - mean
        return wide * (wide * energy - 2 * along) + total * bias * bias, (scales, moved)

    def _rounded(self, scales: Tensor, zeros: Tensor | None) -> Fit:
        """A superblock's scales are rounded together, once each group has chosen."""
        return self.grid.stored(scales, zeros) if self.grid.superblock == 1 else (scales, zeros)

    def _weighted_(self, terms: Tensor) -> Tensor:
        return terms if self.importance is None else terms.mul_(self.importance)


def _ratio(along: Tensor, energy: Tensor, otherwise: Tensor) -> Tensor:
    """The least-squares scale, where the codes decide one."""
    scales = (along / energy).float()
    return scales.where(scales.isfinite() & (scales != 0), otherwise)


def _least(judged: Iterator[tuple[Tensor, Fit]]) -> Fit:
    """Of fits that are equally good for a group, it takes the first."""
    least, (scales, zeros) = next(judged)
    for errors, (other_scales, other_zeros) in judged:
        better = errors < least
        least, scales = errors.where(better, least), other_scales.where(better, scales)
        if zeros is not None and other_zeros is not None:
            zeros = other_zeros.where(better, zeros)
    return scales, zeros
