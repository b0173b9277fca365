"""`lowbit.compare`."""

import contextlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from lowbit.api.common import (
    DEFAULT_SHARD_SIZE,
    check_no_adapter,
    check_same_model,
    open_output,
    parse_size,
    resource_failures,
)
from lowbit.api.compress import check_output, finished_earlier
from lowbit.api.evaluate import scored_data, unknown_rounding
from lowbit.calibration.sampling import check_own_code
from lowbit.checkpoint.journal import Receipt
from lowbit.checkpoint.names import PathLike, absolute, model_name
from lowbit.checkpoint.staging import check_apart
from lowbit.errors import InputError
from lowbit.hub.locate import locate, locate_source
from lowbit.job import Job, stages
from lowbit.job.estimate import slow_cpu_warnings
from lowbit.job.output import on_devices
from lowbit.job.settings import Parts, Settings, calibration_data
from lowbit.recipe.load import RecipeSource, load_recipe
from lowbit.reporting.plot import check_plot_apart, check_plot_path, draw_comparison
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompareReport, Contender
from lowbit.sources.adapter import open_source
from lowbit.targets import settled
from lowbit.verification.gate import shortfalls, usual_limit
from lowbit.verification.kernels import choose_backend
from lowbit.verification.quality import scorable
from lowbit.verification.samples import plan_evaluation, show_first_sample
from lowbit.workers import choose_device, choose_devices

_SCRATCH = "lowbit-compare-"


@resource_failures()
def compare(
    model: PathLike,
    recipes: Sequence[RecipeSource] = (),
    outputs: Sequence[PathLike] = (),
    *,
    calibration: PathLike | None = None,
    calibration_subset: str | None = None,
    calibration_split: str | None = None,
    calibration_column: str | None = None,
    text: PathLike | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    context: int | None = None,
    windows: int | None = None,
    plot: PathLike | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    reader: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> CompareReport:
    """Score `model` under each of `recipes`, and each of `outputs` that any tool made of it, on the same data.

    The recipes' outputs are kept in the folder `output`, if that is given, unless they are ruined. `subset`, `split`
    and `column` choose a part of `text`, or of `calibration` if that is the only data set.
    """
    progress = progress or Progress()
    if isinstance(recipes, str | os.PathLike) or isinstance(outputs, str | os.PathLike) or not (recipes or outputs):
        raise InputError("There is no list of things to compare. Give one --recipe or more, or compressed folders.")
    if plot is not None:
        check_plot_path(absolute(plot))
    parts: Parts = {"subset": subset, "split": split, "column": column}
    calibration_parts: Parts = {"subset": calibration_subset, "split": calibration_split, "column": calibration_column}
    if calibration and not text:
        parts, calibration_parts = {}, {name: part or parts[name] for name, part in calibration_parts.items()}
    scored, worker = scored_data(text, parts, windows, context), choose_device(device)
    documents, loaded = scored.text if scored else None, [load_recipe(recipe) for recipe in recipes]
    names = _distinct([*(name for name, _ in loaded), *map(model_name, outputs)])
    origin = locate_source(model, revision, progress)
    original, readout = scorable(open_source(origin), worker)
    given = {name: locate(one, None, progress).folder for name, one in zip(names[len(recipes) :], outputs, strict=True)}
    for folder in given.values():
        stored, manifest = open_output(folder)
        check_no_adapter(stored)
        check_same_model(stored, manifest, original.stored, model)
        if plot is not None and manifest:
            check_plot_apart(absolute(plot), [folder / name for name in manifest.files])
    contenders, warnings = [], check_own_code(original)
    if calibration is not None and calibration == text and parts == calibration_parts:
        warnings.append("The same text calibrates and scores, which flatters calibrated recipes. Use two.")

    with _scratch_folder() as scratch:
        parent = scratch / "outputs" if output is None else absolute(output)
        shared = Settings(
            destination=parent,
            overwrite=overwrite,
            shard_size=parse_size(DEFAULT_SHARD_SIZE),
            device=worker,
            devices=choose_devices(device),
            executor=on_devices(choose_devices(device)),
            backend=choose_backend("auto", require_gpu=False),
            max_kl=math.inf,  # showing the KL is what a comparison is for
            reader=reader and reader.lower(),
            is_scratch=output is None,
            keeps_receipt=output is not None,
            other_data=scored.files if scored else (),
        )
        jobs: dict[str, Job] = {}
        for name, (_, recipe) in zip(names, loaded, strict=False):  # so that none is refused after others have run
            samples = calibration_data(recipe, calibration, calibration_parts, "calibration-")
            settings = replace(shared, destination=parent / name, calibration=samples)
            check_apart(absolute(settings.destination), given.values(), "a model to compare")
            check_output(settings)
            jobs[name] = Job(origin, settled(recipe, has_text=bool(calibration)), settings, _Prefixed(progress, name))
            for warning in slow_cpu_warnings(jobs[name]):
                warnings.append(f"{name}: {warning}")
                progress.warn(warnings[-1])
        if documents:
            show_first_sample("evaluation", documents, original.stored, progress)
        if samples := next((job.settings.calibration for job in jobs.values() if job.uses_text), None):
            show_first_sample("calibration", samples.text, original.stored, progress)
        evaluation = plan_evaluation(original, readout, documents, progress, windows, context)
        evaluation.keep_source_outputs(scratch)
        for name in names:
            folder, seconds, start = given.get(name, parent / name), None, time.perf_counter()
            if (job := jobs.pop(name, None)) and not finished_earlier(job):
                stages.run(job)
                seconds = round(time.perf_counter() - start + job.planning_seconds, 1)
            stored, manifest = open_output(folder)
            warnings += [f"{name}: {warning}" for warning in unknown_rounding(stored)]
            quality = evaluation.score(stored, _Prefixed(progress, name))
            is_kept, scores = name in given or output is not None, (quality, manifest.quality if manifest else None)
            errors = {layer: record.error for layer, record in manifest.layers.items()} if manifest else {}
            if job and is_kept and any(job.gate.finds_ruin(figures, errors) for figures in scores):
                warnings.append(f"{name} is ruined, and was not kept. 'lowbit compress --max-kl none' writes it.")
                is_kept = False
            elif shortfall := next(shortfalls(quality, usual_limit(evaluation)), None):
                warnings.append(f"{name} is ruined. {shortfall}")
            nbytes, kept_at = stored.checkpoint.shard_bytes, str(folder) if is_kept else None
            contenders.append(Contender(**dict(quality), name=name, bytes=nbytes, seconds=seconds, output=kept_at))
            if not is_kept:
                shutil.rmtree(folder)
    original.stored.checkpoint.check_unchanged()
    if plot is not None:
        draw_comparison(contenders, absolute(plot))
    for name in names[: len(recipes)]:
        Receipt(parent / name).forget()
    return CompareReport(source_bytes=original.stored.checkpoint.shard_bytes, contenders=contenders, warnings=warnings)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A temporary folder, locked while it is in use. Those that killed comparisons left behind are removed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*/lock"):
        with contextlib.suppress(OSError), FileLock(lock, blocking=False):  # a held lock raises TimeoutError
            shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH) as scratch, FileLock(Path(scratch, "lock")):
        yield absolute(scratch)


class _Prefixed(Progress):
    """Prefixes each stage with a recipe's name, and drops its warnings, which concern serving the output."""

    def __init__(self, progress: Progress, name: str) -> None:
        self.progress, self.name = progress, name

    def start(self, stage: str, total: int | None = None, unit: str = "bytes") -> None:
        self.progress.start(f"{self.name}: {stage}", total, unit)

    def advance(self, done: int) -> None:
        self.progress.advance(done)


def _distinct(names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}-{number}" for number in range(2, len(names) + 2)))
        found.append(next(candidate for candidate in candidates if candidate not in found))
    return found
