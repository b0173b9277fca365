"""`lowbit.decompress`."""

import glob

from lowbit.api.common import DEFAULT_SHARD_SIZE, manifest_in, open_output, parse_size, resource_failures
from lowbit.checkpoint.adapter import locate_source, record_of
from lowbit.checkpoint.destination import check_apart, check_destination
from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.locate import Origin, PathLike, absolute
from lowbit.checkpoint.manifest import Manifest, SourceRecord
from lowbit.checkpoint.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIG, MANIFEST, RECIPE, VOCABULARIES
from lowbit.checkpoint.shards import Layout
from lowbit.checkpoint.side_files import side_files, without_local_paths
from lowbit.checkpoint.staging import check_space, stage
from lowbit.errors import CheckError, InputError
from lowbit.hub.card import dense_card, source_card
from lowbit.models.experts import SEPARATE
from lowbit.plan.repacking import source_schemes
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import DecompressReport
from lowbit.run.executors import on_devices
from lowbit.run.output import arrange, write_files, write_shards
from lowbit.run.pool import choose_device
from lowbit.run.steps import dense_steps
from lowbit.sources.adapter import merge_adapter
from lowbit.sources.model import StoredModel, compression_of
from lowbit.verification.checks import checksum_files, checksum_problems, stray_problems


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
    is_stale = compression_of(checkpoint) and not source.bitnet.master_weights
    if not (source.layers or adapter or is_stale or (checkpoint.is_gguf and source.plain)):
        raise InputError(f"{origin.folder} is not compressed. Use it as it is.")
    check_apart(destination, [*checkpoint.files.values(), *(adapter or checkpoint).files.values()])
    if source.bitnet.input_norm_eps is not None:
        raise InputError(f"The layers of {origin.folder} each have a norm (use_rms_norm), which no dense model has.")
    has_experts = any(SEPARATE.match(name) for name in (*source.layers, *source.matrices))
    steps = dense_steps(source, source.specs(), source.survey().stacks if has_experts else {})
    config = source.config
    if checkpoint.is_gguf and not source.layers:  # so that loading does not round F16 or F32 weights to bf16
        largest = max(source.specs().values(), key=lambda spec: spec.size)
        config = config | {"dtype": str(largest.dtype).removeprefix("torch.")}
    documents, private = without_local_paths({CONFIG: json_bytes(config)})
    earlier = manifest_in(origin.folder)
    beside = side_files(checkpoint, [glob.escape(name) for name in earlier.included] if earlier else ())
    layout = arrange(source, steps, documents, Layout(shard_size), beside)
    check_space(destination, layout.nbytes)
    base_card, warnings = source_card(checkpoint, ())
    warnings += private + beside.warnings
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
    if source.checkpoint.is_gguf and source.checkpoint.files.keys().isdisjoint(VOCABULARIES):
        warnings.append("No tokenizer lies beside the GGUF, so the output has none. Copy the original model's.")
    return DecompressReport(
        output=str(destination),
        dry_run=dry_run,
        source_bytes=source.checkpoint.shard_bytes,
        bytes=layout.shard_bytes,
        layers=len(source.layers),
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
    names = stored.checkpoint.files.keys()
    is_stray = manifest and ADAPTER_CONFIG in names and names.isdisjoint(ADAPTER_WEIGHTS)
    source = stored if is_stray else merge_adapter(stored, origin)
    problems = stray_problems(source.checkpoint, manifest)
    if manifest and not dry_run:
        files = {
            name: path for name, path in stored.checkpoint.files.items() if name in manifest.files and path.exists()
        }
        problems += checksum_problems(manifest, checksum_files(files, progress))
    if problems:
        raise CheckError(*problems)
    return source
