"""The rows of a data set, whatever holds them: a file, a folder of files, or a repository on the hub.

Rows are read as they are asked for, since a job needs only the start of a large data set.
"""

import io
import json
import mimetypes
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lowbit.calibration.tables import csv_rows
from lowbit.checkpoint.files import decode, parse_json
from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.locate import PathLike, absolute
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.wording import count, first_line, natural, size, some, without_tokens

LARGEST_TEXT = 500_000_000  # once decompressed
_START_OF_LARGE = 100_000_000  # what is read of JSON Lines that are larger

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON, _CSV, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow", ".feather")
_TABLES, _PROSE = (*_JSON, *_CSV, *_ARROW), (".txt", ".md")
_METADATA = re.compile(
    r"(readme|licen[cs]e|changelog|contributing|notice|citation)(\.\w+)?|requirements[\w-]*\.txt"
    r"|(state|dataset_infos?|dataset_dict|package|package-lock|tsconfig)\.json",
    re.IGNORECASE,
)
_USUAL_SPLITS = ("train", "validation", "valid", "val", "dev", "test")

Rows = Iterator[tuple[str, Any]]  # where each row is, for messages, and the row: a string or a mapping


def hub_id_of(location: PathLike) -> str | None:
    """The data set's id, unless `location` is a path, or looks like a mistyped one."""
    if not isinstance(location, str) or absolute(location).exists():
        return None
    name = re.sub(r"^(https://huggingface\.co/|hf://)datasets/", "", location)
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and _suffix(name) not in (*_TABLES, *_PROSE)
    return name if is_id else None


def read_rows(location: PathLike, subset: str | None, split: str | None, left_out: set[str]) -> Iterable[Rows]:
    """The rows of each file. `left_out` learns of files that are passed over."""
    if hub_id := hub_id_of(location):
        return [_streamed_rows(hub_id, subset, split)]
    path = absolute(location)
    if path.is_dir():
        return [_streamed_rows(str(path), subset, split)] if subset else map(_file_rows, _chosen(path, split, left_out))
    if subset or split:
        raise InputError(f"{location} is no folder or hub data set. Leave out --subset and --split.")
    return [_file_rows(Path(os.path.expanduser(location)))]  # noqa: PTH111 - a link's own name tells the format


def data_files(location: PathLike) -> list[Path]:
    """Every local file that could be read for `location`, whatever the subset and split. A hub data set has none."""
    if hub_id_of(location):
        return []
    path = absolute(location)
    return [*_folder_files(path).values()] if path.is_dir() else [path]


def _folder_files(folder: Path) -> dict[str, Path]:
    return {n: p for n, p in list_files(folder).items() if "/." not in f"/{n}" and not _METADATA.fullmatch(p.name)}


def _choose(option: str, wanted: str | None, choices: Sequence[str], owner: object) -> str:
    if wanted in choices or (wanted is None and len(choices) == 1):
        return wanted or choices[0]
    fault = f"has no {option} '{wanted}'" if wanted else f"has several {option}s"
    remedy = f"Choose one with --{option}: {some(choices, 30)}." if choices else f"Leave out --{option}."
    raise InputError(f"{owner} {fault}. {remedy}")


def _chosen(folder: Path, split: str | None, left_out: set[str]) -> list[Path]:
    """A folder's data files in the order of their names, or all its text files if it is a folder of code."""
    files = _folder_files(folder)
    names = sorted(files, key=natural)
    tables = [name for name in names if _suffix(name) in _TABLES]
    data = [name for name in names if _suffix(name) in ((*_TABLES, ".txt") if tables else _PROSE)]
    others = {name: _is_binary(files[name]) for name in names if _suffix(name) not in (*_TABLES, *_PROSE)}
    code, binary = ([name for name in others if others[name] == kind] for kind in (False, True))
    if binary and not (data or code):
        raise InputError(
            f"{folder} has only images, audio or other binary files. lowbit takes only text, so give some."
        )
    if binary:
        left_out.add(count(len(binary), "binary file") + " (such as images or audio)")
    if not split and 4 * _total_size(files[name] for name in code) > _total_size(files[name] for name in data):
        if tables:
            raise InputError(
                f"{folder} holds both tables ({some(tables)}) and other text ({some(code)}). "
                "Give one of its files, or a folder that has only one kind."
            )
        return [files[name] for name in names if not others.get(name)]
    splits = {word: [name for name in data if _is_in_split(name, word)] for word in (*_USUAL_SPLITS, split) if word}
    found = [word for word, members in splits.items() if members]
    in_splits = {name for members in splits.values() for name in members}
    if split or (len(found) > 1 and (in_splits & {*tables} or 2 * len(in_splits) >= len(data))):
        data = splits[_choose("split", split, found, folder)]
    return [files[name] for name in data]


def _is_binary(path: Path) -> bool:
    return b"\0" in _read_bytes(path, 8000)


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _is_in_split(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", name, re.IGNORECASE))


def _suffix(name: str) -> str:
    """The format's suffix, before any codec's."""
    path = Path(name.lower())
    return Path(path.stem).suffix or ".txt" if path.suffix in _CODECS else path.suffix


def _file_rows(path: Path) -> Rows:
    suffix = _suffix(path.name)
    if suffix in _ARROW:
        return _arrow_rows(path)
    content = _read_text(path)
    if suffix in _CSV:
        return csv_rows(content, path)
    if suffix in _JSON or _starts_with_record(content) or re.match(r'\s*\[\s*\{\s*"', content):
        return _json_rows(content, path)
    return iter([(str(path), content)])


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            if codec := _CODECS.get(path.suffix.lower()):
                import pyarrow

                return io.BufferedReader(pyarrow.CompressedInputStream(file, codec)).read(most)
            return file.read(most)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and the file.") from error


def _read_text(path: Path) -> str:
    data = _read_bytes(path, LARGEST_TEXT + 1)
    if data.startswith(b"version https://git-lfs"):
        raise _lfs_pointer(path)
    if _suffix(path.name) not in (*_TABLES, *_PROSE) and b"\0" in data[:8000] and mimetypes.guess_type(path)[0]:
        raise InputError(f"{path} is an image, audio or other binary file. lowbit takes only text, so give some.")
    if len(data) <= LARGEST_TEXT:
        return decode(data, str(path))
    start = decode(data[:_START_OF_LARGE], str(path)).rpartition("\n")[0]
    if not _starts_with_record(start):
        raise InputError(f"{path} is larger than the limit of {size(LARGEST_TEXT)}. Give the start of it.")
    return start


def _lfs_pointer(path: Path) -> InputError:
    return InputError(f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull' in its folder.")


def _starts_with_record(content: str) -> bool:
    line = re.match(r"\s*(\{.*)", content)
    try:
        return line is not None and isinstance(json.loads(line[1]), dict)
    except (ValueError, RecursionError):
        return False


def _json_rows(content: str, path: Path) -> Rows:
    """An array, or objects one after another, as in JSON Lines."""
    if content.lstrip().startswith("["):
        records = parse_json(f'{{"records": {content}}}', str(path), "Correct it.")["records"]
        yield from ((f"{path}, record {i}", record) for i, record in enumerate(records, 1))
        return
    for i, line in enumerate(content.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):  # joined files keep their byte-order marks
            yield f"{path}, line {i}", parse_json(line, f"{path}, line {i}", "Give one record a line, or an array.")


def _arrow_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            magic = file.read(6)
            file.seek(0)
            if magic == b"versio":
                raise _lfs_pointer(path)
            if magic == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            elif _suffix(path.name) == ".parquet":
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
            else:
                batches = pyarrow.ipc.open_stream(file)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {i}", row) for i, row in enumerate(rows, 1))
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {reason}. Check the path, or fetch the file again.") from error


def _streamed_rows(name: str, subset: str | None, split: str | None) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"'{name}' can only be read through 'datasets'. Check the path, or run: pip install 'lowbit[datasets]'"
        ) from None
    try:
        if subset or datasets.get_dataset_default_config_name(name) is None:
            subset = _choose("subset", subset, datasets.get_dataset_config_names(name), name)
        splits = datasets.load_dataset(name, subset, streaming=True)
        chosen = splits[_choose("split", split, [*map(str, splits)], name)]
        yield from ((f"{name}, row {i}", row) for i, row in enumerate(chosen.decode(False), 1))
    except LowbitError:
        raise
    except datasets.exceptions.DatasetNotFoundError:
        raise InputError(
            f"'{name}' is no file, and no data set on the hub. Check the name; if it is private or gated, set HF_TOKEN."
        ) from None
    except Exception as error:  # each of its builders and file systems has its own errors
        reason = without_tokens(first_line(error))
        if isinstance(error, FileNotFoundError | ValueError | RuntimeError):
            raise InputError(f"Cannot read the data set {name}: {reason}. Give one of its files.") from None
        raise ResourceError(f"Cannot fetch the data set {name}: {reason}. Check the network, and try again.") from None
