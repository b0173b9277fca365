"""`lowbit.load`."""

from typing import Any

from lowbit.api.common import resource_failures
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.checkpoint.locate import PathLike, locate
from lowbit.reporting.progress import Progress
from lowbit.run.pool import choose_device
from lowbit.runtime.loading import load_model
from lowbit.sources.model import open_model


@resource_failures()
def load(
    model: PathLike, *, revision: str | None = None, device: str = "auto", progress: Progress | None = None
) -> Any:
    """A transformers model, for inference, whose compressed layers stay packed and run on the bundled kernels.

    On the CPU they run on the kernels' torch twins, which are slow.
    """
    progress = progress or Progress()
    worker = choose_device(device)
    return load_model(open_model(open_checkpoint(locate(model, revision, progress).folder)), worker, progress)
