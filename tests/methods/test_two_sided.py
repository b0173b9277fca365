"""Feedback across rows, judged by the loss that it stands for, in float64."""

import pytest
import torch

from lowbit.methods.pruning import magnitude
from lowbit.methods.rtn import round_to_nearest
from lowbit.methods.two_sided import with_row_feedback
from lowbit.quant.grid import Block, IntGrid
from lowbit.quant.weights import Weights, is_two_of_four

GRID = IntGrid(4, Block(1, 32), zero_points=True)


def nearest(rows, indices):
    return round_to_nearest(rows, GRID)


def problem(segments, size, device="cpu"):
    generator = torch.Generator().manual_seed(size)
    gradients = torch.randn(segments, 6, size, generator=generator)
    return torch.randn(segments * size, 64, generator=generator).to(device), (gradients.mT @ gradients).to(device)


@pytest.mark.parametrize(("segments", "size"), [(1, 128), (3, 100)])
def test_later_rows_make_up_for_earlier_ones(segments, size, device):
    matrix, hessians = problem(segments, size, device)

    def loss(weights):
        errors = (weights.dense() - matrix).double()
        return float((torch.block_diag(*hessians).double() @ errors * errors).sum())

    assert loss(with_row_feedback(matrix, hessians, nearest)) < 0.3 * loss(nearest(matrix, None))


@pytest.mark.parametrize("fill", [0, torch.nan, -1])
def test_a_hessian_that_says_nothing_gives_plain_rounding(fill):
    matrix, hessians = problem(2, 5)
    assert with_row_feedback(matrix, hessians.fill_(fill), nearest).fingerprint() == nearest(matrix, None).fingerprint()


def test_masks_go_back_to_their_rows():
    def prune(rows, indices):
        values, mask = magnitude(rows)
        return Weights(values, mask=mask)

    pruned = with_row_feedback(*problem(2, 24), prune)
    assert is_two_of_four(pruned.codes) and pruned.mask.equal(pruned.codes != 0)
