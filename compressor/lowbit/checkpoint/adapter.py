"""The folder of a PEFT adapter, the base model that it belongs to, and the files that it brings along."""

import filecmp
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lowbit.checkpoint.config import LARGEST_CONFIG
from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint, list_files, stamps_of
from lowbit.checkpoint.header import read_header
from lowbit.checkpoint.locate import Origin, PathLike, absolute, is_hub_id, look_up
from lowbit.checkpoint.manifest import AdapterRecord
from lowbit.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    MANIFEST,
    VOCABULARIES,
    is_only_adapter,
    is_tokenizer,
    is_weights,
)
from lowbit.checkpoint.pickled import read_pickle_header
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress

if TYPE_CHECKING:
    from lowbit.checkpoint.download import Snapshot

_LEGAL = re.compile(r"(?i)(LICEN[CS]E|NOTICE)([^/]*)|[^/]*(?:LICEN[CS]E|NOTICE|COPYING|USE.POLICY)[^/]*")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
_PROCESSOR = "processor_config.json"


def look_up_source(
    model: PathLike,
    revision: str | None,
    adapter: PathLike | None,
    progress: Progress,
    commits: Mapping[str, str | None] | None = None,
) -> "tuple[Origin, Snapshot | None]":
    """As `look_up`, with the adapter fetched: the one that is given, or one that the model's folder holds.

    `commits` has the revisions at which to take hub ids.
    """
    commits = commits or {}
    origin, snapshot = look_up(model, revision or commits.get(str(model)), progress, "either")
    given = None if adapter is None else _fetched(*look_up(adapter, commits.get(str(adapter)), progress, "adapter"))
    if not _holds_adapter(origin):
        return replace(origin, adapter=given), snapshot
    names = [path.name for path in origin.folder.glob("*")]
    if snapshot.is_adapter if snapshot else is_only_adapter(names) or CONFIG not in names:
        if given:
            raise InputError(f"{model} is an adapter itself. Give the base model in its place, or leave out --adapter.")
        own = _fetched(origin, snapshot)
    else:
        own = _fetched(*look_up(model, origin.revision, progress, "adapter")) if snapshot else origin
        if given and not _is_same(given, own):
            raise _two_adapters(origin, given)
        if given or not _names_other_base(own):
            return replace(origin, adapter=given or own), snapshot
    base, base_snapshot = _look_up_base(own, commits, progress)
    if _holds_adapter(base) and not _is_same(base, own):
        raise _two_adapters(base, own)
    return replace(base, adapter=own), base_snapshot


def locate_source(model: PathLike, revision: str | None, progress: Progress) -> Origin:
    """As `locate`, for the model that transformers would load: with its adapter, if it has one."""
    return _fetched(*look_up_source(model, revision, None, progress))


def _holds_adapter(origin: Origin) -> bool:
    return (origin.folder / ADAPTER_CONFIG).is_file()


def _is_same(one: Origin, other: Origin) -> bool:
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
    """On the hub, weights beside an adapter often have it merged in. So transformers takes the base that it names."""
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


def open_adapter(folder: Path) -> Checkpoint:
    files = list_files(folder) if (folder / ADAPTER_CONFIG).is_file() else {}
    weights = next((name for name in ADAPTER_WEIGHTS if name in files), None)
    if not files:
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}. Give the folder in which PEFT saved the adapter.")
    if weights is None:
        raise InputError(
            f"{folder} holds an adapter's {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}. Add that file. If the "
            f"adapter is merged into weights beside it, remove {ADAPTER_CONFIG}."
        )
    stamps, config = stamps_of(files), read_json(files[ADAPTER_CONFIG], LARGEST_CONFIG)
    tensors = (read_pickle_header if weights.endswith(".bin") else read_header)(files[weights])
    return Checkpoint(folder, files, config, [weights], tensors, stamps)


def with_adapter(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """The files that were saved with an adapter take the place of the base's. Licences and notices of both stay."""
    files = {name: path for name, path in base.files.items() if name not in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)}
    brought = {name: path for name, path in adapter.files.items() if _is_side_file(name) and path != files.get(name)}
    if not brought.keys().isdisjoint(VOCABULARIES):  # training may have added tokens
        files = {name: path for name, path in files.items() if not is_tokenizer(name) or _TEMPLATE.fullmatch(name)}
    if any(map(_TEMPLATE.fullmatch, brought)) or _states(brought, "tokenizer_config.json", "chat_template"):
        files = {name: path for name, path in files.items() if not _TEMPLATE.fullmatch(name)}
    if "preprocessor_config.json" in brought and _states(files, _PROCESSOR, "image_processor", "feature_extractor"):
        del files[_PROCESSOR]  # which transformers would prefer
    for name in sorted(brought.keys() & files.keys()):
        if (legal := _LEGAL.fullmatch(name)) and sha256(files[name]) != sha256(brought[name]):
            start, end = (legal[1].upper(), legal[2]) if legal[1] else ("LICENSE", f"-{name}")
            spare = (start + "-base" * n + end for n in itertools.count(1))
            files[next(kept for kept in spare if kept not in files and kept not in brought)] = files[name]
    return replace(base, files=dict(sorted((files | brought).items())), adapter=adapter)


def _is_side_file(name: str) -> bool:
    return not (is_weights(name) or name.lower() in (CONFIG, MANIFEST, CARD.lower()))


def _states(files: Mapping[str, Path], name: str, *keys: str) -> bool:
    return name in files and any(map(read_json(files[name]).get, keys))


def record_of(origin: Origin, adapter: Checkpoint) -> AdapterRecord:
    return AdapterRecord(id=origin.hub_id, revision=origin.revision, sha256=sha256(adapter.files[adapter.shards[0]]))
