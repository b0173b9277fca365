"""Lay out safetensors shards before their contents exist, so that threads can fill them in any order."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.header import DTYPE_NAMES, Location, Spec
from lowbit.checkpoint.names import INDEX, SINGLE_SHARD


@dataclass(frozen=True)
class Shard:
    name: str
    header: bytes
    specs: dict[str, Spec]  # in file order

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(spec.nbytes for spec in self.specs.values())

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


def lay_out(groups: Iterable[Mapping[str, Spec]], largest: int) -> list[Shard]:
    """Fill shards of up to `largest` bytes of data in order. A group of tensors is never divided."""
    contents: list[dict[str, Spec]] = [{}]
    used = 0
    for group in groups:
        needed = sum(spec.nbytes for spec in group.values())
        if contents[-1] and used + needed > largest:
            contents.append({})
            used = 0
        contents[-1] |= group
        used += needed
    total = len(contents)
    names = [f"model-{i + 1:05}-of-{total:05}.safetensors" for i in range(total)] if total > 1 else [SINGLE_SHARD]
    return [_shard(name, specs) for name, specs in zip(names, contents, strict=True)]


def index_file(shards: Sequence[Shard]) -> dict[str, bytes]:
    """The index by its name, or nothing for a single shard."""
    if len(shards) == 1:
        return {}
    total = sum(shard.nbytes - len(shard.header) for shard in shards)
    homes = {name: shard.name for shard in shards for name in shard.specs}
    return {INDEX: json_bytes({"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))})}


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
