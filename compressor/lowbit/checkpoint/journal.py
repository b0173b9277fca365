"""The record of finished work from which an interrupted job resumes."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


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

    def put_tensors(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
        try:
            self.put_file(name, lambda path: save_file(tensors, path, metadata))
        except SafetensorError as error:  # a full disk, which the caller reports
            raise OSError(str(error)) from error

    def clear(self) -> None:
        (self.folder / "job.json").unlink(missing_ok=True)  # first, in case the removal is cut short
        shutil.rmtree(self.folder, ignore_errors=True)
