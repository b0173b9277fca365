"""What an interrupted job resumes from: a checksummed journal of its work, and a receipt for a finished output."""

import contextlib
import json
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lowbit.checkpoint.data import CHUNK_BYTES
from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.header import Location
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, WORK_SUFFIX

_READ_BYTES = 1 << 18  # small enough for the CPU's cache
_THREADS = 8
_WORK_PER_SAVE = 20


class Journal:
    """A folder of named entries, each a JSON value or tensors. An entry is written by a rename, so it is atomic.

    A power cut can still leave one empty or partly zeroed. So each has a checksum, and a damaged one counts as absent.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has_work(self) -> bool:
        return any(path.name != "job.json" and path.suffix != ".new" for path in self.folder.glob("*"))

    def get(self, name: str) -> Any:
        try:
            text, checksum = json.loads((self.folder / f"{name}.json").read_bytes())
            return json.loads(text) if _checksum(text, {}) == checksum else None
        except (OSError, TypeError, ValueError):
            return None

    def put(self, name: str, value: Any) -> None:
        text = json.dumps(value)
        self._put_file(f"{name}.json", lambda path: path.write_text(json.dumps([text, _checksum(text, {})])))

    def get_tensors(self, name: str) -> tuple[dict[str, Tensor], Any] | None:
        """The tensors, which are mapped from the file, and the value that was saved with them."""
        try:
            with safe_open(self.folder / name, "pt") as file:
                stated, names = file.metadata(), file.keys()
                tensors = {key: file.get_tensor(key) for key in names}
            is_whole = _checksum(stated["value"], tensors) == stated["checksum"]
        except (OSError, SafetensorError, KeyError, TypeError):
            return None
        return (tensors, json.loads(stated["value"])) if is_whole else None

    def put_tensors(self, name: str, tensors: Mapping[str, Tensor], value: Any = None) -> None:
        text = json.dumps(value)
        metadata = {"value": text, "checksum": _checksum(text, tensors)}
        try:
            self._put_file(name, lambda path: save_file(dict(tensors), path, metadata))
        except SafetensorError as error:  # a full disk, which the caller reports
            raise OSError(str(error)) from error

    def _put_file(self, name: str, write: Callable[[Path], object]) -> None:
        self.folder.mkdir(exist_ok=True)
        write(draft := self.folder / f"{name}.new")
        draft.replace(self.folder / name)

    def discard(self, *patterns: str) -> None:
        """Remove the entries whose file names match these globs."""
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            path.unlink()

    def clear(self) -> None:
        (self.folder / "job.json").unlink(missing_ok=True)  # first, in case the removal is cut short
        shutil.rmtree(self.folder, ignore_errors=True)


class SavePacer:
    """Spaces out saves so that they take about 5% of a run. On a GPU, a save can take as long as the work it saves."""

    due = began = 0.0

    def is_due(self) -> bool:
        self.began = time.monotonic()
        return self.began >= self.due

    def saved(self) -> None:
        self.due = self.began + _WORK_PER_SAVE * (time.monotonic() - self.began) - 1


class Receipt:
    """A file beside a finished output that names the job which wrote it, so that a rerun can reuse the output.

    It is kept out of lowbit.json, since a job's identity depends on file times.
    """

    def __init__(self, destination: Path) -> None:
        self.path = destination.with_name(f".{destination.name}.receipt{WORK_SUFFIX}")

    def exists(self) -> bool:
        return self.path.is_file()

    def record(self, job: str, manifest: Manifest, entries: Mapping[str, Any]) -> None:
        """`entries` are the journal's from planning, without which a rerun might make another plan."""
        self.path.write_bytes(json_bytes({**entries, "job": job, "files": _checksums_of(manifest)}))

    def is_of(self, job: str, manifest: Manifest) -> bool:
        return (self.get("job"), self.get("files")) == (job, _checksums_of(manifest))

    def get(self, name: str) -> Any:
        try:
            return json.loads(self.path.read_bytes())[name]
        except (OSError, KeyError, TypeError, ValueError):
            return None

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def stored_checksum(places: Iterable[Location]) -> int:
    """A CRC of tensors in an unfinished output. A journal entry holds it, so that resuming detects damage."""

    def of_spans(spans: list[tuple[Path, int, int]]) -> int:
        checksum = 0
        for path, start, length in spans:
            with path.open("rb") as file:
                file.seek(start)
                for done in range(0, length, _READ_BYTES):
                    checksum = zlib.crc32(file.read(min(_READ_BYTES, length - done)), checksum)
        return checksum

    spans = [(place.path, place.offset, place.spec.nbytes) for whole in places for place in whole.stored]
    with ThreadPoolExecutor(_THREADS) as pool:
        return zlib.crc32(str([*pool.map(of_spans, (spans[i::_THREADS] for i in range(_THREADS)))]).encode())


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(bytes(text, "utf-8"))
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {[*tensor.shape]}".encode(), checksum)
        for part in tensor.detach().reshape(-1).view(torch.uint8).split(CHUNK_BYTES):
            checksum = zlib.crc32(part.cpu().numpy().data, checksum)
    return f"{checksum:08x}"


def _checksums_of(manifest: Manifest) -> dict[str, str]:
    return {name: sha for name, sha in manifest.files.items() if name != CARD}
