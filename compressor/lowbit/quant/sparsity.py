"""2:4 masks: two of every four adjacent columns are kept."""

import torch
from torch import Tensor

from lowbit.quant.pieces import INTEGERS, pieces


def keep_largest(scores: Tensor) -> Tensor:
    """The two highest scores of each four. A tie goes to the earlier column, on every device."""
    mask = torch.empty_like(scores, dtype=torch.bool)
    for rows in pieces(scores):
        a, b, c, d = scores[rows].reshape(-1, 4).t().float().contiguous()
        ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d
        wins = ((ab, ac, ad), (~ab, bc, bd), (~ac, ~bc, cd), (~ad, ~bd, ~cd))
        mask[rows] = torch.stack([x & y | z & (x | y) for x, y, z in wins], 1).view(-1, scores.shape[1])
    return mask


def kept_of_four(mask: Tensor) -> Tensor:
    """[N, K] -> [N, K/4]: how many of each four are set. Multiplying adds a word's bytes in its top one."""
    return mask.contiguous().view(-1).view(torch.int32).view(len(mask), -1) * 0x01010101 >> 24


def is_two_of_four(matrix: Tensor) -> bool:
    return all(kept_of_four(matrix[rows] != 0).max() <= 2 for rows in pieces(matrix))


def masked(matrix: Tensor, mask: Tensor) -> Tensor:
    """With exactly +0 outside the mask, in any dtype."""
    return (matrix.view(INTEGERS[matrix.itemsize]) * mask).view(matrix.dtype)
