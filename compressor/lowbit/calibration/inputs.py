"""The statistics of a block's layers, in the order in which they run, each from the layers as they are by then."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.calibration.blocks import (
    Call,
    Mixture,
    OutputCache,
    Stage,
    arguments_of,
    collecting,
    fast_products,
    find_stages,
)
from lowbit.calibration.experts import ExpertInputs, Routing
from lowbit.calibration.importance import Importance
from lowbit.methods import Needs
from lowbit.methods.gptq import Statistics
from lowbit.workers import return_free_memory


@dataclass(frozen=True)
class BlockInputs:
    linears: Mapping[str, Any]
    mixtures: Mapping[str, Mixture]
    calls: Sequence[Call]
    stream: Sequence[Tensor]  # the compressed model's hidden state, for each call
    importance: Importance

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return {**self.linears, **{name: mixture.module for name, mixture in self.mixtures.items()}}

    def stages(self, layers: Collection[str]) -> list[Stage]:
        """The stages that hold these layers. An expert outside a mixture is in none, since it sees only some tokens."""
        names = [name for name in layers if ".experts." not in name]
        names += [name for name in self.mixtures if not self._layers_of(name).isdisjoint(layers)]
        return find_stages({name: self.modules[name] for name in names}, self.calls[0], self.stream[0]) if names else []

    def in_turn(
        self, needs: Mapping[str, Needs], stages: Sequence[Stage] = (), cache: OutputCache | None = None
    ) -> Iterator[tuple[str, Statistics | None]]:
        """Yield each layer with the statistics that it needs, or with None if no token reaches it.

        The caller compresses a layer before it asks for the next. Layers in no stage are measured together, at the end.
        """
        yield from ((name, None) for name in needs if not needs[name])
        waiting = {name: need == Needs.HESSIAN for name, need in needs.items() if need}
        staged = {name for stage in stages for name in stage.names}
        for stage in [*stages, *(Stage([name], []) for name in self.mixtures if name not in staged)]:
            finished = []
            for name, inputs in self._measure_stage(stage, waiting):
                yield name, inputs
                finished.append(name)
            waiting = {name: waiting[name] for name in waiting if name not in finished}
            if cache:
                cache.cache_finished(
                    [self.linears[name] for name in finished], [self.linears[name] for name in waiting]
                )
        seen = self._measure_together(waiting)
        yield from ((name, seen.pop(name, None)) for name in waiting)

    def _layers_of(self, mixture: str) -> set[str]:
        return {name for inputs, output in self.mixtures[mixture].layers for name in (*inputs, output)}

    def _measure_stage(self, stage: Stage, with_hessians: Mapping[str, bool]) -> Iterator[tuple[str, Statistics]]:
        if (first := stage.names[0]) not in self.mixtures:
            shared = self._measure_with_drift(stage)
            yield from ((name, shared) for name in stage.names)
        elif not self._layers_of(first).isdisjoint(with_hessians):
            yield from self._expert_inputs(stage).in_turn(with_hessians)

    @fast_products()
    def _measure_with_drift(self, stage: Stage) -> Statistics:
        """Statistics of a stage's input, including its drift from the dense model's."""
        linear = self.linears[stage.names[0]]
        seen = Statistics.empty(linear.weight.shape[1], linear.weight.device, with_hessian=True)
        for call, hidden in zip(self.calls, self.stream, strict=True):
            weights = self.importance.of(stage.names, call.windows)
            seen.add(arguments_of(linear, call, hidden)[0], stage.dense_inputs.pop(0), weights)
        return seen

    @fast_products()
    def _expert_inputs(self, stage: Stage) -> ExpertInputs:
        mixture, batches = self.mixtures[stage.names[0]], []
        for call, hidden in zip(self.calls, self.stream, strict=True):
            x, choices, gains = arguments_of(mixture.module, call, hidden)
            batches.append((x.bfloat16(), choices, gains))
        routing = Routing(*map(torch.cat, zip(*batches, strict=True)))
        batches.clear()
        return_free_memory()
        dense = torch.cat(stage.dense_inputs) if stage.dense_inputs else None
        stage.dense_inputs.clear()
        weights = self.importance.of(stage.names, slice(None))
        fits = weights is not None and len(weights) == len(routing.hidden)
        return ExpertInputs(mixture, routing, dense, weights if fits else None)

    @fast_products()
    def _measure_together(self, with_hessians: Mapping[str, bool]) -> dict[str, Statistics]:
        if not with_hessians:
            return {}
        sharing = {name: stage.names for stage in self.stages(with_hessians) for name in stage.names}

        def weights_of(name: str) -> Tensor | None:
            return self.importance.of(sharing.get(name, ()), call.windows)

        hessians = [name for name in with_hessians if with_hessians[name]]
        with collecting({name: self.linears[name] for name in with_hessians}, hessians, weights_of) as seen:
            for call, hidden in zip(self.calls, self.stream, strict=True):
                call(hidden)
        return seen
