"""Turn a data set's rows into documents: find the columns that matter, and read them as text or as a chat."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowbit.data.media import Media, kind_named, media_in, media_of_part
from lowbit.data.rows import Rows, parsed_cell
from lowbit.errors import InputError
from lowbit.reporting.wording import count, some

ROWS_JUDGED = 100  # the rows that are sampled to choose a file's text column
_DEEPEST = 32
_TURN_COLUMNS = ("messages", "conversations", "conversation")  # they hold nothing but chats
_CHAT_COLUMNS = (*_TURN_COLUMNS, "contents")
_ANSWERS = ("output", "response", "answer", "completion")
_SPEAKER_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "parts", "value", "message", "text")
_EMPTY_TURN_KEYS = {"reasoning_content", "reasoning", "thinking", "refusal", "tool_call_id", "name", "weight"}
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_LABEL_NAME = re.compile(r"(.*[._ -])?(id|idx|index|uuid|label|class|category|tag|url|path|file_?name|date|role)s?")
_QUESTIONS = ("question", "query", "prompt", "instruction")  # about a row's image or audio
_CAPTIONS = (*_ANSWERS, "text", "caption", "sentence", "transcription", "transcript")
_PAIRS = (("prompt", "completion"), ("query", "passage"), ("query", "document"), ("query", "positive"))
# Chinese, Japanese, Thai and their neighbours put no spaces between words, so two characters count as one.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\W\d_][^\s{_UNSPACED}]*")
MEDIA_TAG = re.compile("<(image|audio)>")

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """The arguments of transformers' `apply_chat_template`. Each turn's content is text."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    media: tuple[Media, ...] = ()  # one for each `MEDIA_TAG` in the turns, in their order


Document = str | Chat


def media_of(document: Document) -> tuple[Media, ...]:
    return document.media if isinstance(document, Chat) else ()


def asking(media: Sequence[Media], question: str = "") -> Chat:
    """A user's turn with images or audio, and a question about them."""
    question = question or ("Describe this image." if media[0].kind == "image" else "What is in this recording?")
    return Chat([{"role": "user", "content": _tags(media) + question}], media=tuple(media))


def _tags(media: Sequence[Media]) -> str:
    return "".join(f"<{one.kind}>" for one in media)


def documents(rows: Rows, column: str | None, folder: Path | None) -> Iterator[Document]:
    """The documents in one file's rows. Empty rows are skipped. Paths of images and audio start from `folder`."""
    rows, column = ((where, _lowercase_keys(row)) for where, row in rows), column and column.strip().lower()
    first = [*itertools.islice(rows, 1)]
    if not all(_has_known_column(row, column) or (row and isinstance(row, str)) for _, row in first):
        first += itertools.islice(rows, ROWS_JUDGED - 1)
    records = [(where, row) for where, row in first if isinstance(row, dict)]
    if column and first and not records:
        raise InputError(f"{first[0][0]} has no columns. Leave out --column, or give a .csv or .jsonl file.")
    has_media = any(_RowReader(where, folder, column).media(record) for where, record in records)
    chosen = _stated_column(column, records) if column and not has_media else column
    chosen = chosen or (None if has_media else _text_column(records))
    for where, row in itertools.chain(first, rows):
        reader = _RowReader(where, folder, column)
        if isinstance(row, dict):
            yield from filter(None, reader.record(row, chosen))
        elif isinstance(row, Media):
            yield asking([row])
        elif row:
            yield row if isinstance(row, str) else reader.chat(row, {})


def _has_known_column(row: Any, column: str | None) -> bool:
    """Whether a row has text in `column` or in a known layout, so that no more rows need be sampled."""
    return isinstance(row, dict) and bool(row.get(column) if column else _known_layout(row))


def _lowercase_keys(value: Any) -> Any:
    return {str(key).strip().lower(): child for key, child in value.items()} if isinstance(value, Mapping) else value


def _known_layout(record: Record) -> str | None:
    """The key that marks a record as a common layout: `text`, a chat column, Alpaca's `instruction`, TRL's `prompt`."""
    if isinstance(text := record.get("text"), str | list | bytes) and text:
        return "text"
    if name := next((name for name in _CHAT_COLUMNS if _holds_turns(record, name)), None):
        return name
    if record.get("instruction") and any(record.get(name) not in (None, "") for name in _ANSWERS):
        return "instruction"
    return next((first for first, second in _PAIRS if record.get(first) and record.get(second)), None)


def _holds_turns(record: Record, name: str) -> bool:
    """Gemini keeps its turns in `contents`, where other data sets keep plain text."""
    return _is_chat(parsed_cell(record.get(name))) if name == "contents" else bool(parsed_cell(record.get(name)))


def _is_chat(value: Any) -> bool:
    turn = _lowercase_keys(parsed_cell(value[0])) if isinstance(value, list) and value else None
    return isinstance(turn, dict) and any(key in turn for key in _SPEAKER_KEYS)


def _fields(record: Record, where: str, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any, Record]]:
    """Each value, at any depth, with its dotted name and the record that holds it. A chat counts as one value."""
    _check_depth(depth, where)
    for key, cell in record.items():
        name, value = prefix + key, cell if key == "text" else parsed_cell(cell)
        for item in value if isinstance(value, list) and not _is_chat(value) else [value]:
            if isinstance(item := _lowercase_keys(item), dict) and _known_layout(item) not in _QUESTIONS:
                yield from _fields(item, where, f"{name}.", depth + 1)
            elif key:
                yield name, _decoded(item), record


def _decoded(value: Any) -> Any:
    """Some writers of Parquet store text as binary."""
    try:
        return value.decode() if isinstance(value, bytes) and b"\0" not in value else value
    except UnicodeError:
        return value


def _check_depth(depth: int, where: str) -> None:
    if depth > _DEEPEST:
        raise InputError(f"{where} nests deeper than the limit of {_DEEPEST} levels. Flatten it.")


def _stated_column(name: str, records: Sequence[tuple[str, Record]]) -> str:
    names = {found for where, record in records for found, _, _ in _fields(record, where)}
    if records and name not in names and not any(isinstance(record.get(name), str) for _, record in records):
        raise _no_column(records[0][0], f"has no column '{name}' with text in it", [*_columns(records)])
    return name


def _text_column(records: Sequence[tuple[str, Record]]) -> str | None:
    """The only column that holds text, or None if the records have a known layout."""
    known = sum(_known_layout(record) is not None for _, record in records)
    if 2 * known >= len(records):
        return None
    columns = _columns(records)
    choices = [name for name, values in columns.items() if not _is_label(name, values)]
    where = records[0][0]
    if len(choices) == 1 and len(choices[0].split()) > 4:
        raise InputError(f"{where} follows a row that seems to be text. Name the columns in the first row, briefly.")
    if len(choices) == 1 and _mean_words(columns[choices[0]]) >= 3:
        return choices[0]
    if choices:
        raise _no_column(where, "has no column named 'text' or 'messages'", choices)
    if known or not columns:
        return None
    raise _no_column(where, "seems to have only ids, labels and numbers, and no text", [*columns])


def _columns(records: Sequence[tuple[str, Record]]) -> dict[str, list[Any]]:
    """The values of each column that holds words or chats."""
    columns: dict[str, list[Any]] = {}
    for where, record in records:
        for name, value, _ in _fields(record, where):
            if _is_chat(value) or isinstance(value, dict) or (isinstance(value, str) and _WORD.search(value)):
                columns.setdefault(name, []).append(value)
    return columns


def _mean_words(values: Sequence[Any]) -> float:
    return sum(len(_WORD.findall(str(value)[:1000])) for value in values) / len(values)


def _is_label(name: str, values: Sequence[Any]) -> bool:
    """Whether a column holds ids or labels: its values are short, and it has such a name, single words or repeats."""
    if not all(isinstance(value, str) for value in values) or (words := _mean_words(values)) >= 8:
        return False
    is_named_so = bool(_LABEL_NAME.fullmatch(name) or kind_named(name))
    return is_named_so or (len(values) > 1 and (words <= 1 or len(set(values)) <= len(values) / 2))


def _no_column(where: str, fault: str, choices: Sequence[str]) -> InputError:
    listed = some((f"{name:.60}" for name in choices), 30)
    return InputError(f"{where} {fault}. " + (f"Choose one with --column: {listed}." if choices else "Add the text."))


@dataclass(frozen=True)
class _RowReader:
    """Turns one row into documents. `where` is its file and line, for error messages."""

    where: str
    folder: Path | None
    stated_column: str | None  # which is then read alone, with only the media that its turns call for
    parts: list[Media | str] = field(default_factory=list)  # of the chat in hand; a string is the kind of a placeholder

    def media(self, record: Record, in_any_column: bool = False) -> list[Media]:
        names = [name for name in record if in_any_column or self.stated_column in (None, name)]
        cells = {name: parsed_cell(record[name]) if kind_named(name) else record[name] for name in names}
        return [media for name, cell in cells.items() for media in media_in(name, cell, self.folder, self.where)]

    def record(self, record: Record, column: str | None) -> Iterator[Document]:
        layout = None if column else _known_layout(record)
        if layout in (None, "text") and (media := self.media(record)):
            yield self._media_chat(media, {} if self.stated_column else record)
        elif layout in ("prompt", "query"):
            yield self._pair(record)
        elif layout == "instruction" or (not (column or layout) and record.get("instruction")):
            yield self._alpaca(record)
        elif name := column or layout:
            fields = _fields(record, self.where)
            yield from self._column(record, name, [(value, owner) for key, value, owner in fields if key == name])
        elif not record.keys() & {"text", "instruction", "completion", *_CHAT_COLUMNS}:
            raise _no_column(self.where, "has neither 'text' nor 'messages'", [*_columns([(self.where, record)])])

    def _column(self, record: Record, name: str, found: Sequence[tuple[Any, Record]]) -> Iterator[Document]:
        cell = record.get(name)
        if name in _TURN_COLUMNS and parsed_cell(cell):
            yield self.chat(parsed_cell(cell), record)
            return
        if not found and isinstance(cell, str) and parsed_cell(cell):  # a cell of JSON, which is used as text
            yield cell
        for value, owner in found:
            if isinstance(value, dict):
                yield from self.record(value, None)
            elif isinstance(value, list):
                yield self.chat(value, owner)
            elif isinstance(value, str):
                yield value
            elif isinstance(value, bytes):
                raise InputError(f"{self.where} has bytes in '{name}' that are no UTF-8 text. Save it as UTF-8.")

    def _media_chat(self, media: Sequence[Media], record: Record) -> Chat:
        """A row of images or audio, perhaps with a question, and an answer or a caption."""

        def first_of(names: Sequence[str]) -> str:
            cells = (record[name] for name in names if record.get(name) not in (None, "", []))
            return next((str(cell[0] if isinstance(cell, list) else _decoded(cell)) for cell in cells), "")

        question, answer = (MEDIA_TAG.sub("", first_of(names)) for names in (_QUESTIONS, _CAPTIONS))
        chat = asking(media, question)
        return replace(chat, messages=[*chat.messages, {"role": "assistant", "content": answer}]) if answer else chat

    def _pair(self, record: Record) -> Chat:
        """TRL's prompt and completion, each a string or a list of turns; or a query and what it should find."""
        turns: list[Any] = []
        names = next(pair for pair in _PAIRS if all(map(record.get, pair)))
        for name, role in zip(names, ("user", "assistant"), strict=True):
            half = parsed_cell(record[name])
            turns += half if _is_chat(half) else [{"role": role, "content": record[name]}]
        return self.chat(turns, record)

    def _alpaca(self, record: Record) -> Chat:
        prompt = (record["instruction"], record.get("input") or record.get("context"))
        answer = next((record[name] for name in _ANSWERS if record.get(name) not in (None, "")), "")
        history = parsed_cell(record.get("history"))  # earlier pairs of a prompt and its answer
        pairs = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
        pairs.append(["\n\n".join(str(part) for part in prompt if part), str(answer)])
        turns = [turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=False)]
        return self.chat([{"role": role, "content": content} for role, content in turns], record)

    def chat(self, turns: Any, record: Record) -> Chat:
        if not isinstance(turns, list) or not turns:
            raise InputError(
                f"{self.where} has no list of messages. Write them as JSON, each with 'role' and 'content'."
            )
        self.parts.clear()
        messages = [self._message(self._without_nulls(parsed_cell(turn))) for turn in turns]
        if not any(message["content"].strip() or "tool_calls" in message for message in messages):
            raise InputError(f"{self.where} has a chat with no text in any turn. Put it in 'content', or drop the row.")
        system = record.get("system") or record.get("systeminstruction") or record.get("system_instruction")
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._content_text(self._without_nulls(system))})
        tools = parsed_cell(record.get("tools"))
        tools = self._without_nulls([*map(parsed_cell, tools)]) if tools and isinstance(tools, list) else None
        return Chat(messages, tools, self._placed_media(messages, record))

    def _placed_media(self, messages: list[dict[str, Any]], record: Record) -> tuple[Media, ...]:
        """The turns' own media, and the row's: at placeholders or tags, or else at the start of the user's turn."""
        tags = [kind for message in messages for kind in MEDIA_TAG.findall(message["content"])]
        beside = self.media(record, in_any_column=bool(tags))
        if beside and not tags:
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] = _tags(beside) + first["content"]
            return tuple(beside)
        if not (beside or self.parts):
            return ()
        media = []
        for part in self.parts or tags:
            found = part if isinstance(part, Media) else next((one for one in beside if one.kind == part), None)
            if found in beside:
                beside.remove(found)
            media += [found] if found else []
        if [one.kind for one in media] != tags or beside:
            raise InputError(
                f"{self.where} has {count(len(tags), 'place')} for images or audio in its turns, and "
                f"{count(len(media) + len(beside), 'file')}. Give one for each place, in a column such as 'images'."
            )
        return tuple(media)

    def _message(self, turn: Any) -> dict[str, Any]:
        """Other keys are kept, since templates read `tool_calls`, `reasoning_content` and others of their own."""
        given = _lowercase_keys(turn) if isinstance(turn, dict) else {}
        role = next((given[key] for key in _SPEAKER_KEYS if key in given), None)
        content = next((given[key] for key in _CONTENT_KEYS if given.get(key) not in (None, "")), "")
        message = {key: value for key, value in given.items() if key not in (*_SPEAKER_KEYS, *_CONTENT_KEYS)}
        role, calls = role and str(role).strip().lower(), parsed_cell(message.pop("tool_calls", None))
        if role == "function_call":  # in ShareGPT
            calls = parsed if isinstance(parsed := parsed_cell(content), list) else [parsed]
            role, content, calls = "assistant", "", [{"type": "function", "function": call} for call in calls]
        elif not calls and "function_call" in message:  # in OpenAI's older records
            calls = [{"type": "function", "function": message.pop("function_call")}]
        if isinstance(calls, list) and calls:
            message["tool_calls"] = [self._tool_call(parsed_cell(call)) for call in calls]
        others = [value for key, value in message.items() if key not in _EMPTY_TURN_KEYS]
        has_content = given.keys() & _CONTENT_KEYS or ("role" in given and not others)  # null content was dropped
        if not role or not (content or calls or (has_content and not any(" " in str(value) for value in others))):
            raise InputError(
                f"{self.where} has a message without 'role' or 'content'. Give each both, or 'from' and 'value'."
            )
        attached = [{key: message.pop(key)} for key in [*filter(kind_named, message)] if message[key]]  # as Ollama's
        return message | {"role": _ROLES.get(role, role), "content": self._content_text([*attached, content])}

    def _content_text(self, content: Any) -> str:
        """The text of a turn, which may be a list of parts. Each image or recording leaves a tag."""
        if isinstance(content, list):
            return "".join(map(self._content_text, content))
        if isinstance(content, dict) and (parts := media_of_part(content, self.folder, self.where)):
            self.parts.extend(parts)
            return "".join(f"<{part if isinstance(part, str) else part.kind}>" for part in parts)
        if isinstance(content, dict) and (keys := [key for key in _CONTENT_KEYS if key in content]):
            return self._content_text(next((content[key] for key in keys if content[key]), ""))
        if isinstance(content := _decoded(content), dict | bytes):
            raise InputError(f"{self.where} has a part of a turn that is no text, image or audio. Remove that part.")
        return str(content)

    def _tool_call(self, call: Any) -> Any:
        """OpenAI's records hold the arguments as JSON text, and templates expect a mapping."""
        match call:
            case {"function": {"arguments": arguments} as function}:
                return call | {"function": function | {"arguments": self._without_nulls(parsed_cell(arguments))}}
        return call

    def _without_nulls(self, value: Any, depth: int = 0) -> Any:
        """Parquet and Arrow give each mapping the keys of all the others, as nulls."""
        _check_depth(depth, self.where)
        if isinstance(value, dict):
            return {key: self._without_nulls(child, depth + 1) for key, child in value.items() if child is not None}
        return [self._without_nulls(child, depth + 1) for child in value] if isinstance(value, list) else value
