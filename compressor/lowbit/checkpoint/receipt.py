"""A note beside an output that the upload or comparison it was made for is unfinished, so that a rerun reuses it."""

import contextlib
from pathlib import Path

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, WORK_SUFFIX


class Receipt:
    """Ties an output to the job that wrote it. It is kept out of lowbit.json, since it depends on file times."""

    def __init__(self, destination: Path) -> None:
        self.path = destination.with_name(f".{destination.name}.receipt{WORK_SUFFIX}")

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
