"""Build an output folder beside its destination, keep a journal for resuming, and publish it by renaming."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import CONFIG, MANIFEST, WORK_SUFFIX
from lowbit.errors import CheckError, InputError, ResourceError
from lowbit.reporting.wording import size, some


class Journal:
    """Records finished work, for resuming. Each entry is written by a rename, so a kill leaves it whole or absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has_work(self) -> bool:
        return any(path.name != "job.json" and path.suffix != ".new" for path in self.folder.glob("*"))

    def get(self, name: str) -> Any:
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, name: str, value: Any) -> None:
        self.put_file(f"{name}.json", lambda path: path.write_text(json.dumps(value)))

    def put_file(self, name: str, write: Callable[[Path], object]) -> None:
        self.folder.mkdir(exist_ok=True)
        write(draft := self.folder / f"{name}.new")
        draft.replace(self.folder / name)

    def clear(self) -> None:
        (self.folder / "job.json").unlink(missing_ok=True)  # first, in case the removal is cut short
        shutil.rmtree(self.folder, ignore_errors=True)


_LONGEST_NAME = 200  # bytes, which leaves room for the work folder's suffix
_PENDING_CONFIG = CONFIG + WORK_SUFFIX


def check_apart(destination: Path, sources: Iterable[Path]) -> None:
    """Refuse an output that is, or holds, any of these folders or files."""
    for source in sources:
        if (real := source.resolve()).is_relative_to(destination):
            relation = "is the source" if real == destination else f"holds the source ({source})"
            raise InputError(f"The output {destination} {relation}. Choose another folder with -o.")


def check_destination(destination: Path, overwrite: bool) -> None:
    """The destination must be new, an empty folder, or with `overwrite` an earlier output and no more."""
    if len(os.fsencode(destination.name)) > _LONGEST_NAME:
        raise InputError(f"The output's name is longer than {_LONGEST_NAME} bytes. Choose a shorter one with -o.")
    if not (existing := _nearest_existing(destination)).is_dir():
        raise InputError(f"Cannot make the folder {destination}: {existing} is a file. Choose another with -o.")
    if existing != destination:
        return
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise InputError(
            f"The output {destination} is a mount point or holds the working folder, so it cannot be "
            "replaced by renaming. Choose a folder inside it with -o."
        )
    if not any(destination.iterdir()):
        return
    if not (destination / MANIFEST).is_file():
        raise InputError(
            f"{destination} already exists and is no lowbit output, so --overwrite cannot replace it. "
            "Choose another folder with -o, or remove it yourself."
        )
    if not overwrite:
        raise InputError(f"{destination} already exists. Pass --overwrite to replace it, or choose another with -o.")
    ours = {MANIFEST, *read_manifest(destination / MANIFEST).files}
    present = (path.relative_to(destination) for path in destination.rglob("*") if not path.is_dir())
    if foreign := sorted(n.as_posix() for n in present if n.as_posix() not in ours and n.name != ".DS_Store"):
        raise InputError(
            f"--overwrite would delete {some(foreign)}, which lowbit did not write, from {destination}. "
            "Move them away, or choose another folder with -o."
        )


def check_space(destination: Path, needed: int) -> None:
    """What an unfinished run holds counts as free, since it is either reused or removed."""
    held = (path.stat() for path in _work_folder(destination).rglob("*"))
    free = shutil.disk_usage(_nearest_existing(destination)).free + sum(getattr(s, "st_blocks", 0) * 512 for s in held)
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
        self.replaced = self.work / "old"
        self.journal = Journal(self.work / "journal")

    def add(self, name: str, content: bytes | Path) -> None:
        path = self.folder / (_PENDING_CONFIG if name == CONFIG else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            path.write_bytes(content)

    def files(self) -> dict[str, Path]:
        return dict(sorted((list_files(self.folder) | {CONFIG: self.folder / _PENDING_CONFIG}).items()))

    def publish(self) -> None:
        check_destination(self.destination, self.overwrite)  # it may have changed meanwhile
        if self.destination.exists():
            for path in self.files().values():  # a power cut must not cost both the old and the new
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            self.destination.rename(self.replaced)
        (self.folder / _PENDING_CONFIG).rename(self.folder / CONFIG)
        self.folder.rename(self.destination)

    def rewind(self) -> None:
        """Undo a publication that was cut short: put back the output that it was about to replace."""
        if self.replaced.exists() and not self.destination.exists():
            self.replaced.rename(self.destination)
        for name in (CONFIG, MANIFEST):
            (self.folder / name).unlink(missing_ok=True)
        (self.replaced / CONFIG).unlink(missing_ok=True)  # first, in case the removal is cut short
        shutil.rmtree(self.replaced, ignore_errors=True)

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
    with _locked(staging.work, destination) as lock:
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
            resumable = bool(job) and staging.journal.has_work() and not isinstance(error, InputError | CheckError)
            raise
        finally:
            staging.rewind()
            if not resumable:
                staging.clear()
                with contextlib.suppress(OSError):
                    lock.unlink(missing_ok=True)
                    for folder in (staging.work, *made):
                        folder.rmdir()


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


def _nearest_existing(path: Path) -> Path:
    return next(parent for parent in (path, *path.parents) if parent.exists())
