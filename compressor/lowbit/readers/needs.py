"""What a job may ask of a program that `--for` names: the widths and tables that it takes, and its use of memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lowbit.errors import InputError
from lowbit.readers import Contents, sglang, vllm
from lowbit.reporting.reports import CacheSize, Reader

USABLE_SHARE = 0.9  # of the memory. vLLM takes no more, and every program has a driver's context and code to hold
_BATCH_TOKENS, _USUAL_BATCH = {"vllm": 8192, "sglang": 8192}, 512  # of a prompt, that go through the model at once
_CELLS = 256  # llama.cpp rounds a cache up to a multiple of these many tokens
_TABLE_WIDTHS = {"embeddings": (4, 8), "head": (4, 5, 6, 7, 8)}


def on_request(contents: Contents) -> list[Reader]:
    """The verdict of a program that no test runs. It is given only to a user who names that program."""
    return [sglang.verdict(contents)] if contents.program == "sglang" else []


def taken_widths(program: str | None, widths: Sequence[int]) -> tuple[int, ...]:
    return tuple(bits for bits in widths if program != "sglang" or bits in sglang.WIDTHS)


def packed_tables(program: str | None, config: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    """The widths that it takes of the tables that a recipe leaves dense unless it has their section."""
    sections = vllm.packed_sections(config) if program == "vllm" else ["head"] if program == "transformers" else []
    return {section: _TABLE_WIDTHS[section] for section in sections}


def cache_bytes(program: str, cache: CacheSize, context: int) -> int:
    """One sequence's cache. A sliding window holds a batch too. If every layer slides, llama.cpp has no window."""
    span = min(context, cache.window + _batch(program)) if cache.bytes_per_token else context
    whole, windowed = (math.ceil(tokens / _CELLS) * _CELLS for tokens in (context, span))
    return cache.bytes_per_token * whole + cache.window_bytes_per_token * windowed + cache.state_bytes


def working_bytes(program: str, vocabulary: int, widest: int, context: int) -> int:
    """A batch's logits, activations and attention masks. `widest` is the longest side of a block's matrices."""
    if program == "transformers":
        raise InputError("transformers unpacks the weights in memory, so --fit means nothing there. Use --size.")
    return 4 * (_USUAL_BATCH * (vocabulary + 2 * context) + _batch(program) * 4 * widest)


def _batch(program: str) -> int:
    return _BATCH_TOKENS.get(program, _USUAL_BATCH)
