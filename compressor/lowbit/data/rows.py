"""Read the rows of a data set: a text, JSON, CSV, Parquet or Arrow file, a folder of them, or a hub repository.

Rows are read lazily, since a job needs only the start of a large data set.
"""

import ast
import contextlib
import csv
import io
import itertools
import json
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import decode, parse_json
from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.names import PathLike, absolute, is_hub_id
from lowbit.data.media import Media, kind_of_file
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.wording import first_line, natural, size, some, without_tokens

LARGEST_TEXT = 500_000_000  # the most that is read of one file, once decompressed
_FIRST_BYTES = 4_000_000  # that are read of a file; most jobs need no more

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_JSON, _CSV, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow", ".feather")
_TABLES, _PROSE = (*_JSON, *_CSV, *_ARROW), (".txt", ".md")
_METADATA = re.compile(
    r"(readme|licen[cs]e|changelog|contributing|notice|citation)(\.\w+)?|requirements[\w-]*\.txt"
    r"|(state|dataset_infos?|dataset_dict|package|package-lock|tsconfig)\.json",
    re.IGNORECASE,
)
_UNUSABLE = "which is no text, image or audio that lowbit reads"
_USUAL_SPLITS = ("train", "validation", "valid", "val", "dev", "test")

_DELIMITERS = ",;\t|"
_COMMON_COLUMN = re.compile(r"\W*(id|text|messages|conversations?|instruction)\W*", re.IGNORECASE)
_HEADER_CHECK_LINES = 50
# In NumPy's repr: a string or a closing bracket, and the space that stands for a comma; or what surrounds an array.
_NUMPY_REPR = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[]})])(\s++(?=[{['"]|array\())?|array(?=\()|,\s*+dtype=\w+"""
)

Rows = Iterator[tuple[str, Any]]  # (file and line for error messages, the row as a string, a mapping or Media)


def hub_id_of(location: PathLike) -> str | None:
    """The data set's id, unless `location` is a path, or looks like a mistyped one."""
    if not isinstance(location, str) or absolute(location).exists():
        return None
    name = re.sub(r"^(https://huggingface\.co/|hf://)datasets/", "", location)
    is_id = "/" in name and is_hub_id(name) and _suffix(name) not in (*_TABLES, *_PROSE)
    return name if is_id else None


def read_rows(location: PathLike, subset: str | None, split: str | None) -> Iterable[tuple[Rows, Path | None]]:
    """The rows of each file, and the folder from which the paths in them start."""
    if hub_id := hub_id_of(location):
        return [(_datasets_rows(hub_id, subset, split), None)]
    path = absolute(location)
    if path.is_dir() and subset:
        return [(_datasets_rows(str(path), subset, split), path)]
    if (subset or split) and not path.is_dir():
        raise InputError(f"{location} is no folder or hub data set. Leave out --subset and --split.")
    named = Path(os.path.expanduser(location))  # noqa: PTH111 - a link's own name tells the format
    return ((_file_rows(file), file.parent) for file in (_files_to_read(path, split) if path.is_dir() else [named]))


def media_beside_tables(location: PathLike) -> list[str]:
    """The images and audio in a folder that also has tables. They are read only where a table names them."""
    names = [path.name for path in data_files(location)]
    return [*filter(kind_of_file, names)] if any(_suffix(name) in _TABLES for name in names) else []


def data_files(location: PathLike) -> list[Path]:
    """Every local file that could be read for `location`, whatever the subset and split. A hub data set has none."""
    if hub_id_of(location):
        return []
    path = absolute(location)
    return [*_folder_files(path).values()] if path.is_dir() else [path]


def _folder_files(folder: Path) -> dict[str, Path]:
    return {n: p for n, p in list_files(folder).items() if "/." not in f"/{n}" and not _METADATA.fullmatch(p.name)}


def _choose_option(option: str, wanted: str | None, choices: Sequence[str], owner: object) -> str:
    if wanted in choices or (wanted is None and len(choices) == 1):
        return wanted or choices[0]
    fault = f"has no {option} '{wanted}'" if wanted else f"has several {option}s"
    remedy = f"Choose one with --{option}: {some(choices, 30)}." if choices else f"Leave out --{option}."
    raise InputError(f"{owner} {fault}. {remedy}")


def _files_to_read(folder: Path, split: str | None) -> list[Path]:
    """A folder's data files in the order of their names, or all its text files if it is a folder of code."""
    files = _folder_files(folder)
    names = sorted(files, key=natural)
    tables = [name for name in names if _suffix(name) in _TABLES]
    read = (*_TABLES, ".txt") if tables else _PROSE
    data = [name for name in names if _suffix(name) in read or (kind_of_file(name) and not tables)]
    code = [name for name in names if _suffix(name) not in (*_TABLES, *_PROSE) and not kind_of_file(name)]
    if binary := [name for name in code if b"\0" in _read_bytes(files[name], 8000)]:
        raise InputError(f"{folder} holds {some(binary)}, {_UNUSABLE}. Give a folder without such files.")
    if not split and 4 * _total_size(files[name] for name in code) > _total_size(files[name] for name in data):
        if tables:
            raise InputError(
                f"{folder} holds both tables ({some(tables)}) and other text ({some(code)}). "
                "Give one of its files, or a folder that has only one kind."
            )
        return [files[name] for name in names]
    splits = {word: [name for name in data if _is_in_split(name, word)] for word in (*_USUAL_SPLITS, split) if word}
    found = [word for word, members in splits.items() if members]
    in_splits = {name for members in splits.values() for name in members}
    if split or (len(found) > 1 and (in_splits & {*tables} or 2 * len(in_splits) >= len(data))):
        data = splits[_choose_option("split", split, found, folder)]
    return [files[name] for name in data]


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def _is_in_split(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", name, re.IGNORECASE))


def _suffix(name: str) -> str:
    """The format's suffix, without that of any compression: `.csv` for a.csv.gz."""
    path = Path(name.lower())
    return Path(path.stem).suffix or ".txt" if path.suffix in _CODECS else path.suffix


def _file_rows(path: Path) -> Rows:
    """Parse ever longer starts of a file, until the caller has enough rows."""
    suffix, done, most = _suffix(path.name), 0, min(_FIRST_BYTES, LARGEST_TEXT)
    if kind := kind_of_file(path.name):
        yield str(path), Media(kind, path, str(path))
        return
    if suffix in _ARROW:
        yield from _arrow_rows(path)
        return
    while True:
        content, is_whole = _read_text(path, most)
        is_json = suffix in _JSON or _starts_with_record(content) or re.match(r'\s*\[\s*\{\s*"', content)
        if parse := _csv_rows if suffix in _CSV else _json_rows if is_json else None:
            rows = parse(content, path) if is_whole else _complete_rows(parse(_close_json_array(content), path))
            for row in itertools.islice(rows, done, None):
                done += 1
                yield row
        else:
            yield str(path), content[done:]
            done = len(content)
        if is_whole:
            return
        if most == LARGEST_TEXT:
            raise InputError(f"{path} is larger than the limit of {size(LARGEST_TEXT)}. Give the start of it.")
        most = min(4 * most, LARGEST_TEXT)


def _complete_rows(rows: Rows) -> Rows:
    """The first half of the rows in a file's start. Those near the cut may be incomplete, or may not parse."""
    found: list[tuple[str, Any]] = []
    with contextlib.suppress(InputError):
        found += rows  # which keeps those before an error
    return iter(found[: len(found) // 2])


def _close_json_array(start: str) -> str:
    """The start of a JSON array as a whole one, without its incomplete record. Any other text is unchanged."""
    if not (opening := re.match(r"\s*\[\s*(?=[{[\"])", start)):
        return start
    decoder, comma, end = json.JSONDecoder(), re.compile(r"\s*,?\s*"), opening.end()
    with contextlib.suppress(ValueError, RecursionError):
        while gap := comma.match(start, end):
            end = decoder.raw_decode(start, gap.end())[1]
    return f"{start[:end]}]"


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            if codec := _CODECS.get(path.suffix.lower()):
                import pyarrow

                return io.BufferedReader(pyarrow.CompressedInputStream(file, codec)).read(most)
            return file.read(most)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and the file.") from error


def _read_text(path: Path, most: int) -> tuple[str, bool]:
    """The text of at most `most` bytes, and whether that is the whole file."""
    data = _read_bytes(path, most + 1)
    if data.startswith(b"version https://git-lfs"):
        raise _lfs_pointer(path)
    if _suffix(path.name) not in (*_TABLES, *_PROSE) and b"\0" in data[:8000] and mimetypes.guess_type(path)[0]:
        raise InputError(f"{path} is a binary file, {_UNUSABLE}. Convert it.")
    text, is_whole = decode(data, str(path)), len(data) <= most
    return text if is_whole else text.rstrip("\n"), is_whole  # the cut may have split a Windows line end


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


def _datasets_rows(name: str, subset: str | None, split: str | None) -> Rows:
    """Rows streamed through the `datasets` library."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"'{name}' can only be read through 'datasets'. Check the path, or run: pip install 'lowbit[datasets]'"
        ) from None
    try:
        if subset or datasets.get_dataset_default_config_name(name) is None:
            subset = _choose_option("subset", subset, datasets.get_dataset_config_names(name), name)
        splits = datasets.load_dataset(name, subset, streaming=True)
        chosen = splits[_choose_option("split", split, [*map(str, splits)], name)]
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


def _csv_rows(content: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The first row names the columns, and shows the delimiter. `csv.Sniffer` fails on a file of one column."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = content.split("\n")
    stated = re.fullmatch(r'"?sep=(.)"?', lines[0])  # Excel's hint
    at = next((i for i in range(bool(stated), len(lines)) if lines[i].strip()), 0)
    delimiter = stated[1] if stated else max(f"\x1f{_DELIMITERS}", key=lines[at].count)  # a lone column has none
    is_padded, tabs = f"{delimiter} " in lines[at], lines[at].count("\t") if delimiter == "\t" else 0
    header: list[str] = []
    try:
        while at < len(lines):
            cells, span = _next_csv_row(lines, at, delimiter, is_padded, tabs)
            if not header and any(cell.strip() for cell in cells):
                header = [name.strip() for name in cells]
                _check_csv_header(header, lines[at + span : at + span + _HEADER_CHECK_LINES])
            elif any(cell.strip() for cell in cells) and cells != header:  # joined files repeat it
                if any(cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} names")
                yield f"{path}, line {at + 1}", dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            at += span
    except csv.Error as error:
        raise InputError(
            f"{path}, line {at + 1} is not valid CSV ({error}). "
            "Name the columns in the first row, and put cells that hold separators in quotes."
        ) from None


def _next_csv_row(lines: list[str], at: int, delimiter: str, is_padded: bool, tabs: int) -> tuple[list[str], int]:
    """The cells of the row at line `at`, and the number of lines that it spans.

    Many TSV files do not quote. So a quote is text if it is never closed, or would enclose lines that are whole rows.
    """

    def is_whole(line: str) -> bool:
        return bool(tabs) and line.count("\t") == tabs

    rest = (lines[i] + "\n" for i in range(at, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        cells = next(reader)
        enclosed = [line for line in lines[at + 1 : at + reader.line_num] if line]
        if not enclosed or not is_whole(lines[at]) or not all(is_whole(line.lstrip("\t")) for line in enclosed):
            return cells, reader.line_num
    except csv.Error:
        if not is_whole(lines[at]):
            raise
    return lines[at].split("\t"), 1


def _check_csv_header(header: list[str], below: list[str]) -> None:
    """Refuse repeated names, and a title or a first row of text that would pass for the name of a single column."""
    names = [name for name in header if name]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise csv.Error(f"two columns are named '{repeated[0]}'")
    if len(names) > 1:
        return
    tables = [[row for row in csv.reader(map("{}\n".format, below), delimiter=d) if row] for d in _DELIMITERS]
    named = [row for rows in tables for row in rows[:5] if any(map(_COMMON_COLUMN.fullmatch, row))]
    if _COMMON_COLUMN.fullmatch(names[0]):
        is_name = not any(len(row) > 1 and names[0] not in row for row in named)
    else:
        is_table = any(_has_columns(rows) for rows in tables) and len(header) == 1
        is_name = bool(re.fullmatch(r"[\w-]+( [\w-]+)?", names[0]) and header[-1]) and not named and not is_table
    if not is_name:
        raise csv.Error(f"'{names[0]:.40}' seems to be no column's name")


def _has_columns(rows: list[list[str]]) -> bool:
    """Whether most rows have the same number of cells, and more than one."""
    return any(cells > 1 and times > max(1, 0.6 * len(rows)) for cells, times in Counter(map(len, rows)).items())


def parsed_cell(value: Any) -> Any:
    """The list or mapping that a cell holds as JSON, or as pandas' Python or NumPy repr. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value), list | dict):
                    return parsed
    return value


def _python_literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY_REPR.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), text.strip()))
