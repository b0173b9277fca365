"""Where shards are written: on this machine's cores or GPUs, or on a Ray cluster. All call `write_shard`."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from lowbit.checkpoint.header import Location
from lowbit.checkpoint.manifest import LayerRecord
from lowbit.checkpoint.shards import Shard
from lowbit.reporting.progress import Progress
from lowbit.run.batched import group_steps
from lowbit.run.pool import Task, run_tasks
from lowbit.run.steps import Places, Step
from lowbit.sources.model import StoredModel

Records = dict[str, LayerRecord]


@dataclass(frozen=True)
class ShardJob:
    shard: Shard
    folder: Path
    steps: list[Step]
    places: dict[str, Location]

    @property
    def size(self) -> int:
        return sum(step.dense_spec().nbytes for step in self.steps)


# Yields each job with its records, as it finishes.
Executor = Callable[[Sequence[ShardJob], StoredModel, Progress], Iterator[tuple[ShardJob, Records]]]


def run_steps(
    steps: Sequence[Step], source: StoredModel, places: Places, device: torch.device, progress: Progress, cores: int = 0
) -> Records:
    groups = group_steps(steps, device)
    tasks = [Task(partial(group.run, source, places, device), group.size, group.memory) for group in groups]
    return {name: record for records in run_tasks(tasks, device, progress, cores) for name, record in records.items()}


def write_shard(
    job: ShardJob, source: StoredModel, device: torch.device, progress: Progress, cores: int = 0
) -> Records:
    """Write one shard from nothing. Doing it again gives the same bytes, so a failed attempt can be repeated."""
    job.shard.create(job.folder)
    records = run_steps(job.steps, source, job.places, device, progress, cores)
    job.shard.seal(job.folder)
    return records


def on_devices(devices: Sequence[torch.device]) -> Executor:
    def one_by_one(
        jobs: Sequence[ShardJob], source: StoredModel, progress: Progress
    ) -> Iterator[tuple[ShardJob, Records]]:
        for job in jobs:
            yield job, write_shard(job, source, devices[0], progress)

    def side_by_side(
        jobs: Sequence[ShardJob], source: StoredModel, progress: Progress
    ) -> Iterator[tuple[ShardJob, Records]]:
        idle: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
        for device in devices:
            idle.put(device)

        def write(job: ShardJob) -> tuple[ShardJob, Records]:
            device = idle.get()
            try:
                return job, write_shard(job, source, device, Progress())
            finally:
                idle.put(device)

        pool = ThreadPoolExecutor(len(devices))
        try:
            for future in as_completed([pool.submit(write, job) for job in jobs]):
                progress.advance(future.result()[0].size)
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    return side_by_side if len(devices) > 1 else one_by_one
