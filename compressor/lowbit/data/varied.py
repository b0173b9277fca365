"""The varied text that comes with lowbit: documents and chats of many kinds, and prompts for a model to answer."""

import contextlib
import functools
import itertools
from importlib import resources
from typing import Any

import torch
import yaml
from torch import Tensor

from lowbit.data.records import Chat
from lowbit.data.text import Text, start_tokens, windows
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly

_OPENING_TOKENS, _OPENING_SPAN = 16, 128
_MOST_WINDOWS = 4096


@functools.cache
def _bundle() -> Any:
    return yaml.safe_load(resources.files(__package__).joinpath("varied.yaml").read_bytes())


def varied_text(part: str) -> Text:
    """The plain `documents`, or the `prompts`."""
    return Text("the bundled text", (entry for entry in _bundle()[part] if isinstance(entry, str)))


def varied_windows(tokenizer: Any, length: int, vocabulary: int) -> Tensor:
    """All of the text, as token ids [windows, length]. There are none if the tokenizer cannot read it."""
    for has_chats in (True, False):  # a chat template may refuse plain turns
        entries = (entry for entry in _bundle()["documents"] if has_chats or isinstance(entry, str))
        text = Text("the bundled text", (entry if isinstance(entry, str) else _chat(entry) for entry in entries))
        with contextlib.suppress(InputError):
            if (found := windows(text, tokenizer, _MOST_WINDOWS, length, vocabulary)).shape[1] == length:
                return found
    return torch.empty(0, length, dtype=torch.long)


def _chat(turns: list[str]) -> Chat:
    roles = itertools.cycle(("user", "assistant"))
    return Chat([{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)])


def document_openings(tokenizer: Any) -> list[list[int]]:
    """Short runs of tokens from the start of each document, so that a long one gives no more than the others."""
    documents = list(varied_text("documents"))
    with quietly():
        start, rows = start_tokens(tokenizer), tokenizer(documents, add_special_tokens=False).input_ids
    runs = (row[at : at + _OPENING_TOKENS] for row in rows for at in range(0, _OPENING_SPAN, _OPENING_TOKENS))
    return [start + run for run in runs if run]


def chat_openings(tokenizer: Any) -> list[list[int]]:
    """Each prompt in the model's chat template, up to where its answer begins. There are none without a template."""
    try:
        with quietly():
            chats = [_chat([prompt]).messages for prompt in _bundle()["prompts"]]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    except Exception:  # there is no template, or it raises an error of its own
        return []
    rows: list[list[int]] = tokenizer(texts, add_special_tokens=False).input_ids
    return rows
