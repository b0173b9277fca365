"""The rows of a CSV or TSV file, and the lists that its cells hold."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowbit.errors import InputError

_DELIMITERS = ",;\t|"
_USUAL_NAME = re.compile(r"\W*(id|text|messages|conversations?|instruction)\W*", re.IGNORECASE)
_LINES_JUDGED = 50
# In NumPy's repr: a string or a closing bracket, and the space that stands for a comma; or what surrounds an array.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[]})])(\s++(?=[{['"]|array\())?|array(?=\()|,\s*+dtype=\w+"""
)


def csv_rows(content: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """The first row names the columns, and shows what separates them."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = content.split("\n")
    stated = re.fullmatch(r'"?sep=(.)"?', lines[0])  # Excel's hint
    at = next((i for i in range(bool(stated), len(lines)) if lines[i].strip()), 0)
    delimiter = stated[1] if stated else max(f"\x1f{_DELIMITERS}", key=lines[at].count)  # a lone column has none
    is_padded, tabs = f"{delimiter} " in lines[at], lines[at].count("\t") if delimiter == "\t" else 0
    header: list[str] = []
    try:
        while at < len(lines):
            cells, span = _next_row(lines, at, delimiter, is_padded, tabs)
            if not header and any(cell.strip() for cell in cells):
                header = [name.strip() for name in cells]
                _check_header(header, lines[at + span : at + span + _LINES_JUDGED])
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


def _next_row(lines: list[str], at: int, delimiter: str, is_padded: bool, tabs: int) -> tuple[list[str], int]:
    """Its cells, and the number of lines that it takes.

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


def _check_header(header: list[str], below: list[str]) -> None:
    """A title above a table, or a first row of text, would pass for the name of a lone column."""
    names = [name for name in header if name]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise csv.Error(f"two columns are named '{repeated[0]}'")
    if len(names) > 1:
        return
    tables = [[row for row in csv.reader(map("{}\n".format, below), delimiter=d) if row] for d in _DELIMITERS]
    named = [row for rows in tables for row in rows[:5] if any(map(_USUAL_NAME.fullmatch, row))]
    if _USUAL_NAME.fullmatch(names[0]):
        is_name = not any(len(row) > 1 and names[0] not in row for row in named)
    else:
        is_table = any(_has_columns(rows) for rows in tables) and len(header) == 1
        is_name = bool(re.fullmatch(r"[\w-]+( [\w-]+)?", names[0]) and header[-1]) and not named and not is_table
    if not is_name:
        raise csv.Error(f"'{names[0]:.40}' seems to be no column's name")


def _has_columns(rows: list[list[str]]) -> bool:
    """Whether most rows have the same number of cells, and more than one."""
    widths = Counter(map(len, rows))
    return any(width > 1 and times > max(1, 0.6 * len(rows)) for width, times in widths.items())


def parsed_cell(value: Any) -> Any:
    """A cell holds a list or mapping as JSON, or as Python or NumPy prints it where pandas wrote it. Others stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value), list | dict):
                    return parsed
    return value


def _python_literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), text.strip()))
