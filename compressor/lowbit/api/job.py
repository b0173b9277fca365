"""One compression, from its plan to its published folder."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lowbit.api.common import manifest_in
from lowbit.api.verify import verify
from lowbit.checkpoint.adapter import record_of
from lowbit.checkpoint.destination import check_apart
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.checkpoint.locate import Origin, PathLike
from lowbit.checkpoint.manifest import LayerRecord, Manifest, SourceRecord
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST
from lowbit.checkpoint.pending import PendingUpload
from lowbit.checkpoint.side_files import card_of, local_path_warnings
from lowbit.checkpoint.staging import Staging, check_space, stage
from lowbit.errors import CheckError, InputError
from lowbit.hub.card import model_card, read_base_card
from lowbit.plan.measurements import measure
from lowbit.plan.plan import make_plan
from lowbit.plan.preparing import fitted_to, source_for, survey_for
from lowbit.plan.repacking import source_schemes
from lowbit.recipe.schema import Calibration, Recipe
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompressReport, Distillation, Quality, VerifyReport
from lowbit.reporting.wording import count, natural
from lowbit.run.equalized import EqualizedModel
from lowbit.run.executors import Executor, Records
from lowbit.run.output import arrange, write_files, write_shards
from lowbit.run.steps import CacheScale, Compress, Step, dense_steps
from lowbit.sources.adapter import open_source
from lowbit.sources.model import StoredModel, open_model
from lowbit.targets import TARGETS
from lowbit.targets.base import About, Contents
from lowbit.verification import checks
from lowbit.verification.checks import checksum_files, examine
from lowbit.verification.inspection import describe
from lowbit.verification.kernels import Backend
from lowbit.version import __version__

if TYPE_CHECKING:
    from lowbit.calibration.text import Text
    from lowbit.run.calibrated import CalibratedRun
    from lowbit.run.distilled import DistilledRun


@dataclass(frozen=True)
class Settings:
    destination: Path
    overwrite: bool
    shard_size: int
    device: torch.device  # for calibration and quality
    devices: list[torch.device]  # for distillation
    executor: Executor
    on_cluster: bool
    backend: Backend | None  # None: no verification
    require_gpu: bool
    calibration: PathLike | None
    text_parts: dict[str, str]  # those of subset, split and column that were given
    max_kl: float | None
    has_budget: bool
    uploads: bool

    def text(self, stated: Calibration) -> "Text | None":
        """The data set of the command line, or else the recipe's."""
        from lowbit.calibration.text import read_documents

        location, parts = self.calibration, self.text_parts
        if not location:
            location = stated.text
            parts = stated.model_dump(include={"subset", "split", "column"}, exclude_none=True) | parts
        if parts and not location:
            raise InputError(f"--{next(iter(parts))} chooses a part of a data set. Name one with --calibration.")
        return read_documents(location, **parts) if location else None


class Job:
    """Building a job raises every error that can be foreseen, and writes nothing.

    What runs the model is imported only where it is needed, since it brings in transformers.
    """

    def __init__(self, origin: Origin, recipe: Recipe, settings: Settings, progress: Progress) -> None:
        self.origin, self.settings, self.progress = origin, settings, progress
        progress.start("Planning")
        self.original, remarks = source_for(open_source(origin), recipe)
        self.source = self.original
        adapter = self.source.checkpoint.adapter
        self.adapter = record_of(origin.adapter, adapter) if origin.adapter and adapter else None
        check_apart(settings.destination, [origin.folder, *self.source.checkpoint.files.values()])
        check_apart(settings.destination, [adapter.folder, *adapter.files.values()] if adapter else [])
        self.survey = survey_for(self.source, recipe)
        recipe, notes = fitted_to(recipe, self.survey)
        self.plan = plan = make_plan(self.source, self.survey, recipe, measure(self.source, self.survey, recipe))
        self.warnings = plan.warnings + remarks + notes
        if adapter and (earlier := manifest_in(origin.folder)) and earlier.equalized:
            self.warnings.append("The base was equalized, so an adapter that was trained before that does not fit.")
        if plan.folds:
            self.source = EqualizedModel.of(self.original, plan.folds)
        steps: list[Step] = [Compress(name, layer, plan.treatments[name]) for name, layer in plan.layers.items()]
        steps += dense_steps(self.source, plan.plain, plan.stacks)
        steps += [CacheScale(name, spec) for name, spec in plan.cache_scales.items()]
        self.base_card, unread = read_base_card(card_of(self.source.checkpoint))
        config, layers = json.loads(plan.documents[CONFIG]), list(plan.layers.values())
        about = About(config, self.source.checkpoint.files, origin.hub_id, self.base_card.licence)
        layout = TARGETS[plan.target].layout(about, settings.shard_size)
        self.output = arrange(self.source, steps, plan.documents, layout)
        self.warnings += [*layout.warnings, *unread, *local_path_warnings(self.output.files)]
        self.contents = Contents(config, self.output.stored_specs(), layers, self.survey)
        self.readers = TARGETS[plan.target].readers(self.contents)
        self.warnings += [f"In {r.name}, {r.note}." for r in self.readers if "silently wrong" in r.note]
        self.calibrated: CalibratedRun | None = None
        self.distilled: DistilledRun | None = None
        self._plan_text_runs()
        self.measures_quality = self._plan_quality()
        if not self._awaits_upload():
            self._check_space()
        self.records: Mapping[str, LayerRecord] = {}
        self.resumed: str | None = None
        self.verification: VerifyReport | None = None
        self.quality: Quality | None = None
        self.distillation: Distillation | None = None

    def announce(self) -> "Job":
        for warning in self.warnings:
            self.progress.warn(warning)
        return self

    def run(self) -> CompressReport:
        settings, checkpoint = self.settings, self.source.checkpoint
        with (
            stage(settings.destination, settings.overwrite, self._identity()) as staging,
            checkpoint.blamed_if_changed(),
        ):
            self._write(staging)
            manifest = self.manifest(self.records)
            self._write_card(staging, manifest)
            manifest = manifest.with_files(self._verify(staging, manifest))
            if self.measures_quality:
                self._measure_quality(_read_back(staging, manifest))
                manifest = manifest.model_copy(update={"quality": self.quality})
                manifest = manifest.with_files(manifest.files | {CARD: self._write_card(staging, manifest)})
            staging.add(MANIFEST, manifest.to_bytes())
            checkpoint.check_unchanged()
            if settings.uploads:
                PendingUpload(settings.destination).record(self._upload_identity(), manifest)
            self.warnings += staging.publish(self.progress)
        return self.report()

    def finished_earlier(self) -> CompressReport | None:
        """The report of this job's output, if an earlier run wrote it and did not finish the upload."""
        if not (manifest := self._awaits_upload()):
            return None
        verification = verify(self.settings.destination, require_gpu=self.settings.require_gpu, progress=self.progress)
        if not verification.ok:
            self._check_space()
            return None
        self.records, self.quality, self.verification = manifest.layers, manifest.quality, verification
        self.distillation, self.resumed = manifest.distillation, "the finished output"
        return self.report()

    def manifest(self, records: Mapping[str, LayerRecord]) -> Manifest:
        return Manifest(
            source=SourceRecord(id=self.origin.hub_id, revision=self.origin.revision),
            adapter=self.adapter,
            source_schemes=source_schemes(self.original),
            files={},
            layers=dict(records),
            dense=self.plan.dense,
            equalized=bool(self.plan.folds),
            folds=self.plan.folds,
            input_levels=self.source.input_levels if isinstance(self.source, EqualizedModel) else {},
            distillation=self.distillation,
        )

    def report(self) -> CompressReport:
        plan, errors = self.plan, {name: record.error for name, record in self.records.items()}
        contents = describe(self.contents, self.readers, plan.plain, self.output.shard_bytes, plan.dense, errors)
        return CompressReport(
            **dict(contents.model_copy(update={"warnings": self.warnings})),
            output=str(self.settings.destination),
            dry_run=not self.records,
            damaging=self.plan.damaging,
            source_bytes=self.source.checkpoint.shard_bytes,
            matches=plan.matches,
            left_out=self.output.left_out,
            verification=self.verification,
            quality=self.quality,
            resumed=self.resumed,
            distillation=self.distillation,
        )

    def _plan_text_runs(self) -> None:
        plan, settings = self.plan, self.settings
        if plan.calibration is None:
            if settings.calibration and not settings.has_budget:
                self.warnings.append("--calibration was not used, since this job needs no calibration.")
            return
        if settings.on_cluster:
            raise InputError("Calibration runs block after block, so it cannot be spread over Ray. Leave out --ray.")
        text = settings.text(plan.calibration)
        if plan.calibrates_layers:
            from lowbit.run.calibrated import CalibratedRun

            self.calibrated = CalibratedRun(self.source, plan.calibration, text, settings.device, plan.cache_scales)
            self.warnings += self.calibrated.warnings
        if plan.distill:
            from lowbit.run.distilled import DistilledRun

            self.distilled = DistilledRun(self.original, plan, plan.distill, plan.calibration, text, settings.devices)
            self.warnings += self.distilled.warnings

    def _plan_quality(self) -> bool:
        """It is measured for --max-kl, and to tell the user what pruning cost."""
        gated = self.settings.max_kl is not None
        if not (gated or (self.plan.removes_weights and self.settings.backend)):
            return False
        from lowbit.verification.quality import check_measurable

        try:
            check_measurable(self.source)
        except InputError as obstacle:
            if gated:
                raise InputError(f"--max-kl cannot be checked. {obstacle}") from None
            self.warnings.append(f"The cost of pruning cannot be measured. {obstacle}")
            return False
        return True

    def _identity(self) -> str:
        """All that decides the bytes. A run resumes another only if this is the same."""
        files = self.origin.revision or self.source.checkpoint.identity()
        facts: list[object] = [__version__, files, self.plan.documents, [shard.header for shard in self.output.shards]]
        facts += self.plan.folds
        if adapter := self.source.checkpoint.adapter:
            facts += [self.adapter, adapter.config]
        if self.calibrated:
            tokens = self.calibrated.tokens
            facts += [self.settings.device.type, torch.__version__, None if tokens is None else tokens.tolist()]
        if self.distilled:
            facts += [self.settings.device.type, self.distilled.settings, self.distilled.given.tolist()]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _check_space(self) -> None:
        scratch = self.calibrated.scratch_bytes if self.calibrated else 0
        scratch += self.distilled.scratch_bytes(self.output) if self.distilled else 0
        check_space(self.settings.destination, self.output.nbytes + scratch)

    def _awaits_upload(self) -> Manifest | None:
        pending = PendingUpload(self.settings.destination)
        manifest = manifest_in(self.settings.destination) if self.settings.uploads and pending.exists() else None
        return manifest if manifest and pending.is_of(self._upload_identity(), manifest) else None

    def _upload_identity(self) -> str:
        return f"{self._identity()} {self.settings.max_kl}"

    def _write_card(self, staging: Staging, manifest: Manifest) -> str:
        """Returns its checksum."""
        card = model_card(self.base_card, staging.folder, manifest, self.report(), self.source.config).encode()
        staging.add(CARD, card)
        return hashlib.sha256(card).hexdigest()

    def _write(self, staging: Staging) -> None:
        write_files(self.output, staging)
        if isinstance(self.source, EqualizedModel):
            if self.calibrated:
                self.source.input_levels.update(
                    self.calibrated.input_levels(self.plan.measured_folds, staging, self.progress)
                )
            self.source.balance(self.settings.device, self.progress)
        if self.distilled:
            records, self.distillation, steps = self.distilled.write(
                self.output,
                staging,
                self.progress,
                compress=lambda: self._compress(staging),
                read_back=lambda records: _read_back(staging, self.manifest(records)),
            )
            self.resumed = count(steps, "training step") if steps else self.resumed
        else:
            records = self._compress(staging)
        self.records = {name: records[name] for name in sorted(records, key=natural)}

    def _compress(self, staging: Staging) -> Records:
        if self.calibrated:
            records, reused = self.calibrated.write(self.output, staging, self.progress)
            self.warnings += [warning for warning in self.calibrated.warnings if warning not in self.warnings]
        else:
            records, reused = write_shards(self.output, staging, "Compressing", self.settings.executor, self.progress)
        self.resumed = count(reused, "finished block" if self.calibrated else "finished shard") if reused else None
        return records

    def _verify(self, staging: Staging, manifest: Manifest) -> dict[str, str]:
        """Read the staged folder back as a loader would. The same pass takes the checksums, which are returned."""
        backend = self.settings.backend
        if backend is None and self.resumed:  # a power cut can lose what an earlier run had written
            backend = Backend(None, obstacle="--no-verify was given")
        if backend is None:
            return checksum_files(staging.files(), self.progress)
        try:
            written = _read_back(staging, manifest)
        except InputError as error:
            report = checks.unreadable(error.problems)
        else:
            findings = examine(written, backend, self.progress, files=staging.files(), source=self.source, measure=())
            report = checks.report(
                checks.judge_files(written, manifest.with_files(findings.checksums), findings),
                checks.judge_kernels(backend, findings, self.settings.require_gpu),
                checks.judge_source(manifest, findings),
                warnings=[],
            )
        if not report.ok:
            raise CheckError("Verification failed, so nothing was written.", *report.problems, report=report)
        self.verification = report
        return findings.checksums

    def _measure_quality(self, written: StoredModel) -> None:
        from lowbit.verification.quality import measure_quality

        self.quality = measure_quality(written, self.original, self.settings.device, self.progress)
        if (limit := self.settings.max_kl) is not None and self.quality.kl > limit:
            raise CheckError(
                f"KL is {self.quality.kl:.4g}, past --max-kl {limit:g}, so nothing was written. "
                "Use a gentler recipe, or raise the limit.",
                report=self.report().model_copy(update={"ok": False}),
            )


def _read_back(staging: Staging, manifest: Manifest) -> StoredModel:
    return open_model(open_checkpoint(staging.folder, staging.files()), manifest.pruned_in_place)
