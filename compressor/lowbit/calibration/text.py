"""A user's text file as windows of tokens."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.files import parse_json, read_text
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.reporting.wording import count, first_line

LARGEST_TEXT = 500_000_000
FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 8  # a first guess at how much text to tokenize
_SHAPE = "Give each record a 'text' string, or 'messages' with 'role' and 'content'."

Document = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Text:
    path: Path
    documents: list[Document]


def read_documents(path: Path) -> Text:
    """Plain text is one document. JSON Lines, or a JSON array, has one in each record."""
    content = read_text(path, LARGEST_TEXT)
    if not content.strip():
        raise InputError(f"{path} is empty. Give a file with a few thousand words or more.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _starts_with_record(content):
        return Text(path, [_document(record, where) for where, record in _records(content, path)])
    return Text(path, [content])


def windows(text: Text, tokenizer: Any, number: int, length: int, vocabulary: int) -> Tensor:
    """The first `number` windows, or as many as there are. Less than one gives a single shorter one."""
    start = start_tokens(tokenizer)
    body = length - len(start)
    tokens: list[int] = []
    with quietly():
        for document in text.documents:
            if len(tokens) >= number * body:
                break
            if tokens and tokenizer.eos_token_id not in (None, *tokens[-2:]):
                tokens.append(tokenizer.eos_token_id)
            tokens += _first_tokens(_as_text(document, tokenizer, text.path), tokenizer, number * body - len(tokens))
    if len(tokens) < min(FEWEST_TOKENS, body):
        raise InputError(f"{text.path} has only {count(len(tokens), 'token')}. Give a few thousand words or more.")
    if max(tokens) >= vocabulary:
        raise InputError(f"The tokenizer gives the id {max(tokens)}, past the model's vocabulary. Use its own one.")
    body = min(body, len(tokens))
    return torch.tensor([start + tokens[i * body : (i + 1) * body] for i in range(min(number, len(tokens) // body))])


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text. Some models work badly without it."""
    first = tokenizer("a").input_ids[0]
    return [first] if first in (tokenizer.bos_token_id, tokenizer.cls_token_id) else []


def _first_tokens(text: str, tokenizer: Any, wanted: int) -> list[int]:
    characters = (wanted + 64) * _CHARACTERS_PER_TOKEN
    while True:
        tokens: list[int] = tokenizer(text[:characters], add_special_tokens=False).input_ids
        if characters >= len(text) or len(tokens) >= wanted + 64:  # the cut changes only the last few
            return tokens[:wanted]
        characters *= 2


def _as_text(document: Document, tokenizer: Any, path: Path) -> str:
    if isinstance(document, str):
        text = document
    elif not tokenizer.chat_template:
        text = "\n\n".join(f"{message['role']}: {message['content']}" for message in document)
    else:
        try:
            text = tokenizer.apply_chat_template(document, tokenize=False)
        except Exception as error:  # templates raise what they like
            raise InputError(f"The chat template refuses {path} ({first_line(error)}). Mend its messages.") from error
    if start_tokens(tokenizer):  # each window gets its own
        text = text.removeprefix(tokenizer.bos_token or "")
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _starts_with_record(content: str) -> bool:
    try:
        return isinstance(json.loads(content.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _records(content: str, path: Path) -> Iterator[tuple[str, Any]]:
    if content.lstrip().startswith("["):
        records = parse_json(f'{{"records": {content}}}', str(path), _SHAPE)["records"]
        yield from ((f"{path}, record {i}", record) for i, record in enumerate(records, 1))
        return
    for i, line in enumerate(content.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):  # joined files keep their byte-order marks
            yield f"{path}, line {i}", parse_json(line, f"{path}, line {i}", _SHAPE)


def _document(record: Any, where: str) -> Document:
    match {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": [*messages]} if messages:
            return [_message(message, where) for message in messages]
    raise InputError(f"{where} has neither 'text' nor 'messages'. {_SHAPE}")


def _message(message: Any, where: str) -> dict[str, Any]:
    match {key.lower(): value for key, value in message.items()} if isinstance(message, dict) else None:
        case {"role": str(role), "content": str() | None as content}:
            return {"role": role.lower(), "content": content or ""}
        case {"role": str(role), "content": [*parts]}:
            content = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
            return {"role": role.lower(), "content": content}
    raise InputError(f"{where} has a message without 'role' or 'content'. {_SHAPE}")
