"""Compress a matrix a few columns at a time, and let the later columns make up for each error.

This is the update of Optimal Brain Surgeon that SparseGPT and GPTQ share. With H = X^T X and
H^-1 = U^T U, taking e U from a row of weights adds |e|^2 to that row's squared output error.
"""

from collections.abc import Callable

import torch
from torch import Tensor

DAMPING = 0.01
_BATCH = 128  # columns whose effect on the rest is applied in one product

# Compresses a batch of columns in place, given its block of U and the columns' numbers. Returns their e.
BatchUpdate = Callable[[Tensor, Tensor, Tensor], Tensor]


class Solver:
    """For columns that are taken in `order`. A singular Hessian is damped harder, and at worst ignored."""

    def __init__(self, hessian: Tensor, order: Tensor) -> None:
        self.order, self.restore = order, order.argsort()
        self.unit = hessian.diagonal().mean().clamp(min=1e-30)
        backwards = order.flip(0)
        for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):
            damped = hessian[backwards[:, None], backwards].div_(self.unit)
            damped.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(damped)
            del damped
            if not failed and lower.isfinite().all():  # reversed, H = R R^T with R upper, and U = R^-1
                self.factor = _inverted_(lower.flip(0, 1))
                return
        self.factor = torch.eye(len(hessian), device=hessian.device)

    def solve(self, rows: Tensor) -> Tensor:
        """rows H^-1"""
        return (rows[:, self.order].div_(self.unit) @ self.factor.t() @ self.factor)[:, self.restore]

    def sweep(self, matrix: Tensor, update: BatchUpdate) -> Tensor:
        """The matrix, in float32, once every column is compressed."""
        matrix = matrix[:, self.order].float()
        for first in range(0, matrix.shape[1], _BATCH):
            batch, rest = slice(first, first + _BATCH), slice(first + _BATCH, None)
            columns = matrix[:, batch].contiguous()
            errors = update(columns, self.factor[batch, batch], self.order[batch])
            matrix[:, batch] = columns
            matrix[:, rest].addmm_(errors, self.factor[batch, rest], alpha=-1)
        return matrix[:, self.restore]


def _inverted_(upper: Tensor) -> Tensor:
    """In place and by halves, which takes less work and memory than solving for the identity."""
    if len(upper) <= 1024:
        identity = torch.eye(len(upper), device=upper.device)
        return upper.copy_(torch.linalg.solve_triangular(upper, identity, upper=True))
    half = len(upper) // 2
    first, second = _inverted_(upper[:half, :half]), _inverted_(upper[half:, half:])
    upper[:half, half:] = (first @ upper[:half, half:] @ second).neg_()
    return upper
