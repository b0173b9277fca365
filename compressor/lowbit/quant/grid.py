"""Quantization grids: the values that a tensor may hold, (code - zero point) * scale, with a scale for each block.

Only elementwise IEEE operations are used, so a CPU and a GPU give the same bits.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

_FP32_EXPONENT = 0x7F800000  # bit mask
# By how many codes each candidate of the scale search clips a group's range. A negative number widens the range.
_CLIPPED_CODES = (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1, 1.3, 1.6, 2)
_CLIPPED_CODES_ASYMMETRIC = (0, -0.5, 0.5, 1, 1.7)  # fewer, since both ends are tried in every pair


@dataclass(frozen=True)
class Block:
    """The rows and columns that share a scale. None means the whole dimension."""

    rows: int | None
    columns: int | None

    @property
    def is_tile(self) -> bool:
        """Whether it has several rows but not all, as FP8's 128 x 128."""
        return self.rows not in (1, None)

    def __str__(self) -> str:
        if self.columns is None:
            return "per channel" if self.rows else "per tensor"
        return f"group {self.columns}" if self.rows == 1 else f"blocks of {self.rows} x {self.columns}"

    def counts(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shape of a matrix's scales. The last block along a dimension may be partial."""
        rows, columns = shape
        return math.ceil(rows / (self.rows or rows)), math.ceil(columns / (self.columns or columns))

    def group_size(self, columns: int) -> int:
        """The largest number of columns that divides both a row and a block."""
        return math.gcd(columns, self.columns or columns)

    def by_row(self, scales: Tensor, shape: Sequence[int]) -> Tensor:
        """Expand per-block values to [rows, groups], with one value for each group of `group_size` weights."""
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
class Grid:
    """A number type (the subclass) with a bit width and a block shape. Class variables say what a recipe may choose.

    Codes are signed integers, unless a subclass says otherwise.
    """

    type: ClassVar[str]
    code_dtype: ClassVar[torch.dtype]  # of codes in memory, one to an element
    is_float: ClassVar[bool] = False
    allowed_bits: ClassVar[Sequence[int]]  # the allowed values of `bits`
    default_bits: ClassVar[int]
    fixed_group: ClassVar[int | None] = None  # the group size, if the type fixes it, as microscaled types do
    has_global_scale: ClassVar[bool] = False  # one number for the matrix, which divides all its scales
    takes_zero_points: ClassVar[bool] = False
    evenly_spaced: ClassVar[bool] = False  # every integer within its limits is a code
    clips: ClassVar[Sequence[float]] = ()  # the multiples of a group's range that `clip` tries
    clips_by_default: ClassVar[bool] = False
    has_full_search: ClassVar[bool] = False  # `clip` runs the slow search of scales even without calibration
    types_by_bits: ClassVar[Mapping[int, str]] = {}  # where each bit width is a separate type: bits -> the best type
    real_zeros: ClassVar[bool] = False  # zero points are float32, and may lie between codes
    superblock: ClassVar[int] = 1  # how many adjacent groups store their scales as multiples of one number
    run: ClassVar[int] = 1  # how many adjacent weights are rounded together
    rotated: ClassVar[bool] = False  # a matrix is rotated and then coded whole, so no row can be coded alone
    nominal_bits: ClassVar[float | None] = None  # what a budget's mean counts, where types of one width differ in size

    bits: int
    block: Block
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False
    inverse_scales: bool = False  # the file holds 1 / scale
    positive_scales: bool = field(default=False, compare=False)  # for a loader that takes no negative scales

    @classmethod
    def alternatives(cls) -> Sequence[str]:
        """Where each width is a separate type: those that a budget chooses among, from the smallest up."""
        return ()

    @property
    def name(self) -> str:
        return self.type

    @property
    def has_fine_scales(self) -> bool:
        """Whether a scale may be any value of `scale_dtype`, so that training can adjust it by small amounts."""
        return not (self.fixed_group or self.inverse_scales)

    @property
    def known_error(self) -> float | None:
        """A weight's error as a share of its size, where that is the same for any matrix."""
        return None

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest code."""
        half = 1 << self.bits - 1
        return -half, half - 1

    @property
    def signed_scales(self) -> bool:
        """Whether scales may be negative, to put the extra code (-8 in int4) on the side of the largest weight."""
        return False

    @property
    def spans(self) -> Sequence[float]:
        """The factors on a group's range that the scale search tries, from two codes clipped to one code unused."""
        half = 1 << self.bits - 1
        return [half / (half + n) for n in (_CLIPPED_CODES_ASYMMETRIC if self.zero_points else _CLIPPED_CODES)]

    def nearest_(self, values: Tensor) -> Tensor:
        """Round float32 values, already divided by their scales, to the nearest codes, in place."""
        return values.round_()

    def rounding_table(self, device: torch.device) -> Tensor | None:
        """For integer codes that are unevenly spaced: the nearest in each interval of 0.5, from the least code up."""
        return None

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points for blocks whose values lie from `low` <= 0 to `high` >= 0."""
        if self.signed_scales:  # the weight of largest magnitude maps to the least code, whatever its sign
            return self.stored_scales(torch.where(high > -low, high, low) * (1 / self.limits[0])), None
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
        """Round scales to their stored type. A scale that would be zero gets the type's smallest magnitude."""
        limits = torch.finfo(self.scale_dtype)
        least = limits.smallest_normal * (limits.eps if self.scale_dtype == torch.float16 else 1)
        return torch.where(scales.abs() < least, least, scales).to(self.scale_dtype)

    def stored(self, scales: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The nearest scales and zero points that a file can hold, for whole rows of groups."""
        return self.stored_scales(scales), zeros

    def neighbours(self, scales: Tensor, zeros: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Candidate scales and zero points adjacent to the given ones. Each group of a superblock may choose freely."""
        return iter(())


class IntGrid(Grid):
    type, code_dtype = "int", torch.int8
    allowed_bits, default_bits = range(2, 9), 4
    takes_zero_points = evenly_spaced = True
    clips = (0.98, 0.96, 0.94, 0.92)  # clipping harder lowers the error, and harms the model

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def signed_scales(self) -> bool:
        return not (self.positive_scales or self.zero_points)

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        least, most = self.limits
        if self.positive_scales:
            return self.stored_scales(torch.maximum(high * (1 / most), low * (1 / least))), None
        if not self.zero_points:
            return super().fit(low, high)
        step = 1 / (most - least)
        scales = self.stored_scales(high * step - low * step)
        return scales, ((-low / scales.float()).round().clamp(max=most - least) + least).to(torch.int8)


class UnsignedGrid(Grid):
    """Codes from 0 up. The zero point is a real number, so it is added before rounding."""

    takes_zero_points = real_zeros = True

    @property
    def limits(self) -> tuple[float, float]:
        return 0, (1 << self.bits) - 1

    def encode_(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        assert zeros is not None
        return values.div_(scales).add_(zeros).round_().clamp_(*self.limits)


class AffineGrid(UnsignedGrid):
    """A weight is code x scale + offset. The offset is -(zero point x scale), in the scale's dtype."""

    type, code_dtype = "affine", torch.uint8
    allowed_bits, default_bits = range(2, 9), 4
    evenly_spaced = has_full_search = True

    @property
    def name(self) -> str:
        return f"affine{self.bits}"

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        step = 1 / self.limits[1]
        scales = self.stored_scales(high * step - low * step)
        return self.stored(scales, -low / scales)

    def stored(self, scales: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert zeros is not None
        rounded = self.stored_scales(scales)
        return rounded, self.zeros_of(rounded, self.offsets(scales, zeros))

    def offsets(self, scales: Tensor, zeros: Tensor) -> Tensor:
        return (-zeros * scales).to(self.scale_dtype)

    def zeros_of(self, scales: Tensor, offsets: Tensor) -> Tensor:
        return 0 - offsets.float() / scales  # never -0


class FP8Grid(Grid):
    type, code_dtype, is_float = "fp8", torch.float8_e4m3fn, True
    allowed_bits, default_bits = (8,), 8
    limits = (-448, 448)

    def nearest_(self, values: Tensor) -> Tensor:
        return values.copy_(values.clamp_(*self.limits).to(self.code_dtype))

    def encode_(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Leaves the rounding to the caller's cast to `code_dtype`, since a cast to FP8 is slow on a CPU."""
        return values.div_(scales).clamp_(*self.limits)


class MXGrid(Grid):
    """Microscaling (MX): each group of 32 has a scale that is a power of two."""

    fixed_group, spans = 32, (1, 0.5, 2)
    top_power: ClassVar[int]  # the greatest code that is a power of two

    def stored_scales(self, scales: Tensor) -> Tensor:
        """The nearest powers of two."""
        powers = (scales.float().view(torch.int32) + (1 << 22) & _FP32_EXPONENT).view(torch.float32)
        return powers.clamp(2.0**-126, 2.0**120)

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        """Scales that map each group's largest magnitude to between 0.875 and 1.75 times `top_power`."""
        powers = (torch.maximum(high, -low).view(torch.int32) + (1 << 21) & _FP32_EXPONENT).view(torch.float32)
        return (powers * (1 / self.top_power)).clamp(2.0**-126, 2.0**120), None


class MXFP8Grid(MXGrid, FP8Grid):
    type, top_power = "mxfp8", 256


class FP4Grid(Grid):
    """E2M1: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with either sign. In memory a code is its value, in bfloat16."""

    code_dtype, is_float = torch.bfloat16, True
    allowed_bits, default_bits = (4,), 4
    limits = (-6, 6)

    def nearest_(self, values: Tensor) -> Tensor:
        return _round_mantissa_(values, bits=1, least_normal=1.0)


class MXFP4Grid(MXGrid, FP4Grid):
    type, top_power = "mxfp4", 4
    clips = (0.8, 1.2)


class NVFP4Grid(FP4Grid):
    """FP4 with an FP8 scale for each group of 16, fitted after the matrix is multiplied by a global scale."""

    type, fixed_group, has_global_scale = "nvfp4", 16, True
    spans = (1, 0.76, 0.82, 0.88, 0.94, 1.06, 1.13, 1.2, 1.3, 1.4, 1.5, 1.6)

    def stored_scales(self, scales: Tensor) -> Tensor:
        return _round_mantissa_(scales.clamp(2**-6, 448), bits=3, least_normal=2**-6)

    @staticmethod
    def global_scale(largest: float) -> float:
        """A power of two, so that every weight decodes exactly in 16 bits. It leaves room for the widest clip."""
        return 2.0 ** min(math.floor(math.log2(448 * 4 / largest)), 100) if largest else 1.0


def _round_mantissa_(values: Tensor, bits: int, least_normal: float) -> Tensor:
    """Round float32 values to `bits` bits of mantissa, by adding a large number and subtracting it again."""
    powers = (values.view(torch.int32) & _FP32_EXPONENT).view(torch.float32).clamp_(min=least_normal)
    shift = 1.5 * 2 ** (23 - bits)
    return values.add_(powers, alpha=shift).sub_(powers, alpha=shift)


class TernaryGrid(Grid):
    """Codes -1, 0 and 1. A recipe selects this grid with `method: ternary`, which computes the scales itself."""

    type, code_dtype = "ternary", torch.int8
    allowed_bits, default_bits = (2,), 2
    limits = (-1, 1)


# By the name that a recipe's `type` gives.
GRIDS: dict[str, type[Grid]] = {grid.type: grid for grid in (IntGrid, FP8Grid, NVFP4Grid, MXFP4Grid, MXFP8Grid)}
