"""How much each token, and each direction of a layer's outputs, matters to the model's predictions."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from lowbit.calibration.blocks import mixtures_of
from lowbit.calibration.gradients import backpropagate
from lowbit.methods.gptq import Statistics
from lowbit.reporting.progress import Progress
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample
from lowbit.workers import free_memory

_SEGMENTS = (2048, 1024, 512, 256, 128)  # how many adjacent rows may share a Hessian of their outputs
_MOST_HOST_BYTES = 512 << 20  # for those Hessians, in all


@dataclass
class Importance:
    """What a backward pass over the calibration text has found. It is empty for a model that gives no gradients."""

    tokens: dict[str, Tensor] = field(default_factory=dict)  # by layer or mixture: a weight for each input, of mean 1
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by layer: the diagonal blocks of sum |x| g g^T / |g|
    head: Statistics | None = None  # of the head's inputs
    starts: dict[str, Tensor] = field(default_factory=dict)  # each sample's offset in `tokens`, and then the total

    def of(self, names: Collection[str], windows: slice) -> Tensor | None:
        """The weight of each token of these windows, for layers that share an input."""
        found = []
        for name in (name for name in names if name in self.tokens):
            first, end, _ = windows.indices(len(starts := self.starts[name]) - 1)
            found.append(self.tokens[name][int(starts[first]) : int(starts[end])])
        if len({weights.shape for weights in found}) != 1:
            return None
        return torch.stack(found).float().mean(0)

    def tensors(self) -> dict[str, Tensor]:
        head = {key: getattr(self.head, key) for key in ("tokens", "largest", "squares", "hessian") if self.head}
        parts = {"tokens": self.tokens, "outputs": self.outputs, "head": head, "starts": self.starts}
        return {f"{kind} {name}": torch.as_tensor(x) for kind, part in parts.items() for name, x in part.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], device: torch.device) -> Self:
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in tensors.items():
            kind, name = key.split(" ", 1)
            parts[kind][name] = tensor.to("cpu" if kind == "starts" else device, copy=True)
        head = Statistics(**parts["head"]) if parts["head"] else None
        return cls(parts["tokens"], parts["outputs"], head, parts["starts"])


def output_shapes(rows: Mapping[str, int], device: torch.device) -> dict[str, tuple[int, int, int]]:
    """For layers with these many rows, the largest blocks of their outputs' Hessians that fit in memory together."""
    room = min(_MOST_HOST_BYTES, free_memory(device) // 8) if device.type == "cpu" else free_memory(device) // 8
    for most in _SEGMENTS:
        sizes = {n: next(size for size in range(min(n, most), 0, -1) if n % size == 0) for n in set(rows.values())}
        if 4 * sum(n * sizes[n] for n in rows.values()) <= room:
            return {name: (n // sizes[n], sizes[n], sizes[n]) for name, n in rows.items()}
    return {}


def measure_importance(
    lazy: LazyModel,
    samples: Sequence[Sample],
    layers: Collection[str],
    shapes: Mapping[str, tuple[int, int, int]],
    head: str | None,
    seed: int,
    progress: Progress,
) -> Importance:
    """Weigh the tokens for `layers` and for the `head`, and gather Hessians of the outputs in these `shapes`.

    Experts are weighed together, at their mixture's output, since a compressed model routes a little differently.
    """
    by_batch: dict[str, list[Tensor]] = defaultdict(list)
    counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(samples), dtype=torch.long))  # of inputs, by sample
    found = Importance()

    def modules(index: int) -> dict[str, nn.Module]:
        linears = lazy.linears(index, layers)
        mixtures = {mixture.name: mixture.module for mixture in mixtures_of(lazy, linears)}
        return {name: linear for name, linear in linears.items() if ".experts." not in name} | mixtures

    def observe(rows: slice, name: str, x: Tensor, gradient: Tensor) -> None:
        weights = _norms(gradient).nan_to_num_(0, 0)  # with its square, a few tokens would outweigh the rest
        if name == head:
            found.head = found.head or Statistics.empty(x.shape[-1], x.device, with_hessian=True)
            found.head.add(x, weights=weights)
            return
        by_batch[name].append(weights)
        counts[name][rows] += len(weights) // (rows.stop - rows.start)
        if name in shapes:
            if name not in found.outputs:
                found.outputs[name] = weights.new_zeros(shapes[name])
            roots = (_norms(x) / weights).sqrt_().nan_to_num_(0, 0)
            scaled = (gradient.flatten(0, -2) * roots[:, None]).unflatten(1, shapes[name][:2]).transpose(0, 1)
            found.outputs[name].baddbmm_(scaled.mT, scaled)

    progress.start("Weighing tokens", len(samples), "samples")
    outer = {head: lazy.model.get_output_embeddings()} if head else {}
    backpropagate(lazy, samples, seed, modules, outer, observe, progress)
    for name, parts in by_batch.items():
        if len(weights := torch.cat(parts)) == counts[name].sum() and weights.any():
            found.tokens[name] = (weights / weights.mean()).bfloat16()
            found.starts[name] = nn.functional.pad(counts[name].cumsum(0), (1, 0))
    return found


def _norms(vectors: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1).flatten().float()
    return norms
