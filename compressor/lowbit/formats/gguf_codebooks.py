"""Pack and unpack llama.cpp's IQ2 and IQ3 types. A block of 256 weights is one little-endian stream of bit fields."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.checkpoint.gguf import block_of
from lowbit.quant.ggml import CodeBook
from lowbit.quant.pieces import reinterpret

# A block opens with its float16 scale. Sections follow, each as (repeats, fields), and a field is (name, count, bits).
# `index` is a code book's entry, and `high` has that index's bits from the ninth up. `signs` are those of a run of
# eight, with a set bit for a minus. A group's integer is 2 x `scale` + 1.
_SIGNS_AND_SCALE = [("signs", 4, 7), ("scale", 1, 4)]
_LAYOUTS = {
    "IQ3_S": [(1, [("index", 64, 8), ("high", 64, 1), ("signs", 32, 8), ("scale", 8, 4)])],
    "IQ3_XXS": [(1, [("index", 64, 8)]), (8, _SIGNS_AND_SCALE)],
    "IQ2_S": [(1, [("index", 32, 8), ("signs", 32, 8), ("high", 32, 2), ("scale", 16, 4)])],
    "IQ2_XS": [(32, [("index", 1, 9), ("signs", 1, 7)]), (1, [("scale", 16, 4)])],
    "IQ2_XXS": [(8, [("index", 4, 8), *_SIGNS_AND_SCALE])],
}


@dataclass(frozen=True)
class _Field:
    """Where each of a block's values of one name lies. None spans more than two bytes."""

    first_bytes: Tensor
    shifts: Tensor
    mask: int


@functools.cache
def _fields(type: str, device: torch.device) -> Mapping[str, _Field]:
    starts: dict[str, list[int]] = {}
    masks, position = {}, 0
    for repeats, fields in [(1, [("super", 2, 8)]), *_LAYOUTS[type]]:
        for name, count, bits in repeats * fields:
            starts.setdefault(name, []).extend(range(position, position + count * bits, bits))
            masks[name], position = (1 << bits) - 1, position + count * bits
    places = {name: torch.tensor(bits, dtype=torch.int32, device=device) for name, bits in starts.items()}
    return {name: _Field(bits // 8, bits % 8, masks[name]) for name, bits in places.items()}


def pack(codes: Tensor, scales: Tensor, grid: CodeBook) -> Tensor:
    """Codes [blocks, 256] and scales [blocks, groups] -> bytes [blocks, n]."""
    supers, integers = grid.split(scales)
    indices = _indices(codes.abs(), grid)
    minuses = (codes < 0).view(len(codes), -1, grid.run)
    values = {
        "super": reinterpret((supers.flatten(1) / grid.unit).half(), torch.uint8),
        "scale": integers.flatten(1).int() >> 1,
        "index": indices,
        "high": indices >> 8,
        "signs": (minuses.int() << _places_in_run(codes.device)).sum(2),
    }
    blocks = codes.new_zeros((len(codes), block_of(grid.name)[1] + 1), dtype=torch.int32)
    for name, field in _fields(grid.name, codes.device).items():
        shifted = (values[name].int() & field.mask) << field.shifts
        blocks.index_add_(1, field.first_bytes, shifted & 255).index_add_(1, field.first_bytes + 1, shifted >> 8)
    return blocks[:, :-1].to(torch.uint8)


def unpack(blocks: Tensor, grid: CodeBook) -> tuple[Tensor, Tensor]:
    """Bytes [blocks, n] -> codes [blocks, 256] and scales [blocks, groups]."""
    pairs = blocks.int()
    pairs |= pairs.roll(-1, 1) << 8
    values = {
        name: pairs.index_select(1, field.first_bytes) >> field.shifts & field.mask
        for name, field in _fields(grid.name, blocks.device).items()
    }
    indices = values["index"] | values["high"] << 8 if "high" in values else values["index"]
    signs = 1 - 2 * (values["signs"][..., None] >> _places_in_run(blocks.device) & 1).to(torch.int8)
    if grid.even_signs:
        signs[..., -1] = signs.prod(2, dtype=torch.int8)
    magnitudes = grid.entries(blocks.device).to(torch.int8).index_select(0, indices.flatten())
    supers = reinterpret(values["super"].to(torch.uint8), torch.float16).float() * grid.unit
    return (magnitudes.view_as(signs) * signs).flatten(1), supers * (2 * values["scale"] + 1)


def _places_in_run(device: torch.device) -> Tensor:
    return torch.arange(CodeBook.run, dtype=torch.int32, device=device)


def _indices(magnitudes: Tensor, grid: CodeBook) -> Tensor:
    """Each entry's place in the book, which is searched with the entry's bytes as one integer."""
    entries = grid.entries(magnitudes.device).to(torch.int8)
    word = torch.int64 if entries.shape[1] == 8 else torch.int32
    keys, places = reinterpret(entries, word).flatten().sort()
    return places[torch.searchsorted(keys, reinterpret(magnitudes, word))]
