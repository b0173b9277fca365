"""Local paths, which training tools leave in settings and model cards, and which no output may show."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

HIDDEN = "(a local path)"

_ABSOLUTE = r"(?:file://)?(?:~|[A-Za-z]:|\\\\[\w.-]+)[\\/]|(?:file://)?/[\w.@+-]+/"
_PATH_KEY = re.compile(r"(?i).*(paths?|files?|dir|directory|folder|root|checkpoint|tower|model|name|data(set)?s?)")
_VERBATIM_KEY = re.compile(r"id2label|label2id|added_tokens_decoder|.*_(tokens?|template)|.*prompts?")
# In prose, these are a server's routes, placeholders, and the same on every machine.
_IMPERSONAL = r"/(?:v\d|api|path|usr|bin|dev|etc)/|\S*\.cache/huggingface(?![\w/])"
_IN_PROSE = re.compile(rf"(?<![\w:/.<>*~%}})\\-])(?!{_IMPERSONAL})(?:{_ABSOLUTE})[^\s\"'`<>|,;()\[\]]*")
_TRAINERS_LINK = re.compile(r"\[([^\]\n]{1,500})\]\(https://huggingface\.co/\1\)")


def is_local_path(value: str) -> bool:
    """A relative path of two parts looks like a hub id, and counts only if this machine has it."""
    if re.match(rf"{_ABSOLUTE}|/\w|\.\.?[\\/]", value) or re.fullmatch(r"[\w.-]+([\\/][\w.-]+){2,}/?", value):
        return True
    return bool(re.fullmatch(r"[\w.-]{1,100}/[\w.-]{1,100}/?", value)) and Path(value).exists()


def settings_without_paths(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A JSON document without the entries that hold local paths, and their keys. Labels and tokens are no paths."""
    removed: list[str] = []

    def is_path(key: str, value: Any) -> bool:
        if isinstance(value, list):
            return any(is_path(key, item) for item in value)
        if not isinstance(value, str):
            return False
        return is_local_path(value) if _PATH_KEY.fullmatch(key) else bool(re.match(_ABSOLUTE, value))

    def cleaned(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(cleaned, value)]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, child in value.items():
            if _VERBATIM_KEY.fullmatch(key):
                kept[key] = child
            elif is_path(key, child):
                removed.append(key)
            else:
                kept[key] = cleaned(child)
        return kept

    return cleaned(settings), removed


def text_without_paths(text: str, data_files: Iterable[Path] = ()) -> str:
    """A model card's text with local paths, and the names of these files, hidden."""
    text = _TRAINERS_LINK.sub(lambda link: HIDDEN if is_local_path(link[1]) else link[0], text)
    text = _IN_PROSE.sub(HIDDEN, text)
    for name in {path.name for path in data_files if path.suffix and path.name in text}:
        text = re.sub(rf"(?<![\w./-])[\w./-]{{0,500}}?(?<![\w.-]){re.escape(name)}(?!\w)", HIDDEN, text)
    return text
