"""Hooks that gather statistics on the inputs of a block's linear layers."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.calibration.blocks import Call, fast_products
from lowbit.methods.statistics import Statistics
from lowbit.runtime.kv_cache import intercept


@contextlib.contextmanager
def collecting(linears: Mapping[str, nn.Module], hessians: Collection[str]) -> Iterator[dict[str, Statistics]]:
    """Statistics by layer. Layers with one input, as q, k and v, share theirs. One that never runs has none."""
    statistics: dict[str, Statistics] = {}
    followers: set[str] = set()
    latest: tuple[Tensor, str] | None = None

    def observe(name: str, module: nn.Module, arguments: tuple[Tensor]) -> None:
        nonlocal latest
        (x,) = arguments
        if name not in statistics:
            if latest and latest[0] is x and (name in hessians) == (latest[1] in hessians):
                statistics[name] = statistics[latest[1]]
                followers.add(name)
            else:
                statistics[name] = Statistics.empty(x.shape[-1], x.device, name in hessians)
        if name not in followers:
            statistics[name].add(x)
            latest = x, name

    with contextlib.ExitStack() as hooks:
        for name, module in linears.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(observe, name)))
        yield statistics


@contextlib.contextmanager
def cache_ranges(attentions: Mapping[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    """The largest magnitude of each attention's keys and values, by the name of the scale that it decides."""
    largest: dict[str, Tensor] = {}

    def observe(attention: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for name, x in ((f"{attention}.k_scale", keys), (f"{attention}.v_scale", values)):
            found = x.abs().amax().float()
            largest[name] = torch.maximum(largest.get(name, found), found)
        return keys, values

    with contextlib.ExitStack() as hooks:
        for name, module in attentions.items():
            hooks.enter_context(intercept(module, partial(observe, name)))
        yield largest


class _Reached(Exception):
    """Ends a block's call at the layer whose input was wanted."""


@dataclass
class Stage:
    """Layers with one input, as q, k and v, and that input in the dense model, for each sample."""

    names: list[str]
    dense_inputs: list[Tensor]


@fast_products()
def advance_dense(linears: Mapping[str, nn.Module], calls: Sequence[Call], stream: list[Tensor]) -> list[Stage]:
    """Take `stream` through the dense block, in place. The stages come in the order in which they run."""
    inputs: dict[str, Tensor] = {}
    stages: dict[int, Stage] = {}

    def observe(name: str, module: nn.Module, arguments: tuple[Tensor]) -> None:
        inputs.setdefault(name, arguments[0])

    with contextlib.ExitStack() as hooks:
        for name, module in linears.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(observe, name)))
        for i, call in enumerate(calls):
            inputs.clear()
            stream[i] = call(stream[i])
            if i == 0:
                for name, x in inputs.items():
                    stages.setdefault(id(x), Stage([], [])).names.append(name)
            for stage in stages.values():
                stage.dense_inputs.append(inputs[stage.names[0]].bfloat16())
    return list(stages.values())


@fast_products()
def compare_inputs(linear: Any, stage: Stage, calls: Sequence[Call], compressed: Sequence[Tensor]) -> Statistics:
    """Statistics of the stage's input in the block as it now stands, and of its drift from the dense model's."""
    statistics = Statistics.empty(linear.weight.shape[1], linear.weight.device, with_hessian=True)
    for call, hidden in zip(calls, compressed, strict=True):
        statistics.add(_input_of(linear, call, hidden), stage.dense_inputs.pop(0))
    return statistics


def _input_of(linear: nn.Module, call: Call, hidden: Tensor) -> Tensor:
    def stop(module: nn.Module, arguments: tuple[Tensor]) -> None:
        raise _Reached(arguments[0])

    try:
        with linear.register_forward_pre_hook(stop):
            call(hidden)
    except _Reached as reached:
        x: Tensor = reached.args[0]
        return x
    raise AssertionError("a layer that ran for one sample did not run for another")
