"""The rows of a data set, whatever holds them: a file, a folder of files, or a repository on the hub.

Rows are read as they are asked for, since a job needs only the start of a large data set.
"""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import decode, parse_json
from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.locate import PathLike, absolute
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.wording import first_line, natural, size, some, without_tokens

LARGEST_TEXT = 500_000_000  # once decompressed
_START_OF_LARGE = 100_000_000  # what is read of JSON Lines that are larger

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON, _CSV, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow", ".feather")
_DATA = (*_JSON, *_CSV, *_ARROW, ".txt", ".md")
_METADATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(state|dataset_infos?|dataset_dict)\.json", re.IGNORECASE)
_USUAL_HEADER = re.compile(r"(.*[,;\t|])?\W*(text|messages|conversations?|instruction)\W*([,;\t|].*)?", re.IGNORECASE)
_USUAL_SPLITS = ("train", "validation", "valid", "val", "dev", "test")

Rows = Iterator[tuple[str, Any]]  # where each row is, for messages, and the row: a string or a mapping


def hub_id_of(location: PathLike) -> str | None:
    """The data set's id, unless `location` is a path, or looks like a mistyped one."""
    if not isinstance(location, str) or absolute(location).exists():
        return None
    name = re.sub(r"^(https://huggingface\.co/|hf://)datasets/", "", location)
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and _suffix(name) not in _DATA
    return name if is_id else None


def read_rows(location: PathLike, subset: str | None, split: str | None) -> Rows:
    if hub_id := hub_id_of(location):
        return _streamed_rows(hub_id, subset, split)
    path = absolute(location)
    if path.is_dir():
        return _streamed_rows(str(path), subset, split) if subset else _folder_rows(path, split)
    if subset or split:
        raise InputError(f"{location} is no folder or hub data set. Leave out --subset and --split.")
    return _file_rows(Path(os.path.expanduser(location)))  # noqa: PTH111 - a link's own name tells the format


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


def _folder_rows(folder: Path, split: str | None) -> Rows:
    """The data files in the order of their names. A folder with none, as of source code, is all plain text."""
    files = _folder_files(folder)
    names = sorted([name for name in files if _suffix(name) in _DATA] or files, key=natural)
    splits = {word: [name for name in names if _is_in_split(name, word)] for word in (*_USUAL_SPLITS, split) if word}
    found = [word for word, members in splits.items() if members]
    divided = len(found) > 1 and set(names) == {name for members in splits.values() for name in members}
    if split or divided:
        names = splits[_choose("split", split, found, folder)]
    for name in names:
        yield from _file_rows(files[name])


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
        return _csv_rows(content, path)
    if suffix in _JSON or _starts_with_record(content):
        return _json_rows(content, path)
    return iter([(str(path), content)])


def _read_text(path: Path) -> str:
    import pyarrow

    try:
        with path.open("rb") as file:
            codec = _CODECS.get(path.suffix.lower())
            stream = io.BufferedReader(pyarrow.CompressedInputStream(file, codec)) if codec else file
            data = stream.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and the file.") from error
    if len(data) > LARGEST_TEXT:
        data = data[: data.rfind(b"\n", 0, _START_OF_LARGE) + 1]
        if not data.startswith(b'{"'):
            raise InputError(f"{path} is larger than the limit of {size(LARGEST_TEXT)}. Give the start of it.")
    return decode(data, str(path))


def _starts_with_record(content: str) -> bool:
    try:
        return isinstance(json.loads(content.lstrip().partition("\n")[0]), dict)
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


def _csv_rows(content: str, path: Path) -> Rows:
    """The first row names the columns, and shows what separates them."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_TEXT))
    stated = re.match(r'"?sep=(.)"?\n', content)  # Excel's hint
    content = content[stated.end() if stated else 0 :]
    first = content.lstrip("\n").partition("\n")[0]
    delimiter = stated[1] if stated else max("\x1f,;\t|", key=first.count)  # a lone column has none
    is_padded = f"{delimiter} " in first
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(rows, [])]
        _check_header(header, content)
        for cells in rows:
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} names")
            if cells != header:  # joined files repeat it
                yield f"{path}, line {reader.line_num + bool(stated)}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num + bool(stated)} is not valid CSV ({error}). "
            "Name the columns in the first row, and put cells that hold separators in quotes."
        ) from None


def _check_header(header: list[str], content: str) -> None:
    """A title above a table, or a first row of text, would pass for the name of a lone column."""
    names = [name for name in header if name]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise csv.Error(f"two columns are named '{repeated[0]}'")
    if len(names) == 1 and not _USUAL_HEADER.fullmatch(names[0]):
        is_name = re.fullmatch(r"[\w-]+( [\w-]+)?", names[0]) and header[-1]
        if not is_name or any(map(_USUAL_HEADER.fullmatch, content[:2000].split("\n")[:6])):
            raise csv.Error(f"'{names[0]:.40}' seems to be no column's name")


def _arrow_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            magic = file.read(6)
            file.seek(0)
            if magic == b"versio":
                raise InputError(f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull' in its folder.")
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
