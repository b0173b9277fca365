"""Trellis codes: a matrix is scaled and rotated on both sides, and then coded in tiles of 16 x 16 weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lowbit.quant.grid import CHANNEL, Block, Grid
from lowbit.quant.pieces import all_finite, copied_pieces, empty
from lowbit.quant.weights import Weights
from lowbit_kernels import trellis
from lowbit_kernels.trellis import BLOCK, TILE

_DECODED_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 24}  # weights


def padded(size: int) -> int:
    """A side of a matrix as it is stored: the rotations take whole blocks."""
    return size + -size % BLOCK


@dataclass(frozen=True)
class TrellisGrid(Grid):
    """Each input and each output has a scale. lowbit writes the code book MUL1 at whole bits, and reads the others."""

    type, code_dtype, rotated = "trellis", torch.int16, True
    allowed_bits, default_bits = range(1, 9), 4
    limits = (-3.45, 3.45)

    block: Block = CHANNEL
    scale_dtype: torch.dtype = torch.float16
    book: str = "mul1"
    has_half_bit: bool = False

    @property
    def rate(self) -> float:
        return self.bits + self.has_half_bit / 2

    @property
    def name(self) -> str:
        return f"trellis{self.rate:g}" + ("" if self.book == "mul1" else f" {self.book}")

    @property
    def known_error(self) -> float:
        """Rotated weights are Gaussian, and the search comes within about 7% of the bound for those."""
        return 1.07 * math.exp2(-self.rate)


@dataclass(frozen=True, kw_only=True)
class TrellisWeights(Weights):
    """`codes` are the packed tiles, `scales` has one for each row, and both are padded, as `column_scales` is."""

    grid: TrellisGrid
    column_scales: Tensor
    shape: tuple[int, int]  # without the padding

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        matrix, (rows, columns) = empty(self.shape, dtype, self.codes.device), self.shape
        step = padded(_DECODED_AT_ONCE[matrix.device.type] // columns + 1)
        for first in range(0, rows, step):
            tiles, scales = self.codes[:, first // TILE : (first + step) // TILE], self.block_scales[first:][:step]
            strip = trellis.decode(tiles, self.column_scales, scales, self.grid.book)
            matrix[first : first + step] = strip[: rows - first, :columns]
        return matrix

    def decoded_pieces(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[slice, Tensor]]:
        return copied_pieces(self.dense(), dtype)

    def is_finite(self) -> bool:
        return all_finite(self.block_scales) and all_finite(self.column_scales)

    def fingerprints(self, layers: int) -> list[str]:
        scales = torch.cat([self.block_scales, self.column_scales])
        return Weights(self.codes.flatten(1), scales=scales[None]).fingerprints(layers)


@dataclass(frozen=True, kw_only=True)
class JoinedWeights(Weights):
    """A matrix whose rows were coded in several `parts`. `codes` are its values."""

    parts: tuple[TrellisWeights, ...]

    @classmethod
    def of(cls, *parts: TrellisWeights) -> Self:
        return cls(torch.cat([part.dense() for part in parts]), parts=parts)
