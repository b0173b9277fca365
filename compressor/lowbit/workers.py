"""Choose devices, and run independent tasks on a pool of threads within a memory budget.

Each thread reads, computes and writes a whole task, so one task's I/O overlaps with another's computation.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from lowbit.checkpoint.data import CPU
from lowbit.errors import InputError, ResourceError
from lowbit.reporting.progress import Progress

HOST_BUDGET = 2 << 30
MOST_GPU_THREADS = 12
_LARGE_TASK = 256 << 20  # bytes; such a task sets the peak of memory, so what the others free must not add to it
_GPU_TEMPORARIES = 512 << 20  # of one thread


@dataclass(frozen=True)
class Task:
    run: Callable[[], Any]
    size: int  # bytes that it adds to the progress
    memory: int = 0  # bytes that it holds on the device


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"Unknown device '{name}'. Use auto, cpu or cuda.")
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise ResourceError(
            "--device cuda needs a GPU, and torch finds none. Use --device cpu, or a CUDA build of torch."
        )
    return CPU


def choose_devices(name: str) -> list[torch.device]:
    """Every GPU that torch sees, or else the CPU."""
    if choose_device(name) == CPU:
        return [CPU]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def free_memory(device: torch.device) -> int:
    """The bytes that a job can still take. On a GPU that includes what torch has reserved and does not use."""
    if device == CPU:
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def return_free_memory() -> None:
    """Trim glibc's heap, which otherwise keeps what was freed, such as a tokenizer or an unloaded block."""
    with suppress(AttributeError, OSError, TypeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_tasks(tasks: Sequence[Task], device: torch.device, progress: Progress, cores: int = 0) -> list[Any]:
    """The results, in the tasks' order. The first failure cancels what has not begun, and is raised."""
    largest = max((task.memory for task in tasks), default=0)
    with _pool(largest, device, cores or usable_cores()) as pool:
        sizes = {pool.submit(torch.inference_mode()(task.run)): task.size for task in tasks}
        for future in as_completed(sizes):
            future.result()
            progress.advance(sizes[future])
            if device == CPU and largest >= _LARGE_TASK:
                return_free_memory()
    return [future.result() for future in sizes]


@contextmanager
def _pool(task_memory: int, device: torch.device, cores: int) -> Iterator[ThreadPoolExecutor]:
    if device == CPU:
        workers = min(max(cores, 2), HOST_BUDGET // max(task_memory, 1))
    else:
        torch.cuda.empty_cache()  # what the threads' streams still hold
        free, _ = torch.cuda.mem_get_info(device)
        workers = min(cores + 1, MOST_GPU_THREADS, free // 2 // (task_memory + _GPU_TEMPORARIES))
    workers = max(workers, 1)

    def prepare_thread() -> None:
        torch.set_num_threads(max(1, cores // workers) if device == CPU else 1)
        if device != CPU:
            torch.cuda.set_device(device)
            torch.cuda.set_stream(_stream(device, torch.cuda.current_blas_handle()))

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, initializer=prepare_thread)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


@functools.cache
def _stream(device: torch.device, blas_handle: int) -> torch.cuda.Stream:
    """One stream for each cuBLAS handle, since torch keeps up to 32 MiB for every pair of handle and stream."""
    return torch.cuda.Stream(device)
