"""The source's own greedy answers: to a chat, about a picture, or as the transcript of a recording."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from lowbit.calibration.sampling import GENERATION_ERRORS, CannotWrite
from lowbit.models.skeleton import quietly
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line
from lowbit.runtime.language import end_tokens, load_tokenizer, longest_context, reads_text, stored_generation
from lowbit.runtime.lazy_model import LazyModel, streamed
from lowbit.runtime.samples import MASK, Sample, batches, joined
from lowbit.workers import free_memory

_TOKENS_AT_ONCE = 4096  # of prompts
_PLACEHOLDERS = ("image_token_id", "audio_token_id")
Answer = tuple[list[int], int]  # the arguments of `Sample.answered`


def write_answers(lazy: LazyModel, prompts: Sequence[Sample], most: int, progress: Progress) -> list[Answer]:
    """An answer to each prompt, of at most `most` tokens. A transcript is never cut short.

    Prompts with media go one at a time, so the model then stays loaded as far as half the free memory allows.
    """
    if not prompts:
        return []
    progress.start("Writing answers", len(prompts), "samples")
    tokenizer, answers = load_tokenizer(lazy.stored.checkpoint), []
    generation = stored_generation(lazy.model, lazy.stored.checkpoint)
    room = free_memory(lazy.device) // 2 if any(prompt.media for prompt in prompts) else None
    with streamed(lazy, host_bytes=room) as model, quietly():
        for rows, batch in batches(prompts, _TOKENS_AT_ONCE, pad=0):
            try:
                if reads_text(model):
                    left = (longest_context(lazy.model) or batch.length + most) - batch.length
                    answers += _continued(lazy, prompts[rows], min(most, left), end_tokens(generation, tokenizer))
                else:
                    model.generation_config = generation
                    answers.append(transcribe(model, batch.given(model, lazy.device), tokenizer))
            except GENERATION_ERRORS as error:
                raise CannotWrite(
                    f"{type(model).__name__} fails to answer in transformers ({first_line(error)}). Give chats that "
                    "have the assistant's turns."
                ) from error
            progress.advance(len(batch.tokens))
    return answers


def _continued(lazy: LazyModel, prompts: Sequence[Sample], most: int, ends: set[int]) -> list[Answer]:
    model, batch = lazy.model, joined(prompts, 0, "left")
    # An answer with such a token would call for one more image or recording when it is read back.
    placeholders = [token for key in _PLACEHOLDERS if isinstance(token := getattr(model.config, key, None), int)]
    model.generation_config = GenerationConfig(
        eos_token_id=sorted(ends) or None, pad_token_id=0, suppress_tokens=placeholders or None
    )
    tokens = batch.tokens.to(lazy.device)
    inputs = {MASK: torch.ones_like(tokens)} | batch.given(model, lazy.device)
    written = model.generate(input_ids=tokens, max_new_tokens=most, **inputs)[:, batch.length :].tolist()
    lengths = (next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in written)
    return [(x.tokens[0].tolist() + row[:n], x.length) for x, row, n in zip(prompts, written, lengths, strict=True)]


def transcribe(model: Any, media: Mapping[str, Tensor], tokenizer: Any, most: int | None = None) -> Answer:
    """The model's own settings choose the language and the task. The special tokens for those are not scored."""
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "max_new_tokens": most}
    with quietly():
        tokens = model.generate(**media, **options).sequences[0].tolist()
    opening = itertools.takewhile(set(tokenizer.all_special_ids).__contains__, tokens[1:-1])
    return tokens, 1 + len([*opening])
