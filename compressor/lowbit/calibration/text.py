"""A user's data set as windows of tokens."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit.calibration.records import Chat, Document, documents
from lowbit.calibration.rows import hub_id_of, read_rows
from lowbit.checkpoint.locate import PathLike, model_name
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.reporting.wording import count, first_line

FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 8  # a first guess at how much text to tokenize
_PROBE = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Text:
    """A data set's documents. Each is read when it is first needed, and kept for later passes."""

    def __init__(self, name: str, found: Iterator[Document]) -> None:
        self.name = name  # without a folder, so that it can be published
        (self._documents,) = itertools.tee(found, 1)

    def __iter__(self) -> Iterator[Document]:
        return copy.copy(self._documents)


def read_documents(
    location: PathLike, subset: str | None = None, split: str | None = None, column: str | None = None
) -> Text:
    """Open a file, a folder or a hub data set. What is wrong with its start is raised now."""
    name = ", ".join(filter(None, [hub_id_of(location) or model_name(location), subset, split, column]))
    text = Text(name, documents(read_rows(location, subset, split), column))
    if not any(isinstance(document, Chat) or document.strip() for document in text):
        raise InputError(f"{location} is empty. Give a few thousand words or more.")
    return text


def windows(text: Text, tokenizer: Any, number: int, length: int, vocabulary: int) -> Tensor:
    """The first `number` windows, or as many as there are. Less than one gives a single shorter one."""
    start = start_tokens(tokenizer)
    body = length - len(start)
    tokens: list[int] = []
    with quietly():
        for document in text:
            if tokens and tokenizer.eos_token_id not in (None, *tokens[-2:]):
                tokens.append(tokenizer.eos_token_id)
            words = _as_text(document, tokenizer, text.name)
            if start:  # each window gets its own
                words = words.removeprefix(tokenizer.bos_token or "")
            tokens += _first_tokens(words, tokenizer, number * body - len(tokens))
            if len(tokens) >= number * body:
                break
    if len(tokens) < min(FEWEST_TOKENS, body):
        raise InputError(f"{text.name} has only {count(len(tokens), 'token')}. Give a few thousand words or more.")
    if max(tokens) >= vocabulary:
        raise InputError(f"The tokenizer gives the id {max(tokens)}, past the model's vocabulary. Use its own one.")
    body = min(body, len(tokens))
    return torch.tensor([start + tokens[i * body : (i + 1) * body] for i in range(min(number, len(tokens) // body))])


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer, or else its chat template, puts before a text. Some models work badly without it."""
    first = tokenizer("a").input_ids[0]
    if first in (tokenizer.bos_token_id, tokenizer.cls_token_id):
        return [first]
    return [tokenizer.bos_token_id] if _template_opens_with_bos(tokenizer) else []


def _template_opens_with_bos(tokenizer: Any) -> bool:
    """A token that also opens every other turn, as ChatML's does, marks turns and not the start of a text."""
    if not (tokenizer.bos_token and tokenizer.chat_template):
        return False
    try:
        chat: str = tokenizer.apply_chat_template(_PROBE, tokenize=False)
    except Exception:  # a template for other messages than these, which plain text does not need
        return False
    return chat.lstrip().startswith(tokenizer.bos_token) and chat.count(tokenizer.bos_token) < len(_PROBE)


def _first_tokens(text: str, tokenizer: Any, wanted: int) -> list[int]:
    characters = (wanted + 64) * _CHARACTERS_PER_TOKEN
    while True:
        tokens: list[int] = tokenizer(text[:characters], add_special_tokens=False).input_ids
        if characters >= len(text) or len(tokens) >= wanted + 64:  # the cut changes only the last few
            return tokens[:wanted]
        characters *= 2


def _as_text(document: Document, tokenizer: Any, name: str) -> str:
    if isinstance(document, str):
        text = document
    elif not tokenizer.chat_template:
        text = "\n\n".join(f"{message['role']}: {message['content']}" for message in document.messages)
    else:
        try:
            text = tokenizer.apply_chat_template(document.messages, tools=document.tools, tokenize=False)
        except Exception as error:  # templates raise what they like
            raise InputError(f"The chat template refuses {name} ({first_line(error)}). Mend its messages.") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # as text and CSV files are read
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
