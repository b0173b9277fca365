"""The place of an output: what may be replaced there, what must be kept, and the exchange of two folders."""

import ctypes
import errno
import itertools
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import CARD, MANIFEST, is_weights
from lowbit.errors import InputError
from lowbit.reporting.summary import is_summary
from lowbit.reporting.wording import some

_LONGEST_NAME = 200  # bytes, which leaves room for the suffixes of the folders beside it
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_apart(destination: Path, sources: Iterable[Path], what: str = "the source") -> None:
    """Refuse an output that is, or holds, any of these folders or files."""
    for source in sources:
        if (real := Path(os.path.realpath(source))).is_relative_to(destination):
            relation = f"is {what}" if real == destination else f"holds {what} ({source})"
            raise InputError(f"The output {destination} {relation}. Choose another folder with -o.")


def check_destination(destination: Path, overwrite: bool) -> None:
    """The destination must be new, an empty folder, or with `overwrite` an earlier output and no more."""
    if len(os.fsencode(destination.name)) > _LONGEST_NAME:
        raise InputError(f"The output's name is longer than {_LONGEST_NAME} bytes. Choose a shorter one with -o.")
    if not (existing := nearest_existing(destination)).is_dir():
        raise InputError(f"Cannot make the folder {destination}: {existing} is a file. Choose another with -o.")
    if existing != destination:
        return
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise InputError(
            f"The output {destination} is a mount point or holds the working folder, so it cannot be "
            "replaced by renaming. Choose a folder inside it with -o."
        )
    present = _files(destination).keys() - summaries(destination).keys()
    if not present:
        return
    if MANIFEST not in present:
        raise InputError(
            f"{destination} already exists and is no lowbit output, so --overwrite cannot replace it. "
            "Choose another folder with -o, or remove it yourself."
        )
    if not overwrite:
        raise InputError(f"{destination} already exists. Pass --overwrite to replace it, or choose another with -o.")
    if foreign := sorted(present - {MANIFEST, CARD, *read_manifest(destination / MANIFEST).files}):
        raise InputError(
            f"--overwrite would delete {some(foreign)}, which lowbit did not write, from {destination}. "
            "Move them away, or choose another folder with -o."
        )


def summaries(destination: Path) -> dict[str, Path]:
    """Files of `--summary`, which stay in the folder when its model is replaced."""
    return {name: path for name, path in _files(destination).items() if name != CARD and is_summary(path)}


def set_aside_edits(destination: Path) -> list[str]:
    """Copy the files that were changed since lowbit wrote them to a folder beside the output, and say so."""
    if not (destination / MANIFEST).is_file():
        return []
    checksums, written = read_manifest(destination / MANIFEST).files, (destination / MANIFEST).stat().st_mtime_ns
    files = {name: path for name in (*checksums, CARD) if (path := destination / name).is_file()}
    # Weights take long to read, so those that were last changed before the manifest are trusted.
    suspects = [name for name, path in files.items() if not is_weights(name) or path.stat().st_mtime_ns > written]
    if not (edited := [name for name in suspects if sha256(files[name]) != checksums.get(name)]):
        return []
    names = (f"{destination.name}.edits{f'-{i}' if i > 1 else ''}" for i in itertools.count(1))
    aside = next(folder for folder in map(destination.with_name, names) if not os.path.lexists(folder))
    for name in edited:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files[name], aside / name)
    return [f"The replaced output had edits in {some(edited, 10)}. They are kept in {aside}."]


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False if the system or the file system has no such call."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV):
        return False
    raise OSError(code, os.strerror(code), str(second))


def nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())


def _files(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in found if path.name != ".DS_Store"}
