"""Write shards on a Ray cluster whose nodes share the source's and the output's folder."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from lowbit.errors import LowbitError, ResourceError
from lowbit.job.output import Executor, Records, ShardJob, write_shard
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line
from lowbit.version import __version__
from lowbit.workers import choose_device, usable_cores

RETRIES = 3  # of a shard whose worker died
_MOST_LOCAL_WORKERS = 8  # each is a process with a torch of its own
# Ray reads these when it is imported. Despite its name, the first keeps Ray on loopback on Linux too.
_LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def on_ray(address: str, device: str) -> Executor:
    if importlib.util.find_spec("ray") is None:
        raise ResourceError("--ray needs Ray. Run: pip install 'lowbit[ray]'")

    def execute(
        jobs: Sequence[ShardJob], source: StoredModel, progress: Progress
    ) -> Iterator[tuple[ShardJob, Records]]:
        with _connected(address) as ray:
            gpus = int(device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0)
            remote, shared = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=RETRIES)(_work), ray.put(source)
            pending = {remote.remote(job, shared, bool(gpus), __version__): job for job in jobs}
            try:
                while pending:
                    (done,), _ = ray.wait(list(pending))
                    records = _result(ray, done)
                    progress.advance(pending[done].size)
                    yield pending.pop(done), records
            finally:
                for task in pending:
                    ray.cancel(task, force=True)

    return execute


def _work(job: ShardJob, source: StoredModel, on_gpu: bool, version: str) -> Records:
    if version != __version__:
        raise ResourceError(f"A Ray worker has lowbit {__version__}, not {version}. Install one version everywhere.")
    for folder in (job.folder, source.checkpoint.folder, (source.checkpoint.adapter or source.checkpoint).folder):
        if not folder.is_dir():
            raise ResourceError(f"A Ray worker cannot see {folder}. Put the source and the output on a shared disk.")
    return write_shard(job, source, choose_device("cuda" if on_gpu else "cpu"), Progress(), cores=0 if on_gpu else 1)


def _result(ray: Any, task: Any) -> Records:
    try:
        records: Records = ray.get(task)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), LowbitError | OSError):
            raise cause from None
        raise ResourceError(f"A Ray worker failed: {first_line(cause or error)}. Run it again to resume.") from error
    return records


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    local = address == "local"
    with _environment(_LOCAL_ONLY if local else {}):
        import ray

        if ray.is_initialized():  # the calling program's own connection
            yield ray
            return
        try:
            if local:
                _start_private_cluster(ray)
            else:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise ResourceError(f"Cannot reach Ray at '{address}': {first_line(error)}. Check the address.") from error
        try:
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables. Afterwards, undo that and whatever Ray set."""
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved.keys():
            del os.environ[name]
        os.environ.update(saved)


def _start_private_cluster(ray: Any) -> None:
    """Start a cluster on loopback, without Ray's dashboard process.

    Even with the dashboard and usage reports off, that process queries cloud metadata services, and no option stops it.
    """
    from ray._private import node, ray_constants

    saved = node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER
    try:
        node.Node.start_api_server = lambda *_, **__: None
        ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before `_LOCAL_ONLY` was set
        workers = min(max(usable_cores(), 2), _MOST_LOCAL_WORKERS)
        options = {"include_dashboard": False, "log_to_driver": False, "object_store_memory": 256 << 20}
        ray.init("local", num_cpus=workers, logging_level=logging.ERROR, **options)
    finally:
        node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = saved
