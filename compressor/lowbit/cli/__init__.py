"""The `lowbit` command. Only this package knows typer and rich."""

import gc
import os
import signal
import sys
from collections.abc import Sequence

import typer

from lowbit.cli.commands import app
from lowbit.cli.terminal import print_failure
from lowbit.errors import InputError, LowbitError

INTERRUPTED = 130


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    as_json = "--json" in arguments
    command = typer.main.get_command(app)
    try:
        with command.make_context("lowbit", list(arguments) or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except KeyboardInterrupt:
        message = "Interrupted. Nothing unfinished was published; the same command resumes."
        print_failure("interrupted", INTERRUPTED, [message], None, as_json)
        return INTERRUPTED
    except Exception as error:
        failure = error if isinstance(error, LowbitError) else _usage_error(error)
        print_failure(failure.kind, failure.exit_status, failure.problems, failure.report, as_json)
        return failure.exit_status
    return 0


def _usage_error(error: Exception) -> InputError:
    """A usage error is recognised by its method, since typer's releases define the class in different modules."""
    if not hasattr(error, "format_message"):
        raise error
    context = getattr(error, "ctx", None)
    return InputError(f"{error.format_message()} See '{context.command_path if context else 'lowbit'} --help'.")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # how CI runners cancel a job
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.set_threshold(100_000)  # importing torch makes many objects and no garbage
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `lowbit inspect model | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    gc.freeze()  # skips the garbage collection at exit, which is slow with torch loaded
    sys.exit(status)
