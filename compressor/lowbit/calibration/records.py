"""What a data set's row says: plain text, or a chat in the shape of `messages`, ShareGPT or Alpaca."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lowbit.calibration.rows import Rows
from lowbit.errors import InputError
from lowbit.reporting.wording import some

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,]*\s*")
_DEEPEST = 32

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """The arguments of transformers' `apply_chat_template`."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


Document = str | Chat


def documents(rows: Rows, column: str | None) -> Iterator[Document]:
    """Empty rows are skipped. Without `column`, the first row settles which one holds the text."""
    column, is_first = column and column.strip().lower(), True
    for where, row in rows:
        if isinstance(row, Mapping):
            record = _with_plain_keys(row)
            if is_first and column is None and not _has_known_shape(record):
                column = _only_column(record, where)
            is_first = False
            document = _from_record(record, column, where)
        elif isinstance(row, str):
            document = row
        else:
            document = _chat(row, {}, where)
        if document:
            yield document


def _with_plain_keys(record: Record) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items()}


def _has_known_shape(record: Record) -> bool:
    return any(key in record for key in ("text", *_CHAT_COLUMNS)) or _is_alpaca(record)


def _is_alpaca(record: Record) -> bool:
    return "instruction" in record and ("output" in record or "response" in record)


def _text_columns(record: Record) -> list[str]:
    """Those that may hold text. In a CSV file, numbers are strings too."""
    named = {key: value for key, value in record.items() if key and isinstance(value, str | list | None)}
    return [key for key, value in named.items() if not (isinstance(value, str) and _NUMBER.fullmatch(value))]


def _only_column(record: Record, where: str) -> str:
    choices = _text_columns(record)
    if len(choices) != 1:
        raise _no_column(record, where, "has no column named 'text' or 'messages'")
    return choices[0]


def _no_column(record: Record, where: str, fault: str) -> InputError:
    choices = some((f"{name:.60}" for name in _text_columns(record)), 30)
    return InputError(f"{where} {fault}. " + (f"Choose one with --column: {choices}." if choices else "Add the text."))


def _from_record(record: Record, column: str | None, where: str) -> Document:
    if column is not None:
        if column not in record:
            raise _no_column(record, where, f"has no column '{column}'")
        return _from_column(record, column, where)
    if not _has_known_shape(record):
        raise _no_column(record, where, "has neither 'text' nor 'messages'")
    for name in ("text", *_CHAT_COLUMNS):
        if record.get(name):
            return _from_column(record, name, where)
    return _alpaca(record, where) if record.get("instruction") else ""


def _from_column(record: Record, column: str, where: str) -> Document:
    value = record[column]
    if isinstance(value, str) and (column in _CHAT_COLUMNS or (column != "text" and value.startswith("[{"))):
        value = _parsed(value)
    if not value:
        return ""
    if isinstance(value, list) or column in _CHAT_COLUMNS:
        return _chat(value, record, where)
    if not isinstance(value, str):
        raise _no_column(record, where, f"has no text in '{column}'")
    return value


def _parsed(value: Any) -> Any:
    """A table's cell holds a list or mapping as JSON, or as Python where pandas wrote it. Other values stay."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value), list | dict):
                    return parsed
    return value


def _without_nulls(value: Any, where: str, depth: int = 0) -> Any:
    """Parquet and Arrow give each mapping the keys of all the others, as nulls."""
    if depth > _DEEPEST:
        raise InputError(f"{where} nests deeper than the limit of {_DEEPEST} levels. Flatten it.")
    if isinstance(value, dict):
        return {key: _without_nulls(child, where, depth + 1) for key, child in value.items() if child is not None}
    return [_without_nulls(child, where, depth + 1) for child in value] if isinstance(value, list) else value


def _alpaca(record: Record, where: str) -> Chat:
    prompt = (record["instruction"], record.get("input") or record.get("context"))
    answer = record.get("output", record.get("response"))
    history = _parsed(record.get("history"))  # earlier pairs of a prompt and its answer
    pairs = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
    pairs.append(["\n\n".join(str(part) for part in prompt if part), "" if answer is None else str(answer)])
    turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=False)]
    return _chat([{"role": role, "content": content} for role, content in turns], record, where)


def _chat(turns: Any, record: Record, where: str) -> Chat:
    if not isinstance(turns, list) or not turns:
        raise InputError(f"{where} has no list of messages. Write them as JSON, each with 'role' and 'content'.")
    messages = [_message(_without_nulls(_parsed(turn), where), where) for turn in turns]
    if (system := record.get("system")) and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _parsed(record.get("tools"))
    if not tools or not isinstance(tools, list):
        return Chat(messages)
    return Chat(messages, _without_nulls([*map(_parsed, tools)], where))


def _message(turn: Any, where: str) -> dict[str, Any]:
    """Every key is kept, since templates read `tool_calls`, `reasoning_content` and others of their own."""
    message = _with_plain_keys(turn) if isinstance(turn, dict) else {}
    if "role" not in message and message.keys() >= {"from", "value"}:
        speaker, said = str(message.pop("from")).strip().lower(), message.pop("value")
        if speaker == "function_call":
            calls = parsed if isinstance(parsed := _parsed(said), list) else [parsed]
            message |= {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}
        else:
            message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": said}
    role, content = message.get("role"), message.get("content", "")
    if isinstance(content, list):  # parts, of which only the text can be calibrated on
        content = "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    is_misnamed = not content and (message.get("value") or message.get("text"))
    if not isinstance(role, str) or not isinstance(content, str) or is_misnamed:
        raise InputError(f"{where} has a message without 'role' or 'content'. Give each both, or 'from' and 'value'.")
    if isinstance(calls := _parsed(message.pop("tool_calls", None)), list) and calls:
        message["tool_calls"] = [_tool_call(_parsed(call), where) for call in calls]
    return message | {"role": role.strip().lower(), "content": content}


def _tool_call(call: Any, where: str) -> Any:
    """OpenAI's records hold the arguments as JSON text, and templates expect a mapping."""
    match call:
        case {"function": {"arguments": arguments} as function}:
            return call | {"function": function | {"arguments": _without_nulls(_parsed(arguments), where)}}
    return call
