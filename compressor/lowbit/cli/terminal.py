"""Standard output gets the result, and standard error gets progress, warnings and errors."""

import contextlib
import json
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars
from rich.text import Text

from lowbit.cli.process import failure_json, outcome, printable
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import size

MOST_PROBLEMS = 20
SECONDS_BETWEEN_LINES = 10
_UNWRAPPED = 10_000


def text(words: str, style: str = "") -> Text:
    """Plain text for rich, in which markup is not parsed."""
    return Text(printable(words), style)


def _console(stream: Any) -> Console:
    """Lines are wrapped only on a terminal, so that logs can be searched."""
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(file=stream, width=None if stream.isatty() else _UNWRAPPED, highlight=False)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)
    outcome.is_reported = True


def print_result(result: RenderableType) -> None:
    console = _console(sys.stdout)
    with console.capture() as captured:
        console.print(result, crop=False)
    sys.stdout.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def print_failure(kind: str, status: int, problems: list[str], report: Any, as_json: bool) -> None:
    console = _console(sys.stderr)
    for problem in problems[:MOST_PROBLEMS]:
        console.print(Text.assemble(("error: ", "bold red"), text(problem)), soft_wrap=True)
    if len(problems) > MOST_PROBLEMS:
        console.print(f"... and {len(problems) - MOST_PROBLEMS} more; --json lists them all.")
    if as_json:
        print(failure_json(kind, status, problems, report), flush=True)
    outcome.is_reported = True


def print_warning(message: str) -> None:
    _LineProgress(_console(sys.stderr)).warn(message)


class _LineProgress(Progress):
    """Progress for logs: a plain line at the start of each stage, and then every `SECONDS_BETWEEN_LINES`."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.stage, self.done, self.total = "", 0, 0
        self.unit = "bytes"
        self.warned: set[str] = set()
        self.began = self.shown = time.monotonic()

    def start(self, stage: str, total: int | None = None, unit: str = "bytes") -> None:
        outcome.has_begun = True
        self.stage, self.done, self.total = stage, 0, total or 0
        self.unit, self.began = unit, time.monotonic()
        self.show(first=True)

    def advance(self, done: int) -> None:
        self.done += done
        self.show(first=False)

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            self.console.print(Text.assemble(("warning: ", "bold yellow"), text(message)), soft_wrap=True)

    def sample(self, purpose: str, words: str) -> None:
        if self.console.file.isatty():  # the user's data stays out of logs
            self.console.print(Text.assemble(f"The {purpose} data begins: ", text(words, "dim")), soft_wrap=True)

    def published(self, words: str) -> None:
        outcome.published = words

    def stream(self, words: str) -> None:
        """Generated text, for standard output. It keeps its lines and tabs, and no other control codes."""
        shown = "".join(c if c in "\n\t" or unicodedata.category(c) != "Cc" else ascii(c)[1:-1] for c in words)
        _console(sys.stdout).file.write(shown)
        sys.stdout.flush()

    def show(self, first: bool) -> None:
        if first or time.monotonic() - self.shown >= SECONDS_BETWEEN_LINES:
            self.shown = time.monotonic()
            self.console.print(text(f"{self.stage}: {self.status()}".removesuffix(": ")))

    def amount(self, number: int) -> str:
        return size(number) if self.unit == "bytes" else f"{number:,} {self.unit}"

    def status(self) -> str:
        if not self.total or not self.done:
            return self.amount(self.total) if self.total else ""
        left = round((time.monotonic() - self.began) * max(self.total - self.done, 0) / self.done)
        return f"{self.amount(self.done)} of {self.amount(self.total)}, {left // 60}:{left % 60:02} left"


class _BarProgress(_LineProgress):
    """Progress for terminals: one live bar, which is erased at the end."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        stage, status = (TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("stage", "status"))
        self.bars = Bars(stage, BarColumn(24), status, console=console, transient=True, redirect_stdout=False)
        self.task: TaskID | None = None

    def stream(self, words: str) -> None:
        if self.bars.live.is_started:
            self.bars.stop()
        super().stream(words)

    def show(self, first: bool) -> None:
        if first and self.task is not None:
            self.bars.remove_task(self.task)
        if first or self.task is None:
            self.task = self.bars.add_task("", total=self.total or None, stage=printable(self.stage), status="")
        self.bars.update(self.task, completed=self.done, status=self.status())


@contextlib.contextmanager
def progress_display() -> Iterator[_LineProgress]:
    console = _console(sys.stderr)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield _LineProgress(console)
        return
    bar = _BarProgress(console)
    with bar.bars:
        bar.stage = "Starting"
        bar.show(first=True)
        yield bar
