"""Compress a model block by block, each on the outputs of the compressed blocks before it.

A block is pruned, refined (its kept weights are trained toward the dense block's output), and then quantized.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lowbit.calibration.blocks import (
    Call,
    OutputCache,
    advance_dense,
    cache_ranges,
    collecting,
    fast_products,
    mixtures_of,
    repeatable_attention,
)
from lowbit.calibration.importance import Importance
from lowbit.calibration.inputs import BlockInputs
from lowbit.calibration.walks import start_walk
from lowbit.errors import InputError
from lowbit.methods import LayerMethods, Needs, compress_layer
from lowbit.methods.gptq import Statistics
from lowbit.methods.two_sided import with_row_feedback
from lowbit.models.roles import Role
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights, masked
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample

RATE = 5e-3  # refinement's initial learning rate, relative to a matrix's RMS, which differs tenfold between models
_VALIDATION_SAMPLES = 4


@dataclass(frozen=True)
class BlockResult:
    weights: dict[str, Weights]
    unreached: list[str]  # layers that no token went through
    cache_ranges: dict[str, Tensor] = field(default_factory=dict)  # by the name of a key or value scale


class Calibrator:
    def __init__(
        self,
        lazy: LazyModel,
        samples: Sequence[Sample],
        layers: Mapping[str, Layer],
        methods: Mapping[str, LayerMethods],
        seed: int,
        importance: Importance,
        attentions: Mapping[str, Any] | None = None,
    ) -> None:
        """`attentions` are the modules whose keys and values get scales."""
        self.importance, self.attentions = importance, attentions or {}
        self.lazy, self.layers, self.methods, self.seed = lazy, layers, methods, seed
        self.epochs = max(methods[name].refine for name in layers)
        in_blocks = {name for index in range(len(lazy.blocks)) for name in self.linears(index)}
        follow_dense = bool(self.epochs) or any(map(self._corrects_drift, in_blocks))
        self.walk = start_walk(lazy, samples, follow_dense, singly=bool(self.epochs))

    def linears(self, block: int) -> dict[str, Any]:
        return self.lazy.linears(block, self.layers)

    def compress_block(self, index: int, calls: list[Call]) -> BlockResult:
        """Load block `index`, compress it and unload it. No other block's weights are in memory meanwhile."""
        self.lazy.load(self.lazy.contents[index])
        result = self._compress(index, self.linears(index), calls)
        self.lazy.unload(self.lazy.contents[index])
        return result

    @torch.no_grad()
    def repeat_block(self, index: int, calls: list[Call], compressed: Iterable[tuple[str, Weights]]) -> None:
        """Run a block that is compressed already: the model calls it again, or a resumed run catches up."""
        self.lazy.load(self.lazy.contents[index])
        if self.walk.streams.dense:
            advance_dense({}, [], calls, self.walk.streams.dense)
        linears = self.linears(index)
        for name, weights in compressed:
            linears[name].weight.data = weights.dense()
        self.walk.advance(calls)
        self.lazy.unload(self.lazy.contents[index])

    def compress_head(self, name: str) -> BlockResult:
        """Compress the head, or the table that it is tied to, on the dense model's inputs."""
        source, inputs = self.lazy.stored, self.importance.head
        matrix = source.matrix(name, self.lazy.device)
        weights = compress_layer(source, self.layers[name], self.methods[name], matrix, None, inputs)
        return BlockResult({name: weights}, [] if inputs else [name])

    def compress_unreached(self, name: str) -> BlockResult:
        """Compress without statistics: for a layer that no text reaches, or that transformers does not run as one."""
        layer, methods, source = self.layers[name], self.methods[name], self.lazy.stored
        if layer.scheme.has_input_scale:
            raise _no_input_scale(name)
        data_free = replace(methods, prune="magnitude" if methods.prune else None)
        weights = compress_layer(source, layer, data_free, source.matrix(name, self.lazy.device))
        is_table = self.lazy.survey.module(name).role == Role.EMBEDDING  # whose rows are only looked up
        return BlockResult({name: weights}, [name] if methods.needs and not is_table else [])

    @torch.no_grad()
    def _compress(self, index: int, linears: Mapping[str, Any], calls: list[Call]) -> BlockResult:
        streams = self.walk.streams
        block = BlockInputs(
            linears, {m.name: m for m in mixtures_of(self.lazy, linears)}, calls, streams.compressed, self.importance
        )
        stages = block.stages([*filter(self._corrects_drift, linears)])
        if streams.dense:
            advance_dense(block.modules, stages, calls, streams.dense)
        masks, unreached = self._prune(block, index)

        static = {name: linears[name] for name in linears if self.layers[name].scheme.has_input_scale}
        results = {}
        with OutputCache(self.lazy.blocks[index]) as cache:
            # Static scales, and state that blocks share, need every part to run once more.
            usable_cache = cache if self.walk.is_chain and not (static or self.attentions) else None
            needs = {name: self.methods[name].quantizer_needs for name in linears}
            for name, inputs in block.in_turn(needs, stages, usable_cache):
                weight = linears[name].weight
                results[name] = self._quantized(name, weight.data, masks.get(name), inputs)
                weight.data = results[name].dense()
                if inputs is None and self.methods[name].quantizer_needs:
                    unreached.append(name)
            with collecting(static, hessians=()) as seen, cache_ranges(self.attentions) as ranges:
                self.walk.advance(calls)
        if not all(hidden.isfinite().all() for hidden in streams.compressed):
            raise InputError(f"Block {index} gives NaN or Inf on the calibration text. Check the source model.")
        for name in static:
            scale = self.layers[name].scheme.input_scale(_largest_input(name, seen))
            results[name] = replace(results[name], input_scale=scale)
        return BlockResult(results, sorted({*unreached, *(static.keys() - seen.keys())}), ranges)

    def _quantized(self, name: str, matrix: Tensor, mask: Tensor | None, inputs: Statistics | None) -> Weights:
        source, layer, methods = self.lazy.stored, self.layers[name], self.methods[name]
        matrix = matrix if mask is None else masked(matrix, mask)
        hessians = self.importance.outputs.pop(name, None)
        if hessians is None or inputs is None or methods.quantizer_needs != Needs.HESSIAN:
            return compress_layer(source, layer, methods, matrix, mask, inputs)
        if layer.grid.rotated:
            return compress_layer(source, layer, methods, matrix, mask, replace(inputs, outputs=hessians))
        without_drift = replace(inputs, drift=None)  # the target has made up for it

        def compress_rows(rows: Tensor, indices: Tensor) -> Weights:
            kept = None if mask is None else mask[indices]
            return compress_layer(
                source, layer, methods, rows if kept is None else masked(rows, kept), kept, without_drift
            )

        return with_row_feedback(inputs.target(matrix), hessians, compress_rows)

    def _pruned(self, name: str, matrix: Tensor, inputs: Statistics | None) -> tuple[Tensor, Tensor | None]:
        """A layer that no token reaches is pruned by magnitude."""
        methods, hessians = self.methods[name], self.importance.outputs.get(name)
        if inputs is None and methods.pruner_needs:
            methods = LayerMethods(prune="magnitude")
        if hessians is None or methods.pruner_needs != Needs.HESSIAN:
            return methods.prune_matrix(matrix, inputs)

        def prune_rows(rows: Tensor, indices: Tensor) -> Weights:
            values, mask = methods.prune_matrix(rows, inputs)
            return Weights(values, mask=mask)

        pruned = with_row_feedback(matrix, hessians, prune_rows)
        return pruned.codes, pruned.mask

    def _prune(self, block: BlockInputs, index: int) -> tuple[dict[str, Tensor], list[str]]:
        """Prune and refine in place. Returns the masks, and the layers that no token reached."""
        linears, calls, masks, unreached = block.linears, block.calls, {}, []
        for name, inputs in block.in_turn({name: self.methods[name].pruner_needs for name in linears}):
            weight = linears[name].weight
            weight.data, mask = self._pruned(name, weight.data, inputs)
            if mask is not None:
                masks[name] = mask
            if inputs is None and self.methods[name].pruner_needs:
                unreached.append(name)
        if trained := [(linears[name].weight, masks[name]) for name in masks if self.methods[name].refine]:
            samples = list(zip(calls, self.walk.streams.compressed, self.walk.streams.dense, strict=True))
            refine_(trained, samples, self.epochs, torch.Generator().manual_seed(self.seed + index))
        return masks, unreached

    def _corrects_drift(self, name: str) -> bool:
        """Whether a layer's quantizer compares its inputs with the dense model's. A pruned layer is too far from it."""
        methods = self.methods[name]
        return methods.quantizer_needs == Needs.HESSIAN and not methods.prune


def _largest_input(name: str, seen: Mapping[str, Statistics]) -> Tensor:
    """A layer's largest input. An expert that no token reached takes the largest of that projection in the others."""
    if name in seen:
        return seen[name].largest
    leaf = name.rpartition(".")[2]
    siblings = [statistics.largest for other, statistics in seen.items() if other.endswith(f".{leaf}")]
    if not siblings:
        raise _no_input_scale(name)
    return torch.stack(siblings).max()


def _no_input_scale(name: str) -> InputError:
    return InputError(
        f"No calibration text reaches {name}, so it has no input scale. Ignore it, or use activations: token."
    )


@fast_products()
def refine_(
    pruned: Sequence[tuple[Tensor, Tensor]],
    samples: Sequence[tuple[Call, Tensor, Tensor]],
    epochs: int,
    generator: torch.Generator,
) -> None:
    """Train each (weight, mask) in `pruned` with Adam, on (call, input, target) samples. A worse result is undone."""
    weights = [weight for weight, _ in pruned]
    originals, before = [weight.clone() for weight in weights], _validation_loss(samples)
    rates = [RATE * float(weight.square().mean().mul(2).sqrt()) for weight in weights]
    optimizer = torch.optim.Adam([{"params": [weight]} for weight in weights], eps=1e-12, fused=True)
    order = torch.cat([torch.randperm(len(samples), generator=generator) for _ in range(epochs)]).tolist()
    for weight in weights:
        weight.requires_grad_(True)
    for step, index in enumerate(order):
        with torch.enable_grad(), repeatable_attention(weights[0].device):
            loss = _loss(*samples[index])
        if loss.requires_grad:  # not if the sample reaches none of these experts
            loss.backward()
        for (weight, mask), group, rate in zip(pruned, optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - step / len(order))
            if weight.grad is not None:
                weight.grad *= mask
        optimizer.step()
        optimizer.zero_grad()
    for weight in weights:
        weight.requires_grad_(False)
    if not _validation_loss(samples) < before:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)


def _loss(call: Call, hidden: Tensor, target: Tensor) -> Tensor:
    """Squared error relative to each token's own size, or the few tokens with huge activations would dominate."""
    return ((call(hidden) - target).square().mean(-1) / target.square().mean(-1).clamp(min=1e-12)).mean()


def _validation_loss(samples: Sequence[tuple[Call, Tensor, Tensor]]) -> float:
    return sum(float(_loss(*sample)) for sample in samples[:_VALIDATION_SAMPLES])
