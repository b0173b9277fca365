"""An output folder: the place of each tensor and file, and the executors that write its shards."""

import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.journal import stored_checksum
from lowbit.checkpoint.manifest import LayerRecord
from lowbit.checkpoint.shards import Layout, Part, Shard
from lowbit.checkpoint.side_files import SideFiles
from lowbit.checkpoint.staging import Staging
from lowbit.job.steps import Places, Step, group_steps
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import natural
from lowbit.workers import Task, run_tasks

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


@dataclass(frozen=True)
class Output:
    source: StoredModel
    steps: list[Step]
    shards: Sequence[Shard]
    parts: dict[str, Part]
    files: dict[str, bytes | Path]  # all but the shards and the manifest
    left_out: list[str]

    def places(self, folder: Path) -> dict[str, Location]:
        stored = {name: place for shard in self.shards for name, place in shard.locations(folder).items()}
        return {name: part.within(stored) for name, part in self.parts.items()}

    def stored_specs(self) -> dict[str, Spec]:
        return {name: place.spec for shard in self.shards for name, place in shard.locations(Path()).items()}

    def checksums(self, folder: Path) -> list[int | None]:
        return [_checksum(shard, folder) for shard in self.shards]

    def seal(self, folder: Path) -> None:
        for shard in self.shards:
            shard.seal(folder)

    def jobs(self, folder: Path) -> list[ShardJob]:
        places = self.places(folder)
        jobs = [ShardJob(shard, folder, [], {}) for shard in self.shards]
        by_tensor = {name: job for job in jobs for name in job.shard.specs}
        for step in self.steps:
            own = {name: places[name] for name in step.specs()}
            job = by_tensor[self.parts[next(iter(own))].whole]
            job.steps.append(step)
            job.places.update(own)
        return jobs

    @property
    def shard_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @property
    def nbytes(self) -> int:
        return self.shard_bytes + sum(f.stat().st_size if isinstance(f, Path) else len(f) for f in self.files.values())


def arrange(
    source: StoredModel, steps: Sequence[Step], documents: Mapping[str, bytes], layout: Layout, beside: SideFiles
) -> Output:
    """Give each tensor its place."""
    stored_as = layout.stored_as
    steps = sorted(steps, key=lambda step: (natural(stored_as(step.name)[0]), stored_as(step.name)[1]))
    groups: dict[str, dict[str, Spec]] = {}
    parts: dict[str, Part] = {}
    for step in steps:
        group = groups.setdefault(stored_as(step.name)[0], {})
        parts |= {name: layout.place(name, spec, group) for name, spec in step.specs().items()}
    shards = layout.shards(groups.values())
    return Output(source, steps, shards, parts, {**beside.copied, **layout.files(shards, documents)}, beside.left_out)


def write_files(output: Output, staging: Staging) -> None:
    for name, content in output.files.items():
        staging.add(name, content)


def write_shards(
    output: Output, staging: Staging, stage: str, executor: Executor, progress: Progress
) -> tuple[Records, int]:
    """The record of each compressed layer, and the number of shards that were reused."""
    records: Records = {}
    jobs = []
    for job in output.jobs(staging.folder):
        entry = staging.journal.get(job.shard.key)
        if entry and entry["checksum"] == _checksum(job.shard, job.folder):
            job.shard.seal(job.folder)
            records |= records_from_json(entry["records"])
        else:
            jobs.append(job)
    progress.start(stage, sum(job.size for job in jobs))
    if not jobs:
        return records, len(output.shards)
    for job, written in executor(jobs, output.source, progress):
        entry = {"checksum": _checksum(job.shard, job.folder), "records": records_to_json(written)}
        staging.journal.put(job.shard.key, entry)
        records |= written
    return records, len(output.shards) - len(jobs)


def _checksum(shard: Shard, folder: Path) -> int | None:
    """The checksum of the shard's data alone, since its header is simply written again."""
    return stored_checksum(shard.locations(folder).values()) if shard.exists(folder) else None


def records_to_json(records: Mapping[str, LayerRecord]) -> dict[str, Any]:
    return {name: record.model_dump() for name, record in records.items()}


def records_from_json(document: Mapping[str, Any]) -> Records:
    return {name: LayerRecord(**fields) for name, fields in document.items()}
