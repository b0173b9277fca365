"""`lowbit.inspect`."""

from lowbit.api.common import open_output, resource_failures
from lowbit.checkpoint.locate import PathLike, locate
from lowbit.formats.stored import StoredModel
from lowbit.models import survey
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import InspectReport
from lowbit.verification.inspection import describe


@resource_failures()
def inspect(model: PathLike, *, revision: str | None = None, progress: Progress | None = None) -> InspectReport:
    """Describe a checkpoint, compressed or not, from its headers."""
    folder = locate(model, revision, progress or Progress()).folder
    stored, manifest = open_output(folder)
    return describe(
        list(stored.layers.values()),
        {name: location.spec for name, location in stored.plain.items()},
        stored.checkpoint.shard_bytes,
        reasons=manifest.dense if manifest and manifest.layers else _roles(stored),
        errors={name: record.error for name, record in manifest.layers.items()} if manifest else {},
    )


def _roles(stored: StoredModel) -> dict[str, str]:
    modules = survey(stored.config, {name: spec.shape for name, spec in stored.specs().items()}).modules
    return {name: f"{m.role}, not compressed" if m.role.compressible else m.role.value for name, m in modules.items()}
