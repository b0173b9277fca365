"""The text of a distillation: which windows are held out, and how often each of the others is trained on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.calibration.mix import SLOW_TO_WRITE, Mix, own_windows, stand_in
from lowbit.calibration.sampling import sample_windows
from lowbit.data.text import Text
from lowbit.reporting.progress import Progress
from lowbit.runtime.lazy_model import LazyModel

HELD_OUT = 16  # windows, but at most a quarter of the user's text
PASSES = 4  # over the user's text or the bundled one, at most; the source writes whatever more the steps need
MOST_WRITTEN = 4096  # windows; more steps go over them again


@dataclass(frozen=True)
class Lessons:
    mix: Mix
    given_held_out: int
    own_held_out: int
    uses: Tensor  # an index into `windows` for each place in the batches

    @property
    def held_out(self) -> int:
        return self.given_held_out + self.own_held_out

    def windows(self, teacher: LazyModel, seed: int, progress: Progress) -> Tensor:
        """Those that are held out, and then the user's, the bundled and the written ones."""
        mix, given, own = self.mix, self.given_held_out, self.own_held_out
        written = own_windows(teacher, mix.to_write, mix.shape[1], seed, progress)
        return torch.cat([mix.given[:given], written[:own], mix.given[given:], mix.bundled, written[own:]])


def plan_lessons(teacher: LazyModel, text: Text | None, places: int, length: int, own: float) -> Lessons:
    """Fill `places`, the steps times the batch. The source has the share `own` of them, or more beside a short text."""
    given = bundled = torch.empty(0, length, dtype=torch.long)
    own_places, warnings = math.floor(places * own), []
    if text is not None and len(found := sample_windows(teacher, text, places + HELD_OUT, length, 0, Progress())) >= 4:
        given = found
        if own_places and (varied := stand_in(teacher, length)) is not None:
            bundled, own_places = varied[:own_places], min(own_places, PASSES * len(varied))
            warnings.append(SLOW_TO_WRITE)

    given_held_out = min(HELD_OUT, len(given) // 4)
    given_places = min(places - own_places, PASSES * (len(given) - given_held_out))
    bundled_places = own_places if len(bundled) else 0
    written_places = places - given_places - bundled_places
    if text is not None and given_places < places - own_places:
        warnings.append(
            f"{text.name} fills only {given_places / places:.0%} of the distillation's steps, and the source writes "
            "the rest. More text gives a better model."
        )
    own_held_out = HELD_OUT * written_places // places
    given_held_out = min(given_held_out, HELD_OUT - own_held_out)
    # The text's end is held out, since calibration takes its start.
    trained, held_out = given.tensor_split([len(given) - given_held_out])
    trained, written = trained[:given_places], min(written_places, MOST_WRITTEN)

    first, uses = given_held_out + own_held_out, []
    for windows, count in ((len(trained), given_places), (len(bundled), bundled_places), (written, written_places)):
        uses.append(first + torch.arange(count) % max(windows, 1))
        first += windows
    mix = Mix(torch.cat([held_out, trained]), bundled, written + own_held_out, tuple(warnings))
    return Lessons(mix, given_held_out, own_held_out, torch.cat(uses))
