"""GPTQ (arXiv 2210.17323): round a column at a time, and let the later ones make up for each error.

Columns go in order of falling input energy. Groups and their scales are fixed beforehand, so the stored
order is the plain one, and no loader needs a `g_idx`.
"""

import torch
from torch import Tensor

from lowbit.methods.rtn import fit_scales, round_to_nearest
from lowbit.methods.solver import Solver
from lowbit.methods.statistics import Statistics
from lowbit.quant.grid import Grid
from lowbit.quant.weights import Weights
from lowbit_kernels import feedback

# How far the weights first move toward the least-squares fit of the dense model's outputs. All the way overfits.
DRIFT_CORRECTION = 0.5


def gptq(matrix: Tensor, grid: Grid, inputs: Statistics | None, mask: Tensor | None, clip: bool) -> Weights:
    if inputs is None:  # no token reached the layer
        return round_to_nearest(matrix, grid, clip)
    target = matrix.float()
    if inputs.drift is not None:
        target = target + DRIFT_CORRECTION * inputs.solver.solve(target @ inputs.drift)
    scales, zeros = fit_scales(target, grid, clip, inputs.squares)
    steps = grid.block.by_row(scales.float(), matrix.shape)
    offsets = torch.zeros_like(steps) if zeros is None else zeros.float()
    if zeros is not None:  # shifted by its zero point, a weight is a code times its scale
        target = (target.reshape(*steps.shape, -1) + (offsets * steps)[..., None]).flatten(1)

    rounded = _round(target, grid, inputs.solver, steps, offsets, mask)
    grid.nearest_(rounded.view(*steps.shape, -1).div_(steps[..., None]).clamp_(*grid.limits))
    return Weights(rounded.add_(0).to(grid.code_dtype), grid, scales, zeros)  # adding turns -0 into +0


def _round(target: Tensor, grid: Grid, solver: Solver, steps: Tensor, offsets: Tensor, mask: Tensor | None) -> Tensor:
    ranges_by_group = torch.stack([steps.t(), *(torch.full_like(steps.t(), limit) for limit in grid.limits)])
    group_size = target.shape[1] // steps.shape[1]
    has_kernel = grid.evenly_spaced and feedback.runs_on(target.device)

    def round_batch(batch: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        groups = columns // group_size
        ranges = ranges_by_group[:, groups]
        if mask is not None:  # a pruned weight's only code is the zero point
            ranges[1:] = ranges[1:].where(mask[:, columns].t(), offsets.t()[groups])
        values = batch.t().contiguous()
        if has_kernel:
            errors = feedback.round_in_turn(values, ranges, factor.contiguous())
        else:
            errors = feedback.round_in_turn_twin(values, ranges, factor.contiguous(), grid.nearest_)
        batch.copy_(values.t())
        return errors.t()

    return solver.sweep(target, round_batch)
