"""GPTQ (arXiv 2210.17323): round a column at a time, and let the later ones make up for each error.

Columns go in order of falling input energy. Groups and their scales are fixed beforehand, so the stored
order is the plain one, and no loader needs a `g_idx`.
"""

import torch
from torch import Tensor

from lowbit.methods.rtn import FP8_LARGEST, fit_grid, round_to_nearest, snap_
from lowbit.methods.solver import Solver
from lowbit.methods.statistics import Statistics
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit_kernels.feedback import round_in_turn

# How far the weights first move toward the least-squares fit of the dense model's outputs. All the way overfits.
AIM = 0.5


def gptq(matrix: Tensor, layer: Layer, inputs: Statistics | None, mask: Tensor | None, clip: bool) -> Weights:
    if inputs is None:  # no token reached it
        return round_to_nearest(matrix, layer, clip)
    solver = inputs.solver
    target = matrix.float()
    if inputs.drift is not None:
        target = target + AIM * solver.solve(target @ inputs.drift)
    scales, zeros = fit_grid(target, layer, clip)
    steps = scales.float().expand(len(matrix), -1)
    offsets = torch.zeros_like(steps) if zeros is None else zeros.float()

    rounded = _round(target, solver, steps, offsets, mask, layer)
    groups = rounded.view(len(matrix), steps.shape[1], -1)
    snap_(groups, steps[..., None], None if zeros is None else offsets[..., None], layer.scheme)
    return Weights(rounded.add_(0).to(layer.code_dtype), scales, zeros)  # adding turns -0 into +0


def _round(target: Tensor, solver: Solver, steps: Tensor, offsets: Tensor, mask: Tensor | None, layer: Layer) -> Tensor:
    is_fp8, half = layer.scheme.type == "fp8", 1 << layer.scheme.bits - 1
    least, most = (-FP8_LARGEST, FP8_LARGEST) if is_fp8 else (-half, half - 1)
    grids = torch.stack([steps.t(), least - offsets.t(), most - offsets.t()])
    group_width = layer.columns // steps.shape[1]

    def settle(batch: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        grid = grids[:, columns // group_width]
        if mask is not None:
            grid[1:] *= mask[:, columns].t()  # a pruned weight's only code is zero
        values = batch.t().contiguous()
        errors = round_in_turn(values, grid, factor.contiguous(), is_fp8)
        batch.copy_(values.t())
        return errors.t()

    return solver.sweep(target, settle)
