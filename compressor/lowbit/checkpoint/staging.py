"""Check an output's destination, build the output in a work folder beside it, and publish it by renaming.

The work folder `.NAME.lowbit-partial` holds the new output, a lock, and the journal from which a job resumes.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.journal import Journal
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST, WORK_SUFFIX, is_weights
from lowbit.errors import CheckError, InputError, ResourceError
from lowbit.reporting.markdown import is_summary
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import size, some

_PENDING_CONFIG = CONFIG + WORK_SUFFIX
_LONGEST_NAME = 200  # bytes, which leaves room for the suffixes of the folders beside it
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's constants for renameat2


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


def check_space(destination: Path, needed: int) -> None:
    """Refuse a disk with less than `needed` bytes free. An unfinished run's files count as free space."""
    held = (path.stat() for path in _work_folder(destination).rglob("*"))
    free = shutil.disk_usage(nearest_existing(destination)).free + sum(getattr(s, "st_blocks", 0) * 512 for s in held)
    if free < needed:
        raise ResourceError(
            f"{destination} needs {size(needed)}, and its disk has {size(free)} free. "
            "Free some space, or choose another disk with -o."
        )


class Staging:
    """An unfinished output. Its `config.json` has another name until it is published, so nothing can load it."""

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination, self.overwrite = destination, overwrite
        self.work = _work_folder(destination)
        self.folder = self.work / "new"
        self.discarded = self.work / "old"
        # Where folders cannot be exchanged, the old output waits here, since users may delete the work folder.
        self.previous = destination.with_name(f"{destination.name}.lowbit-previous")
        self.journal = journal_of(destination)
        self.keeps_work = False  # keep it after a failed check, since the user may accept the model

    def add(self, name: str, content: bytes | Path) -> None:
        path = self.folder / (_PENDING_CONFIG if name == CONFIG else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            path.write_bytes(content)

    def files(self) -> dict[str, Path]:
        return dict(sorted((list_files(self.folder) | self._pending_config()).items()))

    def _pending_config(self) -> dict[str, Path]:
        """The config under its temporary name. A GGUF output has none."""
        return {CONFIG: path} if (path := self.folder / _PENDING_CONFIG).exists() else {}

    def _restore_config_name(self) -> None:
        for name, path in self._pending_config().items():
            path.rename(self.folder / name)

    def publish(self, progress: Progress) -> list[str]:
        """Move the output to its destination. The warnings name edited files of the output that it replaces."""
        check_destination(self.destination, self.overwrite)  # it may have changed meanwhile
        warnings, staged = set_aside_edits(self.destination), self.folder.stat()
        try:
            if self.destination.exists():
                self._replace()
            else:
                self._restore_config_name()
                self.folder.rename(self.destination)
        finally:  # an interruption can come between any two lines
            if self.destination.exists() and os.path.samestat(staged, self.destination.stat()):
                progress.published(f"The model was written to {self.destination}.")
        for warning in warnings:
            progress.warn(warning)
        return warnings

    def _replace(self) -> None:
        for path in self.files().values():  # a power cut must not cost both the old and the new
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        self.journal.clear()  # the folder is about to hold other files than the job's
        for name, path in summaries(self.destination).items():
            self.add(name, path)
        self._restore_config_name()
        if not exchange(self.folder, self.destination):
            self.destination.rename(self.previous)
            self.folder.rename(self.destination)

    def rewind(self) -> None:
        """Undo a publication that was cut short, or finish it by removing the output that it replaced."""
        if self.previous.exists() and not any(self.destination.glob("*")):
            with contextlib.suppress(FileNotFoundError):
                self.destination.rmdir()
            self.previous.rename(self.destination)
        if self.previous.exists() and (self.destination / MANIFEST).exists() and not self.discarded.exists():
            self.previous.rename(self.discarded)
        for name in (CONFIG, MANIFEST):
            (self.folder / name).unlink(missing_ok=True)
        (self.discarded / CONFIG).unlink(missing_ok=True)  # first, in case the removal is cut short
        shutil.rmtree(self.discarded, ignore_errors=True)

    def clear(self) -> None:
        self.journal.clear()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def stage(destination: Path, overwrite: bool, job: str | None = None) -> Iterator[Staging]:
    """Lock and yield the destination's work folder, with what an earlier run of the same `job` left in it.

    It is removed afterwards, unless an interruption or the environment stopped a job that can be resumed.
    """
    staging = Staging(destination, overwrite)
    made = [folder for folder in staging.work.parents if not folder.exists()]
    try:
        with _reporting_full_disk(destination), _locked(staging.work, destination) as lock:
            resumable = False
            try:
                staging.rewind()
                check_destination(destination, overwrite)
                if job is None or staging.journal.get("job") != job:
                    staging.clear()
                    staging.journal.put("job", job)
                staging.folder.mkdir(exist_ok=True)
                yield staging
            except BaseException as error:
                has_work = staging.folder.exists() and staging.journal.has_work()
                is_final = isinstance(error, InputError | CheckError) and not staging.keeps_work
                resumable = bool(job) and has_work and not is_final
                raise
            finally:
                staging.rewind()
                if not resumable:
                    staging.clear()
                    with contextlib.suppress(OSError):  # Windows removes it only on release
                        lock.unlink()
    finally:
        with contextlib.suppress(OSError):  # those that still hold something stay
            for folder in (staging.work, *made):
                folder.rmdir()


def journal_of(destination: Path) -> Journal:
    return Journal(_work_folder(destination) / "journal")


def summaries(destination: Path) -> dict[str, Path]:
    """Files of `--summary`, which stay in the folder when its model is replaced."""
    return {name: path for name, path in _files(destination).items() if name != CARD and is_summary(path)}


def set_aside_edits(destination: Path) -> list[str]:
    """Copy the files that were edited since lowbit wrote them to `NAME.edits`, and return a warning."""
    if not (destination / MANIFEST).is_file():
        return []
    checksums, written = read_manifest(destination / MANIFEST).files, (destination / MANIFEST).stat().st_mtime_ns
    files = {name: path for name in (*checksums, CARD) if (path := destination / name).is_file()}
    # Weights take long to read, so those that were last changed before the manifest are trusted.
    to_check = [name for name, path in files.items() if not is_weights(name) or path.stat().st_mtime_ns > written]
    if not (edited := [name for name in to_check if sha256(files[name]) != checksums.get(name)]):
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


@contextlib.contextmanager
def _reporting_full_disk(destination: Path) -> Iterator[None]:
    """Name the destination if the disk fills up. An OSError names no file, or the source of a copy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(error):
            full = f"No space is left on the disk of {destination}"
            raise ResourceError(f"{full}. Free some space, or choose another disk with -o.") from error
        raise


@contextlib.contextmanager
def _locked(work: Path, destination: Path) -> Iterator[Path]:
    work.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another lowbit is writing {destination}. Wait for it, or choose another with -o.") from None
    with held:
        yield work / "lock"


def _work_folder(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{WORK_SUFFIX}")


def _files(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in found if path.name != ".DS_Store"}
