"""The Markdown file that `--summary` appends to, which may lie in a source or an output folder."""

from pathlib import Path

HEADING = "### lowbit: "


def is_summary(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEADING)) == HEADING.encode()
