"""`lowbit.inspect`."""

from lowbit.api.common import open_output, resource_failures
from lowbit.checkpoint.locate import PathLike, locate
from lowbit.models.families import family_of
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import InspectReport
from lowbit.sources.model import StoredModel
from lowbit.verification.inspection import describe


@resource_failures()
def inspect(model: PathLike, *, revision: str | None = None, progress: Progress | None = None) -> InspectReport:
    """Describe a checkpoint, compressed or not, from its headers."""
    folder = locate(model, revision, progress or Progress()).folder
    stored, manifest = open_output(folder)
    return describe(
        family_of(stored.config),
        list(stored.layers.values()),
        stored.dense_specs(),
        stored.checkpoint.shard_bytes,
        reasons=manifest.dense if manifest and manifest.layers else _roles(stored),
        errors={name: record.error for name, record in manifest.layers.items()} if manifest else {},
    )


def _roles(stored: StoredModel) -> dict[str, str]:
    modules = stored.survey().modules
    return {name: f"{m.role}, not compressed" if m.role.compressible else m.role.value for name, m in modules.items()}
