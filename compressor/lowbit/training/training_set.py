"""The samples of a distillation: which are held out, and how often each of the others is trained on."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowbit.calibration.mix import SLOW_TO_WRITE, Mix, fallback_windows, own_windows, separate_samples
from lowbit.calibration.sampling import sample_windows
from lowbit.data.samples import Encoder
from lowbit.data.text import Text
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import writes_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample, as_samples

HELD_OUT = 16  # windows, but at most a quarter of the user's text
PASSES = 4  # over the user's text or the bundled one, at most; the source writes whatever more the steps need
MOST_WRITTEN = 4096  # windows; more steps go over them again


@dataclass(frozen=True)
class TrainingSet:
    mix: Mix
    given_held_out: int
    own_held_out: int
    uses: Tensor  # an index into `samples` for each place in the batches

    @property
    def held_out(self) -> int:
        return self.given_held_out + self.own_held_out

    def write(self, teacher: LazyModel, seed: int, progress: Progress) -> tuple[Any, Tensor]:
        """What the source adds: the missing answers, as JSON, and windows of its own."""
        answers = self.mix.answers(teacher, progress)
        return answers, own_windows(teacher, self.mix.to_write, self.mix.shape[1], seed, progress)

    def samples(self, answers: Any, windows: Tensor) -> list[Sample]:
        """Those that are held out, and then the user's, the bundled and the written ones."""
        given, written = self.mix.answered(answers) + as_samples(self.mix.given), as_samples(windows)
        first, own = self.given_held_out, self.own_held_out
        return [*given[:first], *written[:own], *given[first:], *as_samples(self.mix.bundled), *written[own:]]


def plan_training_set(
    teacher: LazyModel, text: Text | None, places: int, length: int, own: float, own_passes: int = 1
) -> TrainingSet:
    """Fill `places`, the steps times the batch. The source has the share `own` of them, or more beside a short text.

    Each window that it writes takes `own_passes` places.
    """
    windows = bundled = torch.empty(0, length, dtype=torch.long)
    writes = writes_text(teacher.model)
    own_places, warnings, separate = math.floor(places * own) if writes else 0, [], []
    if text is not None:
        separate = separate_samples(Encoder(teacher, length), text, places - own_places + HELD_OUT)
    if text is not None and not separate:
        found = sample_windows(teacher, text, places + HELD_OUT, length, 0, Progress())
        windows = found if len(found) >= 4 else windows
    if (given := len(separate) + len(windows)) < 4 and not writes:
        raise InputError(f"{type(teacher.model).__name__} needs 4 files or more to be distilled. Give --calibration.")
    if given and own_places and (varied := fallback_windows(teacher, length)) is not None:
        bundled, own_places = varied[:own_places], min(own_places, PASSES * len(varied))
        warnings.append(SLOW_TO_WRITE)

    given_held_out = min(HELD_OUT, given // 4)
    given_places = min(places - own_places, PASSES * (given - given_held_out)) if writes else places
    bundled_places = own_places if len(bundled) else 0
    written_places = places - given_places - bundled_places
    if text is not None and given_places < places - own_places:
        warnings.append(
            f"{text.name} fills only {given_places / places:.0%} of the distillation's steps, and the source writes "
            "the rest. More text gives a better model."
        )
    own_held_out = HELD_OUT * written_places // places
    given_held_out = min(given_held_out, HELD_OUT - own_held_out)
    trained = min(given - given_held_out, given_places)
    written = min(math.ceil(written_places / own_passes), MOST_WRITTEN)
    order = [*range(given - given_held_out, given), *range(trained)]  # calibration takes the start of the data

    first, uses = given_held_out + own_held_out, []
    for available, count in ((trained, given_places), (len(bundled), bundled_places), (written, written_places)):
        uses.append(first + torch.arange(count) % max(available, 1))
        first += available
    windows, separate = (windows, [separate[i] for i in order]) if separate else (windows[order], [])
    mix = Mix(windows, bundled, written + own_held_out, tuple(warnings), separate)
    return TrainingSet(mix, given_held_out, own_held_out, torch.cat(uses))
