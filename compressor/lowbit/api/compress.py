"""`lowbit.compress`: plan, compress, verify, publish."""

import contextlib
import functools
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lowbit.api.common import DEFAULT_SHARD_SIZE, parse_size, resource_failures
from lowbit.api.verify import verify as verify_folder
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Origin
from lowbit.checkpoint.journal import Receipt
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST, QUANTIZER_CONFIGS, PathLike, absolute, model_name
from lowbit.checkpoint.staging import check_apart, check_destination
from lowbit.errors import InputError
from lowbit.hub.card import read_card
from lowbit.hub.locate import look_up_source
from lowbit.job import Job, stages
from lowbit.job.choice import choose_recipe, target_of_program
from lowbit.job.estimate import estimate, slow_cpu_warnings
from lowbit.job.output import on_devices
from lowbit.job.ray_cluster import on_ray
from lowbit.job.settings import Parts, Settings, calibration_data, data_set, kl_limit
from lowbit.models.stored import QUANTIZATION_CONFIG
from lowbit.plan.source import needs_weights
from lowbit.recipe.bundled import bundled_recipes
from lowbit.recipe.load import RecipeSource, load_recipe, with_budget
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import CompressReport
from lowbit.sources.adapter import open_source
from lowbit.targets import settled
from lowbit.verification.kernels import choose_backend
from lowbit.workers import choose_device, choose_devices

if TYPE_CHECKING:
    from lowbit.hub.download import Snapshot


@resource_failures()
def compress(
    model: PathLike,
    recipe: RecipeSource | None,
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
    max_kl: float | str | None = None,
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
    fit: int | str | None = None,
    context: int | str | None = None,
    target_kl: float | None = None,
    eval_data: PathLike | None = None,
    eval_subset: str | None = None,
    eval_split: str | None = None,
    eval_column: str | None = None,
    reader: str | None = None,
    include: str | Sequence[str] = (),
    progress: Progress | None = None,
) -> CompressReport:
    """Compress `model`, a folder or hub id, into `output`, which appears only once it is verified.

    `recipe` is a file, a bundled name or a mapping. With None, one is chosen for `reader`.
    `output` defaults to `./<model name>-<recipe name>`.
    `adapter` is a LoRA adapter to merge on the way. One that is given as `model` brings its base.
    `calibration` is a file, a folder or a hub data set, of which `subset`, `split` and `column` choose a part.
    `size`, or a mean number of `bits`, is a budget within which each layer's width is chosen. So is the memory to `fit`
    in, with a cache of `context` tokens. `target_kl` gives the smallest output within that KL.
    A job that can ruin the model measures it, on `eval_data` if given. `max_kl` is 2 there, and "none" lifts it.
    `reader` says where the output will run, and `include` has globs of side files that no loader needs.
    Raises InputError, ResourceError, or CheckError if verification fails or KL is past `max_kl`.
    """
    progress, reader, choice = progress or Progress(), reader and reader.lower(), None
    look_up = functools.cache(lambda: look_up_source(model, revision, adapter, progress))
    if recipe is None:
        target = target_of_program(reader) if reader else None
        with _without_download(*look_up()) as stubbed:
            choice = choose_recipe(target, open_source(stubbed), bool(calibration), choose_device(device))
        progress.start(f"Chose {choice}")
        recipe = bundled_recipes()[choice.name]
    recipe_name, parsed = load_recipe(recipe)
    size = None if size is None else parse_size(size, "--size")
    parsed = with_budget(parsed, {"size": size, "bits": bits, "kl": target_kl, "memory": fit, "context": context})
    parsed = settled(parsed, has_text=bool(calibration))
    if require_gpu and not verify:
        raise InputError("--require-gpu asks for verification, and --no-verify skips it. Leave out one of them.")
    if push_to_hub and not verify:
        raise InputError("Only a verified model is uploaded. Leave out --no-verify, or --push-to-hub.")
    if not push_to_hub and (private or branch or base_model):
        raise InputError("--private, --branch and --base-model belong to an upload. Add --push-to-hub REPO.")
    parts: Parts = {"subset": subset, "split": split, "column": column}
    eval_parts: Parts = {"subset": eval_subset, "split": eval_split, "column": eval_column}
    if eval_data and not calibration_data(parsed, calibration, {}):  # the one data set takes either kind of option
        parts, eval_parts = {}, {name: part or parts[name] for name, part in eval_parts.items()}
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
        calibration=calibration_data(parsed, calibration, parts),
        evaluation=data_set(eval_data, eval_parts, "--eval-data", "eval-"),
        max_kl=kl_limit(max_kl),
        choice=choice,
        reader=reader,
        include=[include] if isinstance(include, str) else include,
        keeps_receipt=bool(push_to_hub),
        source_options=shlex.join(
            ["--source", os.fspath(model), *(["--adapter", os.fspath(adapter)] if adapter else [])]
        ),
    )
    check_apart(settings.destination, filter(Path.exists, [absolute(model)]))
    check_output(settings)
    origin, snapshot = look_up()
    if push_to_hub:
        from lowbit.api.push import prepare_push, push_verified

        adapter_id = origin.adapter.hub_id if origin.adapter else None
        repository = prepare_push(push_to_hub, private, branch, base_model or origin.hub_id, progress, adapter_id)
        read_card(origin.folder / CARD)  # raises now what would stop the upload later
    if snapshot and _headers_suffice(snapshot) and not (needs_weights(parsed) or parsed.budget):
        with _without_download(origin, snapshot) as stubbed:
            rehearsal = Job(stubbed, parsed, settings, progress)
            if dry_run:
                rehearsal.announce()
                return _dry_report(rehearsal)
    if snapshot:
        snapshot.fetch_weights()
    job = Job(origin, parsed, settings, progress)
    job.warnings += [] if dry_run else slow_cpu_warnings(job)
    job.announce()
    if dry_run:
        return _dry_report(job)
    report = finished_earlier(job) or stages.run(job)
    if push_to_hub and report.verification:
        manifest = read_manifest(settings.destination / MANIFEST)
        pushed = push_verified(settings.destination, manifest, repository, base_model, report.verification, progress)
        report = report.model_copy(
            update={"pushed": pushed, "warnings": [*dict.fromkeys(report.warnings + pushed.warnings)]}
        )
    return report


def check_output(settings: Settings) -> None:
    """Refuse a destination that holds an input, or that may not be replaced."""
    check_apart(settings.destination, filter(Path.exists, settings.data_files), "the data")
    if not (settings.keeps_receipt and Receipt(settings.destination).exists()):
        check_destination(settings.destination, settings.overwrite)


def _dry_report(job: Job) -> CompressReport:
    if job.is_search_for_kl:
        job.warnings.append("This size is a first guess. A real run measures its KL, and may try a few others.")
    return job.report().model_copy(update={"estimate": estimate(job)})


def finished_earlier(job: Job) -> CompressReport | None:
    """The report of a job's output, if an earlier run published it and it still verifies."""
    folder = job.settings.destination
    if not (manifest := job.published_earlier()):
        return None
    if not (verification := verify_folder(folder, require_gpu=job.settings.require_gpu, progress=job.progress)).ok:
        return None
    job.records, job.quality, job.verification = dict(manifest.layers), manifest.quality, verification
    job.distillation, job.resumed = manifest.distillation, "the finished output"
    job.folder_bytes = sum((folder / name).stat().st_size for name in (*manifest.files, MANIFEST))
    return job.report()


@contextlib.contextmanager
def _without_download(origin: Origin, snapshot: "Snapshot | None") -> Iterator[Origin]:
    """The model with headers in place of the weights that are not here yet, unless it cannot be opened so."""
    if snapshot and _headers_suffice(snapshot):
        with snapshot.stubbed_files() as files:
            yield replace(origin, files=files)
        return
    if snapshot:
        snapshot.fetch_weights()
    yield origin


def _headers_suffice(snapshot: "Snapshot") -> bool:
    if any((snapshot.folder / name).exists() for name in QUANTIZER_CONFIGS):
        return False
    suffixes = {Path(name).suffix for name in snapshot.absent_shards}
    return suffixes == {".safetensors"} and QUANTIZATION_CONFIG not in read_json(snapshot.folder / CONFIG)
