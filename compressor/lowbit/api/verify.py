"""`lowbit.verify` and `lowbit.inspect`, which look at a stored checkpoint and change nothing."""

from lowbit.api.common import adapter_warnings, as_compressed, open_output, open_source_of, resource_failures
from lowbit.checkpoint.manifest import manifest_in
from lowbit.checkpoint.names import ADAPTER_CONFIG, PathLike
from lowbit.errors import InputError
from lowbit.hub.locate import locate
from lowbit.models.cache import cache_size
from lowbit.models.roles import Survey
from lowbit.readers import Contents
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import InspectReport, SourceCheck, VerifyReport
from lowbit.sources import container_of
from lowbit.targets import target_of
from lowbit.verification import checks
from lowbit.verification.checks import examine
from lowbit.verification.inspection import describe
from lowbit.verification.kernels import choose_backend


@resource_failures()
def verify(
    model: PathLike,
    *,
    source: PathLike | None = None,
    adapter: PathLike | None = None,
    revision: str | None = None,
    require_gpu: bool = False,
    backend: str = "auto",
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a compressed checkpoint. A failed check is no exception: look at the report's `ok`."""
    progress = progress or Progress()
    if adapter is not None and source is None:
        raise InputError("--adapter is merged into the source. Add --source, or leave it out.")
    chosen = choose_backend(backend, require_gpu)
    folder = locate(model, revision, progress).folder
    manifest = manifest_in(folder)
    try:
        stored, _ = open_output(folder)
    except InputError as error:
        if manifest is None:
            raise
        return checks.unreadable(error.problems)
    if not stored.layers and manifest is None:
        raise InputError(f"{folder} is not compressed, so there is nothing to verify. Give the output of 'compress'.")

    chosen.check_fit(stored)
    original = None if source is None else open_source_of(stored, manifest, source, adapter, progress)
    original = original and as_compressed(original, stored, manifest, chosen.device, progress)
    listed = manifest.files if manifest else {}
    files = {name: path for name, path in stored.checkpoint.files.items() if name in listed and path.exists()}
    findings = examine(stored, chosen, progress, files=files, source=original, measure=stored.layers)
    return checks.report(
        checks.judge_files(stored, manifest, findings),
        checks.judge_kernels(chosen, findings, require_gpu),
        checks.judge_source(manifest, findings)
        if original
        else SourceCheck(status="not checked", detail="no --source was given"),
        warnings=checks.file_warnings(stored.checkpoint, manifest, findings.checksums)
        + adapter_warnings(manifest, original),
    )


@resource_failures()
def inspect(model: PathLike, *, revision: str | None = None, progress: Progress | None = None) -> InspectReport:
    """Describe a checkpoint, compressed or not, from its headers."""
    folder = locate(model, revision, progress or Progress()).folder
    stored, manifest = open_output(folder)
    checkpoint, survey, layers = stored.checkpoint, stored.survey(), list(stored.layers.values())
    tensors = {name: location.spec for name, location in checkpoint.tensors.items()}
    contents = Contents(checkpoint.config, tensors, layers, survey, checkpoint.files, checkpoint.weight_files)
    readers = container_of(checkpoint).own_readers(contents)
    report = describe(
        contents,
        readers or target_of(layers[0].format if layers else "dense").readers(contents),
        stored.dense_specs(),
        checkpoint.shard_bytes,
        reasons=manifest.dense if manifest and manifest.layers else _roles(survey),
        errors={name: record.error for name, record in manifest.layers.items()} if manifest else {},
    )
    cache = cache_size(stored.config, survey, 1 if stored.declared.cache_scales else 2)
    report = report.model_copy(update={"quality": manifest and manifest.quality, "cache": cache})
    if ADAPTER_CONFIG in checkpoint.files:
        note = "An adapter lies beside these weights, and is not counted here. transformers and lowbit load it too."
        return report.model_copy(update={"warnings": [*report.warnings, note]})
    return report


def _roles(survey: Survey) -> dict[str, str]:
    modules = survey.modules
    return {name: f"{m.role}, not compressed" if m.role.compressible else m.role.value for name, m in modules.items()}
