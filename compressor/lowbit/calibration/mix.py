"""Mix the user's data set with the source's own text, since a compressed model forgets what its text lacks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.calibration.sampling import CannotWrite, sample_windows, vocabulary_size, write_varied, writes_quickly
from lowbit.data.text import Text
from lowbit.data.varied import varied_windows
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import has_tokenizer, load_tokenizer, writes_text
from lowbit.runtime.lazy_model import LazyModel

FEWEST_TOKENS = 8192  # GPTQ on a few hundred fits them so closely that it does worse than plain rounding
SLOW_TO_WRITE = (
    "The source would take too long to write its own text on this device, so a varied text that comes with lowbit "
    "stands in for it."
)


@dataclass(frozen=True)
class Mix:
    """Where a job's windows come from. Planning one reads the text, and does not run the model."""

    given: Tensor  # [windows, length] from the user's data set
    bundled: Tensor  # [windows, length] that stand in for the source's own
    to_write: int
    warnings: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.given) + len(self.bundled) + self.to_write, self.given.shape[1]

    def windows(self, lazy: LazyModel, seed: int, progress: Progress) -> Tensor:
        """All the windows. Those at the start are already a mix."""
        own = torch.cat([self.bundled, own_windows(lazy, self.to_write, self.shape[1], seed, progress)])
        return torch.cat([self.given, own])[interleaved(len(self.given), len(own))]


def plan_mix(lazy: LazyModel, text: Text | None, number: int, length: int, own: float) -> Mix:
    """`number` windows, of which the share `own` is the source's, or more where the data set is short."""
    if text is None and not writes_text(lazy.model):
        name = type(lazy.model).__name__
        raise InputError(f"{name} cannot write its own calibration text. Give a file with --calibration.")
    given, warnings = torch.empty(0, length, dtype=torch.long), []
    if text is not None:
        given = sample_windows(lazy, text, number, length, 0, Progress())
    tokens, length = number * length, given.shape[1]  # a text that fills no window gives a shorter one
    wanted = tokens // length
    bundled = stand_in(lazy, length)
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


def stand_in(lazy: LazyModel, length: int) -> Tensor | None:
    """The bundled text, for a source that cannot write its own, or not in good time. Otherwise None."""
    if writes_text(lazy.model) and writes_quickly(lazy):
        return None
    found = _bundled(lazy, length)
    return found if len(found) or not writes_text(lazy.model) else None


def interleaved(*counts: int) -> Tensor:
    """An order for lists of these lengths, laid end to end, that spreads each list evenly."""
    return torch.cat([(torch.arange(count) + 0.5) / count for count in counts]).argsort(stable=True)
