"""The `lowbit` command. Only this package knows typer and rich.

This module imports little, so that Ctrl-C is handled before the slow imports begin.
"""

import gc
import os
import sys
from collections.abc import Sequence

from lowbit.cli.process import GuardedStream, Interruptions, outcome
from lowbit.errors import ResourceError

BROKEN_PIPE = 141  # what a shell reports for SIGPIPE, as in `lowbit inspect model | head`


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    from lowbit.cli.commands import dispatch

    return dispatch(arguments)


def main() -> None:
    interruptions = Interruptions(as_json="--json" in sys.argv)
    sys.stdout = stdout = GuardedStream(sys.stdout)
    sys.stderr = GuardedStream(sys.stderr)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.set_threshold(100_000)  # importing torch makes many objects and no garbage
    status = run(sys.argv[1:])
    stdout.flush()
    interruptions.ignore()
    if isinstance(stdout.error, BrokenPipeError):
        status = status or BROKEN_PIPE
        if outcome.published:
            print(f"error: The reader of the result has left. {outcome}", file=sys.stderr)
    elif stdout.error:
        status = status or ResourceError.exit_status
        print(f"error: Cannot write to standard output: {stdout.error.strerror}. {outcome}", file=sys.stderr)
    gc.freeze()  # skips the garbage collection at exit, which is slow with torch loaded
    sys.exit(status)
