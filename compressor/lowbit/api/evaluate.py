"""`lowbit.evaluate`."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

from lowbit.api.common import (
    adapter_warnings,
    as_compressed,
    check_no_adapter,
    open_output,
    open_source_of,
    resource_failures,
)
from lowbit.api.verify import inspect, verify
from lowbit.calibration.sampling import check_own_code
from lowbit.checkpoint.files import replace_files
from lowbit.checkpoint.manifest import Manifest, manifest_in
from lowbit.checkpoint.names import CARD, MANIFEST, PathLike, absolute, is_hub_id
from lowbit.errors import CheckError, InputError
from lowbit.formats.read_only import OpaqueLayer
from lowbit.hub.card import is_edited, model_card, read_base_card, recipe_of
from lowbit.hub.locate import locate
from lowbit.job.settings import DataSet, Parts, data_set, kl_limit
from lowbit.models.stored import StoredModel
from lowbit.reporting.plot import check_plot_apart, check_plot_path, draw_errors
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import EvaluateReport, Quality, TaskScore
from lowbit.verification.gate import check_has_kl
from lowbit.verification.quality import output_errors, scorable
from lowbit.verification.samples import plan_evaluation, show_first_sample
from lowbit.verification.tasks import Tasks
from lowbit.workers import choose_device


@resource_failures()
def evaluate(
    model: PathLike,
    source: PathLike | None,
    *,
    adapter: PathLike | None = None,
    text: PathLike | None = None,
    context: int | None = None,
    windows: int | None = None,
    max_kl: float | str | None = None,
    plot: PathLike | None = None,
    revision: str | None = None,
    device: str = "auto",
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    save: bool = False,
    progress: Progress | None = None,
) -> EvaluateReport:
    """Compare `model`'s outputs with `source`'s on the data `text`. The report's `ok` is false if KL is past `max_kl`.

    With None for `source`, it is the hub model that `model` was made from.
    With `plot`, a PNG, SVG or PDF file, each layer's output error is measured and drawn too.
    `tasks` are names or YAML files for lm-eval, which runs at most `limit` examples of each on both models.
    With `save`, the figures are recorded in the model's folder, for its card.
    """
    progress = progress or Progress()
    most_kl = kl_limit(max_kl)
    most_kl = None if most_kl == math.inf else most_kl
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    if limit is not None and (limit < 1 or not names):
        raise InputError("--limit is the number of examples for each of --tasks. Give both, and a limit of 1 or more.")
    if save and not _is_own_folder(absolute(model)):
        raise InputError(
            f"--save needs a local folder that 'lowbit compress' wrote, and {model} is none. Leave it out."
        )
    if plot is not None:
        check_plot_path(absolute(plot))
    data = scored_data(text, {"subset": subset, "split": split, "column": column}, windows, context)
    documents, worker = data.text if data else None, choose_device(device)
    stored, manifest = open_output(locate(model, revision, progress).folder)
    check_no_adapter(stored)
    if source is None:
        source, adapter = _recorded_source(model, manifest, adapter)
    original = open_source_of(stored, manifest, source, adapter, progress)
    if plot is not None:
        check_plot_apart(
            absolute(plot), [stored.checkpoint.folder / name for name in manifest.files] if manifest else []
        )
    lazy, readout = scorable(original, worker)
    if most_kl is not None:
        check_has_kl(readout, "--max-kl")
    harness = Tasks(names, limit, lazy) if names else None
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
        if documents:
            show_first_sample("evaluation", documents, original, progress)
        evaluation = plan_evaluation(lazy, readout, documents, progress, windows, context)
        quality = evaluation.score(stored)
        scores = harness.scores(stored, worker, progress) if harness else []
    stored.checkpoint.check_unchanged()
    original.checkpoint.check_unchanged()
    errors = {}
    if plot is not None:
        balanced = as_compressed(original, stored, manifest, worker, progress)
        errors = output_errors(stored, balanced, evaluation.answered, worker, progress)
        draw_errors(errors, absolute(plot))
    warnings = adapter_warnings(manifest, original) + unknown_rounding(stored) + check_own_code(lazy)
    if windows is not None and quality.windows < windows:
        warnings.append(f"The data has only {quality.windows} of the {windows} {quality.unit}.")
    if save and manifest:
        warnings += _save(quality.anonymous(), scores, stored, manifest, progress)
    return EvaluateReport(
        **dict(quality),
        ok=most_kl is None or (quality.kl or 0) <= most_kl,
        max_kl=most_kl,
        tasks=scores,
        output_errors=errors,
        saved=save,
        warnings=warnings,
    )


def _recorded_source(
    model: PathLike, manifest: Manifest | None, adapter: PathLike | None
) -> tuple[str, PathLike | None]:
    """The hub ids in an output's record. A local source's path is private, and is not recorded."""
    hub_id = manifest.source.id if manifest and manifest.layers else None
    if not (manifest and hub_id and is_hub_id(hub_id)):
        raise InputError(f"{model} does not name a hub model as its source. Give that with --source.")
    merged = manifest.adapter.id if manifest.adapter else None
    if manifest.adapter and not (adapter or (merged and is_hub_id(merged))):
        raise InputError(f"A local adapter was merged into {model}. Give that with --adapter.")
    return hub_id, adapter or merged


def scored_data(text: PathLike | None, parts: Parts, windows: int | None, context: int | None) -> DataSet | None:
    if (context is not None and context < 3) or (windows is not None and windows < 1):
        raise InputError("--context must be at least 3, and --windows at least 1.")
    return data_set(text, parts, "--eval-data")


def unknown_rounding(stored: StoredModel) -> list[str]:
    if any(isinstance(layer, OpaqueLayer) and layer.has_unknown_activations for layer in stored.layers.values()):
        return ["This model rounds activations in a way that lowbit does not know, so the figures leave it out."]
    return []


def _is_own_folder(folder: Path) -> bool:
    """Figures are saved only in a folder of the user's own. The files of a hub snapshot are links into the cache."""
    manifest = manifest_in(folder)
    return bool(manifest and manifest.layers) and not (folder / MANIFEST).is_symlink()


def _save(
    quality: Quality, scores: list[TaskScore], stored: StoredModel, manifest: Manifest, progress: Progress
) -> list[str]:
    """The scores of other tasks, which were saved earlier, are kept."""
    folder, files, rerun = stored.checkpoint.folder, {}, {score.task for score in scores}
    scores = [score for score in manifest.tasks if score.task not in rerun] + scores
    was_edited = is_edited(folder, manifest)
    manifest = manifest.model_copy(update={"quality": quality, "tasks": scores})
    if was_edited:
        warnings = [f"{CARD} was edited, so it is left as it is. The figures are in {MANIFEST}."]
    else:
        base_card, warnings = read_base_card(folder / CARD)
        files[CARD] = model_card(base_card, recipe_of(folder), manifest, inspect(folder), stored.config).encode()
        manifest = manifest.with_files(manifest.files | {CARD: hashlib.sha256(files[CARD]).hexdigest()})
    replace_files(folder, files | {MANIFEST: manifest.to_bytes()})
    progress.published(f"The figures were saved in {folder}.")
    return warnings
