"""Choose the side files (those beside the weights) that are copied to an output, and remove local paths from them.

By default only licences and what a loader needs are copied, since a trainer's folder also holds logs, tokens and data.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from lowbit.checkpoint.files import json_bytes, parse_json, read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import (
    BITBLAS_CONFIG,
    CARD,
    CONFIG,
    DRAFT_FILES,
    INDEXES,
    MANIFEST,
    MODELOPT_CONFIG,
    QUANTIZER_CONFIGS,
    RECIPE,
    SINGLE_PICKLE,
    SINGLE_SHARD,
    is_clutter,
    is_loaded,
    is_tokenizer,
)
from lowbit.errors import InputError
from lowbit.reporting.wording import some, suggestion

File = TypeVar("File", bytes, Path)

_REWRITTEN = (CONFIG, BITBLAS_CONFIG, MODELOPT_CONFIG, MANIFEST, *INDEXES)
_STALE = (RECIPE, *QUANTIZER_CONFIGS)  # they describe the source's compression, not the output's
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_MODULES = "modules.json"  # sentence-transformers' list of the steps around the model
_MODULE_WEIGHTS = (SINGLE_SHARD, SINGLE_PICKLE)
_SETTINGS = re.compile(
    r"(generation_|tokenizer_|(video_)?(pre)?processor_|audio_tokenizer_|sentence_\w+_|router_)?config\.json"
    r"|config_sentence_transformers\.json"
)
_PROCESSOR_FOLDER = re.compile(r"(\w+_)?(tokenizer|processor)(_\w+)?")  # of a processor that has several
_LICENCE = re.compile(
    r"(?i:licen[cs]es?|notices?|copying|use[-_]policy)(\.(txt|md|rst|pdf|html))?"
    r"|([A-Za-z]+[-_ ])*(LICEN[CS]E|NOTICE|COPYING)S?([-_. ](?!KEY)[\w. -]+)?|LICENSES/[\w.-]+"
)
_RELATIVE_IMPORT = re.compile(r"(?m)^\s*from\s+\.([\w.]*)\s+import\s+\(?([\w\s,]*)")
_VOCABULARY_NAMES = re.compile(r"(?i)vocab_files_names\b[^=\n]*=\s*\{([^}]*)\}")

HIDDEN = "(a local path)"
_ABSOLUTE = r"(?:file://)?(?:~|[A-Za-z]:|\\\\[\w.-]+)[\\/]|(?:file://)?/[\w.@+-]+/"
_PATH_KEY = re.compile(r"(?i).*(paths?|files?|dir|directory|folder|root|checkpoint|tower|model|name|data(set)?s?)")
_VERBATIM_KEY = re.compile(r"id2label|label2id|added_tokens_decoder|.*_(tokens?|template)|.*prompts?")
# What looks like a path but reveals nothing: API routes, placeholders, and folders that every machine has.
_NOT_PRIVATE = r"/(?:v\d|api|path|usr|bin|dev|etc)/|\S*\.cache/huggingface(?![\w/])"
_PATH_IN_PROSE = re.compile(rf"(?<![\w:/.<>*~%}})\\-])(?!{_NOT_PRIVATE})(?:{_ABSOLUTE})[^\s\"'`<>|,;()\[\]]*")
# transformers' Trainer links to the base model on the hub, even if that was a local folder.
_TRAINER_LINK = re.compile(r"\[([^\]\n]{1,500})\]\(https://huggingface\.co/\1\)")


@dataclass(frozen=True)
class SideFiles:
    copied: dict[str, bytes | Path]
    included: list[str]  # the copied files that only `--include` asked for
    left_out: list[str]
    warnings: list[str]


def side_files(checkpoint: Checkpoint, include: Sequence[str] = (), data: Collection[Path] = ()) -> SideFiles:
    """`include` has globs for more files. `data` are calibration or evaluation files, which are never copied."""
    rewritten, card = {*_REWRITTEN, *checkpoint.shards}, card_of(checkpoint)  # the new card quotes it
    files = {name: path for name, path in checkpoint.files.items() if name not in rewritten and path != card}
    private = {path.resolve() for path in data}
    allowed = [
        name
        for name, path in files.items()
        if name not in _STALE and not is_loaded(name) and Path(os.path.realpath(path)) not in private
    ]
    needed = needed_files(checkpoint.files).intersection(files) | {*filter(_LICENCE.fullmatch, allowed)}
    included = {name for pattern in include for name in _matching(pattern, allowed, files)} - needed
    wanted = sorted(needed | included)
    if faults := [fault for name in wanted if (fault := _copy_problem(checkpoint, name))]:
        raise InputError(*(f"In {checkpoint.folder}, {fault}" for fault in faults))
    copied, warnings = without_local_paths({name: files[name] for name in wanted})
    if checkpoint.adapter and copied.keys() >= {"chat_template.jinja", _TOKENIZER_SETTINGS}:
        settings = _read_settings(copied[_TOKENIZER_SETTINGS])
        if settings.pop("chat_template", None):  # the base's, which some programs would still read
            copied[_TOKENIZER_SETTINGS] = json_bytes(settings)
    return SideFiles(copied, sorted(included), [name for name in files if name not in copied], warnings)


def card_of(checkpoint: Checkpoint) -> Path | None:
    """The README.md, in any letter case, since on some file systems the output's card would overwrite it."""
    return next((path for name, path in checkpoint.files.items() if name.lower() == CARD.lower()), None)


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def needed_files(files: Mapping[str, Path]) -> set[str]:
    """The files, other than the model's weights, that transformers, sentence-transformers or a server reads."""
    modules = sentence_modules(files)
    folders = tuple(f"{module['path']}/" for module in modules if module.get("path"))
    needed = ({_MODULES} if modules else set()) | (files.keys() & DRAFT_FILES)
    for name in files:
        folder, _, leaf = name.rpartition("/")
        in_module = name.startswith(folders)
        is_read = is_tokenizer(leaf) or _SETTINGS.fullmatch(leaf) or (in_module and leaf in _MODULE_WEIGHTS)
        if is_tokenizer(name) or (is_read and (in_module or not folder or _PROCESSOR_FOLDER.fullmatch(folder))):
            needed.add(name)
    classes = [str(module.get("type")) for module in modules]
    for name in filter(_SETTINGS.fullmatch, needed):
        classes += _named_classes(_read_settings(files[name]))
    for name in (*(f"{path.rpartition('.')[0]}.py" for path in classes), "custom_generate/generate.py"):
        _add_code(name, files, needed)
    return needed


def _matching(pattern: str, allowed: Sequence[str], files: Collection[str]) -> list[str]:
    """The files that one `--include` glob selects. If it matches a folder, that is all the files in it."""
    glob = str(PurePosixPath(pattern))

    def matches(name: str) -> bool:
        return any(str(part) == glob or fnmatchcase(str(part), glob) for part in (name, *PurePosixPath(name).parents))

    if found := [*filter(matches, allowed)]:
        return found
    if barred := [*filter(matches, files)]:
        raise InputError(
            f"--include '{pattern}' matches only {some(barred)}. Calibration and evaluation data, and the source's "
            "weights and recipe, are never copied. Leave it out."
        )
    advice = suggestion(glob, allowed) or " Give a name within the source's folder, or a glob in quotes."
    raise InputError(f"--include '{pattern}' matches no side file.{advice}")


def _read_settings(file: bytes | Path) -> dict[str, Any]:
    """A JSON file's object; empty if it is invalid, since no loader can use it then."""
    with contextlib.suppress(InputError):
        return parse_json(file, "") if isinstance(file, bytes) else read_json(file)
    return {}


def sentence_modules(files: Mapping[str, Path]) -> list[dict[str, Any]]:
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError, RecursionError):
        return [module for module in json.loads(files[_MODULES].read_bytes()) if isinstance(module, dict)]
    return []


def _named_classes(value: Any, is_named: bool = False) -> Iterator[str]:
    """The `module.Class` entries under `auto_map` and `custom_pipelines`, at any depth."""
    if isinstance(value, str) and is_named:
        yield value.rpartition("--")[2]
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _named_classes(child, is_named or key in ("auto_map", "custom_pipelines"))


def _add_code(name: str, files: Mapping[str, Path], needed: set[str]) -> None:
    """Add a Python file to `needed`, with its relative imports and the vocabulary files it declares. None is run."""
    if name in needed or name not in files or not files[name].is_file():
        return
    needed.add(name)
    code, folder = files[name].read_text("utf-8", "replace"), PurePosixPath(name).parent
    for declared in _VOCABULARY_NAMES.findall(code):
        needed.update(files.keys() & re.findall(r"""["']([^"']+)["']""", declared))
    for module, members in _RELATIVE_IMPORT.findall(code):
        package = folder / module.lstrip(".").replace(".", "/")
        for path in (package, package / "__init__", *(package / member for member in re.findall(r"\w+", members))):
            _add_code(f"{path}.py", files, needed)


def _copy_problem(checkpoint: Checkpoint, name: str) -> str | None:
    path = checkpoint.files[name]
    if name.encode(errors="replace").decode() != name:
        return f"the name {name!a} is not UTF-8. Rename the file."
    if "/" in name and (top := name.partition("/")[0]) in (*_REWRITTEN, RECIPE, CARD):
        return f"the folder {top} has the name of a file that lowbit writes. Rename it."
    if not path.exists():
        return f"{name} is a link to nothing, or to itself. Fetch it again, or remove it."
    if path.is_symlink() and not (_is_own_file(checkpoint, name) or _is_cache_link(path)):
        return (
            f"{name} links to {path.resolve()}, outside any model's own files. It could be private, so it is not "
            "copied. Replace the link with the file, or remove it."
        )
    return None


def _is_own_file(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a link leads to a file that is copied anyway, or mirrors the folder that the weights link to."""
    real, folder = checkpoint.files[name].resolve(), checkpoint.folder.resolve()
    if real.is_relative_to(folder):
        return not any(map(is_clutter, real.relative_to(folder).parts))
    home = checkpoint.files[checkpoint.shards[0]].resolve().parent
    return real == home / name and (home / CONFIG).is_file()


def _is_cache_link(path: Path) -> bool:
    """Whether a link is the hub cache's own: from a snapshot to its repository's blobs, or on to the shared blobs."""
    real = path.resolve()
    while path.is_symlink():
        here = path.parent.resolve()
        path = Path(os.path.normpath(here / path.readlink()))
        blobs, repository = path.parent, path.parent.parent
        if blobs.name == "blobs" and here.is_relative_to(repository / "snapshots"):
            return real.parent == blobs.resolve() or real.parent.parent == (repository.parent / "blobs").resolve()
    return False


def without_local_paths(files: Mapping[str, File]) -> tuple[dict[str, File | bytes], list[str]]:
    """The files, with local paths removed from their JSON settings, and a warning for each file that changed."""
    result: dict[str, File | bytes] = dict(files)
    warnings = []
    for name, file in files.items():
        if _SETTINGS.fullmatch(name.rpartition("/")[2]):
            settings, removed = settings_without_paths(_read_settings(file))
            if removed:
                result[name] = json_bytes(settings)
                warnings.append(f"Left out of {name}, as local paths: {some(map(repr, dict.fromkeys(removed)))}.")
    return result, warnings


def is_local_path(value: str) -> bool:
    """Whether a string is a path. `a/b` could be a hub id, so it counts only if it exists here."""
    if re.match(rf"{_ABSOLUTE}|/\w|\.\.?[\\/]", value) or re.fullmatch(r"[\w.-]+([\\/][\w.-]+){2,}/?", value):
        return True
    return bool(re.fullmatch(r"[\w.-]{1,100}/[\w.-]{1,100}/?", value)) and Path(value).exists()


def settings_without_paths(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A JSON document without its entries that hold local paths, and their keys. Labels and tokens are kept."""
    removed: list[str] = []

    def is_path(key: str, value: Any) -> bool:
        if isinstance(value, list):
            return any(is_path(key, item) for item in value)
        if not isinstance(value, str):
            return False
        return is_local_path(value) if _PATH_KEY.fullmatch(key) else bool(re.match(_ABSOLUTE, value))

    def cleaned(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(cleaned, value)]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, child in value.items():
            if _VERBATIM_KEY.fullmatch(key):
                kept[key] = child
            elif is_path(key, child):
                removed.append(key)
            else:
                kept[key] = cleaned(child)
        return kept

    return cleaned(settings), removed


def text_without_paths(text: str, data_files: Iterable[Path] = ()) -> str:
    """A model card's text, with local paths and the names of `data_files` replaced by `HIDDEN`."""
    text = _TRAINER_LINK.sub(lambda link: HIDDEN if is_local_path(link[1]) else link[0], text)
    text = _PATH_IN_PROSE.sub(HIDDEN, text)
    for name in {path.name for path in data_files if path.suffix and path.name in text}:
        text = re.sub(rf"(?<![\w./-])[\w./-]{{0,500}}?(?<![\w.-]){re.escape(name)}(?!\w)", HIDDEN, text)
    return text
