"""The files beside the weights: which are copied to an output, and what in them could be private."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import (
    BITBLAS_CONFIG,
    CARD,
    CONFIG,
    INDEXES,
    MANIFEST,
    MODELOPT_CONFIG,
    QUANTIZER_CONFIGS,
    RECIPE,
    is_clutter,
    is_weights,
)
from lowbit.errors import InputError
from lowbit.reporting.summary import is_summary

_WRITTEN_ANEW = (CONFIG, BITBLAS_CONFIG, MODELOPT_CONFIG, MANIFEST, *INDEXES)
_STALE = (RECIPE, *QUANTIZER_CONFIGS)
_LARGEST_SETTINGS = 5_000_000
_PATH_ENTRY = re.compile(rb'"(\w{0,50}(?:path|file|dir|checkpoint|tower))"\s*:\s*"([^"]{2,500})"')


def side_files(checkpoint: Checkpoint) -> tuple[dict[str, Path], list[str]]:
    """The files to copy, and the names of those that would be stale or a second copy of the weights."""
    rewritten = {*_WRITTEN_ANEW, *checkpoint.shards}
    files = {name: path for name, path in checkpoint.files.items() if name not in rewritten}
    left_out = [name for name, path in files.items() if name in _STALE or is_weights(name) or is_summary(path)]
    wanted = {name: path for name, path in files.items() if name not in left_out}
    if faults := [fault for name in wanted if (fault := _fault(checkpoint, name))]:
        raise InputError(*(f"In {checkpoint.folder}, {fault}" for fault in faults))
    card = card_of(checkpoint)  # its text goes beneath the output's own card
    return {name: path for name, path in wanted.items() if path != card}, left_out


def card_of(checkpoint: Checkpoint) -> Path | None:
    """In any case of letters, since some file systems would put the output's card over it."""
    return next((path for name, path in checkpoint.files.items() if name.lower() == CARD.lower()), None)


def local_path_warnings(files: Mapping[str, bytes | Path]) -> list[str]:
    """Side files are copied byte for byte, and training tools leave paths in them."""
    warnings = []
    for name, file in files.items():
        if name.endswith(".json") and (isinstance(file, bytes) or file.stat().st_size < _LARGEST_SETTINGS):
            entries = _PATH_ENTRY.findall(file if isinstance(file, bytes) else file.read_bytes())
            if keys := [key.decode() for key, value in entries if _is_local(value)]:
                warnings.append(f"{name} holds a local path in '{keys[0]}', which an upload would show.")
    return warnings


def _is_local(value: bytes) -> bool:
    return bool(re.match(rb"/|~/|[A-Za-z]:[\\/]", value)) or (b"/" in value and os.path.isdir(value))  # noqa: PTH112


def _fault(checkpoint: Checkpoint, name: str) -> str | None:
    path = checkpoint.files[name]
    if name.encode(errors="replace").decode() != name:
        return f"the name {name!a} is not UTF-8. Rename the file."
    if "/" in name and (top := name.partition("/")[0]) in (*_WRITTEN_ANEW, RECIPE, CARD):
        return f"the folder {top} has the name of a file that lowbit writes. Rename it."
    if not path.exists():
        return f"{name} is a link to nothing, or to itself. Fetch it again, or remove it."
    if path.is_symlink() and not (_is_own_file(checkpoint, name) or _is_cache_link(path)):
        return (
            f"{name} links to {path.resolve()}, outside any model's own files. It could be private, so it is not "
            "copied. Replace the link with the file, or remove it."
        )
    return None


def _is_own_file(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a link leads to a file that is copied anyway, or mirrors the folder that the weights link to."""
    real, folder = checkpoint.files[name].resolve(), checkpoint.folder.resolve()
    if real.is_relative_to(folder):
        return not any(map(is_clutter, real.relative_to(folder).parts))
    home = checkpoint.files[checkpoint.shards[0]].resolve().parent
    return real == home / name and (home / CONFIG).is_file()


def _is_cache_link(path: Path) -> bool:
    """In the hub's cache, a repository's `snapshots` link to its `blobs`, which may link to those of the cache."""
    real = path.resolve()
    while path.is_symlink():
        here = path.parent.resolve()
        path = Path(os.path.normpath(here / path.readlink()))
        blobs, repository = path.parent, path.parent.parent
        if blobs.name == "blobs" and here.is_relative_to(repository / "snapshots"):
            return real.parent == blobs.resolve() or real.parent.parent == (repository.parent / "blobs").resolve()
    return False
