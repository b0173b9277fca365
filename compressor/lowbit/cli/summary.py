"""`--summary`: the file is checked before the work, and written after it, so that it may lie in the output."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowbit.cli.process import outcome
from lowbit.cli.render import Page, problem_row
from lowbit.cli.terminal import print_warning, text
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.reporting.summary import is_summary


class Summary:
    def __init__(self, path: str | None, output: str | None, inputs: Sequence[str]) -> None:
        self.path = Path(path) if path else None
        self.output = _real(output) if output else None
        if self.path and (fault := self._fault(self.path)):
            raise InputError(f"Cannot write the summary {path}: {fault}. Check the path.")
        if self.path and _is_input(self.path, inputs):
            raise InputError(f"The summary would be appended to {path}, which this command uses. Choose another file.")

    def _fault(self, path: Path) -> str | None:
        if self.output and _real(path).parent == self.output:
            is_free = path.suffix.lower() in (".md", ".markdown", ".txt") and path.name.lower() != "readme.md"
            return None if is_free else "in the output, it needs a name of its own that ends in .md"
        if os.path.isdir(path) or not os.path.isdir(path.parent):  # noqa: PTH112 - Path's raises on a long name
            return "it names no file in a folder that exists"
        return None if os.access(path if os.path.lexists(path) else path.parent, os.W_OK) else "it may not be written"

    def add_result(self, page: Page, report: Any) -> None:
        warnings = [text(warning) for warning in report.warnings]
        if failure := self._append(Page(page.headline, [*page.rows, ("Warning", warnings)])):
            raise ResourceError(f"{failure} {outcome}", report=report)

    def add_failure(self, error: LowbitError) -> None:
        if failure := self._append(
            Page(text(f"Failed with status {error.exit_status}"), [problem_row(error.problems)])
        ):
            print_warning(failure)

    def _append(self, page: Page) -> str | None:
        """What went wrong, if anything did."""
        if self.path is None:
            return None
        if self.output and _real(self.path).parent == self.output and not self.output.is_dir():
            print_warning(f"The summary {self.path} was not written, since there is no output folder.")
            return None
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(page.markdown())
        except OSError as error:
            return f"Cannot write the summary {self.path}: {error.strerror}."
        return None


def _is_input(path: Path, inputs: Sequence[str]) -> bool:
    """Whether a file is named by an argument, or is one of a model's or data set's own."""
    real = _real(path)
    if not real.is_file() or not real.stat().st_size or is_summary(real):
        return False
    places = {real, *real.parents, _real(path.parent)}  # the last, for a link such as those of the hub's cache
    return not places.isdisjoint(map(_real, filter(None, inputs)))


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises on an unknown user
