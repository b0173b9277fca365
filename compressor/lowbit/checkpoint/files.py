"""Read text and JSON files within stated limits, and write them."""

import codecs
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowbit.checkpoint.names import WORK_SUFFIX
from lowbit.errors import InputError, ResourceError
from lowbit.reporting.wording import size

LARGEST_JSON = 100_000_000
DEEPEST_NESTING = 32
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_MOJIBAKE = re.compile("[a-z ]Ã[\xa0-\xbf]|â€[™œ]")  # accents and quotes of UTF-8, as Windows-1252 shows them


def read_text(path: Path, largest: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if len(data) > largest:
        raise InputError(f"{path} is larger than the limit of {size(largest)}. Check that it is the right file.")
    return decode(data, str(path))


def decode(data: bytes, where: str) -> str:
    """Lines end in \\n, and a last character that was cut in half is dropped."""
    encoding = "ascii" if data.isascii() else _encoding(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError as error:
        raise InputError(f"{where} is damaged, or is not text ({error}). Save it as UTF-8.") from error
    if encoding == "Windows-1252" and _MOJIBAKE.search(text):
        raise InputError(f"{where} is UTF-8 with stray bytes in it, so it would be garbled. Save it as UTF-8 again.")
    if "\0" in text:
        raise InputError(f"{where} is not text: it holds zero bytes. Save it as UTF-8.")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    import chardet  # it takes 0.2 s to load, which the usual ASCII config and recipe need not wait for

    return chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data))["encoding"] or "utf-8"


def read_json(path: Path, largest: int = LARGEST_JSON) -> dict[str, Any]:
    return parse_json(read_text(path, largest), str(path))


def parse_json(text: str | bytes, where: str, remedy: str = "Correct it, or fetch it again.") -> dict[str, Any]:
    """A JSON object."""
    too_deep = f"{where} nests deeper than the limit of {DEEPEST_NESTING} levels. {remedy}"
    try:
        document = json.loads(text)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(document, dict):
        raise InputError(f"{where} must hold a JSON object, in braces. {remedy}")
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return document
    raise InputError(too_deep)


def json_bytes(document: Any) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def replace_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """All are written before any takes its place, so that a full disk changes none."""
    drafts = {name: folder / f"{name}{WORK_SUFFIX}" for name in contents}
    try:
        for name, draft in drafts.items():
            draft.write_bytes(contents[name])
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        raise ResourceError(f"Cannot write to {folder}: {error.strerror}. Check its disk and permissions.") from error
    finally:
        for draft in filter(Path.exists, drafts.values()):
            draft.unlink()
