"""The grids of llama.cpp's tensor types. Scales are float32 in memory, and rounded to what a GGUF file can store."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lowbit.quant.grid import Block, Grid, TernaryGrid, UnsignedGrid

_SMALLEST_FP16 = 2.0**-24
_COSTS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 26}  # in a code book's search: within an L2 cache, or enough for a GPU
TYPE_BY_BITS = {2: "iq2_s", 3: "iq3_s", 4: "q4_k", 5: "q5_k", 6: "q6_k", 8: "q8_0"}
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
    def alternatives(cls) -> Sequence[str]:
        """A type that a budget would not choose by itself, such as Q4_0, takes the place of all those of its width."""
        is_usual = cls in BUDGET_GRIDS
        grids = (grid if is_usual or grid.default_bits != cls.default_bits else cls for grid in BUDGET_GRIDS)
        return [*dict.fromkeys(grid.type for grid in grids)]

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
    def signed_scales(self) -> bool:
        return sum(self.limits) < 0

    def stored_scales(self, scales: Tensor) -> Tensor:
        rounded = scales.half().float()
        return rounded.where(rounded != 0, _SMALLEST_FP16)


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

    def rounding_table(self, device: torch.device) -> Tensor:
        return _nearest_levels(device)


@functools.cache
def _nearest_levels(device: torch.device) -> Tensor:
    """The nearest level for each interval of 0.5, from the lowest level up. Ties fall only on interval borders."""
    levels = torch.tensor(IQ4_LEVELS, dtype=torch.float32)
    middles = torch.arange(IQ4_LEVELS[0] + 0.25, IQ4_LEVELS[-1] + 0.5, 0.5)
    return levels[(middles[:, None] - levels).abs().argmin(1)].to(device)


class Q4_1(GGMLGrid, UnsignedGrid):
    """The file stores each group's minimum, which is -(zero point x scale)."""

    type, allowed_bits, default_bits = "q4_1", (4,), 4

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        step = 1 / self.limits[1]
        scales = (high * step - low * step).clamp(min=_SMALLEST_FP16)
        return self.stored(scales, -low / scales)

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


class Q3_K(KGrid):
    type, allowed_bits, default_bits, nominal_bits = "q3_k", (3,), 3, 2.9375
    fixed_group, superblock, multiples = 16, 16, (-31, 31)


class Q2_K(Q4_K):
    type, allowed_bits, default_bits, nominal_bits = "q2_k", (2,), 2, 2.125
    fixed_group, superblock, multiples = 16, 16, (0, 15)


class IQ4_XS(KGrid, IQ4_NL):
    type, nominal_bits = "iq4_xs", 3.75
    superblock, multiples = 8, (-31, 31)


class CodeBook(KGrid):
    """The IQ2 and IQ3 types. A run of eight weights is their signs, and one or two entries of a book of magnitudes.

    In memory a code is its signed magnitude, so these decode as any grid does. A group's scale is an odd integer,
    times `unit`, times the float16 scale of its super-block.
    """

    run, evenly_spaced, multiples = 8, False, (1, 31)
    unit: ClassVar[float]
    even_signs: ClassVar[bool] = False  # seven signs are stored, and the eighth makes the number of minuses even

    @property
    def limits(self) -> tuple[float, float]:
        largest = float(self.entries(torch.device("cpu")).max())
        return -largest, largest

    @functools.cached_property
    def mean_square(self) -> float:
        return float(self.entries(torch.device("cpu")).square().mean())

    def entries(self, device: torch.device) -> Tensor:
        """The code book from `gguf`, [entries, 4 or 8] in float32."""
        return _entries(self.name, device)

    def nearest_(self, values: Tensor) -> Tensor:
        return values.copy_(self.nearest(values, values.new_ones(())))

    def nearest(self, values: Tensor, importance: Tensor) -> Tensor:
        """The codes with the least sum(importance x (value - code)^2) in each run along the last dimension.

        Where the minuses must be even and are not, the sign that matters least is flipped before the search.
        """
        signs = torch.ones_like(values).copysign_(values).view(-1, self.run)
        pulls = (values.abs() * importance).view(-1, self.run)
        if self.even_signs:
            flips = torch.ones_like(signs).scatter_(1, _argmin(pulls)[:, None], signs.prod(1, keepdim=True))
            signs, pulls = signs * flips, pulls * flips
        # Up to a constant, the error is importance . entry^2 - 2 pulls . entry: one product for all the entries.
        entries = self.entries(values.device)
        runs = torch.cat([x.reshape(-1, entries.shape[1]) for x in (importance.expand_as(values), pulls)], 1)
        terms = torch.cat([entries.square(), -2 * entries], 1).t().contiguous()
        parts = runs.split(_COSTS_AT_ONCE[values.device.type] // len(entries))
        with torch.autocast(values.device.type, enabled=False):  # as in training, but bf16 would confuse near entries
            chosen = torch.cat([_argmin(part @ terms) for part in parts])
        return entries.index_select(0, chosen).view_as(values).mul_(signs.view_as(values))

    def nearest_integers(self, ratios: Tensor) -> Tensor:
        """The odd integer that is nearest to each ratio of a group's scale to its super-block's."""
        return (ratios * 0.5).floor_().mul_(2).add_(1).clamp_(*self.multiples)

    def stored_supers(self, supers: Tensor) -> Tensor:
        return (supers / self.unit).half().float().clamp_(min=_SMALLEST_FP16) * self.unit

    def split(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The largest scale may have any of the integers, so each is tried, and the closest fit is taken."""
        values = scales.float().unflatten(-1, (-1, 1, self.superblock))
        tops = torch.arange(self.multiples[1], 0, -2, device=scales.device)[:, None]
        supers = self.stored_supers(values.amax(-1, keepdim=True) / tops)
        misfits = (self.nearest_integers(values / supers) * supers - values).abs_().sum(-1, keepdim=True)
        supers = supers.take_along_dim(misfits.argmin(-2, keepdim=True), -2)
        return supers.squeeze(-2), self.nearest_integers(values / supers).squeeze(-2)


@functools.cache
def _entries(type: str, device: torch.device) -> Tensor:
    import gguf

    book = getattr(gguf.quants, type)
    book.init_grid()
    return torch.tensor(book.grid[0, 0], device=device)


def _argmin(costs: Tensor) -> Tensor:
    """Along each row. On a CPU, numpy's is ten times as fast as torch's."""
    return costs.argmin(1) if costs.is_cuda else torch.from_numpy(costs.numpy().argmin(1))


class IQ3_S(CodeBook):
    type, allowed_bits, default_bits, nominal_bits = "iq3_s", (3,), 3, 2.9375
    superblock, unit = 8, 1


class IQ3_XXS(CodeBook):
    type, allowed_bits, default_bits, nominal_bits = "iq3_xxs", (3,), 3, 2.5625
    superblock, unit, even_signs = 8, 1 / 4, True


class IQ2_S(CodeBook):
    type, allowed_bits, default_bits, nominal_bits = "iq2_s", (2,), 2, 2.0625
    fixed_group, superblock, unit = 16, 16, 1 / 8


class IQ2_XS(CodeBook):
    type, allowed_bits, default_bits, nominal_bits = "iq2_xs", (2,), 2, 1.8125
    fixed_group, superblock, unit, even_signs = 16, 16, 1 / 8, True


class IQ2_XXS(CodeBook):
    type, allowed_bits, default_bits, nominal_bits = "iq2_xxs", (2,), 2, 1.5625
    superblock, unit, even_signs = 8, 1 / 8, True


class TQ2_0(GGMLGrid, TernaryGrid):
    type, fixed_group = "tq2_0", 256
    spans = (1, 0.8, 0.65, 0.5, 0.4, 0.3)


class TernaryInQ4_0(TQ2_0):
    """Ternary weights stored as Q4_0, for layers whose columns are no multiple of TQ2_0's 256."""

    type, fixed_group = "q4_0", 32


# What a budget chooses among, from the smallest up.
BUDGET_GRIDS = (IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, Q4_K, Q5_K, Q6_K, Q8_0)
# By the name that a recipe's `type` gives.
GGML_GRIDS: dict[str, type[GGMLGrid]] = {grid.type: grid for grid in (*BUDGET_GRIDS, Q4_0, Q4_1, Q5_0, IQ4_NL, TQ2_0)}
# The fallback for each type with blocks of 256 weights, in layers whose columns are no multiple of 256.
FALLBACK_TYPES: dict[str, type[GGMLGrid]] = {grid.type: IQ4_NL for grid in BUDGET_GRIDS if grid.default_bits <= 4}
FALLBACK_TYPES |= {"q5_k": Q5_0, "q6_k": Q8_0, "tq2_0": TernaryInQ4_0}
