"""Run a command line, and turn each failure into a message and an exit status."""

from collections.abc import Sequence

import typer

from lowbit.cli.commands import app
from lowbit.cli.process import INTERRUPTED, outcome
from lowbit.cli.terminal import print_failure
from lowbit.errors import InputError, LowbitError


def dispatch(arguments: Sequence[str]) -> int:
    as_json = "--json" in arguments
    command = typer.main.get_command(app)
    outcome.reset()
    try:
        try:
            with command.make_context("lowbit", list(arguments) or ["--help"]) as context:
                command.invoke(context)
        finally:
            outcome.has_begun = False  # there is nothing left to clean up
    except typer.Exit as done:
        return done.exit_code
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, KeyboardInterrupt) or outcome.is_interrupted:  # a library may have wrapped it
            print_failure("interrupted", INTERRUPTED, [outcome.interruption()], None, as_json)
            return INTERRUPTED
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
