"""A headline and labelled rows, for a terminal or as Markdown."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from lowbit.cli.terminal import MOST_PROBLEMS, text
from lowbit.errors import InputError, LowbitError
from lowbit.reporting import markdown

Row = tuple[str, list[Text]]


class Page:
    def __init__(self, headline: Text, rows: Iterable[Row]) -> None:
        self.headline, self.rows = headline, [row for row in rows if row[1]]

    def __rich__(self) -> Group:
        table = Table.grid(Column(style="cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for label, lines in self.rows:
            table.add_row(label, Text("\n").join(lines))
        return Group(self.headline, table)

    def markdown(self) -> str:
        rows = [(label, [line.plain for line in lines]) for label, lines in self.rows]
        return f"### lowbit: {markdown.escaped(self.headline.plain)}\n\n{markdown.table(rows)}\n\n"


def problem_row(problems: list[str]) -> Row:
    lines = [text(problem, "red") for problem in problems[:MOST_PROBLEMS]]
    if len(problems) > MOST_PROBLEMS:
        lines.append(text(f"... and {len(problems) - MOST_PROBLEMS} more; --json lists them all."))
    return "Problems", lines


@contextlib.contextmanager
def summary_file(path: str | None) -> Iterator[Callable[[Page], object]]:
    """Yields a function that appends a page. A failure meanwhile is appended too."""
    if not path:
        yield lambda page: None
        return
    try:
        file = Path(path).open("a", encoding="utf-8")  # noqa: SIM115 - only opening is the user's fault
    except OSError as error:
        raise InputError(f"Cannot write the summary {path}: {error.strerror}. Check the path.") from error
    with file:
        try:
            yield lambda page: file.write(page.markdown())
        except LowbitError as error:
            file.write(Page(text(f"Failed with status {error.exit_status}"), [problem_row(error.problems)]).markdown())
            raise
