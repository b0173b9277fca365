"""The stages of a job, in the order in which they run. Each does nothing where the plan has no use for it."""

import hashlib

from lowbit.checkpoint.folder import open_checkpoint
from lowbit.checkpoint.journal import Receipt
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, MANIFEST
from lowbit.checkpoint.staging import Staging, stage
from lowbit.equalize.balance import EqualizedModel
from lowbit.errors import CheckError, InputError
from lowbit.job import Job
from lowbit.job.output import write_files, write_shards
from lowbit.models.stored import StoredModel
from lowbit.reporting.reports import CompressReport, Quality
from lowbit.reporting.wording import count, natural
from lowbit.sources import open_model
from lowbit.verification import checks
from lowbit.verification.checks import checksum_files, examine
from lowbit.verification.kernels import Backend


def run(job: Job) -> CompressReport:
    """A search for a KL may go through the stages with several plans. Only the last is judged."""
    while True:
        with (
            stage(job.settings.destination, job.settings.overwrite, job.identity()) as staging,
            job.source.model.checkpoint.blamed_if_changed(),
        ):
            for run_stage in (copy_files, resume, equalize, predict, compress, distill, verify, measure):
                run_stage(job, staging)
            if not job.revise():
                judge(job, staging)
                publish(job, staging)
                return job.report()


def copy_files(job: Job, staging: Staging) -> None:
    write_files(job.output, staging)


def resume(job: Job, staging: Staging) -> None:
    """Take over the final weights of an earlier run, if they are still as it left them."""
    if entry := staging.journal.get("finished"):
        manifest, names = Manifest.model_validate(entry), {shard.name for shard in job.output.shards}
        shards = {name: path for name, path in staging.files().items() if name in names}
        if checksum_files(shards, job.progress) == {name: manifest.files.get(name) for name in names}:
            job.records, job.distillation = dict(manifest.layers), manifest.distillation
            job.has_final_weights, job.resumed = True, "the finished weights"
        else:
            staging.journal.clear()
            staging.journal.put("job", job.identity())
    if job.distilled and not job.has_final_weights and (trained := job.distilled.finished(job.output, staging)):
        job.records, job.distillation = trained
        job.has_final_weights, job.resumed = True, count(job.distilled.settings.steps, "training step")
    for name, value in job.planned.journal_entries.items():
        staging.journal.put(name, value)


def equalize(job: Job, staging: Staging) -> None:
    """It runs even for final weights, since they are verified against the balanced source."""
    if isinstance(model := job.planned.model, EqualizedModel):
        if entry := staging.journal.get("finished"):
            model.input_levels.update(Manifest.model_validate(entry).input_levels)
        elif job.calibrated:
            model.input_levels.update(job.calibrated.input_levels(job.plan.measured_folds, staging, job.progress))
        model.balance(job.settings.device, job.progress)


def predict(job: Job, staging: Staging) -> None:
    """Record what the source predicts, for distillation to learn from."""
    if job.distilled and not job.has_final_weights:
        job.distilled.predict(staging, job.progress)


def compress(job: Job, staging: Staging) -> None:
    if job.has_final_weights:
        return
    if job.distilled and (records := job.distilled.starting_point(job.output, staging)):
        job.records = records
        return
    if job.calibrated:
        job.records, reused = job.calibrated.write(job.output, staging, job.progress)
        job.warnings += [warning for warning in job.calibrated.warnings if warning not in job.warnings]
    else:
        job.records, reused = write_shards(job.output, staging, "Compressing", job.settings.executor, job.progress)
    job.resumed = count(reused, "finished block" if job.calibrated else "finished shard") if reused else None
    if job.distilled:
        job.distilled.start_from(job.records, job.output, staging)


def distill(job: Job, staging: Staging) -> None:
    if job.distilled and not job.has_final_weights:
        written = _read_back(job, staging)
        job.records, job.distillation, steps = job.distilled.train(written, job.output, staging, job.progress)
        job.resumed = count(steps, "training step") if steps else job.resumed


def verify(job: Job, staging: Staging) -> None:
    """Read the staged folder back as a loader would. The same pass takes the checksums for the manifest."""
    job.records = {name: job.records[name] for name in sorted(job.records, key=natural)}
    staging.add(CARD, job.planned.card(job.manifest()))
    backend = job.settings.backend
    if backend is None and job.resumed:  # a power cut can lose what an earlier run had written
        backend = Backend(None, obstacle="--no-verify was given")
    if backend is None:
        job.checksums = checksum_files(staging.files(), job.progress)
    else:
        try:
            written = _read_back(job, staging)
        except InputError as error:
            report = checks.unreadable(error.problems)
        else:
            found = examine(written, backend, job.progress, files=staging.files(), source=job.planned.model, measure=())
            job.checksums = found.checksums
            manifest = job.manifest()
            report = checks.report(
                checks.judge_files(written, manifest, found),
                checks.judge_kernels(backend, found, job.settings.require_gpu),
                checks.judge_source(manifest, found),
                warnings=[],
            )
        if not report.ok:
            raise CheckError("Verification failed, so nothing was written.", *report.problems, report=report)
        job.verification = report
    staging.journal.put("finished", job.manifest().model_dump())


def measure(job: Job, staging: Staging) -> None:
    if job.gate.evaluation and (job.is_search_for_kl or not job.settings.is_scratch):
        entry = f"quality-{job.scored_identity()}"
        if (score := staging.journal.get(entry)) is None:
            score = job.gate.evaluation.score(_read_back(job, staging)).model_dump()
            staging.journal.put(entry, score)
        job.quality = Quality.model_validate(score)


def judge(job: Job, staging: Staging) -> None:
    """The quality gate. A refused model's work is kept, and so is its score, so that accepting it is quick."""
    gate, device, errors = job.gate, job.settings.device, job.errors()
    if gate.probe:
        errors |= gate.layer_errors(_read_back(job, staging), job.planned.model, device, job.progress)
    job.is_ruined = gate.finds_ruin(job.quality, errors)
    if objections := [*gate.objections(job.quality, errors)]:
        staging.keeps_work = True
        limits = "--max-kl none" + (
            ", or a higher limit" if job.quality and job.quality.kl and not gate.unscored else ""
        )
        raise CheckError(
            f"{' '.join(objections)} Nothing was published.",
            job.advice(),
            f"To accept this model, repeat the command with {limits}. Its work is kept in {staging.work}.",
            report=job.report().model_copy(update={"ok": False}),
        )


def publish(job: Job, staging: Staging) -> None:
    staging.add(CARD, card := job.planned.card(job.manifest()))
    job.checksums[CARD] = hashlib.sha256(card).hexdigest()
    manifest = job.manifest()
    staging.add(MANIFEST, manifest.to_bytes())
    job.folder_bytes = sum(path.stat().st_size for path in staging.files().values())
    job.source.model.checkpoint.check_unchanged()
    if job.settings.keeps_receipt:
        Receipt(job.settings.destination).record(job.judged_identity(), manifest, job.planned.journal_entries)
    job.warnings += staging.publish(job.progress)


def _read_back(job: Job, staging: Staging) -> StoredModel:
    return open_model(open_checkpoint(staging.folder, staging.files()), job.manifest().pruned_in_place)
