"""Resolve a folder, a GGUF file or a hub id to local files, and pair a LoRA adapter with its base model."""

import filecmp
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lowbit.checkpoint.config import LARGEST_CONFIG
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Origin
from lowbit.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    PathLike,
    Wanted,
    absolute,
    is_hub_id,
    is_only_adapter,
    is_single_file_model,
)
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress

if TYPE_CHECKING:
    from lowbit.hub.download import Snapshot


def locate(model: PathLike, revision: str | None, progress: Progress, wanted: Wanted = "model") -> Origin:
    """The model's local files, downloaded if need be."""
    return _fetched(*look_up(model, revision, progress, wanted))


def locate_source(model: PathLike, revision: str | None, progress: Progress) -> Origin:
    """As `locate`, for the model that transformers would load: with its adapter, if it has one."""
    return _fetched(*look_up_source(model, revision, None, progress))


def look_up(
    model: PathLike, revision: str | None, progress: Progress, wanted: Wanted = "model"
) -> "tuple[Origin, Snapshot | None]":
    """As `locate`, but without a hub model's weights, which `Snapshot.fetch_weights` downloads later."""
    path, text = absolute(model), os.fspath(model)
    if path.is_dir() or (path.is_file() and is_single_file_model(text) and wanted != "adapter"):
        if revision:
            raise InputError(f"{text} is local, and has no revisions. Leave out --revision.")
        return Origin(path if path.is_dir() else absolute(Path(text).parent) / Path(text).name), None
    if path.exists():
        key = ADAPTER_CONFIG if wanted == "adapter" else CONFIG
        raise InputError(f"{text} is a file. Give the folder that holds it and {key}.")
    hub_id = text.removeprefix("https://huggingface.co/")
    if isinstance(model, Path) or not is_hub_id(hub_id):
        raise InputError(f"The folder {text} does not exist. Give a model's folder, or a hub id such as org/name.")
    from lowbit.hub.download import Snapshot  # huggingface_hub takes a while to import

    snapshot = Snapshot(hub_id, revision, progress, wanted)
    return Origin(snapshot.folder, hub_id, snapshot.folder.name), snapshot


def look_up_source(
    model: PathLike,
    revision: str | None,
    adapter: PathLike | None,
    progress: Progress,
    commits: Mapping[str, str | None] | None = None,
) -> "tuple[Origin, Snapshot | None]":
    """As `look_up`, and download the adapter: `adapter`, or one that the model's folder holds.

    `commits` pins hub ids to revisions.
    """
    commits = commits or {}
    origin, snapshot = look_up(model, revision or commits.get(str(model)), progress, "either")
    given = None if adapter is None else locate(adapter, commits.get(str(adapter)), progress, "adapter")
    if not _holds_adapter(origin):
        return replace(origin, adapter=given), snapshot
    names = [path.name for path in origin.folder.glob("*")]
    if snapshot.is_adapter if snapshot else is_only_adapter(names) or CONFIG not in names:
        if given:
            raise InputError(f"{model} is an adapter itself. Give the base model in its place, or leave out --adapter.")
        own = _fetched(origin, snapshot)
    else:
        own = locate(model, origin.revision, progress, "adapter") if snapshot else origin
        if given and not _is_same_adapter(given, own):
            raise _two_adapters(origin, given)
        if given or not _names_other_base(own):
            return replace(origin, adapter=given or own), snapshot
    base, base_snapshot = _look_up_base(own, commits, progress)
    if _holds_adapter(base) and not _is_same_adapter(base, own):
        raise _two_adapters(base, own)
    return replace(base, adapter=own), base_snapshot


def _holds_adapter(origin: Origin) -> bool:
    return (origin.folder / ADAPTER_CONFIG).is_file()


def _is_same_adapter(one: Origin, other: Origin) -> bool:
    pairs = [(one.folder / name, other.folder / name) for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)]
    shared = [pair for pair in pairs if all(map(Path.is_file, pair))]
    return one.folder == other.folder or (len(shared) > 1 and all(filecmp.cmp(*pair, False) for pair in shared))


def _two_adapters(holder: Origin, other: Origin) -> InputError:
    name = holder.hub_id or holder.folder
    return InputError(
        f"{name} holds an adapter beside its weights, and {other.hub_id or other.folder} is a second one. To merge "
        f"both, run 'lowbit decompress {name} -o DIR', which merges the first, and give DIR with --adapter. For the "
        f"second alone, give a copy of the model without {ADAPTER_CONFIG}."
    )


def _names_other_base(adapter: Origin) -> bool:
    """Whether a hub adapter names another repository as its base.

    transformers then loads that base, since weights beside an adapter often have it merged in already.
    """
    if not adapter.hub_id:
        return False
    base = read_json(adapter.folder / ADAPTER_CONFIG, LARGEST_CONFIG).get("base_model_name_or_path")
    return isinstance(base, str) and is_hub_id(base) and base != adapter.hub_id


def _fetched(origin: Origin, snapshot: "Snapshot | None") -> Origin:
    if snapshot:
        snapshot.fetch_weights()
    return origin


def _look_up_base(
    adapter: Origin, commits: Mapping[str, str | None], progress: Progress
) -> "tuple[Origin, Snapshot | None]":
    config, name = read_json(adapter.folder / ADAPTER_CONFIG, LARGEST_CONFIG), adapter.hub_id or adapter.folder
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    remedy = f"Give the base as the model, with --adapter {name}."
    if not base or not isinstance(base, str):
        raise InputError(f"The adapter {name} names no base model. {remedy}")
    revision = commits.get(base, revision)
    is_local = absolute(base).exists()
    if is_local and adapter.hub_id:  # a stranger's file must not choose which of the user's folders is read
        raise InputError(f"The adapter {name} names the local folder {base} as its base. {remedy}")
    try:
        return look_up(base, None if is_local or not isinstance(revision, str) else revision, progress)
    except InputError as error:
        raise InputError(f"The base of the adapter {name} cannot be used. {remedy}", *error.problems) from None
