"""Read `config.json`, with the slips of hand editing mended. transformers would refuse them in our output."""

import re
from pathlib import Path
from typing import Any

from lowbit.checkpoint.textfile import read_json

_WHOLE = re.compile(r"num_.*|.*_(size|layers|heads|dim|rank|experts|embeddings|token_id|tp|window)")
_REAL = re.compile(r".*_(eps|theta|range|dropout|factor)")
_WORDS = ("dtype", "torch_dtype", "hidden_act")


def read_config(path: Path) -> dict[str, Any]:
    return _mended("", read_json(path))  # type: ignore[no-any-return]


def _mended(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mended(name, child) for name, child in value.items()}
    if isinstance(value, str | float):
        word = str(value).strip().lower()
        if _WHOLE.fullmatch(key) and (whole := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", word)):
            return int(whole[1])
        if _REAL.fullmatch(key) and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?(e-?[0-9]{1,2})?", word):
            return int(word) if word.isdigit() else float(word)
        if key.startswith(("tie_", "use_")) and word in ("true", "false"):
            return word == "true"
        if key in _WORDS:
            return word
    return value
