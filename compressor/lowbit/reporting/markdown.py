"""Markdown for model cards and `--summary` files. Text from users' files is escaped."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

HEADING = "### lowbit: "  # each entry of a summary starts with this


def escaped(words: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in words)
    return re.sub(r"[\\`*_\[\]<>|&#!~$@]|:(?=//)|(?<=www)\.", lambda found: f"\\{found[0]}", printable)


def table(rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Labelled rows of one or more lines each. A row with no lines is left out."""
    body = (f"| **{escaped(label)}** | {'<br>'.join(map(escaped, lines))} |" for label, lines in rows if lines)
    return "\n".join(["| | |", "|---|---|", *body])


def fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def is_summary(path: Path) -> bool:
    """Whether `--summary` wrote this file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEADING)) == HEADING.encode()
