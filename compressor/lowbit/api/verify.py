"""`lowbit.verify`."""

from lowbit.api.common import (
    adapter_warnings,
    as_compressed,
    manifest_in,
    open_output,
    open_source_of,
    resource_failures,
)
from lowbit.checkpoint.locate import PathLike, locate
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import SourceCheck, VerifyReport
from lowbit.verification import checks
from lowbit.verification.checks import examine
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

    if backend == "bitblas" and not any(layer.scheme.is_ternary for layer in stored.layers.values()):
        raise InputError(f"BitBLAS runs only ternary layers, and {folder} has none. Leave out --backend.")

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
