"""Helpers that format names, counts, sizes and errors for messages."""

import difflib
import re
from collections.abc import Iterable


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean ...?' with the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.55)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    """Bytes in decimal units, as the hub shows them."""
    for unit, digits, name in ((1e12, 2, "TB"), (1e9, 2, "GB"), (1e6, 1, "MB"), (1e3, 1, "kB")):
        if number >= unit:
            return f"{number / unit:.{digits}f} {name}"
    return f"{number:.0f} B"


def duration(seconds: float) -> str:
    unit, name = (3600, "hour") if seconds >= 7200 else (60, "minute") if seconds >= 120 else (1, "second")
    return count(round(seconds / unit), name)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def without_tokens(text: str, token: str | None = None) -> str:
    return re.sub(r"hf_[A-Za-z0-9]{8,}|Bearer\s+\S+", "***", text.replace(token, "***") if token else text)


def natural(name: str) -> list[str]:
    """A sort key under which layer 2 comes before layer 10."""
    return [*(part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)), name]


def condensed(names: Iterable[str]) -> list[str]:
    """Names that differ in their first number, joined: `layers.{0-2,7}.mlp`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        if found := re.fullmatch(r"(.*?\.)(\d{1,9})(\..*)", name):
            numbers.setdefault((found[1], found[3]), []).append(int(found[2]))
        else:
            numbers[name, ""] = []
    return [f"{head}{_ranges(sorted(found))}{tail}" for (head, tail), found in numbers.items()]


def _ranges(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    present = set(numbers)
    runs = zip((n for n in numbers if n - 1 not in present), (n for n in numbers if n + 1 not in present), strict=True)
    return "{" + ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs) + "}"


def block_and_projection(name: str) -> tuple[int, str] | None:
    """A layer's block number and its name within the block, with a star for an expert's number. None outside blocks."""
    found = re.fullmatch(r".*?\.(\d{1,6})\.(.*)", name)
    return (int(found[1]), re.sub(r"\.\d+\.", ".*.", found[2])) if found else None


def stack_pattern(name: str) -> str:
    """An expert's name, with a star for its number. Any other name stays as it is."""
    return re.sub(r"(?<=\.experts\.)\d+", "*", name)
