"""The layers that are timed, and the way they are timed."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

# N x K of a decoder layer's four products: q/k/v, o, gate/up and down.
MODELS = {
    "llama-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "bitnet-3b": [(9600, 3200), (3200, 3200), (17280, 3200), (3200, 8640)],
    "smollm2-1.7b": [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "llama-70b/4": [(2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)],
}
COLD_BYTES = 256 << 20  # several times the L2 cache


def copies_needed(n: int, k: int, bits: float) -> int:
    return int(COLD_BYTES // (n * k * bits / 8)) + 2


def bytes_per_microsecond() -> float:
    """How fast this GPU reads, from sums over 2 GiB."""
    return (1 << 31) / microseconds([torch.sum], torch.zeros(1 << 29, device="cuda"))


def microseconds(copies: Sequence[Product], x: Tensor, repeats: int = 21, warm_up: int = 1) -> float:
    """The median time of one product, from a CUDA graph that runs every copy of the weights in turn.

    The first `warm_up` copies use every kernel that the others do.
    """
    for product in copies[:warm_up]:
        product(x)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        copies[0](x)  # libraries set up a workspace for each stream
        graph.capture_begin()
        for product in copies:
            product(x)
        graph.capture_end()
    torch.cuda.synchronize()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1000 / len(copies)
