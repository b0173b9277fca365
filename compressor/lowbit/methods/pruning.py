"""2:4 pruning. Each method returns the pruned matrix and its mask."""

import itertools

import torch
from torch import Tensor

from lowbit.methods.gptq import Statistics, diagonal_blocks
from lowbit.quant.weights import keep_largest, masked

_DROPPED = [[i in pair for i in range(4)] for pair in itertools.combinations(range(4), 2)][::-1]


def magnitude(matrix: Tensor, inputs: Statistics | None = None) -> tuple[Tensor, Tensor]:
    """Keep the largest weights. A matrix that is 2:4 already comes through exactly."""
    mask = keep_largest(matrix.abs())
    return masked(matrix, mask), mask


def wanda(matrix: Tensor, inputs: Statistics | None) -> tuple[Tensor, Tensor]:
    """Keep the weights with the largest magnitude times their input's norm (arXiv 2306.11695)."""
    assert inputs is not None
    norms = inputs.squares.sqrt()
    mask = keep_largest(matrix.abs() * norms.clamp(min=float(norms.max()) * 1e-6 or 1))
    return masked(matrix, mask), mask


def sparsegpt(matrix: Tensor, inputs: Statistics | None) -> tuple[Tensor, Tensor]:
    """Drop the pair of each four that costs the least output error, and adjust the rest (arXiv 2301.00774).

    Groups go in order of falling input energy, so that the most important have the most columns left to correct them.
    All six pairs of a group are costed exactly, where the paper scores its columns one by one.
    """
    assert inputs is not None
    dropped, mask = torch.tensor(_DROPPED, device=matrix.device), torch.empty_like(matrix, dtype=torch.bool)
    every_row = torch.arange(len(matrix), device=matrix.device)

    def prune_batch(batch: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        errors, choices = [], []
        for i, maps in zip(range(0, len(factor), 4), _error_maps(factor, dropped), strict=True):
            candidates = (batch[:, i : i + 4] @ maps).view(-1, 6, 4)
            choices.append(candidates.square().sum(2).argmin(1))
            errors.append(candidates[every_row, choices[-1]])
            batch[:, i:].addmm_(errors[-1], factor[i : i + 4, i:], alpha=-1)
        mask[:, columns] = ~dropped[torch.stack(choices, 1)].flatten(1)
        return torch.cat(errors, 1)

    return masked(inputs.solver(4).sweep(matrix, prune_batch), mask), mask


def _error_maps(factor: Tensor, dropped: Tensor) -> Tensor:
    """[groups, 4, 6 x 4]: linear maps from a group's weights to the smallest `Solver` error e that zeroes each pair."""
    blocks = diagonal_blocks(factor, 4).double()
    pairs = torch.stack([torch.eye(4, dtype=torch.float64, device=factor.device)[:, pair] for pair in dropped])
    columns = blocks[:, None] @ pairs  # e must satisfy e @ columns = w @ pairs
    maps: Tensor = pairs @ torch.linalg.inv(columns.mT @ columns) @ columns.mT
    return maps.transpose(1, 2).flatten(2).float()
