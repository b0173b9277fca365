"""The grids of llama.cpp's tensor types. Scales are float32 in memory, and rounded to what a GGUF file can store."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lowbit.quant.grid import Block, Grid, TernaryGrid

_SMALLEST_FP16 = 2.0**-24
TYPE_BY_BITS = {4: "q4_k", 5: "q5_k", 6: "q6_k", 8: "q8_0"}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class GGMLGrid(Grid):
    """Signed integer codes with a float16 scale for each group of 32, unless a subclass says otherwise."""

    code_dtype, evenly_spaced = torch.int8, True
    clips_by_default, has_full_search, types_by_bits = True, True, TYPE_BY_BITS
    fixed_group: ClassVar[int] = 32

    @classmethod
    def standard(cls) -> "GGMLGrid":
        """The grid with this type's fixed bit width and group size."""
        return cls(cls.default_bits, Block(1, cls.fixed_group), zero_points=cls.real_zeros)

    @classmethod
    def divides(cls, columns: int) -> bool:
        return columns % (cls.fixed_group * cls.superblock) == 0

    @property
    def name(self) -> str:
        return self.type.upper()

    @property
    def has_fine_scales(self) -> bool:
        return True

    @property
    def limits(self) -> tuple[float, float]:
        half = 1 << self.bits - 1
        return -half, half - 1

    @property
    def signed_scales(self) -> bool:
        return sum(self.limits) < 0

    def nearest_(self, values: Tensor) -> Tensor:
        return values.round_()

    def stored_scales(self, scales: Tensor) -> Tensor:
        rounded = scales.half().float()
        return rounded.where(rounded != 0, _SMALLEST_FP16)

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.signed_scales:
            return super().fit(low, high)
        return self.stored_scales(torch.where(high > -low, high, low) * (1 / self.limits[0])), None


class Q4_0(GGMLGrid):
    type, allowed_bits, default_bits = "q4_0", (4,), 4


class Q5_0(GGMLGrid):
    type, allowed_bits, default_bits = "q5_0", (5,), 5


class Q8_0(GGMLGrid):
    type, allowed_bits, default_bits = "q8_0", (8,), 8
    clips_by_default = False
    limits = (-127, 127)  # llama.cpp's dot products negate int8 codes, and -128 would overflow


class IQ4_NL(GGMLGrid):
    """Sixteen non-linear levels, denser near zero. In memory a code is the level's value, not its index."""

    type, allowed_bits, default_bits = "iq4_nl", (4,), 4
    limits, evenly_spaced = (IQ4_LEVELS[0], IQ4_LEVELS[-1]), False

    def nearest_(self, values: Tensor) -> Tensor:
        halves = values.clamp(*self.limits).sub_(self.limits[0]).mul_(2).int()
        return values.copy_(_nearest_levels(values.device).index_select(0, halves.flatten()).view(values.shape))


@functools.cache
def _nearest_levels(device: torch.device) -> Tensor:
    """The nearest level for each interval of 0.5, from the lowest level up. Ties fall only on interval borders."""
    levels = torch.tensor(IQ4_LEVELS, dtype=torch.float32)
    middles = torch.arange(IQ4_LEVELS[0] + 0.25, IQ4_LEVELS[-1] + 0.5, 0.5)
    return levels[(middles[:, None] - levels).abs().argmin(1)].to(device)


class Q4_1(GGMLGrid):
    """Unsigned codes. The file stores each group's minimum, which is -(zero point x scale)."""

    type, allowed_bits, default_bits = "q4_1", (4,), 4
    takes_zero_points = real_zeros = True

    @property
    def limits(self) -> tuple[float, float]:
        return 0, (1 << self.bits) - 1

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        step = 1 / self.limits[1]
        scales = (high * step - low * step).clamp(min=_SMALLEST_FP16)
        return self.stored(scales, -low / scales)

    def encode_(self, values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        assert zeros is not None
        return values.div_(scales).add_(zeros).round_().clamp_(*self.limits)

    def stored(self, scales: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert zeros is not None
        rounded = self.stored_scales(scales)
        return rounded, self.stored_minima(zeros * scales) / rounded + 0  # adding turns -0 into +0

    def stored_minima(self, minima: Tensor) -> Tensor:
        return minima.half().float()


class KGrid(GGMLGrid):
    """K-quants: in a super-block of 256 weights, each sub-block's scale is an integer times one float16 scale.

    The largest sub-block scale always gets the top integer, so `split` can recover the super-block scale.
    """

    multiples: ClassVar[tuple[int, int]]  # the range of the sub-block integers

    def split(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Scales [N, groups] -> super-block scales [N, supers, 1] and integers [N, supers, groups], in float32."""
        values, top = scales.float().unflatten(-1, (-1, self.superblock)), self.multiples[1]
        largest = values.abs().argmax(-1, keepdim=True)
        supers = (values.gather(-1, largest) * (1 / top)).half().float()
        return supers, (values / supers).nan_to_num_(0).round_().clamp_(*self.multiples).scatter_(-1, largest, top)

    def stored_scales(self, scales: Tensor) -> Tensor:
        supers, integers = self.split(scales)
        return (supers.where(supers != 0, _SMALLEST_FP16) * integers.where(integers != 0, 1)).flatten(-2)

    def neighbours(self, scales: Tensor, zeros: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        return ((moved, None) for moved in self._adjacent_scales(scales)[1:])

    def _adjacent_scales(self, values: Tensor) -> list[Tensor]:
        """`values` with integers moved by 0, -1 and +1. Sub-block scales stay non-zero; the super-block's is fixed."""
        (supers, integers), (least, top) = self.split(values), self.multiples
        found = []
        for change in (0, -1, 1):
            moved = (integers + change).clamp_(least, top)
            found.append((supers * moved.where((integers != top) & (moved != 0), integers)).flatten(-2))
        return found


class Q4_K(KGrid, Q4_1):
    """The minima are stored like the scales: as integers times a float16 for each super-block."""

    type, allowed_bits, default_bits = "q4_k", (4,), 4
    superblock, multiples = 8, (0, 63)

    def stored_minima(self, minima: Tensor) -> Tensor:
        return torch.mul(*self.split(minima)).flatten(-2)

    def neighbours(self, scales: Tensor, zeros: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        assert zeros is not None
        pairs = list(itertools.product(self._adjacent_scales(scales), self._adjacent_scales(zeros * scales)))
        return ((moved, minima / moved + 0) for moved, minima in pairs[1:])


class Q5_K(Q4_K):
    type, allowed_bits, default_bits = "q5_k", (5,), 5


class Q6_K(KGrid):
    type, allowed_bits, default_bits = "q6_k", (6,), 6
    fixed_group, superblock, multiples = 16, 16, (-127, 127)


class TQ2_0(GGMLGrid, TernaryGrid):
    type, fixed_group, limits = "tq2_0", 256, (-1, 1)
    spans = (1, 0.8, 0.65, 0.5, 0.4, 0.3)


class TernaryInQ4_0(TQ2_0):
    """Ternary weights stored as Q4_0, for layers whose columns are no multiple of TQ2_0's 256."""

    type, fixed_group = "q4_0", 32


# By the name that a recipe's `type` gives.
GGML_GRIDS: dict[str, type[GGMLGrid]] = {
    grid.type: grid for grid in (Q8_0, Q4_0, Q4_1, Q5_0, IQ4_NL, Q4_K, Q5_K, Q6_K, TQ2_0)
}
# The fallback for each type with blocks of 256 weights, in layers whose columns are no multiple of 256.
FALLBACK_TYPES: dict[str, type[GGMLGrid]] = {"q4_k": IQ4_NL, "q5_k": Q5_0, "q6_k": Q8_0, "tq2_0": TernaryInQ4_0}
