"""Write an output that is distilled: the source's predictions, then the recipe's methods, then the training."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit.calibration.blocks import fast_products
from lowbit.calibration.sampling import check_own_code, hidden_size, longest_context, sample_windows
from lowbit.calibration.text import Text
from lowbit.checkpoint import data
from lowbit.checkpoint.journal import Journal
from lowbit.checkpoint.staging import Staging
from lowbit.plan.plan import Plan
from lowbit.recipe.schema import Calibration, Distill
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Distillation
from lowbit.reporting.wording import count
from lowbit.run.executors import Records
from lowbit.run.output import Output, records_from_json, records_to_json
from lowbit.run.steps import store
from lowbit.runtime.language import require_language_model
from lowbit.sources.model import StoredModel
from lowbit.training.distill import CHECKS, STATE, Lesson
from lowbit.training.memory import total_memory
from lowbit.training.ranks import trainer_on
from lowbit.training.student import Student
from lowbit.training.teacher import PREDICTIONS, lazy_teacher, record_predictions

HELD_OUT = 16  # windows, or a quarter of a text that has fewer than four times as many
PASSES = 4  # over the user's text, at most; the source writes whatever more text the steps need
_BYTES_PER_CODE = 20  # the value behind it, its gradient, Adam's two moments, and the best value so far
_TOKENS = "tokens.safetensors"


class DistilledRun:
    """Building it finds what would stop the run, and tokenizes the text. `source` is the model as it came."""

    def __init__(
        self,
        source: StoredModel,
        plan: Plan,
        settings: Distill,
        calibration: Calibration,
        text: Text | None,
        devices: Sequence[torch.device],
    ) -> None:
        self.teacher, self.plan, self.devices = lazy_teacher(source, devices[0]), plan, devices[: settings.batch]
        require_language_model(self.teacher.model, "So it cannot be distilled. Use a recipe such as gptq4 or rtn4-hq.")
        self.teacher.check_blocks()
        self.warnings = check_own_code(self.teacher)
        self.codes = sum(layer.size for layer in plan.layers.values())
        if settings.train == "auto":
            fits = self.codes * _BYTES_PER_CODE <= min(map(total_memory, self.devices)) / 2
            settings = settings.model_copy(update={"train": "all" if fits else "scales"})
        self.settings, self.seed = settings, calibration.seed
        self.length = min(calibration.length, longest_context(self.teacher) or calibration.length)
        self.given = torch.empty(0, self.length, dtype=torch.long)
        wanted, self.held_out = settings.steps * settings.batch, HELD_OUT
        if text:
            found = sample_windows(self.teacher, text, wanted + HELD_OUT, self.length, self.seed, Progress())
            if len(found) >= 4:
                self.held_out = min(HELD_OUT, len(found) // 4)
                self.given = found.roll(self.held_out, 0)  # its end is held out, since calibration takes its start
        passes = PASSES if len(self.given) else 1  # its own text never runs out, and new windows teach more
        self.to_write = max(0, math.ceil(wanted / passes) + self.held_out - len(self.given))
        self.warnings += text.warnings if text else []
        if text and self.to_write:
            self.warnings.append(
                f"{text.name} is too short for {count(settings.steps, 'step')} of distillation, so the source writes "
                f"{self.to_write:,} x {self.length} more tokens. More text is quicker."
            )
        if self.devices[0] == data.CPU:
            self.warnings.append(f"Distilling on this CPU takes about {self._duration()}. A GPU is far quicker.")

    def scratch_bytes(self, output: Output) -> int:
        """The predictions, two saved states, and a second copy of the shards."""
        predictions = 2 * (len(self.given) + self.to_write) * self.length * hidden_size(self.teacher)
        state = 16 * (self.codes if self.settings.train == "all" else self.codes // 16)
        return predictions + 2 * state + output.shard_bytes

    def write(
        self,
        output: Output,
        staging: Staging,
        progress: Progress,
        compress: Callable[[], Records],
        read_back: Callable[[Records], StoredModel],
    ) -> tuple[Records, Distillation, int]:
        """Each layer's record, the outcome, and the number of steps that were reused.

        `compress` writes the shards by the recipe's methods. They are replaced only once their successors are whole.
        """
        journal, reused = staging.journal, self.settings.steps
        drafts = journal.folder / "distilled"
        if journal.get("distilled"):
            _move_files(drafts, staging.folder)
        if not _is_intact(journal.get("distilled"), output, staging.folder):
            journal.discard("distilled.json", "distilled/*")
            tokens = self._tokens(journal, progress)
            record_predictions(self.teacher, tokens, journal, progress)
            if not _is_intact(journal.get("compressed"), output, staging.folder):
                journal.discard(STATE)
                records = compress()
                journal.put("compressed", [output.checksums(staging.folder), records_to_json(records)])
            records = records_from_json(journal.get("compressed")[1])
            lesson = Lesson(
                written=read_back(records),
                original=self.teacher.stored,
                source=output.source,
                treatments=self.plan.treatments,
                settings=self.settings,
                tokens=tokens,
                held_out=self.held_out,
                seed=self.seed,
                journal=journal,
            )
            progress.start("Loading the student")
            with trainer_on(self.devices, lesson) as trainer:
                outcome, reused = trainer.train(progress), trainer.resumed_steps
            if outcome.best_step:
                records |= _write_student(trainer.student, output, staging.folder, drafts, progress)
                outcome = outcome.model_copy(update={"norms": list(trainer.student.norms)})
            checksums = output.checksums(drafts if outcome.best_step else staging.folder)
            journal.put("distilled", [checksums, records_to_json(records), outcome.model_dump()])
            _move_files(drafts, staging.folder)
        _, stored, fields = journal.get("distilled")
        return records_from_json(stored), Distillation(**fields), reused

    def _tokens(self, journal: Journal, progress: Progress) -> Tensor:
        if saved := journal.get_tensors(_TOKENS):
            return saved[0]["tokens"].clone()
        journal.discard(STATE, PREDICTIONS.format("*"))
        parts = [self.given]
        if self.to_write:
            seed = self.seed + 2**31 + 1  # neither a calibration's nor the one that quality is measured with
            room = total_memory(self.teacher.device) // 5
            parts.append(sample_windows(self.teacher, None, self.to_write, self.length, seed, progress, room))
        tokens = torch.cat([part for part in parts if len(part)])
        journal.put_tensors(_TOKENS, {"tokens": tokens})
        return tokens

    def _duration(self) -> str:
        """From the speed of one large product. A forward pass takes 2 operations a weight, and a step 6."""
        trained, checked = self.settings.steps * self.settings.batch, CHECKS * self.held_out
        windows = 6 * trained + 2 * (checked + len(self.given) + 3 * self.to_write)
        operations = windows * self.length * sum(spec.size for spec in self.teacher.specs.values())
        minutes = math.ceil(operations / (0.5 * _operations_per_second()) / 60)
        return count(minutes, "minute") if minutes < 120 else count(round(minutes / 60), "hour")


def _is_intact(entry: Any, output: Output, folder: Path) -> bool:
    """Whether the shards are as they were when a journal's entry, which opens with their checksums, was made."""
    if not entry or entry[0] != output.checksums(folder):
        return False
    output.seal(folder)
    return True


def _move_files(drafts: Path, folder: Path) -> None:
    for draft in drafts.glob("*"):
        draft.replace(folder / draft.name)


def _operations_per_second(side: int = 1024) -> float:
    matrix, times = torch.ones(side, side), []
    with fast_products():
        for _ in range(3):
            start = time.perf_counter()
            matrix @ matrix
            times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def _write_student(student: Student, output: Output, folder: Path, drafts: Path, progress: Progress) -> Records:
    progress.start("Writing the student", len(student.layers), "layers")
    drafts.mkdir(exist_ok=True)
    for file in {shard.name for shard in output.shards}:
        shutil.copyfile(folder / file, drafts / file)
    places, records = output.places(drafts), {}
    for name, weight in student.trained_norms():
        data.write(places[name], weight)
    for name, linear in student.layers.items():
        records[name] = store(linear.layer, linear.trained(), output.source.matrix(name, student.device), places)
        progress.advance(1)
    return records
