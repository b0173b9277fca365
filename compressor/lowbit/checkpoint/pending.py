"""A note beside an output that its upload is not finished, so that the same command can resume it."""

import contextlib
from pathlib import Path

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, WORK_SUFFIX


class PendingUpload:
    """It is not in the manifest, since a job's identity holds the times of the source's files."""

    def __init__(self, destination: Path) -> None:
        self.path = destination.with_name(f".{destination.name}.upload{WORK_SUFFIX}")

    def exists(self) -> bool:
        return self.path.is_file()

    def record(self, job: str, manifest: Manifest) -> None:
        self.path.write_bytes(_note(job, manifest))

    def is_of(self, job: str, manifest: Manifest) -> bool:
        return self.exists() and self.path.read_bytes() == _note(job, manifest)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def _note(job: str, manifest: Manifest) -> bytes:
    return json_bytes({"job": job, "files": {name: sha for name, sha in manifest.files.items() if name != CARD}})
