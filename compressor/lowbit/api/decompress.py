"""`lowbit.decompress`."""

import glob

from lowbit.api.common import DEFAULT_SHARD_SIZE, open_output, parse_size, resource_failures
from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.folder import Origin
from lowbit.checkpoint.manifest import Manifest, SourceRecord, manifest_in
from lowbit.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    MANIFEST,
    RECIPE,
    PathLike,
    absolute,
)
from lowbit.checkpoint.shards import Layout
from lowbit.checkpoint.side_files import side_files, without_local_paths
from lowbit.checkpoint.staging import check_apart, check_destination, check_space, stage
from lowbit.errors import CheckError, InputError
from lowbit.hub.card import dense_card, source_card
from lowbit.hub.locate import locate_source
from lowbit.job.output import arrange, on_devices, write_files, write_shards
from lowbit.job.steps import dense_steps
from lowbit.models.matrix import EXPERT_NAME
from lowbit.models.stored import StoredModel
from lowbit.plan.source import source_schemes
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import DecompressReport
from lowbit.sources import compression_of, container_of
from lowbit.sources.adapter import merge_adapter
from lowbit.sources.peft import record_of
from lowbit.verification.checks import checksum_files, checksum_problems, stray_problems
from lowbit.workers import choose_device


@resource_failures()
def decompress(
    model: PathLike,
    output: PathLike,
    *,
    revision: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    progress: Progress | None = None,
) -> DecompressReport:
    """Write a compressed checkpoint's weights as an ordinary dense one, with its adapter merged if it has one."""
    progress = progress or Progress()
    destination, shard_size, worker = absolute(output), parse_size(max_shard_size), choose_device(device)
    origin = locate_source(model, revision, progress)
    check_apart(destination, [origin.folder, (origin.adapter or origin).folder])
    check_destination(destination, overwrite)
    source = _open_checked(origin, dry_run, progress)
    checkpoint, adapter = source.checkpoint, source.checkpoint.adapter
    container = container_of(checkpoint)
    is_declared = compression_of(checkpoint) and not source.ternary.master_weights  # if only in its config
    if not (source.layers or adapter or is_declared or (source.plain and not container.loads_in_transformers)):
        raise InputError(f"{origin.folder} is not compressed. Use it as it is.")
    check_apart(destination, [*checkpoint.files.values(), *(adapter or checkpoint).files.values()])
    if source.ternary.input_norm_eps is not None:
        raise InputError(f"The layers of {origin.folder} each have a norm (use_rms_norm), which no dense model has.")
    layers = len(source.layers)
    source, notes = container.decompressed(source)
    has_experts = any(EXPERT_NAME.match(name) for name in (*source.layers, *source.matrices))
    steps = dense_steps(source, source.specs(), source.survey().stacks if has_experts else {})
    documents, private = without_local_paths({CONFIG: json_bytes(source.config)})
    earlier = manifest_in(origin.folder)
    beside = side_files(source.checkpoint, [glob.escape(name) for name in earlier.included] if earlier else ())
    layout = arrange(source, steps, documents, Layout(shard_size), beside)
    check_space(destination, layout.nbytes)
    base_card, warnings = source_card(source.checkpoint, ())
    warnings += private + beside.warnings + notes
    if not dry_run:
        with stage(destination, overwrite) as staging, source.checkpoint.blamed_if_changed():
            write_files(layout, staging)
            staging.add(CARD, dense_card(base_card, origin.hub_id).encode())
            write_shards(layout, staging, "Decompressing", on_devices([worker]), progress)
            manifest = Manifest(
                source=SourceRecord(id=origin.hub_id, revision=origin.revision),
                adapter=record_of(origin.adapter, adapter) if origin.adapter and adapter else None,
                source_schemes=source_schemes(source),
                files={},
                included=beside.included,
                layers={},
                dense={},
            )
            staging.add(MANIFEST, manifest.with_files(checksum_files(staging.files(), progress)).to_bytes())
            source.checkpoint.check_unchanged()
            warnings += staging.publish(progress)
    if any(layer.scheme.activations for layer in source.layers.values()):
        warnings.append("The dense model does not round its activations, so its outputs differ a little.")
    return DecompressReport(
        output=str(destination),
        dry_run=dry_run,
        source_bytes=source.checkpoint.shard_bytes,
        bytes=layout.shard_bytes,
        layers=layers,
        left_out=[name for name in beside.left_out if name != RECIPE],
        warnings=warnings,
    )


def _open_checked(origin: Origin, dry_run: bool, progress: Progress) -> StoredModel:
    """Fail as `verify` does. The output gets checksums of its own, which must not vouch for damaged files."""
    manifest = manifest_in(origin.folder)
    try:
        stored, _ = open_output(origin.folder)
    except InputError as error:
        if manifest is None:
            raise
        raise CheckError(*error.problems) from None
    files = stored.checkpoint.files
    has_stray_adapter_config = manifest and ADAPTER_CONFIG in files and files.keys().isdisjoint(ADAPTER_WEIGHTS)
    source = stored if has_stray_adapter_config else merge_adapter(stored, origin)
    problems = stray_problems(source.checkpoint, manifest)
    if manifest and not dry_run:
        listed = {name: path for name, path in files.items() if name in manifest.files and path.exists()}
        problems += checksum_problems(manifest, checksum_files(listed, progress))
    if problems:
        raise CheckError(*problems)
    return source
