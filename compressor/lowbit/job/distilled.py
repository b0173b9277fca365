"""Write an output that is distilled: the source's predictions, then the recipe's methods, then the training."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lowbit.calibration.sampling import check_own_code, hidden_size
from lowbit.checkpoint import data
from lowbit.checkpoint.journal import Journal
from lowbit.checkpoint.staging import Staging
from lowbit.data.text import Text
from lowbit.errors import InputError
from lowbit.job.output import Output, Records, records_from_json, records_to_json
from lowbit.job.steps import store
from lowbit.models.stored import StoredModel
from lowbit.plan import Plan
from lowbit.recipe.schema import Calibration, Distill
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Distillation
from lowbit.runtime.language import longest_context
from lowbit.runtime.lazy_model import in_fastest_dtype
from lowbit.runtime.readouts import Kind, readout_of
from lowbit.runtime.samples import Sample
from lowbit.training.distill import PREDICTIONS, STATE, DistillTask, record_predictions
from lowbit.training.ranks import trainer_on
from lowbit.training.student import Student
from lowbit.training.training_set import PASSES, plan_training_set
from lowbit.workers import free_memory

_BYTES_PER_CODE = 20  # the value behind it, its gradient, Adam's two moments, and the best value so far
_CODES_SHARE = 0.6  # of the free memory
# Past this, writing text is the longest stage. Trellis codes have few scales to train, so they use that text again.
MANY_CODES = 4e9
_TOKENS = "tokens.safetensors"


class DistilledRun:
    """The constructor checks the model and reads the data. `source` is the model as it came."""

    def __init__(
        self,
        source: StoredModel,
        plan: Plan,
        settings: Distill,
        calibration: Calibration,
        text: Text | None,
        devices: Sequence[torch.device],
    ) -> None:
        self.teacher, self.plan, self.devices = in_fastest_dtype(source, devices[0]), plan, devices[: settings.batch]
        if (readout := readout_of(self.teacher)) is None or readout.kind != Kind.LANGUAGE_MODEL:
            raise InputError("This model does not predict text, so it cannot be distilled. Use gptq4 or rtn4-hq.")
        self.teacher.check_blocks()
        self.warnings = check_own_code(self.teacher)
        self.codes = sum(layer.size for layer in plan.layers.values())
        fits = self.codes * _BYTES_PER_CODE <= min(map(free_memory, self.devices)) * _CODES_SHARE
        self.trains = settings.train if settings.train != "auto" else "all" if fits else "scales"
        self.settings, self.seed = settings, calibration.seed
        self.length = min(calibration.length, longest_context(self.teacher.model) or calibration.length)
        is_trellis = all(grid and grid.rotated for grid in (layer.scheme.weights for layer in plan.layers.values()))
        places, passes = settings.steps * settings.batch, PASSES if is_trellis and self.codes > MANY_CODES else 1
        self.training_set = plan_training_set(self.teacher, text, places, self.length, calibration.own, passes)
        self.warnings += self.training_set.mix.warnings

    def scratch_bytes(self, output: Output) -> int:
        """The predictions, two saved states, and a second copy of the shards."""
        predictions = 2 * math.prod(self.training_set.mix.shape) * hidden_size(self.teacher)
        state = 16 * (self.codes if self.trains == "all" else self.codes // 16)
        return predictions + 2 * state + output.shard_bytes

    def finished(self, output: Output, staging: Staging) -> tuple[Records, Distillation] | None:
        """Each layer's record and the outcome, if the trained weights are in place."""
        if entry := staging.journal.get("distilled"):
            _move_files(staging.journal.folder / "distilled", staging.folder)
        return (records_from_json(entry[1]), Distillation(**entry[2])) if _is_intact(entry, output, staging) else None

    def predict(self, staging: Staging, progress: Progress) -> None:
        staging.journal.discard("distilled.json", "distilled/*")
        record_predictions(self.teacher, self._samples(staging.journal, progress), staging.journal, progress)

    def starting_point(self, output: Output, staging: Staging) -> Records | None:
        """The records of the compressed shards that an earlier run began to train from, if those are intact."""
        if _is_intact(entry := staging.journal.get("compressed"), output, staging):
            return records_from_json(entry[1])
        staging.journal.discard(STATE)
        return None

    def start_from(self, records: Records, output: Output, staging: Staging) -> None:
        staging.journal.put("compressed", [output.checksums(staging.folder), records_to_json(records)])

    def train(
        self, written: StoredModel, output: Output, staging: Staging, progress: Progress
    ) -> tuple[Records, Distillation, int]:
        """Each layer's record, the outcome, and the number of steps that were reused.

        The compressed shards are replaced only once their successors are whole.
        """
        journal, drafts = staging.journal, staging.journal.folder / "distilled"
        records = records_from_json(journal.get("compressed")[1])
        if journal.get_tensors(STATE):  # the free memory may have changed since
            self.trains = journal.get("trains") or self.trains
        journal.put("trains", self.trains)
        task = DistillTask(
            written=written,
            original=self.teacher.stored,
            source=output.source,
            methods=self.plan.methods,
            settings=self.settings.model_copy(update={"train": self.trains}),
            samples=self._samples(journal, progress),
            held_out=self.training_set.held_out,
            uses=self.training_set.uses,
            seed=self.seed,
            journal=journal,
        )
        progress.start("Loading the student")
        with trainer_on(self.devices, task) as trainer:
            outcome = trainer.train(progress)
        if outcome.best_step:
            records |= _write_student(trainer.student, output, staging.folder, drafts, progress)
            outcome = outcome.model_copy(update={"norms": list(trainer.student.norms)})
        checksums = output.checksums(drafts if outcome.best_step else staging.folder)
        journal.put("distilled", [checksums, records_to_json(records), outcome.model_dump()])
        _move_files(drafts, staging.folder)
        return records, outcome, trainer.resumed_steps

    def _samples(self, journal: Journal, progress: Progress) -> list[Sample]:
        if saved := journal.get_tensors(_TOKENS):
            return self.training_set.samples(saved[1], saved[0]["tokens"].clone())
        journal.discard(STATE, PREDICTIONS.format("*"))
        seed = self.seed + 2**31 + 1  # neither a calibration's nor the one that quality is measured with
        answers, windows = self.training_set.write(self.teacher, seed, progress)
        journal.put_tensors(_TOKENS, {"tokens": windows}, answers)
        return self.training_set.samples(answers, windows)


def _is_intact(entry: Any, output: Output, staging: Staging) -> bool:
    """Whether the shards are as they were when a journal's entry, which opens with their checksums, was made."""
    if not entry or entry[0] != output.checksums(staging.folder):
        return False
    output.seal(staging.folder)
    return True


def _move_files(drafts: Path, folder: Path) -> None:
    for draft in drafts.glob("*"):
        draft.replace(folder / draft.name)


def _write_student(student: Student, output: Output, folder: Path, drafts: Path, progress: Progress) -> Records:
    progress.start("Writing the student", len(student.layers), "layers")
    drafts.mkdir(exist_ok=True)
    for file in {shard.name for shard in output.shards}:
        shutil.copyfile(folder / file, drafts / file)
    places, records = output.places(drafts), {}
    for name, weight in student.trained_norms():
        data.write(places[name], weight)
    for name, linear in student.layers.items():
        weights = linear.trained()
        records[name] = store(linear.layer, weights, weights.error(output.source.matrix(name, student.device)), places)
        progress.advance(1)
    return records
