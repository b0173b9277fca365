"""Distill on several devices of one machine. The caller is rank 0, and each other device gets a process."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

import lowbit.sources  # noqa: F401 - it brings every format, which another rank needs to read the models
from lowbit.errors import ResourceError
from lowbit.reporting.progress import Progress
from lowbit.training.distill import DistillTask, Trainer

_READY = b"ready\n"


@contextlib.contextmanager
def trainer_on(devices: Sequence[torch.device], task: DistillTask) -> Iterator[Trainer]:
    """Rank 0's trainer. While it trains, the other ranks keep in step with it."""
    if (ranks := len(devices)) == 1:
        yield Trainer(task, devices[0])
        return
    with contextlib.ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "meeting"
        workers = [stack.enter_context(_worker(task, devices[i], i, ranks, rendezvous)) for i in range(1, ranks)]
        trainer = Trainer(task, devices[0], 0, ranks)
        if not all(worker.stdout and _READY in worker.stdout for worker in workers):
            raise _lost_worker()
        trainer.group = _process_group(0, ranks, rendezvous)
        stack.callback(delattr, trainer, "group")  # which closes its sockets
        try:
            yield trainer
        except RuntimeError as error:
            if any(_has_failed(worker) for worker in workers):
                raise _lost_worker() from error
            raise


@contextlib.contextmanager
def _worker(*task: object) -> Iterator[subprocess.Popen[bytes]]:
    """Start one rank's process. `multiprocessing` is avoided, since it would run the caller's main script again."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    ) as process:
        try:
            assert process.stdin
            pickle.dump(task, process.stdin)
            process.stdin.flush()
            yield process
        finally:
            process.kill()


def _has_failed(worker: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        worker.wait(2)
    return bool(worker.returncode)


def _lost_worker() -> ResourceError:
    return ResourceError(
        "The process of another device has stopped. Free that GPU, or hide it with CUDA_VISIBLE_DEVICES."
    )


def _process_group(rank: int, ranks: int, rendezvous: Path) -> Any:
    """A Gloo group with a file store, which listens only on loopback. torch's default group is left to the caller.

    NCCL takes its address only from the environment, once for the whole process, so it cannot be held to loopback.
    """
    c10d: Any = distributed  # its annotations leave these names out
    gloo = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timedelta(minutes=10)
    return gloo(c10d.FileStore(str(rendezvous), ranks), rank, ranks, options)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _work() -> None:
    task, device, rank, ranks, rendezvous = pickle.load(sys.stdin.buffer)  # from the parent, through a pipe
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    trainer = Trainer(task, device, rank, ranks)
    os.write(sys.stdout.fileno(), _READY)
    trainer.group = _process_group(rank, ranks, rendezvous)
    trainer.train(Progress())


if __name__ == "__main__":
    _work()
