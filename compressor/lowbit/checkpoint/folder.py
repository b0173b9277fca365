"""A checkpoint folder: its config, its tensors and its other files."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowbit.checkpoint.config import LARGEST_CONFIG, read_config
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.gguf import read_gguf_header
from lowbit.checkpoint.header import FETCH_AGAIN, Location, read_header, read_pickle_header
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    INDEXES,
    MANIFEST,
    SINGLE_PICKLE,
    SINGLE_SHARD,
    is_clutter,
    is_inside,
    is_loaded,
    is_only_adapter,
    is_projector,
    is_single_file_model,
)
from lowbit.errors import InputError
from lowbit.reporting.wording import natural, some

Stamp = tuple[int, int, int]  # a file's size, mtime and ctime
_WEIGHTS_KEY = "transformers_weights"  # in a config: the weight file or index to read, in place of the usual one


@dataclass(frozen=True)
class Origin:
    """Where a model comes from: a local folder, or the cached snapshot of a hub repository."""

    folder: Path
    hub_id: str | None = None
    revision: str | None = None  # a commit hash
    files: Mapping[str, Path] | None = None  # by name; None means the files in `folder`
    adapter: "Origin | None" = None  # a LoRA adapter to merge into the model


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: Mapping[str, Path]  # every file, by its name within the folder
    config: dict[str, Any]
    shards: list[str]
    tensors: dict[str, Location]  # sorted by name, with layer 2 before layer 10
    stamps: Mapping[str, Stamp | None] = field(default_factory=dict)  # of each file, before it was read
    adapter: "Checkpoint | None" = None  # a LoRA adapter that is merged into the model

    @property
    def shard_bytes(self) -> int:
        return sum(self.files[name].stat().st_size for name in self.shards)

    @property
    def is_gguf(self) -> bool:
        return is_single_file_model(self.shards[0])

    @property
    def weight_files(self) -> list[str]:
        """The shards, and after a GGUF the file of its vision tower."""
        return self.shards + [name for name in self.files if self.is_gguf and is_projector(name)][:1]

    def identity(self) -> list[tuple[str, Stamp | None]]:
        return list(stamps_of(self.files).items())

    def check_unchanged(self) -> None:
        """Refuse a model that was saved again while it was read, since the result would mix both versions."""
        if self.adapter:
            self.adapter.check_unchanged()
        names = [name for name in (*self.shards, CONFIG, ADAPTER_CONFIG, *INDEXES) if name in self.files]
        if changed := [name for name in names if _stamp(self.files[name]) != self.stamps[name]]:
            raise InputError(
                f"In {self.folder}, {some(changed)} changed while the model was read, so nothing was written. "
                "Wait until it is saved, or work from a copy."
            )

    @contextlib.contextmanager
    def blamed_if_changed(self) -> Iterator[None]:
        """If the body fails and the files have changed, report the change, which is the likely cause."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise


def stamps_of(files: Mapping[str, Path]) -> dict[str, Stamp | None]:
    return {name: _stamp(path) for name, path in files.items()}


def _stamp(path: Path) -> Stamp | None:
    """ctime is included because a copying tool can preserve mtime, but not ctime."""
    if not path.exists():
        return None
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def list_files(folder: Path) -> dict[str, Path]:
    """The files in and below a folder by relative name, without tools' files, secrets and nested lowbit outputs."""
    files: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        if here != folder and MANIFEST in names:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not is_clutter(name)]
        files |= {(here / n).relative_to(folder).as_posix(): here / n for n in names if not is_clutter(n)}
    return {name: files[name] for name in sorted(files) if files[name].is_file() or not files[name].exists()}


def open_checkpoint(folder: Path, files: Mapping[str, Path] | None = None) -> Checkpoint:
    """Read the config and every header, and report all damaged shards at once."""
    if gguf := _open_gguf(folder, files):
        return gguf
    if files is None and any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
        files = list_files(folder)
    if files and is_only_adapter(files):
        raise InputError(f"{folder} holds an adapter, and no model. 'lowbit compress' and 'decompress' merge it.")
    if files is None or CONFIG not in files:
        raise InputError(f"{folder} has no {CONFIG}. Give the folder that holds a Hugging Face model.")
    stamps = stamps_of(files)
    config = read_config(files[CONFIG])
    shards, index = find_shards(folder, files)
    config.pop(_WEIGHTS_KEY, None)  # an output's weights have the usual names
    tensors: dict[str, Location] = {}
    problems = []
    for shard in shards:
        try:
            if shard not in files:
                raise InputError(f"The shard {folder / shard} is missing. {FETCH_AGAIN}")
            header = (read_pickle_header if shard.endswith(".bin") else read_header)(files[shard])
        except InputError as error:
            problems += error.problems
            continue
        if absent := [name for name, file in index.items() if file == shard and name not in header]:
            problems.append(f"{folder / shard} lacks {some(absent)}, which the index places there. {FETCH_AGAIN}")
        if twice := [name for name in header if name in tensors]:
            problems.append(f"{folder / shard} repeats {some(twice)} from another shard. Save the model afresh.")
        tensors |= header
    if problems:
        raise InputError(*problems)
    return Checkpoint(folder, files, config, shards, {n: tensors[n] for n in sorted(tensors, key=natural)}, stamps)


def _open_gguf(path: Path, files: Mapping[str, Path] | None) -> Checkpoint | None:
    """A GGUF file, or a folder whose only weights are one. Its metadata serve as the config."""
    if files is None and path.is_file():
        files = {path.name: path}
    names = files if files is not None else [file.name for file in path.glob("*")]
    if not (found := _only_gguf(path, names)):
        return None
    files = list_files(path) if files is None else files
    stamps = stamps_of(files)
    metadata, tensors = read_gguf_header(files[found])
    return Checkpoint(path, files, metadata, [found], tensors, stamps)


def _only_gguf(folder: Path, names: Collection[str]) -> str | None:
    names = [name for name in names if "/" not in name and not is_clutter(name)]
    if any(map(is_loaded, names)):
        return None
    found = sorted(name for name in names if is_single_file_model(name) and not is_projector(name))
    if len(found) > 1 and MANIFEST in names:  # several types share a repository, and the manifest describes one
        found = [name for name in found if name in read_manifest(folder / MANIFEST).files] or found
    if len(found) > 1:
        raise InputError(f"{folder} has several GGUF files ({some(found)}). Give the path of one.")
    return found[0] if found else None


def find_shards(folder: Path, files: Mapping[str, Path]) -> tuple[list[str], dict[str, str]]:
    """The weight files that transformers would choose, and the index from tensors to them, if there is one."""
    if named := CONFIG in files and read_json(files[CONFIG], LARGEST_CONFIG).get(_WEIGHTS_KEY):
        if str(named) not in files:
            raise InputError(f"{folder} lacks {named!s:.80}, which {_WEIGHTS_KEY} in {CONFIG} names. {FETCH_AGAIN}")
        index = _read_index(files[named]) if named.endswith(".json") else {}
        return sorted(set(index.values())) or [named], index
    for single, index_name in zip((SINGLE_SHARD, SINGLE_PICKLE), INDEXES, strict=True):
        if single in files:
            return [single], {}
        if index_name in files:
            index = _read_index(files[index_name])
            return sorted(set(index.values())), index
    return _shards_without_index(folder, files), {}


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not index or not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise InputError(f"{path} has no 'weight_map' from tensor names to files. {FETCH_AGAIN}")
    for shard in set(index.values()):
        if not is_inside(shard):
            raise InputError(f"{path} names the shard '{shard}', outside its folder. Keep the shards beside it.")
    return {name: shard.removeprefix("./") for name, shard in index.items()}


def _shards_without_index(folder: Path, files: Mapping[str, Path]) -> list[str]:
    found = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    found = [name for name in found if name not in ADAPTER_WEIGHTS]
    for name in found:
        if numbered := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", name):
            stem, total = numbered.groups()
            return [f"{stem}-{i:05}-of-{total}.safetensors" for i in range(1, int(total) + 1)]
    if len(found) == 1:
        return found
    if gguf := _only_gguf(folder, files):
        return [gguf]
    if found:
        raise InputError(f"{folder} has several weight files ({some(found)}) and no {INDEX}. Add the index.")
    raise InputError(f"{folder} has no {SINGLE_SHARD}, {SINGLE_PICKLE} or index. Download the weights.")
