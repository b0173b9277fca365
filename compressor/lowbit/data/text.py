"""Tokenize a data set's documents, through the chat template for chats, into fixed-length sequences (windows)."""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.names import PathLike, model_name
from lowbit.data.records import ROWS_JUDGED, Chat, Document, documents, media_of
from lowbit.data.rows import hub_id_of, media_beside_tables, read_rows
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.reporting.wording import count, first_line, some

FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 8  # a first guess at how much text to tokenize
_STRIPE = 2000  # characters
_OPTIONAL_ROLES = ("system", "developer", "tool")  # a chat template may drop these, as it does in serving
_PROBE = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Text:
    """A data set's documents. Each is read when it is first needed, and kept for later passes."""

    def __init__(self, name: str, found: Iterator[Document]) -> None:
        self.name = name  # for messages; it is private, and no output holds it
        (self._documents,) = itertools.tee(found, 1)

    def __iter__(self) -> Iterator[Document]:
        return copy.copy(self._documents)

    def start(self, number: int, length: int) -> list[Document]:
        """The first documents, up to about `number` windows of `length` tokens. One with media counts as a window."""
        found, filled = [], 0.0
        for document in self:
            found.append(document)
            words = document if isinstance(document, str) else str(document.messages)
            filled += 1 if media_of(document) else len(words) / _CHARACTERS_PER_TOKEN / length
            if filled >= number:
                break
        return found

    def divided(self, is_held_out: bool) -> "Text":
        """Every fourth document, or the other three. A long one is cut into stripes, which are divided likewise."""

        def found() -> Iterator[Document]:
            for index, document in enumerate(self):
                if isinstance(document, Chat) or len(document) <= _STRIPE:
                    if (index % 4 == 3) == is_held_out:
                        yield document
                    continue
                for part in (document[start : start + 4 * _STRIPE] for start in range(0, len(document), 4 * _STRIPE)):
                    yield part[3 * len(part) // 4 :] if is_held_out else part[: 3 * len(part) // 4]

        return Text(f"The held-out quarter of {self.name}" if is_held_out else self.name, found())


def read_documents(
    location: PathLike,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    *,
    prefix: str = "",
) -> Text:
    """Open a file, a folder or a hub data set. Errors in its first document are raised now, and others on reading.

    `prefix` goes before the options that error messages name: `eval-` gives --eval-column.
    """
    name = ", ".join(filter(None, [hub_id_of(location) or model_name(location), subset, split, column]))

    def found() -> Iterator[Document]:
        try:
            for rows, folder in read_rows(location, subset, split):
                yield from documents(rows, column, folder)
        except InputError as error:
            raise InputError(*(re.sub("--(?=subset|split|column)", f"--{prefix}", p) for p in error.problems)) from None

    text = Text(name, found())
    if not any(isinstance(document, Chat) or document.strip() for document in text):
        raise InputError(f"{location} is empty. Give a few thousand words or more.")
    if not column and (files := media_beside_tables(location)) and not any(map(media_of, text.start(ROWS_JUDGED, 512))):
        raise InputError(
            f"{location} holds {some(files)} beside tables that name no such file. Give one of the tables, or a folder "
            "without them."
        )
    return text


def windows(text: Text, tokenizer: Any, number: int, length: int, vocabulary: int) -> Tensor:
    """Token ids [at most `number`, `length`]. Text that fills no window gives a single shorter one."""
    start = start_tokens(tokenizer)
    body = length - len(start)
    tokens: list[int] = []
    with quietly():
        for document in text:
            if tokens and tokenizer.eos_token_id not in (None, *tokens[-2:]):
                tokens.append(tokenizer.eos_token_id)
            if media := media_of(document):
                raise InputError(f"{media[0].where} has {media[0].kind}, after rows of text alone. Shuffle the rows.")
            words = as_text(document, tokenizer, text.name)
            if start:  # each window gets a BOS token below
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
    """The BOS or CLS token that the tokenizer, or else its chat template, puts first. Some models depend on it."""
    first: list[int] = tokenizer("a").input_ids[:1]
    if first in ([tokenizer.bos_token_id], [tokenizer.cls_token_id]):
        return first
    return [tokenizer.bos_token_id] if _template_opens_with_bos(tokenizer) else []


def _template_opens_with_bos(tokenizer: Any) -> bool:
    """Whether a chat starts with the BOS token. One that opens every turn, as ChatML's does, does not count."""
    if not (tokenizer.bos_token and tokenizer.chat_template):
        return False
    try:
        chat: str = tokenizer.apply_chat_template(_PROBE, tokenize=False)
    except Exception:  # the template refuses these messages, which is no obstacle to plain text
        return False
    return chat.lstrip().startswith(tokenizer.bos_token) and chat.count(tokenizer.bos_token) < len(_PROBE)


def _first_tokens(text: str, tokenizer: Any, wanted: int) -> list[int]:
    characters = (wanted + 64) * _CHARACTERS_PER_TOKEN
    while True:
        tokens: list[int] = tokenizer(text[:characters], add_special_tokens=False).input_ids
        if characters >= len(text) or len(tokens) >= wanted + 64:  # cutting the text changes only its last tokens
            return tokens[:wanted]
        characters *= 2


def as_text(document: Document, tokenizer: Any, name: str, opens_answer: bool = False) -> str:
    """A document as the model reads it. `opens_answer` is the chat template's `add_generation_prompt`."""
    if isinstance(document, str):
        text = document
    elif not tokenizer.chat_template:
        text = "\n\n".join(f"{message['role']}: {message['content']}" for message in document.messages)
        text += "\n\nassistant:" * opens_answer
    else:
        text = _apply_template(document, tokenizer, name, opens_answer)
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # as text and CSV files are read
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _apply_template(chat: Chat, tokenizer: Any, name: str, opens_answer: bool) -> str:
    """Apply the chat template. Some read a turn's content only as a string, and others only as a list of parts.

    Templates also trim and escape it. So a trial with a marker in each turn shows which form keeps the text.
    """

    def render(contents: list[str], as_parts: bool) -> str:
        forms = [[{"type": "text", "text": content}] if as_parts else content for content in contents]
        messages = [message | {"content": form} for message, form in zip(chat.messages, forms, strict=True)]
        options = {"tools": chat.tools, "tokenize": False, "add_generation_prompt": opens_answer}
        return str(tokenizer.apply_chat_template(messages, **options))

    contents = [message["content"] for message in chat.messages]
    markers = [content and f"turn{i}marker" for i, content in enumerate(contents)]
    losses, refusals = {}, []
    for as_parts in (False, True):
        try:
            trial, text = render(markers, as_parts), render(contents, as_parts)
        except Exception as error:  # a template can raise any exception
            refusals.append(first_line(error))
            continue
        lost = [message for message, marker in zip(chat.messages, markers, strict=True) if marker not in trial]
        if not lost:
            return text
        losses[text] = lost
    if not losses:
        raise InputError(f"The chat template refuses {name} ({refusals[0]}). Mend its messages.")
    text, lost = min(losses.items(), key=lambda item: len(item[1]))
    needed = [turn for turn in lost if turn["role"] not in _OPTIONAL_ROLES and "tool_calls" not in turn]
    if needed or len(lost) == sum(map(bool, contents)):
        raise InputError(
            f"The chat template leaves out the text of '{(needed or lost)[0]['role']:.40}' turns in {name}. "
            "Give turns roles that it knows, such as user and assistant, or give plain text."
        )
    return text
