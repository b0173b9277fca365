"""Record work in a CUDA graph, and replay it."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def recording(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """The garbage collector waits meanwhile. If it freed an older graph, that would spoil this one."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        with torch.cuda.device(device), torch.cuda.graph(graph):
            yield


class Replayed:
    """Runs plainly the first time, which compiles the kernels, and from a CUDA graph after that.

    Work in which the host waits for the GPU, as in a loop over the chosen experts, goes on running plainly.
    """

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self.work, self.device = work, device
        self.waits: bool | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.device.type != "cuda" or self.waits:
            self.work()
        elif self.waits is None:
            self.waits = _waits_for_gpu(self.work)
        else:
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with recording(self.graph, self.device):
                    self.work()
            self.graph.replay()


def _waits_for_gpu(work: Callable[[], None]) -> bool:
    """Does the work."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as raised:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in raised)


class ReplayedStep:
    """`work`, which leaves its results in place. It runs plainly once for each shape of input, and is then recorded."""

    def __init__(self, work: Callable[..., None]) -> None:
        self.work = work
        self.recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph | None, tuple[Tensor, ...]]] = {}

    def __call__(self, *inputs: Tensor) -> None:
        graph, places = self.recorded.get(inputs[0].shape, (None, ()))
        if graph is not None:
            for place, tensor in zip(places, inputs, strict=True):
                place.copy_(tensor)
            graph.replay()
            return
        self.work(*inputs)
        if not places:
            self.recorded[inputs[0].shape] = self._record(inputs), inputs

    def _record(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph | None:
        """None if the host waits for the GPU during the work, as in a loop over the chosen experts."""
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"), recording(graph, inputs[0].device):
            torch.cuda.set_sync_debug_mode("error")  # torch then raises before the wait can spoil the stream
            try:
                self.work(*inputs)
            except RuntimeError:
                return None
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return graph
