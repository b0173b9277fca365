"""Match module names against patterns from a recipe or a config, in bounded time."""

import fnmatch
import math
import re
import time
from collections.abc import Callable

import regex

from lowbit.errors import InputError

MOST_PATTERNS = 1000  # of a recipe; plain names are not counted
MOST_CONFIG_PATTERNS = 10_000
MOST_SECONDS = 2  # for one expression, over all the names
_MOST_REPEATS = 100_000  # `regex` unrolls counted repeats as it compiles


def is_plain_name(pattern: str) -> bool:
    return not re.search(r"(?i)^re:|[*?\[]", pattern)


def matcher(pattern: str) -> Callable[[str], object]:
    """A glob covers the whole name. `re:` matches from the name's start, as in compressed-tensors."""
    if is_plain_name(pattern):
        return pattern.__eq__
    if pattern[:3].lower() == "re:":
        return Expression(pattern[3:]).match
    return re.compile(fnmatch.translate(pattern)).match


def check_config_patterns(number: int) -> None:
    if number > MOST_CONFIG_PATTERNS:
        raise InputError(f"config.json has more patterns than the limit of {MOST_CONFIG_PATTERNS:,}. Use wider ones.")


class Expression:
    """A regular expression with a time limit, which `re` lacks, against catastrophic backtracking."""

    def __init__(self, source: str) -> None:
        try:
            re.compile(source)  # loaders use Python's syntax, of which `regex` reads a superset
            if math.prod(max(1, int(n)) for n in re.findall(r"\{(\d{1,10})", source)) > _MOST_REPEATS:
                raise OverflowError(f"it repeats past the limit of {_MOST_REPEATS:,} times")
            self.compiled = regex.compile(source)
        except (regex.error, RecursionError, OverflowError) as error:
            raise re.error(str(error), source) from error
        self.seconds_left = float(MOST_SECONDS)

    def match(self, name: str) -> bool:
        began = time.thread_time()
        try:
            found = self.compiled.match(name, timeout=max(self.seconds_left, 0))
        except TimeoutError:
            raise InputError(
                f"The expression '{self.compiled.pattern:.100}' takes longer to match than the limit of "
                f"{MOST_SECONDS} s. Remove its nested repeats, such as (.*)*."
            ) from None
        if (spent := time.thread_time() - began) > 1e-4:  # quick matches are free, however large the model
            self.seconds_left -= spent
        return bool(found)
