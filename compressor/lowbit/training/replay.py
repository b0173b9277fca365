"""Repeat a training step from a CUDA graph. A small model's step is otherwise bound by Python's launches."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lowbit.runtime.graphs import recording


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
