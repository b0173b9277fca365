"""Judge all of a group's candidate scales by one table lookup for each weight, where no column counts more.

The tables hold small integers, so their sums are exact, and every device makes the same choice.
"""

import functools
import itertools

import torch
from torch import Tensor

from lowbit.quant.grid import NVFP4Grid

_BINS = 1023  # steps across a group's range; few enough for exact sums in float32
_CLIPPED_ENDS = (0, -0.7, -0.35, 0.3, 0.6)  # the codes that `fit_ranges` tries to clip from either end of that range
_FP8_STEP = 1 << 20  # from one FP8 number to the next, in the bits of a float32
_FIRST_STEP, _STEPS = -1, 8  # the FP8 scales that `fit_nvfp4` tries, from the one that takes the largest weight to 6
_BINS_PER_UNIT = 128  # of that scale


def fit_ranges(groups: Tensor, means: Tensor, top: float) -> tuple[Tensor, Tensor]:
    """For `groups` [rows, groups, size], the unrounded least-squares fit of the best range, with codes from 0 to `top`.

    A weight's code under every candidate range depends only on its place between its group's extremes. So one lookup
    gives the sums that judge all the candidates, several times as fast as rounding with each.
    """
    size, low, high = groups.shape[2], groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
    step = (high * (1 / _BINS) - low * (1 / _BINS)).clamp_(min=1e-30)
    places = (groups - low[..., None]).div_(step[..., None]).round_().int().clamp_(0, _BINS).view(-1, size)
    sums = torch.nn.functional.embedding_bag(places, _code_table(top, groups.device), mode="sum")
    codes, squares, products = sums.view(*low.shape, 3, -1).unbind(2)
    centres = codes * (1 / size)
    covariances = products - centres * places.sum(1).view(*low.shape, 1)
    slopes = covariances / (squares - centres * codes).clamp_(min=1e-3)
    best = (slopes * covariances).max(2, keepdim=True).indices
    scales = slopes.gather(2, best)[..., 0] * step
    zeros = centres.gather(2, best)[..., 0] - means / scales
    # A file holds no negative zero point. Such a group takes the unclipped codes, and a fit in which code 0 is `low`.
    usable, anchored = (scales > 0) & (zeros >= 0), (products[..., 0] / squares[..., 0]).nan_to_num_(1) * step
    return scales.where(usable, anchored), zeros.where(usable, -low / anchored)


@functools.cache
def _code_table(top: float, device: torch.device) -> Tensor:
    """[places, 3 x candidates]: each place's code under each candidate, its square, and its product with the place."""
    below, above = torch.tensor([*itertools.product(_CLIPPED_ENDS, repeat=2)]).t()
    places = torch.arange(_BINS + 1)[:, None]
    codes = (places / _BINS * (top + below + above) - below).round().clamp(0, top)
    return torch.cat([codes, codes * codes, codes * places], 1).to(device)


def fit_nvfp4(rows: Tensor, grid: NVFP4Grid) -> Tensor:
    """[rows, groups]: the best of an octave of FP8 scales. It overwrites the float32 `rows`.

    A weight's error under each depends only on its ratio to the usual scale, and on that scale's mantissa.
    """
    groups = rows.abs_().view(-1, grid.fixed_group)
    largest = groups.view(torch.int32).amax(1, keepdim=True).view(torch.float32)  # far quicker as integers on a CPU
    usual = grid.stored_scales(largest * (1 / grid.limits[1]))
    bits = usual.clamp_(2**-6 * 9 / 8, 256).view(torch.int32)  # so that FP8 holds every candidate
    places = groups.div_(usual * (1 / _BINS_PER_UNIT)).clamp_(max=_BINS).int().add_((bits >> 20 & 7) * (_BINS + 1))
    errors = torch.nn.functional.embedding_bag(places, _error_table(grid, rows.device), mode="sum")
    keys = torch.add(torch.arange(_STEPS, dtype=torch.int32, device=rows.device), errors.int(), alpha=_STEPS)
    steps = (keys.amin(1, keepdim=True) & _STEPS - 1) + _FIRST_STEP  # an argmin, which takes three times as long
    return (bits + steps * _FP8_STEP).view(torch.float32).view(len(rows), -1)


@functools.cache
def _error_table(grid: NVFP4Grid, device: torch.device) -> Tensor:
    """[mantissas x places, candidates]: the squared error of a weight in the middle of its bin."""
    usual = 1 + torch.arange(8.0)[:, None, None] / 8
    steps = torch.arange(_FIRST_STEP, _FIRST_STEP + _STEPS, dtype=torch.int32)
    ratios = (usual.view(torch.int32) + steps * _FP8_STEP).view(torch.float32) / usual
    values = (torch.arange(_BINS + 1.0)[:, None] + 0.5) / _BINS_PER_UNIT
    errors = values - ratios * grid.nearest_((values / ratios).clamp_(*grid.limits))
    return (errors * 2 * _BINS_PER_UNIT).square().round().flatten(0, 1).to(device)
