"""The samples of a calibration: the user's data set, mixed with the source's own text.

A compressed model forgets what its samples lack, and no data set has all that the source knows.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowbit.calibration.answers import Answer, write_answers
from lowbit.calibration.sampling import CannotWrite, sample_windows, vocabulary_size, write_varied, writes_quickly
from lowbit.data.records import media_of
from lowbit.data.samples import Encoder
from lowbit.data.text import Text
from lowbit.data.varied import varied_text, varied_windows
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import has_tokenizer, load_tokenizer, reads_text, writes_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample, as_samples

FEWEST_TOKENS = 8192  # GPTQ on a few hundred fits them so closely that it does worse than plain rounding
ANSWER_TOKENS = 64  # that the source writes for a sample that has no answer
SLOW_TO_WRITE = (
    "The source would take too long to write its own text on this device, so a varied text that comes with lowbit "
    "stands in for it."
)


@dataclass(frozen=True)
class Mix:
    """Where a job's samples come from. Planning one reads the data, and does not run the model."""

    given: Tensor  # [windows, length] from the user's data set
    bundled: Tensor  # [windows, length] that stand in for the source's own
    to_write: int
    warnings: tuple[str, ...] = ()
    separate: Sequence[Sample] = ()  # in place of `given`: pictures, recordings, or passages

    @property
    def shape(self) -> tuple[int, int]:
        """[windows, length], with the separate samples as windows of about the same cost."""
        length = self.given.shape[1]
        separate = math.ceil(sum(_cost(sample, length) for sample in self.separate) / length)
        return separate + len(self.given) + len(self.bundled) + self.to_write, length

    def identity(self) -> list[object]:
        return [self.given.tolist(), self.to_write, *(sample.identity for sample in self.separate)]

    def write(self, lazy: LazyModel, seed: int, progress: Progress) -> Any:
        """The missing answers and all the windows, as JSON, so that the source writes its part only once."""
        return [self.answers(lazy, progress), self.windows(lazy, seed, progress).tolist()]

    def samples(self, written: Any) -> list[Sample]:
        """All the samples, from what `write` gave. They are interleaved, so that any prefix has both kinds."""
        separate, windows = self.answered(written[0]), as_samples(torch.tensor(written[1]))
        every = [*separate, *windows]
        return [every[i] for i in interleaved(len(separate), len(windows))]

    def answers(self, lazy: LazyModel, progress: Progress) -> list[Answer]:
        return write_answers(lazy, [x for x in self.separate if x.needs_answer], ANSWER_TOKENS, progress)

    def answered(self, answers: Iterable[Answer]) -> list[Sample]:
        remaining = iter(answers)
        return [x.answered(*next(remaining)) if x.needs_answer else x for x in self.separate]

    def windows(self, lazy: LazyModel, seed: int, progress: Progress) -> Tensor:
        own = torch.cat([self.bundled, own_windows(lazy, self.to_write, self.shape[1], seed, progress)])
        return torch.cat([self.given, own])[interleaved(len(self.given), len(own))]


def plan_mix(lazy: LazyModel, text: Text | None, number: int, length: int, own: float) -> Mix:
    """`number` windows' worth, of which the share `own` is the source's, or more where the data set is short."""
    if text is None and not writes_text(lazy.model):
        kind = "text" if reads_text(lazy.model) else "images or audio"
        raise InputError(f"{type(lazy.model).__name__} cannot write its own data. Give {kind} with --calibration.")
    encoder, own_number = Encoder(lazy, length), math.floor(number * own) if writes_text(lazy.model) else 0
    if text is None or not (separate := separate_samples(encoder, text, number - own_number)):
        return _plan_windows(lazy, text, number, length, own)
    if own_number:
        rest = max(number - len(separate), own_number)
        return replace(_plan_windows(lazy, None, rest, length, own), separate=separate)
    lacking = min(number * length, FEWEST_TOKENS) - sum(_cost(sample, length) for sample in separate)
    if lacking > 0 and reads_text(lazy.model):
        separate += _first(encoder.samples(varied_text("documents")), lacking, length)
    alike: dict[object, list[Sample]] = {}  # passages of one length go through the model together
    for sample in separate:
        alike.setdefault(sample if sample.media else sample.length, []).append(sample)
    none = torch.empty(0, length, dtype=torch.long)
    return Mix(none, none, 0, separate=[sample for samples in alike.values() for sample in samples])


def separate_samples(encoder: Encoder, text: Text, number: int) -> list[Sample]:
    """`number` windows' worth, or none if the data is text alone that this model takes in windows."""
    if encoder.takes_windows and not any(map(media_of, text.start(number, encoder.length))):
        return []
    if not (samples := _first(encoder.samples(text), number * encoder.length, encoder.length)):
        raise InputError(f"{text.name} has too few passages. Give a hundred or more.")
    return samples


def _cost(sample: Sample, length: int) -> int:
    """In tokens. A sample with media counts as a window."""
    return length if sample.media else sample.length


def _first(samples: Iterable[Sample], tokens: int, length: int) -> list[Sample]:
    found = []
    for sample in samples:
        found.append(sample)
        if (tokens := tokens - _cost(sample, length)) <= 0:
            break
    return found


def _plan_windows(lazy: LazyModel, text: Text | None, number: int, length: int, own: float) -> Mix:
    given, warnings = torch.empty(0, length, dtype=torch.long), []
    if text is not None:
        given = sample_windows(lazy, text, number, length, 0, Progress())
    tokens, length = number * length, given.shape[1]  # a text that fills no window gives a shorter one
    wanted = tokens // length
    bundled = fallback_windows(lazy, length)
    share = math.floor(wanted * own)
    kept = wanted - (share if bundled is None else min(share, len(bundled)))
    given = given[:kept]
    missing = (wanted if own or text is None else min(tokens, FEWEST_TOKENS) // length) - len(given)
    if text is not None and len(given) < kept:
        warnings.append(
            f"{text.name} gives {given.numel():,} tokens, and the recipe asks for {kept * length:,} of it. More text "
            "gives a better model."
        )
    if bundled is None:
        return Mix(given, given[:0], max(missing, 0), tuple(warnings))
    if missing > 0 and writes_text(lazy.model):
        warnings.append(SLOW_TO_WRITE)
    return Mix(given, bundled[: max(missing, 0)], 0, tuple(warnings))


def own_windows(lazy: LazyModel, number: int, length: int, seed: int, progress: Progress) -> Tensor:
    """The source's own text, or the bundled one where transformers fails to generate with it."""
    try:
        return write_varied(lazy, number, length, seed, progress)
    except CannotWrite:
        if not len(bundled := _bundled(lazy, length)):
            raise
    progress.warn("transformers fails to generate with this model, so a text that comes with lowbit stands in.")
    return bundled[torch.arange(number) % len(bundled)]


def _bundled(lazy: LazyModel, length: int) -> Tensor:
    if not has_tokenizer(lazy.stored.checkpoint):
        return torch.empty(0, length, dtype=torch.long)
    return varied_windows(load_tokenizer(lazy.stored.checkpoint), length, vocabulary_size(lazy))


def fallback_windows(lazy: LazyModel, length: int) -> Tensor | None:
    """The bundled text, for a source that cannot write its own, or not in good time. Otherwise None."""
    if writes_text(lazy.model) and writes_quickly(lazy):
        return None
    found = _bundled(lazy, length)
    return found if len(found) or not writes_text(lazy.model) else None


def interleaved(*counts: int) -> Tensor:
    """An order for lists of these lengths, laid end to end, that spreads each list evenly."""
    return torch.cat([(torch.arange(count) + 0.5) / count for count in counts]).argsort(stable=True)
