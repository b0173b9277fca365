"""Compress a model block by block, each on the outputs of the compressed blocks before it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowbit.calibration.blocks import Call, OutputCache, fast_products
from lowbit.calibration.inputs import Stage, advance_dense, cache_ranges, collecting, compare_inputs
from lowbit.calibration.refine import refine_
from lowbit.calibration.walks import start_walk
from lowbit.errors import InputError
from lowbit.methods import Needs, Treatment
from lowbit.methods.statistics import Statistics
from lowbit.quant.regrid import regrid
from lowbit.quant.scheme import Layer
from lowbit.quant.sparsity import masked
from lowbit.quant.weights import Weights
from lowbit.runtime.lazy_model import LazyModel


@dataclass(frozen=True)
class BlockResult:
    weights: dict[str, Weights]
    unreached: list[str]  # layers that no token went through
    cache_ranges: dict[str, Tensor] = field(default_factory=dict)  # by the name of a key or value scale


class Calibrator:
    def __init__(
        self,
        lazy: LazyModel,
        tokens: Tensor,
        layers: Mapping[str, Layer],
        treatments: Mapping[str, Treatment],
        seed: int,
        attentions: Mapping[str, Any] | None = None,
    ) -> None:
        """`attentions` are the modules whose keys and values get scales."""
        self.attentions, self.largest = attentions or {}, partial(lazy.stored.largest, device=lazy.device)
        self.lazy, self.layers, self.treatments, self.seed = lazy, layers, treatments, seed
        self.epochs = max(treatment.refine for treatment in treatments.values())
        self.walk = start_walk(lazy, tokens, follow_dense=bool(self.epochs) or any(map(self._corrects_drift, layers)))

    def results(self, start: int, done: Collection[str], stored: Callable[[str], Weights]) -> Iterator[BlockResult]:
        """Compress each block in turn. The caller enters each result's layers in `done`, and `stored` reads them back.

        Only one block's weights are in memory at a time.
        """
        for index, calls in self.walk.blocks(start):
            self.lazy.load(self.lazy.contents[index])
            linears = self.lazy.linears(index, self.layers)
            repeated = any(name in done for name in linears)  # the model calls it again, or a resumed run catches up
            result = self._repeat(linears, calls, stored) if repeated else self._compress(index, linears, calls)
            self.lazy.unload(self.lazy.contents[index])
            if result:
                yield result
        for name in [name for name in self.layers if name not in done]:
            treatment = self.treatments[name]
            unreached = [name] if treatment.pruner_needs or treatment.quantizer_needs else []
            yield BlockResult({name: self._without_inputs(name)}, unreached)

    @torch.no_grad()
    def _repeat(self, linears: Mapping[str, Any], calls: list[Call], stored: Callable[[str], Weights]) -> None:
        if self.walk.streams.dense:
            advance_dense({}, calls, self.walk.streams.dense)
        for name, linear in linears.items():
            linear.weight.data = stored(name).dense()
        self.walk.advance(calls)

    def _without_inputs(self, name: str) -> Weights:
        """For a layer in a block that text never enters, or one that transformers does not run as a layer."""
        layer, treatment = self.layers[name], self.treatments[name]
        if layer.scheme.has_input_scale:
            raise _no_input_scale(name)
        matrix = self.lazy.stored.matrix(name, self.lazy.device)
        matrix, mask = Treatment(prune="magnitude" if treatment.prune else None).prune_matrix(matrix)
        return self._quantize(name, matrix, mask, None)

    def _quantize(self, name: str, matrix: Tensor, mask: Tensor | None, inputs: Statistics | None) -> Weights:
        layer, treatment = self.layers[name], self.treatments[name]
        if treatment.repack:
            return regrid(self.lazy.stored.weights(name, self.lazy.device), layer.grid)
        return treatment.quantize_matrix(matrix, mask, layer, inputs, self.largest)

    @torch.no_grad()
    def _compress(self, index: int, linears: Mapping[str, Any], calls: list[Call]) -> BlockResult:
        streams = self.walk.streams
        stages = []
        if streams.dense:
            stages = advance_dense({n: linears[n] for n in linears if self._corrects_drift(n)}, calls, streams.dense)
        masks, unreached = self._prune(linears, calls, index)

        static = {name: linears[name] for name in linears if self.layers[name].scheme.has_input_scale}
        results = {}
        with OutputCache(self.lazy.blocks[index]) as cache:
            # Static scales, and state that blocks share, need every part to run once more.
            remembering = cache if self.walk.is_chain and not (static or self.attentions) else None
            for name, inputs in self._inputs_in_turn(linears, calls, stages, remembering):
                weight = linears[name].weight
                matrix = masked(weight.data, masks[name]) if name in masks else weight.data
                results[name] = self._quantize(name, matrix, masks.get(name), inputs)
                weight.data = results[name].dense()
                if inputs is None and self.treatments[name].quantizer_needs:
                    unreached.append(name)
            with collecting(static, hessians=()) as seen, cache_ranges(self.attentions) as ranges:
                self.walk.advance(calls)
        if not all(hidden.isfinite().all() for hidden in streams.compressed):
            raise InputError(f"Block {index} gives NaN or Inf on the calibration text. Check the source model.")
        for name in static:
            scale = self.layers[name].scheme.input_scale(_largest_input(name, seen))
            results[name] = replace(results[name], input_scale=scale)
        return BlockResult(results, sorted({*unreached, *(static.keys() - seen.keys())}), ranges)

    def _prune(
        self, linears: Mapping[str, Any], calls: Sequence[Call], index: int
    ) -> tuple[dict[str, Tensor], list[str]]:
        """Prune and refine in place. A layer that no token reaches is pruned by magnitude."""
        needs = {name: self.treatments[name].pruner_needs for name in linears if self.treatments[name].pruner_needs}
        inputs = self._collect(linears, needs, calls)
        masks, unreached = {}, [name for name in needs if name not in inputs]
        for name, linear in linears.items():
            treatment = Treatment(prune="magnitude") if name in unreached else self.treatments[name]
            linear.weight.data, mask = treatment.prune_matrix(linear.weight.data, inputs.pop(name, None))
            if mask is not None:
                masks[name] = mask
        if trained := [(linears[name].weight, masks[name]) for name in masks if self.treatments[name].refine]:
            samples = list(zip(calls, self.walk.streams.compressed, self.walk.streams.dense, strict=True))
            refine_(trained, samples, self.epochs, torch.Generator().manual_seed(self.seed + index))
        return masks, unreached

    def _corrects_drift(self, name: str) -> bool:
        """Whether a layer's quantizer compares its inputs with the dense model's.

        A pruned layer is too far from the dense one, and the two models send different tokens to an expert.
        """
        treatment = self.treatments[name]
        return treatment.quantizer_needs == Needs.HESSIAN and not treatment.prune and ".experts." not in name

    def _inputs_in_turn(
        self, linears: Mapping[str, Any], calls: Sequence[Call], stages: Sequence[Stage], cache: OutputCache | None
    ) -> Iterator[tuple[str, Statistics | None]]:
        """Each layer with the statistics that its quantizer needs, gathered once the stage before is rounded."""
        needs = {name: self.treatments[name].quantizer_needs for name in linears}
        yield from ((name, None) for name in needs if not needs[name])
        waiting = {name: need for name, need in needs.items() if need}
        for stage in stages:
            shared = compare_inputs(linears[stage.names[0]], stage, calls, self.walk.streams.compressed)
            yield from ((name, shared) for name in stage.names)
            waiting = {name: need for name, need in waiting.items() if name not in stage.names}
            if cache:
                cache.remember([linears[name] for name in stage.names], [linears[name] for name in waiting])
        inputs = self._collect(linears, waiting, calls)
        yield from ((name, inputs.pop(name, None)) for name in waiting)

    @fast_products()
    def _collect(
        self, linears: Mapping[str, Any], needs: Mapping[str, Needs], calls: Sequence[Call]
    ) -> dict[str, Statistics]:
        if not needs:
            return {}
        hessians = {name for name in needs if needs[name] == Needs.HESSIAN}
        with collecting({name: linears[name] for name in needs}, hessians) as inputs:
            for call, hidden in zip(calls, self.walk.streams.compressed, strict=True):
                call(hidden)
        return inputs


def _largest_input(name: str, seen: Mapping[str, Statistics]) -> Tensor:
    """An expert that no token reached takes the widest range among its fellows."""
    if name in seen:
        return seen[name].largest
    leaf = name.rpartition(".")[2]
    fellows = [statistics.largest for other, statistics in seen.items() if other.endswith(f".{leaf}")]
    if not fellows:
        raise _no_input_scale(name)
    return torch.stack(fellows).max()


def _no_input_scale(name: str) -> InputError:
    return InputError(
        f"No calibration text reaches {name}, so it has no input scale. Ignore it, or use activations: token."
    )
