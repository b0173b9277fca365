"""`lowbit.inspect`."""

from lowbit.api.common import open_output, resource_failures
from lowbit.checkpoint.locate import PathLike, locate
from lowbit.checkpoint.names import ADAPTER_CONFIG
from lowbit.models.roles import Survey
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import InspectReport
from lowbit.sources.model import container_of
from lowbit.targets import target_of
from lowbit.targets.base import Contents
from lowbit.verification.inspection import describe


@resource_failures()
def inspect(model: PathLike, *, revision: str | None = None, progress: Progress | None = None) -> InspectReport:
    """Describe a checkpoint, compressed or not, from its headers."""
    folder = locate(model, revision, progress or Progress()).folder
    stored, manifest = open_output(folder)
    survey, layers = stored.survey(), list(stored.layers.values())
    tensors = {name: location.spec for name, location in stored.checkpoint.tensors.items()}
    contents = Contents(stored.checkpoint.config, tensors, layers, survey, stored.checkpoint.files)
    readers = container.own_readers(contents) if (container := container_of(stored.checkpoint)) else []
    report = describe(
        contents,
        readers or target_of(layers).readers(contents),
        stored.dense_specs(),
        stored.checkpoint.shard_bytes,
        reasons=manifest.dense if manifest and manifest.layers else _roles(survey),
        errors={name: record.error for name, record in manifest.layers.items()} if manifest else {},
    )
    report = report.model_copy(update={"quality": manifest and manifest.quality})
    if ADAPTER_CONFIG in stored.checkpoint.files:
        note = "An adapter lies beside these weights, and is not counted here. transformers and lowbit load it too."
        return report.model_copy(update={"warnings": [*report.warnings, note]})
    return report


def _roles(survey: Survey) -> dict[str, str]:
    modules = survey.modules
    return {name: f"{m.role}, not compressed" if m.role.compressible else m.role.value for name, m in modules.items()}
