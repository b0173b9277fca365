"""The folder of a PEFT adapter, and the base model that it names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lowbit.checkpoint.config import LARGEST_CONFIG
from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint, list_files, stamps_of
from lowbit.checkpoint.header import read_header
from lowbit.checkpoint.locate import Origin, PathLike, absolute, look_up
from lowbit.checkpoint.manifest import AdapterRecord
from lowbit.checkpoint.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, VOCABULARIES, is_only_adapter, is_tokenizer
from lowbit.checkpoint.pickled import read_pickle_header
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress

if TYPE_CHECKING:
    from lowbit.checkpoint.download import Snapshot


def look_up_source(
    model: PathLike,
    revision: str | None,
    adapter: PathLike | None,
    progress: Progress,
    commits: Mapping[str, str | None] | None = None,
) -> "tuple[Origin, Snapshot | None]":
    """As `look_up`, with the adapter fetched. An adapter that is given as the model brings its base.

    `commits` has the revisions at which to take hub ids.
    """
    commits = commits or {}
    origin, snapshot = look_up(model, revision or commits.get(str(model)), progress, "either")
    if not (snapshot.is_adapter if snapshot else is_only_adapter(path.name for path in origin.folder.glob("*"))):
        found = None if adapter is None else _fetched(*look_up(adapter, commits.get(str(adapter)), progress, "adapter"))
        return replace(origin, adapter=found), snapshot
    if adapter is not None:
        raise InputError(f"{model} is an adapter itself. Give the base model in its place, or leave out --adapter.")
    base, base_snapshot = _look_up_base(origin, commits, progress)
    return replace(base, adapter=_fetched(origin, snapshot)), base_snapshot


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


def open_adapter(folder: Path) -> Checkpoint:
    files = list_files(folder) if (folder / ADAPTER_CONFIG).is_file() else {}
    weights = next((name for name in ADAPTER_WEIGHTS if name in files), None)
    if weights is None:
        lacking = ADAPTER_WEIGHTS[0] if files else ADAPTER_CONFIG
        raise InputError(f"{folder} has no {lacking}. Give the folder in which PEFT saved the adapter.")
    stamps, config = stamps_of(files), read_json(files[ADAPTER_CONFIG], LARGEST_CONFIG)
    tensors = (read_pickle_header if weights.endswith(".bin") else read_header)(files[weights])
    return Checkpoint(folder, files, config, [weights], tensors, stamps)


def with_adapter(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """A tokenizer that was saved with the adapter replaces the base's, since training may add tokens or a template."""
    files = dict(base.files)
    if any(name in adapter.files for name in VOCABULARIES):
        files = {name: path for name, path in files.items() if not is_tokenizer(name)}
        files |= {name: path for name, path in adapter.files.items() if is_tokenizer(name)}
    return replace(base, files=dict(sorted(files.items())), adapter=adapter)


def record_of(origin: Origin, adapter: Checkpoint) -> AdapterRecord:
    return AdapterRecord(id=origin.hub_id, revision=origin.revision, sha256=sha256(adapter.files[adapter.shards[0]]))
