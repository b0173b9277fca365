"""`lowbit.load`."""

from typing import Any

from lowbit.api.common import resource_failures
from lowbit.checkpoint.adapter import locate_source
from lowbit.checkpoint.locate import PathLike
from lowbit.reporting.progress import Progress
from lowbit.run.pool import choose_device
from lowbit.runtime.loading import load_model
from lowbit.sources.adapter import open_source


@resource_failures()
def load(
    model: PathLike, *, revision: str | None = None, device: str = "auto", progress: Progress | None = None
) -> Any:
    """A transformers model, for inference, whose compressed layers stay packed and run on the bundled kernels.

    On the CPU they run on the kernels' torch twins, which are slow.
    """
    progress = progress or Progress()
    worker = choose_device(device)
    return load_model(open_source(locate_source(model, revision, progress)), worker, progress)
