"""`lowbit.evaluate`."""

from lowbit.api.common import as_compressed, check_max_kl, open_output, open_source_of, resource_failures
from lowbit.calibration.text import read_documents
from lowbit.checkpoint.locate import PathLike, absolute, locate
from lowbit.errors import InputError
from lowbit.reporting.plot import check_plot_path, draw_errors
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import EvaluateReport
from lowbit.run.pool import choose_device
from lowbit.verification.quality import measure_quality, output_errors


@resource_failures()
def evaluate(
    model: PathLike,
    source: PathLike,
    *,
    text: PathLike | None = None,
    context: int | None = None,
    windows: int | None = None,
    max_kl: float | None = None,
    plot: PathLike | None = None,
    revision: str | None = None,
    device: str = "auto",
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    progress: Progress | None = None,
) -> EvaluateReport:
    """Compare `model`'s predictions with `source`'s. The report's `ok` is false if KL is past `max_kl`.

    With `plot`, a PNG, SVG or PDF file, each layer's output error is measured and drawn too.
    """
    progress = progress or Progress()
    check_max_kl(max_kl)
    if (context is not None and context < 3) or (windows is not None and windows < 1):
        raise InputError("--context must be at least 3, and --windows at least 1.")
    if plot is not None:
        check_plot_path(absolute(plot))
    if text is None and (subset or split or column):
        raise InputError("--subset, --split and --column choose a part of a data set. Name one with --text.")
    documents, worker = None if text is None else read_documents(text, subset, split, column), choose_device(device)
    stored, manifest = open_output(locate(model, revision, progress).folder)
    original = open_source_of(stored, manifest, source, progress)
    if plot is not None and not stored.layers:
        raise InputError(f"{model} has no compressed layers to draw. Leave out --plot.")
    quality = measure_quality(stored, original, worker, progress, documents, windows, context)
    errors = {}
    if plot is not None:
        errors = output_errors(
            stored, as_compressed(original, stored, manifest, worker, progress), worker, progress, documents
        )
        draw_errors(errors, absolute(plot))
    warnings = []
    if windows is not None and quality.windows < windows:
        warnings.append(f"The text has only {quality.windows} of the {windows} windows.")
    return EvaluateReport(
        **dict(quality),
        ok=max_kl is None or quality.kl <= max_kl,
        max_kl=max_kl,
        output_errors=errors,
        warnings=warnings,
    )
