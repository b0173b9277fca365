"""Turn documents into samples one by one, through the model's own tokenizer and processor.

That is how chats are scored, and how images, audio and the passages of a model that writes no text are always used.
"""

import difflib
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lowbit.data.media import Media
from lowbit.data.records import MEDIA_TAG, Chat, Document, media_of
from lowbit.data.text import Text, as_text, start_tokens
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.reporting.wording import first_line
from lowbit.runtime.language import load_processor, load_tokenizer, reads_media, reads_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.readouts import Kind, readout_of
from lowbit.runtime.samples import MASK, Sample

CANDIDATES = 8  # passages that a reranker orders for each query
_QUERY_WORDS = 8  # from the start of a passage, where the data has no queries
_CHARACTERS_PER_TOKEN = 4
_NO_TOKENS = torch.empty(1, 0, dtype=torch.long)


class Encoder:
    """Makes one model's samples. `length` is the most tokens in a passage, or in the scored part of a chat."""

    def __init__(self, lazy: LazyModel, length: int) -> None:
        self.model, self.checkpoint, readout = lazy.model, lazy.stored.checkpoint, readout_of(lazy)
        self.kind, self.config = readout and readout.kind, lazy.model.config.get_text_config()
        stated = getattr(self.config, "max_position_embeddings", None) or 0
        self.length, self.longest = length, stated if stated > 0 else 2**31

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self.checkpoint)

    @property
    def takes_windows(self) -> bool:
        """Whether plain text is joined and cut into windows for this model."""
        return self.kind in (Kind.LANGUAGE_MODEL, None) and reads_text(self.model)

    def samples(self, text: Text) -> Iterator[Sample]:
        """The samples of every document, in order, made lazily."""
        if not reads_text(self.model):
            return (self._of_file(media) for document in text for media in self._media(document, text.name))
        if self.kind == Kind.RERANKER:
            return self._pairs(text)
        return (sample for document in text for sample in self._of_document(document, text.name))

    def prompt(self, chat: Chat, name: str) -> Sample:
        """A chat that the model is to answer."""
        return self._of_chat(chat, name) if reads_text(self.model) else self._of_file(self._media(chat, name)[0])

    def _of_document(self, document: Document, name: str) -> Iterator[Sample]:
        if isinstance(document, Chat) and (document.media or self.takes_windows):
            yield self._of_chat(document, name)
        elif self.takes_windows:
            start = start_tokens(self.tokenizer)
            for piece in self._pieces(as_text(document, self.tokenizer, name)):
                if len(ids := [*start, *self.ids(piece)][: self.length]) > 1:
                    yield Sample(self._checked(torch.tensor([ids])), torch.arange(len(ids))[None] > 0)
        else:
            yield from (self._of_passage(passage) for passage in self._passages(document))

    def _of_chat(self, chat: Chat, name: str) -> Sample:
        """The assistant's turns are scored. A chat without any ends where one would begin."""
        render = partial(self._rendered, name=name)
        turns = [i for i, message in enumerate(chat.messages) if i and message["role"] == "assistant"]
        empty = [i for i in turns if not (chat.messages[i]["content"].strip() or "tool_calls" in chat.messages[i])]
        turns = [i for i in turns if i not in empty]
        chat = _first_turns(chat, turns[-1] + 1 if turns else min(empty, default=len(chat.messages)))
        ids = self.ids(render(chat, not turns))
        scored = torch.zeros(len(ids), dtype=torch.bool)
        for turn in turns:  # a template may rewrite an earlier turn, which then is no answer as the model gives it
            before, after = render(_first_turns(chat, turn), True), render(_first_turns(chat, turn + 1), False)
            start, end = (_common_prefix_length(ids, self.ids(part)) for part in (before, after.rstrip()))
            scored[max(start, 1) : end] = True
        if turns and not scored.any():
            raise InputError(f"The chat template gives no tokens for the assistant's turns in {name}. Give plain text.")
        if chat.media:
            sample = self._processed(partial(_process_chat, self.processor, chat, not turns), chat.media)
            sample = replace(sample, scored=_aligned(scored, ids, sample.tokens[0].tolist()))
        else:
            start_token = [] if self.tokenizer.chat_template else start_tokens(self.tokenizer)
            scored = torch.cat([scored.new_zeros(len(start_token)), scored])
            sample = Sample(self._checked(torch.tensor([start_token + ids])), scored[None])
        return self._shortened(sample, name) if self.takes_windows else replace(sample, scored=None)

    def _shortened(self, sample: Sample, name: str) -> Sample:
        """The sample, cut `length` tokens after its first scored one. A prompt that is too long loses its start."""
        assert sample.scored is not None
        places = sample.scored[0].nonzero().flatten().tolist() or [sample.length]
        start = max(0, places[0] + min(self.length, self.longest // 2) - self.longest)
        if sample.media and places[0] >= self.longest:
            raise InputError(f"A chat in {name} is past the model's {self.longest} positions. Use fewer images in it.")
        start = 0 if sample.media else start
        return sample.part(start, min(places[-1] + 1, places[0] + self.length, start + self.longest))

    def _rendered(self, chat: Chat, opens_answer: bool, name: str) -> str:
        if not chat.media:
            return as_text(chat, self.tokenizer, name, opens_answer)
        self._media(chat, name)
        messages = _in_parts(chat, [None] * len(chat.media))
        options = {"tools": chat.tools, "add_generation_prompt": opens_answer}
        return str(_call_processor(partial(self.processor.apply_chat_template, messages, **options), chat.media))

    def _media(self, document: Document, name: str) -> Sequence[Media]:
        """A document's images and audio, which must all be of kinds that the model reads."""
        model = type(self.model).__name__
        if not (media := media_of(document)):
            raise InputError(f"{model} reads no text, and {name} has some. Give it files of images or audio alone.")
        if unread := [one for one in media if not reads_media(self.model, one.kind)]:
            remedy = "Give other files."
            if reads_text(self.model):
                remedy = "Give text alone, or choose it with --column or --eval-column."
            raise InputError(f"{unread[0].where} has {unread[0].kind}, and {model} reads none. {remedy}")
        return media

    def _of_file(self, media: Media) -> Sample:
        """An image or a recording, for a model that reads no text. One that transcribes writes the tokens later."""
        sample = self._processed(partial(_process_file, self.processor, media), [media])
        return replace(sample, scored=_NO_TOKENS.bool()) if self.kind == Kind.LANGUAGE_MODEL else sample

    def _processed(self, process: Callable[[], Mapping[str, Any]], media: Sequence[Media]) -> Sample:
        inputs = _call_processor(process, media)
        tokens = inputs.get("input_ids", _NO_TOKENS)
        per_token = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.shape[:2] == tokens.shape}
        digest = hashlib.sha256(b"".join(one.read() for one in media)).hexdigest()
        others = partial(_tensors_except, process, {*per_token})
        return Sample(tokens, None, _without_ids(per_token), others, digest)

    def _pairs(self, text: Text) -> Iterator[Sample]:
        """Runs of `CANDIDATES` samples, each of which pairs one query with its own passage and its neighbours."""
        found = (pair for document in text for pair in self._queries(document, text.name))
        while len(group := [*itertools.islice(found, CANDIDATES)]) == CANDIDATES:
            for query, _ in group[:: CANDIDATES // 2]:
                yield from (self._of_passage(query, passage) for _, passage in group)

    def _queries(self, document: Document, name: str) -> Iterator[tuple[str, str]]:
        if media := media_of(document):
            raise InputError(f"{media[0].where} has {media[0].kind}, and lowbit scores a reranker on text. Remove it.")
        if isinstance(document, Chat) and len(document.messages) > 1:
            yield document.messages[-2]["content"], document.messages[-1]["content"]
        else:
            yield from ((" ".join(passage.split()[:_QUERY_WORDS]), passage) for passage in self._passages(document))

    def _passages(self, document: Document) -> Iterator[str]:
        """A short text whole, the lines of a long one, or the turns of a chat."""
        for text in [document] if isinstance(document, str) else [turn["content"] for turn in document.messages]:
            is_short = len(text) <= self.length * _CHARACTERS_PER_TOKEN
            lines: Iterable[str] = [text] if is_short else text.splitlines()
            yield from (piece.strip() for line in lines for piece in self._pieces(line) if piece.strip())

    def _pieces(self, text: str) -> Iterator[str]:
        step = self.length * _CHARACTERS_PER_TOKEN
        return (text[start : start + step] for start in range(0, len(text), step))

    def _of_passage(self, *texts: str) -> Sample:
        most = min(self.length, self.longest, self.tokenizer.model_max_length)
        with quietly():
            plain = (text.encode(errors="replace").decode() for text in texts)
            inputs = self.tokenizer(*plain, truncation=True, max_length=most, return_tensors="pt")
        return Sample(self._checked(inputs["input_ids"]), per_token=_without_ids(inputs))

    def ids(self, text: str) -> list[int]:
        with quietly():
            return list(self.tokenizer(text, add_special_tokens=False).input_ids)

    def _checked(self, ids: Tensor) -> Tensor:
        if ids.numel() and ids.max() >= self.config.vocab_size:
            raise InputError(f"The tokenizer gives the id {ids.max()}, past the model's vocabulary. Use its own one.")
        return ids


def _common_prefix_length(ids: list[int], others: list[int]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, ids, others)))


def _first_turns(chat: Chat, count: int) -> Chat:
    """The chat up to turn `count`. It keeps all its media, since the tags use them in order."""
    return replace(chat, messages=chat.messages[:count])


def _in_parts(chat: Chat, decoded: Iterable[Any]) -> list[dict[str, Any]]:
    """The messages as a processor takes them: each content is a list of parts, with media in place of their tags."""
    remaining, messages = iter(decoded), []
    for message in chat.messages:
        parts = []
        for i, piece in enumerate(MEDIA_TAG.split(message["content"].encode(errors="replace").decode())):
            if i % 2:
                parts.append({"type": piece, piece: next(remaining)})
            elif text := piece.removeprefix("\n") if i else piece:
                parts.append({"type": "text", "text": text})
        messages.append(message | {"content": parts or [{"type": "text", "text": ""}]})
    return messages


def _process_chat(processor: Any, chat: Chat, opens_answer: bool) -> Any:
    messages = _in_parts(chat, (one.decoded(_sampling_rate(processor)) for one in chat.media))
    options = {"tools": chat.tools, "add_generation_prompt": opens_answer}
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def _process_file(processor: Any, media: Media) -> Any:
    rate = _sampling_rate(processor)
    if media.kind == "image":
        return getattr(processor, "image_processor", processor)(media.decoded(rate), return_tensors="pt")
    extractor = getattr(processor, "feature_extractor", processor)
    return extractor(media.decoded(rate), sampling_rate=rate, return_tensors="pt")


def _sampling_rate(processor: Any) -> int:
    return int(getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", 16_000))


def _call_processor(call: Callable[[], Any], media: Sequence[Media]) -> Any:
    try:
        with quietly():
            return call()
    except InputError:
        raise
    except Exception as error:  # a processor or its template can raise any exception
        raise InputError(f"The model's processor refuses {media[0].where} ({first_line(error)}). Mend it.") from error


def _tensors_except(process: Callable[[], Mapping[str, Any]], names: set[str]) -> dict[str, Tensor]:
    with quietly(), torch.autocast("cpu", enabled=False):  # a model's pass may ask, but spectra need float32
        return {name: x for name, x in process().items() if name not in names and isinstance(x, Tensor)}


def _without_ids(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A sample is not padded, so it needs no mask either."""
    return {name: tensor for name, tensor in inputs.items() if name not in ("input_ids", MASK)}


def _aligned(scored: Tensor, ids: list[int], expanded: list[int]) -> Tensor:
    """The mask of `ids`, for the same tokens with each image's or recording's placeholder expanded to many."""
    aligned = scored.new_zeros(1, len(expanded))
    for old, new, count in difflib.SequenceMatcher(None, ids, expanded, autojunk=False).get_matching_blocks():
        aligned[0, new : new + count] = scored[old : old + count]
    return aligned
