"""Build an output folder beside its destination, keep a journal for resuming, and publish it by renaming."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from lowbit.checkpoint.destination import check_destination, exchange, nearest_existing, set_aside_edits, summaries
from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.journal import Journal
from lowbit.checkpoint.names import CONFIG, MANIFEST, WORK_SUFFIX
from lowbit.errors import CheckError, InputError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import size

_PENDING_CONFIG = CONFIG + WORK_SUFFIX


def check_space(destination: Path, needed: int) -> None:
    """What an unfinished run holds counts as free, since it is either reused or removed."""
    held = (path.stat() for path in _work_folder(destination).rglob("*"))
    free = shutil.disk_usage(nearest_existing(destination)).free + sum(getattr(s, "st_blocks", 0) * 512 for s in held)
    if free < needed:
        raise ResourceError(
            f"{destination} needs {size(needed)}, and its disk has {size(free)} free. "
            "Free some space, or choose another disk with -o."
        )


class Staging:
    """An output in the making. It has no `config.json` until it is published, so nothing loads it."""

    def __init__(self, destination: Path, overwrite: bool) -> None:
        self.destination, self.overwrite = destination, overwrite
        self.work = _work_folder(destination)
        self.folder = self.work / "new"
        self.discarded = self.work / "old"
        # Where folders cannot be exchanged, the old output waits here, since users may delete the work folder.
        self.previous = destination.with_name(f"{destination.name}.lowbit-previous")
        self.journal = journal_of(destination)
        self.keeps_work = False  # even though a check failed, since the user may accept the model

    def add(self, name: str, content: bytes | Path) -> None:
        path = self.folder / (_PENDING_CONFIG if name == CONFIG else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            path.write_bytes(content)

    def files(self) -> dict[str, Path]:
        return dict(sorted((list_files(self.folder) | self._pending()).items()))

    def _pending(self) -> dict[str, Path]:
        """The config, unless the weights' own file holds it."""
        return {CONFIG: path} if (path := self.folder / _PENDING_CONFIG).exists() else {}

    def _unveil(self) -> None:
        for name, path in self._pending().items():
            path.rename(self.folder / name)

    def publish(self, progress: Progress) -> list[str]:
        """Put the folder in its place. The warnings name edits in the one that it replaces."""
        check_destination(self.destination, self.overwrite)  # it may have changed meanwhile
        warnings, staged = set_aside_edits(self.destination), self.folder.stat()
        try:
            if self.destination.exists():
                self._replace()
            else:
                self._unveil()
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
        self._unveil()
        if not exchange(self.folder, self.destination):
            self.destination.rename(self.previous)
            self.folder.rename(self.destination)

    def rewind(self) -> None:
        """Undo a publication that was cut short, or finish it by removing the output that it replaced."""
        for replaced in filter(Path.exists, (self.discarded, self.previous)):  # release 0.1.0 used the first
            if not any(self.destination.glob("*")):
                with contextlib.suppress(FileNotFoundError):
                    self.destination.rmdir()
                replaced.rename(self.destination)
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
    """Hold the destination's work folder, with what an earlier run of the same `job` left in it.

    It is removed afterwards, unless an interruption or the environment stopped a job that can be resumed.
    """
    staging = Staging(destination, overwrite)
    made = [folder for folder in staging.work.parents if not folder.exists()]
    try:
        with _disk_named(destination), _locked(staging.work, destination) as lock:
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


@contextlib.contextmanager
def _disk_named(destination: Path) -> Iterator[None]:
    """A failed write names no file, and a failed copy names its source."""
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


def journal_of(destination: Path) -> Journal:
    return Journal(_work_folder(destination) / "journal")


def _work_folder(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{WORK_SUFFIX}")
