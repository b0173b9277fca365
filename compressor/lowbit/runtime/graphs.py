"""Capture work in a CUDA graph and replay it: `Replayed` for decoding, and `ReplayedStep` for training.

Work that synchronizes with the host, such as a loop over the chosen experts, cannot be captured and stays eager.
"""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def recording(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Capture into `graph`, with the garbage collector off: freeing an older graph would invalidate the capture."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        with torch.cuda.device(device), torch.cuda.graph(graph):
            yield


class Replayed:
    """`work` on fixed tensors. The first call is eager and compiles the kernels; the second captures the graph."""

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
    """Run `work` eagerly, and return whether it synchronized with the host."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as raised:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in raised)


class ReplayedStep:
    """`work` on new inputs, which are copied into fixed tensors. Each shape runs eagerly once, then is captured."""

    def __init__(self, work: Callable[..., None]) -> None:
        self.work = work
        self.recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph | None, tuple[Tensor, ...]]] = {}

    def __call__(self, *inputs: Tensor) -> None:
        graph, static_inputs = self.recorded.get(inputs[0].shape, (None, ()))
        if graph is not None:
            for static, tensor in zip(static_inputs, inputs, strict=True):
                static.copy_(tensor)
            graph.replay()
            return
        self.work(*inputs)
        if not static_inputs:
            self.recorded[inputs[0].shape] = self._record(inputs), inputs

    def _record(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph | None:
        """Capture `work` without running it. Returns None if it synchronizes with the host."""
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
