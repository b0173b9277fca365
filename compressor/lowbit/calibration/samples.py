"""The samples of a calibration: windows of text, and the documents that go through the model one by one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowbit.calibration.answers import write_answers
from lowbit.calibration.mix import FEWEST_TOKENS, Mix, interleaved, plan_mix
from lowbit.data.records import media_of
from lowbit.data.samples import Encoder
from lowbit.data.text import Text
from lowbit.data.varied import varied_text
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import reads_text, writes_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample, as_samples

ANSWER_TOKENS = 64  # that the source writes for a sample that has no answer


@dataclass(frozen=True)
class SampleSet:
    """Planning one reads the data, and does not run the model."""

    separate: Sequence[Sample]  # pictures, recordings, or the passages of a model that writes no text
    packed: Mix

    @property
    def to_write(self) -> int:
        return self.packed.to_write

    @property
    def shape(self) -> tuple[int, int]:
        """As windows of about the same cost."""
        count, length = self.packed.shape
        return count + math.ceil(sum(_cost(sample, length) for sample in self.separate) / length), length

    @property
    def warnings(self) -> Sequence[str]:
        return self.packed.warnings

    def identity(self) -> list[object]:
        return [self.packed.given.tolist(), self.to_write, *(sample.identity for sample in self.separate)]

    def write(self, lazy: LazyModel, seed: int, progress: Progress) -> Any:
        """The missing answers and all the windows, as JSON, so that the source writes its part only once."""
        return [self.write_answers(lazy, progress), self.packed.windows(lazy, seed, progress).tolist()]

    def write_answers(self, lazy: LazyModel, progress: Progress) -> Any:
        return write_answers(lazy, [x for x in self.separate if x.needs_answer], ANSWER_TOKENS, progress)

    def answered(self, answers: Any) -> list[Sample]:
        remaining = iter(answers)
        return [x.answered(*next(remaining)) if x.needs_answer else x for x in self.separate]

    def samples(self, written: Any) -> list[Sample]:
        """All of them, from what `write` gave. Those at the start are already a mix."""
        separate, windows = self.answered(written[0]), as_samples(torch.tensor(written[1]))
        every = [*separate, *windows]
        return [every[i] for i in interleaved(len(separate), len(windows))]


def plan_samples(lazy: LazyModel, data: Text | None, number: int, length: int, own: float) -> SampleSet:
    """`number` windows' worth. A sample with media counts as a window, and a passage by its tokens."""
    encoder = Encoder(lazy, length)
    if data is None and not writes_text(lazy.model):
        kind = "text" if reads_text(lazy.model) else "images or audio"
        raise InputError(f"{type(lazy.model).__name__} cannot write its own data. Give {kind} with --calibration.")
    own_windows = math.floor(number * own) if writes_text(lazy.model) else 0
    if data is None or not (separate := separate_samples(encoder, data, number - own_windows)):
        return SampleSet((), plan_mix(lazy, data, number, length, own))
    if writes_text(lazy.model) and own:
        return SampleSet(separate, plan_mix(lazy, None, max(number - len(separate), own_windows), length, own))
    lacking = min(number * length, FEWEST_TOKENS) - sum(_cost(sample, length) for sample in separate)
    if lacking > 0 and reads_text(lazy.model):
        separate += _first(encoder.samples(varied_text("documents")), lacking, length)
    alike: dict[object, list[Sample]] = {}  # passages of one length go through the model together
    for sample in separate:
        alike.setdefault(sample if sample.media else sample.length, []).append(sample)
    none = torch.empty(0, length, dtype=torch.long)
    return SampleSet([sample for samples in alike.values() for sample in samples], Mix(none, none, 0))


def separate_samples(encoder: Encoder, data: Text, number: int) -> list[Sample]:
    """`number` windows' worth, or none if the data is text alone that this model takes in windows."""
    if encoder.takes_windows and not any(map(media_of, data.start(number, encoder.length))):
        return []
    if not (samples := _first(encoder.samples(data), number * encoder.length, encoder.length)):
        raise InputError(f"{data.name} has too few passages. Give a hundred or more.")
    return samples


def _cost(sample: Sample, length: int) -> int:
    return length if sample.media else sample.length


def _first(samples: Iterable[Sample], tokens: int, length: int) -> list[Sample]:
    found = []
    for sample in samples:
        found.append(sample)
        if (tokens := tokens - _cost(sample, length)) <= 0:
            break
    return found
