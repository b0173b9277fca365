"""Round to nearest (RTN), and the choice of scales that GPTQ shares: min-max, a few clips, or a full search."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lowbit.methods import lookup
from lowbit.quant.grid import Grid, NVFP4Grid
from lowbit.quant.pieces import INTEGERS, copied_pieces, empty, portable_sum_
from lowbit.quant.weights import Weights

_IMPORTANCE_FLOOR = 0.01  # of the mean, added to every column, since other text may use a column that is idle here
_MOST_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 25}  # weights times candidates that the scale search evaluates together
_HEAD_ROWS = 1 << 15  # enough to find a head's covariance
_HEAD_DAMPING = 0.001  # of that covariance's mean diagonal

Fit = tuple[Tensor, Tensor | None]  # scales and zero points


def round_to_nearest(matrix: Tensor, grid: Grid, clip: bool = False, importance: Tensor | None = None) -> Weights:
    stored_scales, zeros = fit_scales(matrix, grid, clip, importance)
    codes = empty(matrix.shape, grid.code_dtype, matrix.device)
    scales = grid.block.by_row(stored_scales.float(), matrix.shape)[..., None]
    offsets = None if zeros is None else zeros.float()[..., None]
    for rows, values in copied_pieces(matrix):
        groups = values.view(len(values), scales.shape[1], -1)
        grid.encode_(groups, scales[rows], None if offsets is None else offsets[rows])
        codes[rows] = values
    return Weights(codes, grid, stored_scales, zeros)


def fit_scales(matrix: Tensor, grid: Grid, clip: bool = False, importance: Tensor | None = None) -> Fit:
    """Scales and zero points. With `clip`, each group takes whichever of the grid's ranges rounds it best.

    `importance` [K] is each column's input energy. It shows what is safe to clip, and so allows `search_scales`.
    Grids with `has_full_search` have groups small enough to gain from that search even without `importance`.
    """
    if clip and grid.block.rows == 1 and (importance is not None or grid.has_full_search):
        return search_scales(matrix, grid, importance)
    if clip and isinstance(grid, NVFP4Grid):
        return torch.cat([lookup.fit_nvfp4(values, grid) for _, values in copied_pieces(matrix)]), None
    if not (clip and grid.clips) or grid.block.rows != 1:
        return grid.fit(*_extremes(matrix, grid))
    clips = matrix.new_tensor([1, *grid.clips], dtype=torch.float32)[:, None]
    size = grid.block.group_size(matrix.shape[1])
    # With one group in each column, every operation runs along rows: several times as fast on a CPU for small groups.
    chosen = [_best_range(values.view(-1, size).t().contiguous(), grid, clips) for _, values in copied_pieces(matrix)]
    scales = torch.cat([scales for scales, _ in chosen]).view(len(matrix), -1)
    zeros = [zeros for _, zeros in chosen if zeros is not None]
    return scales, torch.cat(zeros).view_as(scales) if zeros else None


def relative_importance(squares: Tensor) -> Tensor:
    """Each column's weight in the squared error, from its input energy. The mean is about 1."""
    return (squares / squares.mean()).nan_to_num(1) + _IMPORTANCE_FLOOR


def head_importance(head: Tensor) -> Tensor | None:
    """A guess at the energy of each input of a language model's head [words, K], from its weights alone.

    Hidden states are largest along the directions in which words' rows hardly differ, since those move no probability.
    The guess is the diagonal of C^-2, where C is the rows' covariance. It is None if there are too few rows to find C.
    """
    rows, columns = head[:: max(len(head) // _HEAD_ROWS, 1)], head.shape[1]
    if len(rows) < 2 * columns:
        return None
    mean = sum(piece.sum(0) for _, piece in copied_pieces(rows, torch.float64)) / len(rows)
    covariance = head.new_zeros((columns, columns), dtype=torch.float64)
    for part in rows.split(columns):
        centred = part.double() - mean
        covariance.addmm_(centred.t(), centred)
    covariance /= covariance.diagonal().mean().clamp(min=1e-200)
    covariance.diagonal().add_(_HEAD_DAMPING)
    return covariance.inverse().square_().sum(0).bfloat16().float()  # coarse, so that all devices agree


def _best_range(groups: Tensor, grid: Grid, clips: Tensor) -> Fit:
    """For `groups` [size, count], the scales and zero points of the clip with the least error. The first wins ties."""
    scales, zeros = grid.fit(groups.amin(0).clamp_(max=0) * clips, groups.amax(0).clamp_(min=0) * clips)
    scales32, sums = scales.float(), []
    for i in range(len(clips)):
        errors = groups / scales32[i]
        if zeros is not None:
            errors += zeros[i]
        errors -= grid.nearest_(errors.clamp(*grid.limits))
        sums.append(portable_sum_(errors.square_(), 0))
    best = (torch.stack(sums) * scales32.double().square()).min(0, keepdim=True).indices
    return scales.gather(0, best)[0], None if zeros is None else zeros.gather(0, best)[0]


def _extremes(matrix: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Each block's minimum and maximum, widened to include zero.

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


def search_scales(matrix: Tensor, grid: Grid, importance: Tensor | None = None) -> Fit:
    """Search each group's scale and zero point for the least squared error, weighted by the columns' `importance`.

    Each candidate range gives codes. A scale is fitted to the codes by least squares, and judged as it would be stored.
    """
    size = grid.block.group_size(matrix.shape[1])
    if importance is not None:
        importance = relative_importance(importance).view(-1, size).t()[:, None]
    whole: list[Tensor] = []  # filled in place, since each piece's results would pin its temporaries in the heap
    for rows, values in copied_pieces(matrix):
        found = [part for part in _ScaleSearch(values, size, importance, grid).search() if part is not None]
        whole = whole or [empty((len(matrix), part.shape[1]), part.dtype, matrix.device) for part in found]
        for out, part in zip(whole, found, strict=True):
            out[rows] = part
    return whole[0], whole[1] if whole[1:] else None


class _ScaleSearch:
    """The search for a few rows. Values are [size, rows, groups], since a CPU sums fastest over the first dimension."""

    def __init__(self, rows: Tensor, size: int, importance: Tensor | None, grid: Grid) -> None:
        self.rows, self.by_column = rows, importance
        self.grid, self.values = grid, rows.view(len(rows), -1, size).permute(2, 0, 1).contiguous()
        self.importance = None if importance is None else importance.expand_as(self.values).contiguous()
        self.codes, self.scratch = torch.empty_like(self.values), torch.empty_like(self.values)
        self.total = portable_sum_(self._weighted_(torch.ones_like(self.values)), 0)
        self.mean = portable_sum_(self._weighted_(self.values.clone()), 0) / self.total

    def search(self) -> Fit:
        best: Fit
        if self.grid.superblock > 1 and self.grid.real_zeros and self.importance is None:
            best = lookup.fit_ranges(self.rows.view(*self.mean.shape, -1), self.mean.float(), self.grid.limits[1])
        else:
            best = self._best(list(self._candidates()), refit=True)
        if self.grid.superblock == 1:
            return best
        best = self.grid.stored(*best)
        return self._best([best, *self.grid.neighbours(*best)], refit=False)

    def _best(self, fits: list[Fit], refit: bool) -> Fit:
        """The best fit for each group. Small searches are evaluated in one batch, to save Python's overhead."""
        if self.values.numel() * len(fits) > _MOST_AT_ONCE[self.values.device.type]:
            return _lowest_error(self._evaluate(*fit, refit) for fit in fits)
        tall = _ScaleSearch(self.rows.repeat(len(fits), 1), len(self.values), self.by_column, self.grid)
        zeros = [zeros for _, zeros in fits if zeros is not None]
        errors, found = tall._evaluate(torch.cat([fit[0] for fit in fits]), torch.cat(zeros) if zeros else None, refit)
        errors = errors.unflatten(0, (len(fits), -1))
        best = errors.nan_to_num(math.inf).min(0, keepdim=True).indices
        scales = found[0].view_as(errors).gather(0, best)[0]
        return scales, None if found[1] is None else found[1].view_as(errors).gather(0, best)[0]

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

    def _evaluate(self, scales: Tensor, zeros: Tensor | None, refit: bool) -> tuple[Tensor, Fit]:
        """Each group's squared error up to a constant, and its fit. `refit` first refits that by least squares."""
        grid, scales32 = self.grid, scales.float()
        codes = torch.div(self.values, scales32, out=self.codes)
        if zeros is not None:
            codes += zeros.float()
        grid.nearest_(codes.clamp_(*grid.limits))
        if zeros is not None:
            codes -= zeros.float()
        correlation = portable_sum_(self._weighted_(torch.mul(codes, self.values, out=self.scratch)), 0)
        energy = portable_sum_(self._weighted_(torch.mul(codes, codes, out=self.scratch)), 0)
        if not (refit and grid.real_zeros):
            scales = self._rounded(_least_squares_scales(correlation, energy, scales32), None)[0] if refit else scales
            return scales.double() * (scales.double() * energy - 2 * correlation), (scales, zeros)

        assert zeros is not None
        total, mean, centre = self.total, self.mean, portable_sum_(self._weighted_(codes), 0) / self.total
        correlation, energy = correlation - total * centre * mean, energy - total * centre * centre
        scales32 = _least_squares_scales(correlation, energy.where(energy > 1e-3 * total, 0), scales32)
        scales, new_zeros = self._rounded(scales32, (zeros + centre - mean / scales32).float().clamp_(min=0))
        assert new_zeros is not None
        scales64 = scales.double()
        bias = scales64 * (centre + zeros - new_zeros) - mean
        return scales64 * (scales64 * energy - 2 * correlation) + total * bias * bias, (scales, new_zeros)

    def _rounded(self, scales: Tensor, zeros: Tensor | None) -> Fit:
        """Round a fit for storage. A superblock's scales are left, to be rounded together after the search."""
        return self.grid.stored(scales, zeros) if self.grid.superblock == 1 else (scales, zeros)

    def _weighted_(self, terms: Tensor) -> Tensor:
        return terms if self.importance is None else terms.mul_(self.importance)


def _least_squares_scales(correlation: Tensor, energy: Tensor, otherwise: Tensor) -> Tensor:
    """sum(code x value) / sum(code^2), or `otherwise` where that is zero or undefined."""
    scales = (correlation / energy).float()
    return scales.where(scales.isfinite() & (scales != 0), otherwise)


def _lowest_error(judged: Iterator[tuple[Tensor, Fit]]) -> Fit:
    """For each group, the fit with the lowest error. The first wins ties."""
    least, (scales, zeros) = next(judged)
    for errors, (other_scales, other_zeros) in judged:
        better = errors < least
        least, scales = errors.where(better, least), other_scales.where(better, scales)
        if zeros is not None and other_zeros is not None:
            zeros = other_zeros.where(better, zeros)
    return scales, zeros
