"""Where a GGUF holds each of a model's tensors, and the transforms that families share to get them there."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from lowbit.checkpoint.rewrite import Rewrite, Swap
from lowbit.targets.gguf.settings import BLOCKS, DRAFTS, HEADS, KV_HEADS, SSM_KERNEL, Keys

# transformers' name -> GGUF's, or GGUF's two. A module's stands for its `.weight` and `.bias`, and {} for an expert.
Names = dict[str, str | tuple[str, str]]
# Adds a step to a tensor's rewrite, if its GGUF name calls for one. The name has no `blk.N.`.
Transform = Callable[[Rewrite, str, Keys], Rewrite]

_EXPERT = re.compile(r"(?<=experts\.)\d+")
_SUFFIX = re.compile(r"\.(weight|bias|blocks)$")
_IN_FLOAT32 = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|position_embd|token_types|\.bias$")


def interleaved(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """llama.cpp rotates adjacent pairs of queries and keys, where transformers pairs a head's halves."""
    heads = {"attn_q": keys.get(HEADS), "attn_k": keys.get(KV_HEADS, int, keys.get(HEADS))}.get(name.partition(".")[0])
    return replace(rewrite, swap=Swap((heads, 2, -1, 1))) if heads else rewrite


def norms_plus_one(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """A norm's gain is 1 + its weight, and the file holds the gain. The norm within linear attention is plain."""
    return replace(rewrite, offset=1) if name.endswith("norm.weight") and name != "ssm_norm.weight" else rewrite


def recurrent(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """The file holds a state's rate of decay and not its logarithm, and a convolution without its unit axis."""
    if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        kernel = keys.get(SSM_KERNEL if name.startswith("ssm") else "shortconv.l_cache")
        return replace(rewrite, shapes=((-1, 1, kernel), (-1, kernel)))
    return replace(rewrite, negative_exp=True) if name == "ssm_a" else rewrite


@dataclass(frozen=True)
class Draft:
    """A block for multi-token prediction. In its names, {blocks} is the number of the other blocks."""

    count_field: str  # of the config
    block: str  # what the names of its ordinary modules start with
    parts: Mapping[str, str]  # its own modules, the first of which every such block has


@dataclass(frozen=True)
class Naming:
    """A family's tensors."""

    block: Names
    outside: Names = field(default_factory=lambda: {"embed_tokens": "token_embd", "norm": "output_norm"})
    biased: str = ""  # matches the GGUF names of the modules whose biases llama.cpp reads
    transforms: tuple[Transform, ...] = ()
    prefix: str = "model."  # of all but the head
    blocks: str = "layers"
    draft: Draft | None = None
    reoriented: str = ""  # matches the weights whose columns move too, which the view sees to
    unused: str = ""  # matches tensors that transformers does not run either, and that are left out unannounced


@dataclass(frozen=True)
class Place:
    """The GGUF tensors that hold one of a model's."""

    names: tuple[str, ...]
    expert: int = 0  # its index in their stacks


class TensorMap:
    """A family's `Naming`, expanded for each block of one model."""

    def __init__(self, naming: Naming, keys: Keys) -> None:
        self.naming, self.keys, self.table = naming, keys, dict[str, tuple[str, ...]]()
        blocks = keys.values[BLOCKS] - keys.values.get(DRAFTS, 0) * bool(naming.draft)
        self._add("", "", {"lm_head": "output"})
        self._add(naming.prefix, "", naming.outside)
        for i in range(blocks):
            self._add(f"{naming.prefix}{naming.blocks}.{i}.", f"blk.{i}.", naming.block)
        if (draft := naming.draft) and blocks < keys.values[BLOCKS]:
            self._add(draft.block.format(blocks=blocks), f"blk.{blocks}.", naming.block)
            self._add("", f"blk.{blocks}.nextn.", {a.format(blocks=blocks): b for a, b in draft.parts.items()})

    def place(self, name: str) -> Place | None:
        """Where a tensor, or a module's weight, is stored. None if llama.cpp has no place for it."""
        pattern, expert = _EXPERT.sub("{}", name), int(found[0]) if (found := _EXPERT.search(name)) else 0
        if pattern in self.table:
            return Place(self.table[pattern], expert)
        stems, suffix = self.table.get(_SUFFIX.sub("", pattern)), "bias" if name.endswith(".bias") else "weight"
        if not stems or (suffix == "bias" and not re.fullmatch(self.naming.biased, _in_block(stems[0]))):
            return None
        return Place(tuple(f"{stem}.{suffix}" for stem in stems), expert)

    def places(self) -> Iterator[tuple[str, Place]]:
        """Every name that a tensor of the model could have, with {} for an expert's index."""
        names = (name + suffix for name in self.table for suffix in ("", ".weight", ".bias"))
        return ((name, place) for name in names if (place := self.place(name)))

    def rewrite(self, place: Place) -> Rewrite:
        name = _in_block(place.names[0])
        return functools.reduce(lambda done, step: step(done, name, self.keys), self.naming.transforms, Rewrite())

    def _add(self, theirs: str, ours: str, names: Names) -> None:
        for name, stored in names.items():
            self.table[theirs + name] = tuple(ours + x for x in ([stored] if isinstance(stored, str) else stored))


def _in_block(name: str) -> str:
    return re.sub(r"^blk\.\d+\.", "", name)


def is_float32(place: Place, shape: Sequence[int]) -> bool:
    """llama.cpp takes vectors, routers, convolutions and tables of positions in no other type."""
    return len(shape) == 1 or bool(_IN_FLOAT32.search(place.names[0]))


@functools.lru_cache(maxsize=256)
def stored_shapes(rewrite: Rewrite, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Raises RuntimeError or IndexError if the rewrite does not fit the shape, as `model_shape` does."""
    return [tuple(piece.shape) for piece in rewrite.arranged(torch.empty(shape, device="meta"))]


@functools.lru_cache(maxsize=256)
def model_shape(rewrite: Rewrite, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(rewrite.gathered([torch.empty(shape, device="meta") for shape in shapes]).shape)
