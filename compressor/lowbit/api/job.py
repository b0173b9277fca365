"""One compression, from its plan to its published folder."""

import hashlib
import json
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lowbit.api.common import manifest_in
from lowbit.api.settings import READERS, Settings
from lowbit.api.verify import verify
from lowbit.checkpoint.adapter import record_of
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.destination import check_apart
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.checkpoint.locate import Origin
from lowbit.checkpoint.manifest import LayerRecord, Manifest, SourceRecord
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST, RECIPE
from lowbit.checkpoint.receipt import Receipt
from lowbit.checkpoint.side_files import side_files, without_local_paths
from lowbit.checkpoint.staging import Staging, check_space, stage
from lowbit.errors import CheckError, InputError
from lowbit.hub.card import model_card, source_card
from lowbit.plan.measurements import measure
from lowbit.plan.plan import make_plan
from lowbit.plan.preparing import fitted_to, source_for, survey_for
from lowbit.plan.repacking import source_schemes
from lowbit.recipe.schema import Recipe
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompressReport, Distillation, InspectReport, Quality, VerifyReport
from lowbit.reporting.wording import count, natural
from lowbit.run.equalized import EqualizedModel
from lowbit.run.executors import Records
from lowbit.run.output import arrange, write_files, write_shards
from lowbit.run.steps import CacheScale, Compress, Step, dense_steps
from lowbit.sources.adapter import open_source
from lowbit.sources.model import StoredModel, open_model
from lowbit.targets import TARGETS
from lowbit.targets.base import About, Contents
from lowbit.verification import checks
from lowbit.verification.checks import checksum_files, examine
from lowbit.verification.gate import gentler_recipe, plan_gate
from lowbit.verification.inspection import describe
from lowbit.verification.kernels import Backend
from lowbit.version import __version__

if TYPE_CHECKING:
    from lowbit.run.calibrated import CalibratedRun
    from lowbit.run.distilled import DistilledRun

_FIGURES = 2048  # bytes for what is measured later, in the card and the manifest, and for a repository's name


class Job:
    """Building a job raises every error that can be foreseen, and writes nothing.

    What runs the model is imported only where it is needed, since it brings in transformers.
    """

    def __init__(self, origin: Origin, recipe: Recipe, settings: Settings, progress: Progress) -> None:
        self.origin, self.settings, self.progress = origin, settings, progress
        progress.start("Planning")
        self.original, remarks = source_for(open_source(origin), recipe)
        self.source, checkpoint = self.original, self.original.checkpoint
        adapter = checkpoint.adapter
        self.adapter = record_of(origin.adapter, adapter) if origin.adapter and adapter else None
        check_apart(settings.destination, [origin.folder, *checkpoint.files.values()])
        check_apart(settings.destination, [adapter.folder, *adapter.files.values()] if adapter else [])
        self.survey = survey_for(self.source, recipe)
        recipe, notes = fitted_to(recipe, self.survey)
        self.plan = plan = make_plan(self.source, self.survey, recipe, measure(self.source, self.survey, recipe))
        self.warnings = plan.warnings + remarks + notes
        if plan.folds:
            self.source = EqualizedModel.of(self.original, plan.folds)
        steps: list[Step] = [Compress(name, layer, plan.treatments[name]) for name, layer in plan.layers.items()]
        steps += dense_steps(self.source, plan.plain, plan.stacks)
        steps += [CacheScale(name, spec) for name, spec in plan.cache_scales.items()]
        self.base_card, unread = source_card(checkpoint, settings.data_files)
        documents, private = without_local_paths(plan.documents)
        config, layers = json.loads(documents[CONFIG]), list(plan.layers.values())
        about = About(config, checkpoint.files, origin.hub_id, self.base_card.licence)
        layout = TARGETS[plan.target].layout(about, settings.shard_size)
        self.side_files = side_files(checkpoint, settings.include, settings.data_files)
        self.output = arrange(self.source, steps, documents, layout, self.side_files)
        self.warnings += [*layout.warnings, *unread, *private, *self.side_files.warnings]
        self.contents = Contents(config, self.output.stored_specs(), layers, self.survey, self.source.checkpoint.files)
        self.readers = TARGETS[plan.target].readers(self.contents)
        self.calibrated: CalibratedRun | None = None
        self.distilled: DistilledRun | None = None
        self._plan_text_runs()
        text = settings.evaluation.text if settings.evaluation else None
        self.gate = plan_gate(plan, self.survey, self.original, settings.max_kl, text, progress)
        self.advice: Callable[[], str] = partial(gentler_recipe, plan, self.gate)  # if the gate refuses the model
        self.notes: dict[str, Any] = {}  # journal entries from planning, which save a rerun the same work
        self.planning_seconds = 0.0
        self.uses_text = plan.calibration is not None
        self._check_space()
        self.records: Mapping[str, LayerRecord] = {}
        self.resumed: str | None = None
        self.verification: VerifyReport | None = None
        self.quality: Quality | None = None
        self.distillation: Distillation | None = None
        self.folder_bytes: int | None = None
        self.is_ruined = False

    def check_readers(self) -> None:
        """Refuse an output that the user's reader would not load, or that any would misread if none is named."""
        wanted, wrong = self.settings.reader, [reader for reader in self.readers if reader.silently_wrong]
        working = [name for name, known in READERS.items() if any(r.loads and r.name in known for r in self.readers)]
        if wanted and wanted not in working:
            reasons = "; ".join(r.note for r in self.readers if r.name in READERS[wanted]) or "it is in another format"
            remedy = "Use gguf-q4" if wanted in ("llama.cpp", "ollama") else "Use another recipe"
            elsewhere = f", or run it in {' or '.join(working)}" if working else ""
            raise InputError(f"{READERS[wanted][0]} would not load this output: {reasons}. {remedy}{elsewhere}.")
        if wrong and not wanted and not self.settings.is_scratch:
            remedy = f"Add --for {working[0]} if it will run only there, or use" if working else "Use"
            raise InputError(
                *(f"{r.name} would take this output wrongly, with no error: {r.note}." for r in wrong),
                f"{remedy} another recipe.",
            )
        self.warnings += [f"Do not load it in {reader.name}: {reader.note}." for reader in wrong]

    def announce(self) -> None:
        settings = self.settings
        if settings.calibration and not self.uses_text:
            self.warnings.append("--calibration was not used, since this job needs no calibration.")
        used = {"calibration": settings.calibration if self.uses_text else None, "evaluation": settings.evaluation}
        for purpose, data in used.items():
            if data:
                from lowbit.verification.quality import show_first_sample

                show_first_sample(purpose, data.text, self.original, self.progress)
                self.warnings += data.text.warnings
        self.warnings = list(dict.fromkeys(self.warnings))
        for warning in self.warnings:
            self.progress.warn(warning)

    def run(self) -> CompressReport:
        settings, checkpoint = self.settings, self.source.checkpoint
        with (
            stage(settings.destination, settings.overwrite, self.identity()) as staging,
            checkpoint.blamed_if_changed(),
        ):
            self._write(staging)
            manifest = self._verify(staging, self.manifest(self.records))
            staging.journal.put("finished", manifest.model_dump())
            self._judge(staging, manifest)
            manifest = manifest.model_copy(update={"quality": self.quality})
            staging.add(CARD, card := self.card(manifest))
            manifest = manifest.with_files(manifest.files | {CARD: hashlib.sha256(card).hexdigest()})
            staging.add(MANIFEST, manifest.to_bytes())
            self.folder_bytes = sum(path.stat().st_size for path in staging.files().values())
            checkpoint.check_unchanged()
            if settings.has_sequel:
                Receipt(settings.destination).record(self._judged_identity(), manifest)
            self.warnings += staging.publish(self.progress)
        return self.report()

    def finished_earlier(self) -> CompressReport | None:
        """The report of this job's output, if an earlier run published it and did not finish what follows."""
        if not (manifest := self._published_earlier()):
            return None
        verification = verify(self.settings.destination, require_gpu=self.settings.require_gpu, progress=self.progress)
        if not verification.ok:
            return None
        self.records, self.quality, self.verification = manifest.layers, manifest.quality, verification
        self.distillation, self.resumed = manifest.distillation, "the finished output"
        self.folder_bytes = sum((self.settings.destination / n).stat().st_size for n in (*manifest.files, MANIFEST))
        return self.report()

    def manifest(self, records: Mapping[str, LayerRecord]) -> Manifest:
        return Manifest(
            source=SourceRecord(id=self.origin.hub_id, revision=self.origin.revision),
            adapter=self.adapter,
            source_schemes=source_schemes(self.original),
            files={},
            included=self.side_files.included,
            layers=dict(records),
            dense=self.plan.dense,
            equalized=bool(self.plan.folds),
            folds=self.plan.folds,
            input_levels=self.source.input_levels if isinstance(self.source, EqualizedModel) else {},
            distillation=self.distillation,
        )

    def card(self, manifest: Manifest) -> bytes:
        recipe = self.plan.documents[RECIPE].decode()
        return model_card(self.base_card, recipe, manifest, self._describe(), self.source.config).encode()

    def most_bytes(self) -> int:
        """An upper bound on the size of the folder, since the card and the manifest hold figures that come later."""
        plan = self.plan
        records = {
            name: LayerRecord(format=layer.format, scheme=str(layer.scheme), error=1.23456e-5, fingerprint="0" * 16)
            for name, layer in plan.layers.items()
        }
        names = [*self.output.files, *(shard.name for shard in self.output.shards), CARD]
        levels = {fold.producer: bytes(plan.layers[fold.consumers[0]].columns) for fold in plan.measured_folds}
        manifest = self.manifest(records).with_files(dict.fromkeys(names, "0" * 64))
        manifest = manifest.model_copy(update={"input_levels": levels})
        norms = sum(len(name) + 10 for name in plan.plain) if plan.distill else 0
        return self.output.nbytes + len(manifest.to_bytes()) + norms + len(self.card(manifest)) + _FIGURES

    def report(self) -> CompressReport:
        return CompressReport(
            **dict(self._describe().model_copy(update={"warnings": self.warnings, "quality": self.quality})),
            output=str(self.settings.destination),
            dry_run=not self.records,
            damaging=self.plan.damaging or self.is_ruined,
            source_bytes=self.source.checkpoint.shard_bytes,
            folder_bytes=self.folder_bytes or self.most_bytes(),
            matches=self.plan.matches,
            left_out=self.output.left_out,
            verification=self.verification,
            quality_command=None if self.gate.tokens is not None else self._quality_command(),
            resumed=self.resumed,
            distillation=self.distillation,
        )

    def identity(self) -> str:
        """All that decides the bytes. A run resumes another only if this is the same."""
        stamps = [entry for entry in self.source.checkpoint.identity() if entry[0] not in self.output.left_out]
        facts: list[object] = [__version__, self.origin.revision or stamps, self.plan.documents, [*self.output.files]]
        facts += [[shard.header for shard in self.output.shards], *self.plan.folds]
        if adapter := self.source.checkpoint.adapter:
            facts += [self.adapter, adapter.config]
        if self.calibrated:
            tokens = self.calibrated.tokens
            facts += [self.settings.device.type, torch.__version__, None if tokens is None else tokens.tolist()]
        if self.distilled:
            facts += [self.settings.device.type, self.distilled.settings, self.distilled.given.tolist()]
        return digest(facts)

    def _describe(self) -> InspectReport:
        plan = self.plan
        return describe(self.contents, self.readers, plan.plain, self.output.shard_bytes, plan.dense, self._errors())

    def _errors(self) -> dict[str, float]:
        return {name: record.error for name, record in self.records.items()}

    def _quality_command(self) -> str | None:
        """None if lowbit cannot score this model."""
        if not (self.survey.llama_like and "ForCausalLM" in str(self.source.config.get("architectures"))):
            from lowbit.verification.quality import scorable

            try:
                scorable(self.original, CPU)
            except InputError:
                return None
        return f"lowbit eval {shlex.quote(str(self.settings.destination))} {self.settings.source_options}"

    def _plan_text_runs(self) -> None:
        plan, settings = self.plan, self.settings
        if plan.calibration is None:
            return
        if settings.on_cluster:
            raise InputError("Calibration runs block after block, so it cannot be spread over Ray. Leave out --ray.")
        text = settings.calibration.text if settings.calibration else None
        if plan.calibrates_layers:
            from lowbit.run.calibrated import CalibratedRun

            self.calibrated = CalibratedRun(self.source, plan.calibration, text, settings.device, plan.cache_scales)
            self.warnings += self.calibrated.warnings
        if plan.distill:
            from lowbit.run.distilled import DistilledRun

            self.distilled = DistilledRun(self.original, plan, plan.distill, plan.calibration, text, settings.devices)
            self.warnings += self.distilled.warnings

    def _check_space(self) -> None:
        if self._published_earlier():
            return
        scratch = self.calibrated.scratch_bytes if self.calibrated else 0
        scratch += self.distilled.scratch_bytes(self.output) if self.distilled else 0
        check_space(self.settings.destination, self.output.nbytes + scratch)

    def _published_earlier(self) -> Manifest | None:
        receipt = Receipt(self.settings.destination)
        manifest = manifest_in(self.settings.destination) if self.settings.has_sequel and receipt.exists() else None
        return manifest if manifest and receipt.is_of(self._judged_identity(), manifest) else None

    def _judged_identity(self) -> str:
        return f"{self.identity()} {self.gate.max_kl} {self._scored_identity()}"

    def _scored_identity(self) -> str:
        return digest(None if self.gate.tokens is None else self.gate.tokens.tolist())

    def _write(self, staging: Staging) -> None:
        write_files(self.output, staging)
        finished = self._finished(staging)
        for name, note in self.notes.items():
            staging.journal.put(name, note)
        if isinstance(self.source, EqualizedModel):
            if finished:
                self.source.input_levels.update(finished.input_levels)
            elif self.calibrated:
                self.source.input_levels.update(
                    self.calibrated.input_levels(self.plan.measured_folds, staging, self.progress)
                )
            self.source.balance(self.settings.device, self.progress)
        if finished:
            records, self.distillation, self.resumed = finished.layers, finished.distillation, "the finished weights"
        elif self.distilled:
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

    def _finished(self, staging: Staging) -> Manifest | None:
        """The record of an earlier run that wrote all the weights, if they are still as it left them."""
        if (entry := staging.journal.get("finished")) is None:
            return None
        manifest, names = Manifest.model_validate(entry), {shard.name for shard in self.output.shards}
        shards = {name: path for name, path in staging.files().items() if name in names}
        if checksum_files(shards, self.progress) == {name: manifest.files.get(name) for name in names}:
            return manifest
        staging.journal.clear()
        staging.journal.put("job", self.identity())
        return None

    def _compress(self, staging: Staging) -> Records:
        if self.calibrated:
            records, reused = self.calibrated.write(self.output, staging, self.progress)
            self.warnings += [warning for warning in self.calibrated.warnings if warning not in self.warnings]
        else:
            records, reused = write_shards(self.output, staging, "Compressing", self.settings.executor, self.progress)
        self.resumed = count(reused, "finished block" if self.calibrated else "finished shard") if reused else None
        return records

    def _verify(self, staging: Staging, manifest: Manifest) -> Manifest:
        """Read the staged folder back as a loader would. The same pass takes the checksums for the manifest."""
        backend = self.settings.backend
        if backend is None and self.resumed:  # a power cut can lose what an earlier run had written
            backend = Backend(None, obstacle="--no-verify was given")
        staging.add(CARD, self.card(manifest))
        if backend is None:
            return manifest.with_files(checksum_files(staging.files(), self.progress))
        try:
            written = _read_back(staging, manifest)
        except InputError as error:
            report = checks.unreadable(error.problems)
        else:
            findings = examine(written, backend, self.progress, files=staging.files(), source=self.source, measure=())
            manifest = manifest.with_files(findings.checksums)
            report = checks.report(
                checks.judge_files(written, manifest, findings),
                checks.judge_kernels(backend, findings, self.settings.require_gpu),
                checks.judge_source(manifest, findings),
                warnings=[],
            )
        if not report.ok:
            raise CheckError("Verification failed, so nothing was written.", *report.problems, report=report)
        self.verification = report
        return manifest

    def _judge(self, staging: Staging, manifest: Manifest) -> None:
        """A refused model's work is kept, and so is its score, so that accepting it costs neither again."""
        if self.gate.tokens is not None and not self.settings.is_scratch:
            entry = f"quality-{self._scored_identity()}"
            if (score := staging.journal.get(entry)) is None:
                written = _read_back(staging, manifest)
                score = self.gate.score(written, self.original, self.settings.device, self.progress).model_dump()
                staging.journal.put(entry, score)
            self.quality = Quality.model_validate(score)
        errors = self._errors()
        if self.gate.probe is not None:
            errors |= self.gate.layer_errors(
                _read_back(staging, manifest), self.source, self.settings.device, self.progress
            )
        self.is_ruined = self.gate.finds_ruin(self.quality, errors)
        if objections := [*self.gate.objections(self.quality, errors)]:
            staging.keeps_work = True
            limits = "--max-kl none" if self.gate.unscored else "--max-kl none, or a higher limit"
            raise CheckError(
                f"{' '.join(objections)} Nothing was published.",
                self.advice(),
                f"To accept this model, repeat the command with {limits}. Its work is kept in {staging.work}.",
                report=self.report().model_copy(update={"ok": False}),
            )


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _read_back(staging: Staging, manifest: Manifest) -> StoredModel:
    return open_model(open_checkpoint(staging.folder, staging.files()), manifest.pruned_in_place)
