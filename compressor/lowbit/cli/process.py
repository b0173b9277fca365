"""Handle signals, and standard streams that fail or are closed."""

import contextlib
import json
import os
import signal
from collections.abc import Iterator
from typing import Any, TextIO

INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # CI runners cancel a job with SIGTERM


def printable(words: str) -> str:
    """The text with its control codes escaped, since it may come from a user's files."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


class Outcome:
    """How far the command got, for the message after an interruption or a failed write."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.published: str | None = None
        self.has_begun = False  # until then, there is nothing to clean up
        self.is_reported = False
        self.is_interrupted = False

    def __str__(self) -> str:
        return printable(self.published or "Nothing was published.")

    def interruption(self) -> str:
        return "Interrupted. " + printable(self.published or "Nothing was published; the same command resumes.")


outcome = Outcome()


class Interruptions:
    """Handles SIGINT and SIGTERM. The first lets a job clean up; a second, or one during imports, exits at once.

    That is safe, since a job survives a kill at any point. Raising inside an import or a clean-up would not be.
    """

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as for a shell's background job
                signal.signal(number, self._handle)

    def ignore(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, *_: object) -> None:
        if outcome.has_begun and not outcome.is_interrupted:
            outcome.is_interrupted = True
            raise KeyboardInterrupt
        self.ignore()
        message = outcome.interruption()
        if outcome.is_reported and outcome.is_interrupted:
            os._exit(INTERRUPTED)
        show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
        _write_unbuffered(2, f"{show_cursor}error: {message}\n")
        if self.as_json and not outcome.is_reported:
            _write_unbuffered(1, failure_json("interrupted", INTERRUPTED, [message]) + "\n")
        os._exit(INTERRUPTED)


def _write_unbuffered(descriptor: int, words: str) -> None:
    """Bypass Python's buffers, since a signal may arrive in the middle of a write to them."""
    with contextlib.suppress(OSError):
        os.write(descriptor, words.encode(errors="backslashreplace"))


def failure_json(kind: str, status: int, problems: list[str], report: Any = None) -> str:
    error = {"kind": kind, "status": status, "message": "\n".join(problems), "problems": problems}
    document = {"ok": False, "error": error} | ({"report": report.model_dump(mode="json")} if report else {})
    return json.dumps(document, indent=2)


class GuardedStream:
    """A standard stream that records a write error and discards later text, so that the job can finish."""

    def __init__(self, stream: TextIO | None) -> None:
        # A closed stream is None. Its replacement fails on every write, and keeps other files off its descriptor.
        self.stream = stream or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, words: str) -> int:
        with self._guarded():
            self.stream.write(words)
        return len(words)

    def flush(self) -> None:
        with self._guarded():
            self.stream.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
