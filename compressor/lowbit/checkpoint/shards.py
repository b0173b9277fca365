"""Lay out safetensors shards before their contents exist, so that threads can fill them in any order."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.header import DTYPE_NAMES, Location, Spec
from lowbit.checkpoint.names import INDEX, SINGLE_SHARD
from lowbit.checkpoint.rewrite import Rewrite


@dataclass(frozen=True)
class Shard:
    """One planned weight file: its name, its header, and the tensors that follow the header."""

    name: str
    header: bytes
    specs: dict[str, Spec]  # in file order

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(spec.nbytes for spec in self.specs.values())

    @property
    def key(self) -> str:
        """Its name in the journal."""
        return self.name

    def exists(self, folder: Path) -> bool:
        return (folder / self.name).exists() and (folder / self.name).stat().st_size == self.nbytes

    def locations(self, folder: Path) -> dict[str, Location]:
        locations, path, offset = {}, folder / self.name, len(self.header)
        for name, spec in self.specs.items():
            locations[name] = Location(spec, path, offset)
            offset += spec.nbytes
        return locations

    def create(self, folder: Path) -> None:
        """Make the file at its full size. `seal` writes the header last, so an unfinished shard cannot be loaded."""
        with (folder / self.name).open("wb") as file:
            file.truncate(self.nbytes)

    def seal(self, folder: Path) -> None:
        with (folder / self.name).open("r+b") as file:
            file.write(self.header)


@dataclass(frozen=True)
class Part:
    """A model's tensor, within the stored tensor `whole`."""

    whole: str
    offset: int
    spec: Spec
    rewrite: Rewrite | None = None
    pieces: tuple["Part", ...] = ()  # as for a `Location`

    @classmethod
    def appended(cls, group: dict[str, Spec], whole: str, spec: Spec, rewrite: Rewrite | None = None) -> "Part":
        """Add a tensor to `group`: as `whole`, or below the rows that `whole` has there."""
        before = group.get(whole)
        group[whole] = replace(spec, shape=(before.shape[0] + spec.shape[0], *spec.shape[1:])) if before else spec
        return cls(whole, before.nbytes if before else 0, spec, rewrite)

    def within(self, stored: Mapping[str, Location]) -> Location:
        pieces = tuple(piece.within(stored) for piece in self.pieces)
        return replace(stored[self.whole].part(self.spec, self.offset), rewrite=self.rewrite, pieces=pieces)


@dataclass(frozen=True)
class Layout:
    """How tensors are divided into files. This base class makes safetensors shards of up to `largest` bytes.

    `stored_as` gives a tensor's name on disk and its index among the tensors that are stacked under that name.
    """

    largest: int
    stored_as: Callable[[str], tuple[str, int]] = lambda name: (name, 0)
    warnings: Sequence[str] = ()

    def place(self, name: str, spec: Spec, group: dict[str, Spec]) -> Part:
        """Add a model's tensor to a `group` of stored ones, which share a shard."""
        return Part.appended(group, self.stored_as(name)[0], spec)

    def shards(self, groups: Iterable[Mapping[str, Spec]]) -> Sequence[Shard]:
        return lay_out(groups, self.largest)

    def files(self, shards: Sequence[Shard], documents: Mapping[str, bytes]) -> Mapping[str, bytes | Path]:
        """The files to write beside the shards: the index and `documents`."""
        return {**index_file(shards), **documents}


def divided(groups: Iterable[Mapping[str, Spec]], largest: int) -> list[dict[str, Spec]]:
    """Pack groups of tensors, in order, into runs of up to `largest` bytes. A group is never split."""
    contents: list[dict[str, Spec]] = [{}]
    used = 0
    for group in groups:
        needed = sum(spec.nbytes for spec in group.values())
        if contents[-1] and used + needed > largest:
            contents.append({})
            used = 0
        contents[-1] |= group
        used += needed
    return contents


def lay_out(groups: Iterable[Mapping[str, Spec]], largest: int) -> list[Shard]:
    contents = divided(groups, largest)
    total = len(contents)
    names = [f"model-{i + 1:05}-of-{total:05}.safetensors" for i in range(total)] if total > 1 else [SINGLE_SHARD]
    return [_shard(name, specs) for name, specs in zip(names, contents, strict=True)]


def index_file(shards: Sequence[Shard]) -> dict[str, bytes]:
    """{file name: content} of the safetensors index; empty for a single shard."""
    if len(shards) == 1:
        return {}
    total = sum(shard.nbytes - len(shard.header) for shard in shards)
    shard_of = {name: shard.name for shard in shards for name in shard.specs}
    return {INDEX: json_bytes({"metadata": {"total_size": total}, "weight_map": dict(sorted(shard_of.items()))})}


def _shard(name: str, specs: dict[str, Spec]) -> Shard:
    specs = dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps every tensor aligned
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor, spec in specs.items():
        span = [offset, offset := offset + spec.nbytes]
        entries[tensor] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Shard(name, len(text).to_bytes(8, "little") + text, specs)
