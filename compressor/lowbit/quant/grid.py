"""Grids: the numbers that a tensor may hold. Each is (code - zero point) * scale, with one scale for each block.

Only elementwise IEEE operations are used, so a CPU and a GPU give the same bits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
    """The rows and columns that share a scale. None stands for the whole side."""

    rows: int | None
    columns: int | None

    def __str__(self) -> str:
        if self.columns is None:
            return "per channel" if self.rows else "per tensor"
        return f"group {self.columns}" if self.rows == 1 else f"blocks of {self.rows} x {self.columns}"

    def counts(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shape of a matrix's scales. The last block of a side may be cut short."""
        rows, columns = shape
        return math.ceil(rows / (self.rows or rows)), math.ceil(columns / (self.columns or columns))

    def group_size(self, columns: int) -> int:
        """The widest run of columns that divides both a row and a block."""
        return math.gcd(columns, self.columns or columns)

    def by_row(self, scales: Tensor, shape: Sequence[int]) -> Tensor:
        """A value for each block -> [rows, groups], a value for each run of `group_size` weights."""
        rows, columns = shape
        if self.rows and self.rows > 1:
            scales = scales.repeat_interleave(self.rows, 0)[:rows]
        if self.columns and columns % self.columns:
            size = self.group_size(columns)
            scales = scales.repeat_interleave(self.columns // size, 1)[:, : columns // size]
        return scales.expand(rows, -1)

    def largest(self, by_row: Tensor, columns: int) -> Tensor:
        """[rows, groups] -> the largest value in each block."""
        window = self.rows or len(by_row), (self.columns or columns) // self.group_size(columns)
        return by_row if window == (1, 1) else torch.max_pool2d(by_row[None], window, ceil_mode=True)[0]


CHANNEL = TOKEN = Block(1, None)
TENSOR = Block(None, None)


@dataclass(frozen=True)
class Grid(ABC):
    """A subclass is a number type. Its class variables say what a recipe may ask of it."""

    type: ClassVar[str]
    code_dtype: ClassVar[torch.dtype]  # of codes in memory, one to an element
    is_float: ClassVar[bool] = False
    widths: ClassVar[Sequence[int]]
    default_bits: ClassVar[int]
    fixed_group: ClassVar[int | str | None] = None  # the one `group_size` that formats hold, beside `tensor`
    takes_zero_points: ClassVar[bool] = False

    bits: int
    block: Block
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False
    inverse_scales: bool = False  # the file holds 1 / scale

    @property
    def name(self) -> str:
        return self.type

    @property
    @abstractmethod
    def limits(self) -> tuple[float, float]:
        """The least and the greatest code."""

    @abstractmethod
    def nearest_(self, values: Tensor) -> Tensor:
        """Round float32 values, which are in units of the scale, in place."""

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points for blocks whose values lie from `low` <= 0 to `high` >= 0."""
        return self.stored_scales(torch.maximum(high, -low) * (1 / self.limits[1])), None

    def encode_(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Replace float32 values with their codes, in place."""
        self.nearest_(values.div_(scales))
        if zeros is not None:
            values += zeros
        return values.clamp_(*self.limits)

    def decode_(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Replace codes, which are held as floats, with their values, in place."""
        if zeros is not None:
            codes -= zeros
        return codes.mul_(scales)

    def stored_scales(self, scales: Tensor) -> Tensor:
        """Scales in their stored type. One that is or becomes zero gets the least magnitude that the type has."""
        limits = torch.finfo(self.scale_dtype)
        least = limits.smallest_normal * (limits.eps if self.scale_dtype == torch.float16 else 1)
        return torch.where(scales.abs() < least, least, scales).to(self.scale_dtype)


class IntGrid(Grid):
    type, code_dtype = "int", torch.int8
    widths, default_bits = range(2, 9), 4
    takes_zero_points = True

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def limits(self) -> tuple[float, float]:
        half = 1 << self.bits - 1
        return -half, half - 1

    def nearest_(self, values: Tensor) -> Tensor:
        return values.round_()

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        least, most = self.limits
        if not self.zero_points:
            # The weight of largest magnitude maps to the least code, whatever its sign, so that no code goes unused.
            return self.stored_scales(torch.where(high > -low, high, low) * (1 / least)), None
        step = 1 / (most - least)
        scales = self.stored_scales(high * step - low * step)
        return scales, ((-low / scales.float()).round().clamp(max=most - least) + least).to(torch.int8)


class FP8Grid(Grid):
    type, code_dtype, is_float = "fp8", torch.float8_e4m3fn, True
    widths, default_bits = (8,), 8
    fixed_group = "channel"
    limits = (-448, 448)

    def nearest_(self, values: Tensor) -> Tensor:
        return values.copy_(values.clamp_(*self.limits).to(self.code_dtype))

    def encode_(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Leaves the rounding to the caller's cast to `code_dtype`, since a cast to FP8 is slow on a CPU."""
        return values.div_(scales).clamp_(*self.limits)


class TernaryGrid(Grid):
    """A recipe reaches it through `method: ternary`, which has scales of its own."""

    type, code_dtype = "ternary", torch.int8
    widths, default_bits = (2,), 2
    limits = (-1, 1)

    def nearest_(self, values: Tensor) -> Tensor:
        return values.round_()


# By the name that a recipe's `type` gives.
GRIDS: dict[str, type[Grid]] = {grid.type: grid for grid in (IntGrid, FP8Grid)}
