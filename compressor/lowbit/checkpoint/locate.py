"""Turn a folder or a hub id into a local folder."""

import errno
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lowbit.checkpoint.names import ADAPTER_CONFIG, CONFIG, is_gguf
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress

if TYPE_CHECKING:
    from lowbit.checkpoint.download import Snapshot

PathLike = str | os.PathLike[str]
Wanted = Literal["model", "adapter", "either"]


@dataclass(frozen=True)
class Origin:
    folder: Path
    hub_id: str | None = None
    revision: str | None = None  # a commit
    files: Mapping[str, Path] | None = None  # by name, if they are not simply those in the folder
    adapter: "Origin | None" = None  # one to merge into the model


def absolute(path: PathLike) -> Path:
    if "\0" in os.fspath(path) or not os.fspath(path):
        raise InputError(f"{os.fspath(path)!r} is no path. Give a folder.")
    real = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises on an unknown user
    try:
        real.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{path} leads into a loop of links. Remove the link, or give another path.") from None
    return real


def is_hub_id(text: str) -> bool:
    """Whether it has the form of one. A short relative path has that too."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text))


def model_name(model: PathLike) -> str:
    return absolute(model).name if Path(model).name in ("", "..") else Path(model).name


def locate(model: PathLike, revision: str | None, progress: Progress) -> Origin:
    origin, snapshot = look_up(model, revision, progress)
    if snapshot:
        snapshot.fetch_weights()
    return origin


def look_up(
    model: PathLike, revision: str | None, progress: Progress, wanted: Wanted = "model"
) -> "tuple[Origin, Snapshot | None]":
    """As `locate`, but a hub model's weights are left for the snapshot to fetch."""
    path, text = absolute(model), os.fspath(model)
    if path.is_dir() or (path.is_file() and is_gguf(text) and wanted != "adapter"):
        if revision:
            raise InputError(f"{text} is local, and has no revisions. Leave out --revision.")
        return Origin(path if path.is_dir() else absolute(Path(text).parent) / Path(text).name), None
    if path.exists():
        key = ADAPTER_CONFIG if wanted == "adapter" else CONFIG
        raise InputError(f"{text} is a file. Give the folder that holds it and {key}.")
    hub_id = text.removeprefix("https://huggingface.co/")
    if isinstance(model, Path) or not is_hub_id(hub_id):
        raise InputError(f"The folder {text} does not exist. Give a model's folder, or a hub id such as org/name.")
    from lowbit.checkpoint.download import Snapshot  # huggingface_hub takes a while to import

    snapshot = Snapshot(hub_id, revision, progress, wanted)
    return Origin(snapshot.folder, hub_id, snapshot.folder.name), snapshot
