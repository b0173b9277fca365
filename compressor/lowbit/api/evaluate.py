"""`lowbit.evaluate`."""

import hashlib
from pathlib import Path

from lowbit.api.common import (
    adapter_warnings,
    as_compressed,
    check_max_kl,
    manifest_in,
    open_output,
    open_source_of,
    resource_failures,
)
from lowbit.api.inspect import inspect
from lowbit.api.verify import verify
from lowbit.calibration.text import Text, read_documents
from lowbit.checkpoint.files import replace_files
from lowbit.checkpoint.locate import PathLike, absolute, locate
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, MANIFEST
from lowbit.errors import CheckError, InputError
from lowbit.formats.read_only import OpaqueLayer
from lowbit.hub.card import is_edited, model_card, read_base_card
from lowbit.reporting.plot import check_plot_path, draw_errors
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import EvaluateReport, Quality
from lowbit.run.pool import choose_device
from lowbit.sources.model import StoredModel
from lowbit.verification.quality import measure_quality, output_errors


@resource_failures()
def evaluate(
    model: PathLike,
    source: PathLike,
    *,
    adapter: PathLike | None = None,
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
    save: bool = False,
    progress: Progress | None = None,
) -> EvaluateReport:
    """Compare `model`'s predictions with `source`'s. The report's `ok` is false if KL is past `max_kl`.

    With `plot`, a PNG, SVG or PDF file, each layer's output error is measured and drawn too.
    With `save`, the figures are recorded in the model's folder, for its card.
    """
    progress = progress or Progress()
    check_max_kl(max_kl)
    if save and not _is_own_folder(absolute(model)):
        raise InputError(
            f"--save needs a local folder that 'lowbit compress' wrote, and {model} is none. Leave it out."
        )
    if plot is not None:
        check_plot_path(absolute(plot))
    documents, worker = scored_text(text, subset, split, column, windows, context), choose_device(device)
    stored, manifest = open_output(locate(model, revision, progress).folder)
    original = open_source_of(stored, manifest, source, adapter, progress)
    if plot is not None and not stored.layers:
        raise InputError(f"{model} has no compressed layers to draw. Leave out --plot.")
    if save and not (checked := verify(model, source=source, adapter=adapter, progress=progress)).ok:
        raise CheckError(
            "Verification failed, so nothing was measured or saved.",
            *checked.problems,
            *adapter_warnings(manifest, original),
            report=checked,
        )
    with stored.checkpoint.blamed_if_changed(), original.checkpoint.blamed_if_changed():
        quality = measure_quality(stored, original, worker, progress, documents, windows, context)
    stored.checkpoint.check_unchanged()
    original.checkpoint.check_unchanged()
    errors = {}
    if plot is not None:
        errors = output_errors(
            stored, as_compressed(original, stored, manifest, worker, progress), worker, progress, documents
        )
        draw_errors(errors, absolute(plot))
    warnings = adapter_warnings(manifest, original) + unknown_rounding(stored)
    if windows is not None and quality.windows < windows:
        warnings.append(f"The text has only {quality.windows} of the {windows} windows.")
    if save and manifest:
        warnings += _save(quality, stored, manifest, progress)
    return EvaluateReport(
        **dict(quality),
        ok=max_kl is None or quality.kl <= max_kl,
        max_kl=max_kl,
        output_errors=errors,
        saved=save,
        warnings=warnings,
    )


def scored_text(
    text: PathLike | None,
    subset: str | None,
    split: str | None,
    column: str | None,
    windows: int | None,
    context: int | None,
) -> Text | None:
    if (context is not None and context < 3) or (windows is not None and windows < 1):
        raise InputError("--context must be at least 3, and --windows at least 1.")
    if text is None and (subset or split or column):
        raise InputError("--subset, --split and --column choose a part of a data set. Name one with --text.")
    return None if text is None else read_documents(text, subset, split, column)


def unknown_rounding(stored: StoredModel) -> list[str]:
    if any(isinstance(layer, OpaqueLayer) and layer.has_unknown_activations for layer in stored.layers.values()):
        return ["This model rounds activations in a way that lowbit does not know, so the figures leave it out."]
    return []


def _is_own_folder(folder: Path) -> bool:
    """Not a snapshot in the hub's cache, whose files are links."""
    manifest = manifest_in(folder)
    return bool(manifest and manifest.layers) and not (folder / MANIFEST).is_symlink()


def _save(quality: Quality, stored: StoredModel, manifest: Manifest, progress: Progress) -> list[str]:
    folder, manifest = stored.checkpoint.folder, manifest.model_copy(update={"quality": quality})
    files = {}
    if is_edited(folder, manifest):
        warnings = [f"{CARD} was edited, so it is left as it is. The figures are in {MANIFEST}."]
    else:
        base_card, warnings = read_base_card(folder / CARD)
        files[CARD] = model_card(base_card, folder, manifest, inspect(folder), stored.config).encode()
        manifest = manifest.with_files(manifest.files | {CARD: hashlib.sha256(files[CARD]).hexdigest()})
    replace_files(folder, files | {MANIFEST: manifest.to_bytes()})
    progress.published(f"The figures were saved in {folder}.")
    return warnings
