"""Error feedback across a matrix's rows, on top of a method's own feedback across its columns.

An error E costs about tr(G E H E^T), where H is the Hessian of the inputs and G that of the outputs (YAQA, arXiv
2505.22988). Rows are compressed a few at a time, and the later ones make up for each error, in a way that
depends on G alone.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowbit.quant.weights import Weights

TURNS = 8  # in which the rows are compressed; twice as many gain little
DAMPING = 0.3  # as a share of the mean of G's diagonal. Gradients are much noisier than inputs


def with_row_feedback(matrix: Tensor, hessians: Tensor, compress: Callable[[Tensor, Tensor], Weights]) -> Weights:
    """`hessians` [segments, size, size] are the diagonal blocks of G. `compress` takes some rows, and their indices."""
    segments, size, _ = hessians.shape
    order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    factor = _factor(hessians.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2))
    rows = order + size * torch.arange(segments, device=order.device)[:, None]
    target, step, parts, taken = matrix[rows].float(), math.ceil(size / TURNS), [], []
    for first in range(0, size, step):
        turn, rest = slice(first, first + step), slice(first + step, None)
        taken.append(rows[:, turn].flatten())
        parts.append(compress(target[:, turn].flatten(0, 1).clone(), taken[-1]))
        differences = target[:, turn] - parts[-1].dense().view_as(target[:, turn])
        errors = torch.linalg.solve_triangular(factor[:, turn, turn].mT, differences, upper=False)
        target[:, rest] -= factor[:, turn, rest].mT @ errors
    return _joined(parts, torch.cat(taken).argsort())


def _factor(hessians: Tensor) -> Tensor:
    """The upper triangular U for which G^-1 = U^T U, after damping."""
    identity = torch.eye(hessians.shape[1], device=hessians.device)
    means = hessians.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)
    damped = hessians / means[:, None, None] + DAMPING * identity
    lower, failed = torch.linalg.cholesky_ex(damped.flip(1, 2))
    upper = lower.flip(1, 2).where((failed == 0)[:, None, None] & means.isfinite()[:, None, None], identity)
    factor: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return factor


def _joined(parts: list[Weights], order: Tensor) -> Weights:
    by_row = {key: [getattr(part, key) for part in parts] for key in ("codes", "scales", "zeros", "mask")}
    joined: dict[str, Any] = {key: torch.cat(found)[order] for key, found in by_row.items() if found[0] is not None}
    return replace(parts[0], **joined)
