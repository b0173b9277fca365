"""`lowbit.compare`."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from lowbit.api.common import check_same_model, open_output, resource_failures
from lowbit.api.compress import compress
from lowbit.api.evaluate import scored_text, unknown_rounding
from lowbit.checkpoint import data
from lowbit.checkpoint.adapter import look_up_source
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.locate import PathLike, absolute, locate, model_name
from lowbit.errors import InputError
from lowbit.recipe.load import RecipeSource, load_recipe
from lowbit.reporting.plot import check_plot_path, draw_comparison
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompareReport, Contender
from lowbit.run.pool import choose_device
from lowbit.runtime.language import require_language_model
from lowbit.runtime.lazy_model import LazyModel
from lowbit.sources.adapter import open_source
from lowbit.verification.quality import predictions, sample_text, score


@resource_failures()
def compare(
    model: PathLike,
    recipes: Sequence[RecipeSource] = (),
    outputs: Sequence[PathLike] = (),
    *,
    calibration: PathLike | None = None,
    text: PathLike | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    context: int | None = None,
    windows: int | None = None,
    plot: PathLike | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> CompareReport:
    """Score `model` under each of `recipes`, and each of `outputs` that any tool made of it, on the same text.

    The recipes' outputs are kept in the folder `output`, if that is given. `subset`, `split` and `column` choose a
    part of `text`.
    """
    progress = progress or Progress()
    if isinstance(recipes, str | os.PathLike) or isinstance(outputs, str | os.PathLike) or not (recipes or outputs):
        raise InputError("There is no list of things to compare. Give one --recipe or more, or compressed folders.")
    if plot is not None:
        check_plot_path(absolute(plot))
    documents, worker = scored_text(text, subset, split, column, windows, context), choose_device(device)
    names = _distinct([*(load_recipe(recipe)[0] for recipe in recipes), *map(model_name, outputs)])
    origin, snapshot = look_up_source(model, revision, None, progress)
    if snapshot:
        snapshot.fetch_weights()
    original = LazyModel(open_source(origin), worker)
    require_language_model(original.model)
    given = {name: locate(one, None, progress).folder for name, one in zip(names[len(recipes) :], outputs, strict=True)}
    for folder in given.values():
        check_same_model(*open_output(folder), original.stored, model)
    run = partial(compress, model, revision=revision, overwrite=overwrite, device=device, calibration=calibration)
    contenders, warnings = [], []
    if calibration is not None and calibration == text and split is None:
        warnings.append("The same text calibrates and scores, which flatters calibrated recipes. Use two.")

    with tempfile.TemporaryDirectory(prefix="lowbit-") as scratch:
        home = Path(scratch) / "outputs" if output is None else absolute(output)
        planned = dict(zip(names, recipes, strict=False))
        for name, recipe in planned.items():  # so that no recipe is refused after the others have run
            run(recipe, home / name, dry_run=True)
        tokens = sample_text(original, documents, windows, context, progress)
        progress.start("Running the source")
        logits = _saved(predictions(original, tokens), Path(scratch))
        for name in names:
            folder, seconds, start = given.get(name, home / name), None, time.perf_counter()
            if name in planned:
                report = run(planned[name], folder, progress=_Named(progress, name))
                seconds = round(time.perf_counter() - start, 1)
                warnings += [f"{name}: {report.warnings[0]}"] if report.damaging else []
            stored, _ = open_output(folder)
            warnings += [f"{name}: {warning}" for warning in unknown_rounding(stored)]
            source_logits = (data.read(location, worker) for location in logits)
            quality = score(LazyModel(stored, worker), tokens, source_logits, documents, _Named(progress, name))
            is_kept = name in given or output is not None
            facts = {
                "bytes": stored.checkpoint.shard_bytes,
                "seconds": seconds,
                "output": str(folder) if is_kept else None,
            }
            contenders.append(Contender.model_validate({"name": name, **dict(quality), **facts}))
            if not is_kept:
                shutil.rmtree(folder)
    original.stored.checkpoint.check_unchanged()
    if plot is not None:
        draw_comparison(contenders, absolute(plot))
    return CompareReport(source_bytes=original.stored.checkpoint.shard_bytes, contenders=contenders, warnings=warnings)


class _Named(Progress):
    """One contender's stages. Its warnings are of using the output, which a comparison does not do."""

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


def _saved(tensors: Iterable[Tensor], folder: Path) -> list[Location]:
    locations = []
    for index, tensor in enumerate(tensors):
        locations.append(Location(Spec(tensor.dtype, tuple(tensor.shape)), folder / f"logits-{index}", 0))
        locations[-1].path.touch()
        data.write(locations[-1], tensor)
    return locations
