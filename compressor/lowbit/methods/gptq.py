"""GPTQ (arXiv 2210.17323), with the input statistics and the Hessian solver that other methods share.

GPTQ rounds a column at a time, and updates the later columns to make up for the error. Columns go in order of falling
input energy (act-order). Groups and scales are fixed beforehand, so no loader needs a `g_idx`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowbit.methods.rtn import fit_scales, round_to_nearest
from lowbit.quant.grid import Grid
from lowbit.quant.weights import Weights
from lowbit_kernels import feedback

DAMPING = 0.01  # added to the Hessian's diagonal, as a share of the diagonal's mean
# How far the weights first move toward the least-squares fit of the dense model's outputs. All the way overfits.
DRIFT_CORRECTION = 0.5
_BATCH = 128  # columns whose effect on the rest is applied in one product

# (columns, their diagonal block of U, their indices) -> the errors e. Compresses the columns in place; see `Solver`.
BatchUpdate = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class Statistics:
    """Running sums over a linear layer's calibration inputs X [tokens, K], each scaled by the root of its weight."""

    tokens: int
    largest: Tensor  # max |X|
    squares: Tensor  # [K], each column's sum of squares
    hessian: Tensor | None  # [K, K], X^T X
    drift: Tensor | None = None  # [K, K], (D - X)^T X, where D are the dense model's inputs
    outputs: Tensor | None = None  # [segments, size, size], the diagonal blocks of the Hessian of one layer's outputs
    solvers: dict[int, "Solver"] = field(default_factory=dict)

    @classmethod
    def empty(cls, columns: int, device: torch.device, with_hessian: bool) -> "Statistics":
        hessian = torch.zeros(columns, columns, device=device) if with_hessian else None
        return cls(0, torch.zeros((), device=device), torch.zeros(columns, device=device), hessian)

    def add(self, inputs: Tensor, dense: Tensor | None = None, weights: Tensor | None = None) -> None:
        """`weights` say how much each token counts. They are ignored unless there is one for each."""
        x = inputs.reshape(-1, inputs.shape[-1]).float()
        if len(x):
            self.tokens += len(x)
            self.largest = torch.maximum(self.largest, torch.maximum(x.amax(), -x.amin()))
            if weights is not None and len(weights) == len(x):
                roots = weights.sqrt()[:, None]
                x, dense = x * roots, None if dense is None else dense.reshape(x.shape) * roots
            self.squares += x.square().sum(0)
            if self.hessian is not None and dense is None:
                self.hessian.addmm_(x.t(), x)
            elif self.hessian is not None and dense is not None:
                self.drift = torch.zeros_like(self.hessian) if self.drift is None else self.drift
                _add_product_(self.hessian, x, x)
                _add_product_(self.drift, dense.reshape(x.shape) - x, x)

    def output_energy(self, matrix: Tensor) -> float:
        """The sum of the squares of `matrix`'s outputs for these inputs."""
        assert self.hessian is not None
        return max(float((matrix @ self.hessian * matrix).sum()), 0)

    def target(self, matrix: Tensor, run: int = 1) -> Tensor:
        """What to round in place of `matrix`, in float32: it makes up for part of the drift.

        With no more tokens than columns the fit would follow any noise, so it is phased in up to twice as many.
        """
        target, trust = matrix.float(), min(self.tokens / len(self.squares) - 1, 1)
        if self.drift is None or trust <= 0:
            return target
        return target + DRIFT_CORRECTION * trust * self.solver(run).solve(target @ self.drift)

    def solver(self, run: int = 1) -> "Solver":
        """The solver for runs of adjacent columns, in order of falling energy. Layers with the same input share it."""
        assert self.hessian is not None
        if run not in self.solvers:
            order = self.squares.view(-1, run).sum(1).argsort(descending=True, stable=True)
            columns = order[:, None] * run + torch.arange(run, device=order.device)
            self.solvers[run] = Solver(self.hessian, columns.flatten())
        return self.solvers[run]


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a^T b. Under autocast a CPU is twice as fast when the one product is rounded to bf16."""
    if total.is_cuda:
        total.addmm_(a.t(), b)
    else:
        total += a.t() @ b


class Solver:
    """The Optimal Brain Surgeon update of GPTQ and SparseGPT, for columns that are taken in `order`.

    With H = X^T X and H^-1 = U^T U, subtracting e U from a row of weights adds |e|^2 to its squared output error.
    `factor` is U. A singular Hessian is damped harder, and at worst replaced by the identity.
    """

    def __init__(self, hessian: Tensor, order: Tensor) -> None:
        self.order, self.restore = order, order.argsort()
        self.mean_diagonal = hessian.diagonal().mean().clamp(min=1e-30)
        backwards = order.flip(0)
        for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):
            damped = hessian[backwards[:, None], backwards].div_(self.mean_diagonal)
            damped.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(damped)
            del damped
            if not failed and lower.isfinite().all():  # reversed, H = R R^T with R upper, and U = R^-1
                self.factor = _inverted_(lower.flip(0, 1))
                return
        self.factor = torch.eye(len(hessian), device=hessian.device)

    def solve(self, rows: Tensor) -> Tensor:
        """rows H^-1"""
        return (rows[:, self.order].div_(self.mean_diagonal) @ self.factor.t() @ self.factor)[:, self.restore]

    def sweep(self, matrix: Tensor, update: BatchUpdate) -> Tensor:
        """Compress all columns with `update`, a batch at a time. Returns the new matrix in float32."""
        matrix = matrix[:, self.order].float()
        for first in range(0, matrix.shape[1], _BATCH):
            batch, rest = slice(first, first + _BATCH), slice(first + _BATCH, None)
            columns = matrix[:, batch].contiguous()
            errors = update(columns, self.factor[batch, batch], self.order[batch])
            matrix[:, batch] = columns
            matrix[:, rest].addmm_(errors, self.factor[batch, rest], alpha=-1)
        return matrix[:, self.restore]


def diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    """[N, N] -> [N / size, size, size]"""
    return matrix.reshape(len(matrix) // size, size, -1, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _inverted_(upper: Tensor) -> Tensor:
    """Invert an upper triangular matrix in place, by halves: less work and memory than solving for the identity."""
    if len(upper) <= 1024:
        identity = torch.eye(len(upper), device=upper.device)
        return upper.copy_(torch.linalg.solve_triangular(upper, identity, upper=True))
    half = len(upper) // 2
    first, second = _inverted_(upper[:half, :half]), _inverted_(upper[half:, half:])
    upper[:half, half:] = (first @ upper[:half, half:] @ second).neg_()
    return upper


def gptq(matrix: Tensor, grid: Grid, inputs: Statistics | None, mask: Tensor | None, clip: bool) -> Weights:
    if inputs is None:  # no token reached the layer
        return round_to_nearest(matrix, grid, clip)
    target = inputs.target(matrix)
    stored_scales, zeros = fit_scales(target, grid, clip, inputs.squares)
    scales = grid.block.by_row(stored_scales.float(), matrix.shape)
    offsets = torch.zeros_like(scales) if zeros is None else zeros.float()
    if zeros is not None:  # shifted by its zero point, a weight is a code times its scale
        target = (target.reshape(*scales.shape, -1) + (offsets * scales)[..., None]).flatten(1)

    rounded = _round_columns(target, grid, inputs.solver(), scales, offsets, mask)
    grid.nearest_(rounded.view(*scales.shape, -1).div_(scales[..., None]).clamp_(*grid.limits))
    return Weights(rounded.add_(0).to(grid.code_dtype), grid, stored_scales, zeros)  # adding turns -0 into +0


def _round_columns(
    target: Tensor, grid: Grid, solver: Solver, scales: Tensor, offsets: Tensor, mask: Tensor | None
) -> Tensor:
    ranges_by_group = torch.stack([scales.t(), *(torch.full_like(scales.t(), limit) for limit in grid.limits)])
    group_size = target.shape[1] // scales.shape[1]
    table = grid.rounding_table(target.device)
    has_kernel = (grid.evenly_spaced or table is not None) and feedback.runs_on(target.device)

    def round_batch(batch: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        groups = columns // group_size
        ranges = ranges_by_group[:, groups]
        if mask is not None:  # a pruned weight's only code is the zero point
            ranges[1:] = ranges[1:].where(mask[:, columns].t(), offsets.t()[groups])
        values = batch.t().contiguous()
        if has_kernel:
            errors = feedback.round_in_turn(values, ranges, factor.contiguous(), table)
        else:
            errors = feedback.round_in_turn_twin(values, ranges, factor.contiguous(), grid.nearest_)
        batch.copy_(values.t())
        return errors.t()

    return solver.sweep(target, round_batch)
