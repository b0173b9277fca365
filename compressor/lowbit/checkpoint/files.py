"""Read text and JSON files within stated limits, and write them."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowbit.checkpoint.names import WORK_SUFFIX
from lowbit.errors import InputError, ResourceError
from lowbit.reporting.wording import size

LARGEST_JSON = 100_000_000
DEEPEST_NESTING = 32


def read_text(path: Path, largest: int, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if len(data) > largest:
        raise InputError(f"{path} is larger than the limit of {size(largest)}. Check that it is the right file.")
    return decode(data, str(path), errors)


def decode(data: bytes, where: str, errors: str = "strict") -> str:
    """UTF-8, -16 or -32 bytes as text with \\n line ends. A truncated last character is dropped.

    Older encodings are not guessed at, since the same bytes are valid text in most of them.
    """
    try:
        text = codecs.getincrementaldecoder(json.detect_encoding(data))(errors).decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{where}, line {line} has the byte 0x{error.object[error.start]:02X}, which is not UTF-8. The file is "
            "damaged, or in an older encoding. Save it as UTF-8: in Excel as 'CSV UTF-8', or with its encoding's name "
            "in 'iconv -f WINDOWS-1252 -t UTF-8 OLD > NEW'."
        ) from error
    if "\0" in text:
        raise InputError(f"{where} is not text: it holds zero bytes. Save it as UTF-8.")
    return text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, largest: int = LARGEST_JSON) -> dict[str, Any]:
    return parse_json(read_text(path, largest), str(path))


def parse_json(text: str | bytes, where: str, remedy: str = "Correct it, or fetch it again.") -> dict[str, Any]:
    """Parse a JSON object. `where` names it in errors."""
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
    """Write every file under a temporary name before renaming any, so that a full disk changes none."""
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
