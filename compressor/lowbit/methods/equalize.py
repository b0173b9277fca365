"""Factors that balance a matrix's columns, from its weights and its inputs. A column is divided by its factor.

Sums are in float64 and the factors are rounded coarsely, so every machine finds the same ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowbit.quant.pieces import copied_pieces

ROUNDS = 4
# Training gives small weights to large inputs, so the columns are levelled, and then a little more.
STRENGTH = 1.2
FEEDER_WEIGHT = 0.4  # how much the size of the rows that feed a column counts in its factor
# Where inputs are measured, a column and its inputs are brought toward one size, as in AWQ and SmoothQuant.
MEASURED_STRENGTH, INPUT_WEIGHT = 0.8, 0.35
STEPS_PER_OCTAVE = 16
_INPUT_STEPS_PER_OCTAVE = 8
OCTAVES = 5  # either way


def column_levels(matrices: Sequence[Tensor], head: int, repeats: int) -> Tensor:
    """log2 of each column's size once the rows, stacked, are level too (as in SINQ, arXiv 2509.22944).

    Each `repeats` adjacent heads of `head` columns share their levels, as under grouped-query attention.
    """
    energy = matrices[0].new_ones(matrices[0].shape[1], dtype=torch.float64)
    for _ in range(ROUNDS):
        inverse, energy = energy.reciprocal(), torch.zeros_like(energy)
        for matrix in matrices:
            for _, squares in copied_pieces(matrix, torch.float64):
                rows = squares.square_() @ inverse
                energy += torch.where(rows > 0, rows.reciprocal(), 0) @ squares
        shared = _without_zeros(energy.view(-1, repeats, head).mean(1, keepdim=True))
        energy = shared.expand(-1, repeats, -1).flatten()
    return shared.flatten().log2() / 2


def row_levels(matrix: Tensor, gain: Tensor | None) -> Tensor:
    """log2 of each output's size, for inputs of the sizes `gain`."""
    inputs = matrix.new_ones(matrix.shape[1], dtype=torch.float64) if gain is None else gain.double().square()
    energy = torch.cat([squares.square_() @ inputs for _, squares in copied_pieces(matrix, torch.float64)])
    return _without_zeros(energy).log2() / 2


def input_levels(squares: Tensor, head: int, repeats: int) -> bytes:
    """log2 of each channel's size, from its columns' sums of squares, as signed bytes about the median."""
    energy = squares.double().nan_to_num(0, 0).view(-1, repeats, head).mean(1).flatten()
    levels = _without_zeros(energy).log2() / 2
    steps = ((levels - levels.median()) * _INPUT_STEPS_PER_OCTAVE).round().clamp(-127, 127)
    return steps.to("cpu", torch.int8).numpy().tobytes()


def factors(columns: Tensor, feeders: Sequence[Tensor], narrow_range: bool, inputs: bytes | None = None) -> Tensor:
    """`feeders` stand in for the levels of the `inputs`, where those were not measured.

    With `narrow_range`, for fp16, no factor is above 1, so that no activation grows.
    """
    if inputs is None:
        levels = STRENGTH * columns - FEEDER_WEIGHT * sum(feeders, torch.zeros_like(columns))
    else:
        steps = torch.frombuffer(bytearray(inputs), dtype=torch.int8).to(columns)
        levels = MEASURED_STRENGTH * columns - INPUT_WEIGHT / _INPUT_STEPS_PER_OCTAVE * steps
    levels = (levels - levels.mean()).clamp(-OCTAVES, OCTAVES)
    if narrow_range:
        levels = levels.clamp(-3, 2) - 2
    return ((levels * STEPS_PER_OCTAVE).round() / STEPS_PER_OCTAVE).exp2().float()


def fold_into_gain(weight: Tensor, wanted: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """A norm's new weight, and the factors that it gives exactly once rounded. Its gain is offset + weight."""
    gain = weight.double() + offset
    folded = (gain * wanted - offset).float().to(weight.dtype)
    actual = (folded.double() + offset) / gain
    usable = (actual / wanted - 1).abs() < 0.25  # not if the gain is zero, or leaves its type's range
    return torch.where(usable, folded, weight), torch.where(usable, actual, 1).float()


def _without_zeros(energy: Tensor) -> Tensor:
    """A dead row or column counts as an ordinary one."""
    alive = energy[energy > 0]
    return torch.where(energy > 0, energy, alive.median() if len(alive) else 1)
