"""`lowbit.compress`: plan, compress, verify, publish."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lowbit.api.common import DEFAULT_SHARD_SIZE, check_max_kl, parse_size, resource_failures, text_parts
from lowbit.api.job import Job, Settings
from lowbit.checkpoint.adapter import look_up_source
from lowbit.checkpoint.destination import check_apart, check_destination
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.locate import Origin, PathLike, absolute, model_name
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST, QUANTIZER_CONFIGS
from lowbit.checkpoint.pending import PendingUpload
from lowbit.errors import InputError
from lowbit.hub.card import read_card
from lowbit.plan.measurements import needs_weights
from lowbit.recipe.load import RecipeSource, load_recipe, with_budget
from lowbit.recipe.schema import Recipe
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompressReport
from lowbit.run.executors import on_devices
from lowbit.run.pool import choose_device, choose_devices
from lowbit.run.ray_cluster import on_ray
from lowbit.targets.base import QUANTIZATION_CONFIG
from lowbit.verification.kernels import choose_backend

if TYPE_CHECKING:
    from lowbit.checkpoint.download import Snapshot


@resource_failures()
def compress(
    model: PathLike,
    recipe: RecipeSource,
    output: PathLike | None = None,
    *,
    revision: str | None = None,
    adapter: PathLike | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    verify: bool = True,
    require_gpu: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    calibration: PathLike | None = None,
    max_kl: float | None = None,
    push_to_hub: str | None = None,
    private: bool = False,
    branch: str | None = None,
    base_model: str | None = None,
    ray: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    progress: Progress | None = None,
) -> CompressReport:
    """Compress `model`, a folder or hub id, into `output`, which appears only once it is verified.

    `recipe` is a file, a bundled name or a mapping. `output` defaults to `./<model name>-<recipe name>`.
    `adapter` is a LoRA adapter to merge on the way. One that is given as `model` brings its base.
    `calibration` is a file, a folder or a hub data set, of which `subset`, `split` and `column` choose a part.
    `size`, or a mean number of `bits`, is a budget within which each layer's width is chosen.
    Raises InputError, ResourceError, or CheckError if verification fails or KL is past `max_kl`.
    """
    progress = progress or Progress()
    recipe_name, parsed = load_recipe(recipe)
    parsed = with_budget(parsed, None if size is None else parse_size(size, "--size"), bits)
    parsed = parsed.settled(has_text=bool(calibration))
    check_max_kl(max_kl)
    if require_gpu and not verify:
        raise InputError("--require-gpu asks for verification, and --no-verify skips it. Leave out one of them.")
    if push_to_hub and not verify:
        raise InputError("Only a verified model is uploaded. Leave out --no-verify, or --push-to-hub.")
    if not push_to_hub and (private or branch or base_model):
        raise InputError("--private, --branch and --base-model belong to an upload. Add --push-to-hub REPO.")
    settings = Settings(
        destination=absolute(f"{model_name(model)}-{recipe_name}" if output is None else output),
        overwrite=overwrite,
        shard_size=parse_size(max_shard_size),
        device=choose_device(device),
        devices=choose_devices(device),
        executor=on_ray(ray, device) if ray else on_devices(choose_devices(device)),
        on_cluster=bool(ray),
        backend=choose_backend("auto", require_gpu) if verify else None,
        require_gpu=require_gpu,
        calibration=calibration,
        text_parts=text_parts(subset, split, column),
        max_kl=max_kl,
        has_budget=parsed.budget is not None,
        uploads=bool(push_to_hub),
    )
    check_apart(settings.destination, filter(Path.exists, [absolute(model)]))
    may_resume_upload = settings.uploads and not dry_run and PendingUpload(settings.destination).exists()
    if not may_resume_upload:
        check_destination(settings.destination, overwrite)
    origin, snapshot = look_up_source(model, revision, adapter, progress)
    if push_to_hub:
        from lowbit.api.push import prepare_push, push_verified

        adapter_id = origin.adapter.hub_id if origin.adapter else None
        target = prepare_push(
            push_to_hub,
            private,
            branch,
            base_model or origin.hub_id,
            progress,
            adapter_id,
        )
        read_card(origin.folder / CARD)  # raises now what would stop the upload later
    if snapshot and _can_rehearse(snapshot, parsed):
        with snapshot.stand_in() as files:
            rehearsal = Job(replace(origin, files=files), parsed, settings, progress)
            if dry_run:
                return rehearsal.announce().report()
    if snapshot:
        snapshot.fetch_weights()
    job = _plan(origin, parsed, settings, progress).announce()
    if dry_run:
        return job.report()
    report = (job.finished_earlier() if may_resume_upload else None) or job.run()
    if push_to_hub and report.verification:
        manifest = read_manifest(settings.destination / MANIFEST)
        pushed = push_verified(settings.destination, manifest, target, base_model, report.verification, progress)
        report = report.model_copy(
            update={"pushed": pushed, "warnings": [*dict.fromkeys(report.warnings + pushed.warnings)]}
        )
    return report


def _plan(origin: Origin, recipe: Recipe, settings: Settings, progress: Progress) -> Job:
    if recipe.budget is None:
        return Job(origin, recipe, settings, progress)
    from lowbit.api.budget import job_within

    return job_within(recipe.budget, recipe, partial(Job, origin, settings=settings, progress=progress))


def _can_rehearse(snapshot: "Snapshot", recipe: Recipe) -> bool:
    """Whether to plan from the headers before downloading."""
    if needs_weights(recipe) or recipe.budget:
        return False
    if any((snapshot.folder / name).exists() for name in QUANTIZER_CONFIGS):
        return False
    suffixes = {Path(name).suffix for name in snapshot.absent_shards}
    return suffixes == {".safetensors"} and QUANTIZATION_CONFIG not in read_json(snapshot.folder / CONFIG)
