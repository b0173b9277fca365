"""A job: one planned output, what it needs in order to run, and what its stages have found so far.

What runs the model is imported only where it is needed, since it brings in transformers.
"""

import shlex
import time
from typing import TYPE_CHECKING

import torch

from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import Origin
from lowbit.checkpoint.journal import Receipt
from lowbit.checkpoint.manifest import Manifest, manifest_in
from lowbit.checkpoint.staging import check_space
from lowbit.errors import InputError
from lowbit.job.output import Records
from lowbit.job.planning import PlannedOutput, Source
from lowbit.job.settings import Settings
from lowbit.recipe.schema import Budget, Recipe
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompressReport, Distillation, Quality, VerifyReport
from lowbit.verification.gate import gentler_recipe, plan_gate

if TYPE_CHECKING:
    from lowbit.job.budget import Search
    from lowbit.job.calibrated import CalibratedRun
    from lowbit.job.distilled import DistilledRun


class Job:
    """Building a job raises every error that can be foreseen, and writes nothing. `stages.run` carries it out."""

    def __init__(self, origin: Origin, recipe: Recipe, settings: Settings, progress: Progress) -> None:
        target_kl, began = recipe.budget.kl if recipe.budget else None, time.perf_counter()
        self.settings = settings = settings.holding_out() if target_kl else settings
        self.progress = progress
        progress.start("Planning")
        source = Source(origin, recipe, settings)
        data = settings.evaluation.text if settings.evaluation else None
        self.search = _search(recipe.budget, source, progress) if recipe.budget else None
        self._adopt(self.search.plan() if self.search else PlannedOutput(source, source.recipe))
        self.gate = plan_gate(
            self.plan,
            self.source.survey,
            self.source.model,
            target_kl if settings.max_kl is None else settings.max_kl,
            data,
            settings.text if self.uses_text else None,
            settings.device,
            progress,
            is_searching=bool(target_kl),
        )
        self.is_search_for_kl = bool(target_kl)
        self._check_space()
        self.planning_seconds = time.perf_counter() - began

    def revise(self) -> bool:
        """Take the next plan, if the budget wants another tried after this one's quality. Returns whether it does."""
        if planned := self.search.revised(self.quality) if self.search else None:
            self._adopt(planned)
        return planned is not None

    def _adopt(self, planned: PlannedOutput) -> None:
        planned.check_readers()
        self.planned, self.source = planned, planned.source  # a budget may have untied the head
        self.plan, self.output, self.warnings = planned.plan, planned.output, planned.warnings
        self.uses_text = bool(self.plan.calibration or (self.search and self.search.has_measured))
        self.calibrated, self.distilled = self._calibrated_run(), self._distilled_run()
        self.warnings += [warning for run in (self.calibrated, self.distilled) if run for warning in run.warnings]

        # The stages fill these in.
        self.records: Records = {}
        self.has_final_weights = False  # an earlier run left them
        self.resumed: str | None = None
        self.distillation: Distillation | None = None
        self.checksums: dict[str, str] = {}
        self.verification: VerifyReport | None = None
        self.quality: Quality | None = None
        self.is_ruined = False
        self.folder_bytes: int | None = None

    def announce(self) -> None:
        """Show the first sample of each data set, and the warnings."""
        settings = self.settings
        if settings.calibration and not self.uses_text:
            self.warnings.append("--calibration was not used, since this job needs no calibration.")
        used = {"calibration": settings.calibration if self.uses_text else None, "evaluation": settings.evaluation}
        for purpose, data in used.items():
            if data:
                from lowbit.verification.samples import show_first_sample

                show_first_sample(purpose, data.text, self.source.model, self.progress)
        self.warnings = list(dict.fromkeys(self.warnings))
        for warning in self.warnings:
            self.progress.warn(warning)

    def advice(self) -> str:
        """What to change, for a model that the gate refuses."""
        return (self.search and self.search.advice(self.plan)) or gentler_recipe(self.plan, self.gate)

    def errors(self) -> dict[str, float]:
        return {name: record.error for name, record in self.records.items()}

    def manifest(self) -> Manifest:
        manifest = self.planned.manifest(self.records, self.distillation).with_files(self.checksums)
        return manifest.model_copy(update={"quality": self.quality})

    def report(self) -> CompressReport:
        contents = self.planned.describe(self.errors())
        return CompressReport(
            **dict(contents.model_copy(update={"warnings": self.warnings, "quality": self.quality})),
            output=str(self.settings.destination),
            dry_run=not self.records,
            damaging=self.plan.damaging or self.is_ruined,
            source_bytes=self.source.model.checkpoint.shard_bytes,
            folder_bytes=self.folder_bytes or self.planned.most_bytes(),
            matches=self.plan.matches,
            left_out=self.output.left_out,
            verification=self.verification,
            quality_command=None if self.gate.evaluation else self._quality_command(),
            resumed=self.resumed,
            distillation=self.distillation,
            fit=self.search.fit(self.planned) if self.search else None,
            chosen_recipe=self.settings.choice,
        )

    def identity(self, *more: object) -> str:
        """A digest of all that decides the bytes, and of `more`. A run resumes another only if this is the same."""
        facts: list[object] = []
        if self.calibrated:
            facts += [self.settings.device.type, torch.__version__, self.calibrated.mix.identity()]
        if self.distilled:
            facts += [
                self.settings.device.type,
                self.distilled.settings,
                self.distilled.training_set.mix.identity(),
                self.distilled.training_set.uses.tolist(),
            ]
        return self.planned.identity(*facts, *more)

    def scored_identity(self) -> str:
        """As `identity`, with the samples that the gate scores."""
        return self.identity(self.gate.identity())

    def judged_identity(self) -> str:
        return f"{self.scored_identity()} {self.gate.max_kl}"

    def published_earlier(self) -> Manifest | None:
        """The manifest of this job's output, if an earlier run published it and did not finish what follows."""
        receipt = Receipt(self.settings.destination)
        manifest = manifest_in(self.settings.destination) if self.settings.keeps_receipt and receipt.exists() else None
        return manifest if manifest and receipt.is_of(self.judged_identity(), manifest) else None

    def _calibrated_run(self) -> "CalibratedRun | None":
        plan, settings = self.plan, self.settings
        if not (plan.calibration and plan.calibrates_layers):
            return None
        from lowbit.job.calibrated import CalibratedRun

        towers = any(
            self.source.survey.module(name).section == "towers" and plan.methods[name].needs for name in plan.layers
        )
        model, text = self.planned.model, settings.text
        return CalibratedRun(model, plan.calibration, text, settings.device, plan.cache_scales, towers)

    def _distilled_run(self) -> "DistilledRun | None":
        plan, settings = self.plan, self.settings
        if not (plan.calibration and plan.distill):
            return None
        from lowbit.job.distilled import DistilledRun

        return DistilledRun(self.source.model, plan, plan.distill, plan.calibration, settings.text, settings.devices)

    def _check_space(self) -> None:
        if self.published_earlier():
            return
        scratch = self.calibrated.scratch_bytes if self.calibrated else 0
        scratch += self.distilled.scratch_bytes(self.output) if self.distilled else 0
        check_space(self.settings.destination, self.output.nbytes + scratch)

    def _quality_command(self) -> str | None:
        """The `lowbit eval` command for the output, or None if lowbit cannot score this model."""
        command = f"lowbit eval {shlex.quote(str(self.settings.destination))} {self.settings.source_options}"
        if not (self.source.survey.llama_like and "ForCausalLM" in str(self.source.model.config.get("architectures"))):
            from lowbit.runtime.language import reads_text
            from lowbit.verification.quality import scorable

            try:
                return command + ("" if reads_text(scorable(self.source.model, CPU)[0].model) else " --eval-data DATA")
            except InputError:
                return None
        return command


def _search(budget: Budget, source: Source, progress: Progress) -> "Search":
    from lowbit.job.budget import Search
    from lowbit.job.target_kl import KLSearch

    return (KLSearch if budget.kl else Search)(budget, source, progress)
