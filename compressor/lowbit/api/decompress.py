"""`lowbit.decompress`."""

from pathlib import Path

from lowbit.api.common import DEFAULT_SHARD_SIZE, manifest_in, open_output, parse_size, resource_failures
from lowbit.checkpoint.destination import check_apart, check_destination
from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.locate import PathLike, absolute, locate
from lowbit.checkpoint.manifest import Manifest, SourceRecord
from lowbit.checkpoint.names import CARD, CONFIG, MANIFEST, VOCABULARIES
from lowbit.checkpoint.shards import Layout
from lowbit.checkpoint.side_files import card_of
from lowbit.checkpoint.staging import check_space, stage
from lowbit.errors import CheckError, InputError
from lowbit.hub.card import dense_card, read_base_card
from lowbit.models.experts import SEPARATE
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import DecompressReport
from lowbit.run.executors import on_devices
from lowbit.run.output import arrange, write_files, write_shards
from lowbit.run.pool import choose_device
from lowbit.run.steps import dense_steps
from lowbit.sources.model import StoredModel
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
    """Write a compressed checkpoint's weights as an ordinary dense one."""
    progress = progress or Progress()
    destination, shard_size, worker = absolute(output), parse_size(max_shard_size), choose_device(device)
    origin = locate(model, revision, progress)
    check_apart(destination, [origin.folder])
    check_destination(destination, overwrite)
    source = _open_checked(origin.folder, dry_run, progress)
    if not source.layers:
        raise InputError(f"{origin.folder} is not compressed. Use it as it is.")
    check_apart(destination, source.checkpoint.files.values())
    if source.bitnet.input_norm_eps is not None:
        raise InputError(f"The layers of {origin.folder} each have a norm (use_rms_norm), which no dense model has.")
    has_experts = any(SEPARATE.match(name) for name in (*source.layers, *source.matrices))
    steps = dense_steps(source, source.specs(), source.survey().stacks if has_experts else {})
    layout = arrange(source, steps, {CONFIG: json_bytes(source.config)}, Layout(shard_size))
    check_space(destination, layout.nbytes)
    base_card, warnings = read_base_card(card_of(source.checkpoint))
    if not dry_run:
        with stage(destination, overwrite) as staging, source.checkpoint.blamed_if_changed():
            write_files(layout, staging)
            staging.add(CARD, dense_card(base_card, origin.hub_id).encode())
            write_shards(layout, staging, "Decompressing", on_devices([worker]), progress)
            provenance = SourceRecord(id=origin.hub_id, revision=origin.revision)
            manifest = Manifest(source=provenance, files={}, layers={}, dense={})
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
        warnings=warnings,
    )


def _open_checked(folder: Path, dry_run: bool, progress: Progress) -> StoredModel:
    """Fail as `verify` does. The output gets checksums of its own, which must not vouch for damaged files."""
    manifest = manifest_in(folder)
    try:
        source, _ = open_output(folder)
    except InputError as error:
        if manifest is None:
            raise
        raise CheckError(*error.problems) from None
    problems = stray_problems(source.checkpoint, manifest)
    if manifest and not dry_run:
        files = {
            name: path for name, path in source.checkpoint.files.items() if name in manifest.files and path.exists()
        }
        problems += checksum_problems(manifest, checksum_files(files, progress))
    if problems:
        raise CheckError(*problems)
    return source
