"""`lowbit.decompress`."""

from lowbit.api.common import DEFAULT_SHARD_SIZE, manifest_in, open_output, parse_size, resource_failures
from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.locate import PathLike, absolute, locate
from lowbit.checkpoint.manifest import Manifest, SourceRecord
from lowbit.checkpoint.names import CONFIG, MANIFEST
from lowbit.checkpoint.staging import check_apart, check_destination, check_space, stage
from lowbit.errors import CheckError, InputError
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import DecompressReport
from lowbit.run.executors import on_devices
from lowbit.run.output import arrange, write_files, write_shards
from lowbit.run.pool import choose_device
from lowbit.run.steps import Dense
from lowbit.sources.model import StoredModel
from lowbit.verification.checks import checksum_files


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
    """Write a compressed checkpoint's weights as an ordinary dense one."""
    progress = progress or Progress()
    destination, shard_size, worker = absolute(output), parse_size(max_shard_size), choose_device(device)
    origin = locate(model, revision, progress)
    source, _ = open_output(origin.folder)
    if not source.layers:
        raise InputError(f"{origin.folder} is not compressed. Use it as it is.")
    check_apart(destination, [origin.folder, *source.checkpoint.files.values()])
    check_destination(destination, overwrite)
    if source.bitnet.input_norm_eps is not None:
        raise InputError(f"The layers of {origin.folder} each have a norm (use_rms_norm), which no dense model has.")
    steps = [Dense.of(source, name, spec) for name, spec in source.specs().items()]
    layout = arrange(source, steps, {CONFIG: json_bytes(source.config)}, shard_size, lambda name: (name, 0))
    check_space(destination, layout.nbytes)
    if not dry_run:
        _refuse_damaged(source, progress)
        with stage(destination, overwrite) as staging:
            write_files(layout, staging)
            write_shards(layout, staging, "Decompressing", on_devices([worker]), progress)
            provenance = SourceRecord(id=origin.hub_id, revision=origin.revision)
            manifest = Manifest(source=provenance, files={}, layers={}, dense={})
            staging.add(MANIFEST, manifest.with_files(checksum_files(staging.files(), progress)).to_bytes())
            staging.publish()
    warnings = []
    if any(layer.scheme.activations for layer in source.layers.values()):
        warnings.append("The dense model does not round its activations, so its outputs differ a little.")
    return DecompressReport(
        output=str(destination),
        dry_run=dry_run,
        source_bytes=source.checkpoint.shard_bytes,
        bytes=layout.shard_bytes,
        layers=len(source.layers),
        warnings=warnings,
    )


def _refuse_damaged(source: StoredModel, progress: Progress) -> None:
    """The output gets checksums of its own, which must not vouch for damaged weights."""
    checkpoint = source.checkpoint
    if manifest := manifest_in(checkpoint.folder):
        found = checksum_files({name: checkpoint.files[name] for name in checkpoint.shards}, progress)
        if damaged := sorted(name for name, checksum in found.items() if manifest.files.get(name) != checksum):
            raise CheckError(*(f"{name} does not match its checksum. Fetch it again." for name in damaged))
