"""Call a model's blocks one at a time, and gather statistics on their layers' inputs and their keys and values.

Drift is the difference between a layer's input in the partly compressed model and its input in the dense one.
"""

import contextlib
import copy
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache

from lowbit.methods.gptq import Statistics
from lowbit.runtime.layers import intercept


@dataclass(frozen=True)
class Call:
    """One block, bound to one sample's masks and positions."""

    block: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    isolated: bool = False  # the block gets copies, since it may change its input or add to state that blocks share

    def __call__(self, hidden: Tensor) -> Tensor:
        args, kwargs = self.args, self.kwargs
        if self.isolated:
            hidden, (args, kwargs) = hidden.clone(), tree_map_only(UserDict, UserDict.copy, (args, kwargs))
            args, kwargs = tree_map_only(Cache, copy.deepcopy, (args, kwargs))  # XLM makes one despite use_cache
        return hidden_of(self.block(hidden, *args, **kwargs))


def hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Run matrix products in bf16 where the hardware can, with sums and the residual stream in float32."""
    kinds = []
    if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)():
        kinds.append("cpu")
    if torch.cuda.is_initialized() and torch.cuda.is_bf16_supported(including_emulation=False):
        kinds.append("cuda")
    backends: dict[str, Any] = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}
    with contextlib.ExitStack() as stack:
        for kind in kinds:
            matmul = backends[kind].matmul  # for products in place, which autocast leaves alone
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "bf16" if kind == "cpu" else "tf32"
            stack.enter_context(torch.autocast(kind, torch.bfloat16, cache_enabled=False))
        yield


class OutputCache(ExitStack):
    """Caches the outputs of a block's finished parts, such as its attention, so that later passes skip them.

    Samples are told apart by the identity of the block's input, so the same tensors must be passed each time.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.sample = block, 0
        self.calls: Counter[nn.Module] = Counter()
        self.outputs: dict[tuple[int, nn.Module, int], Any] = {}
        self.enter_context(block.register_forward_pre_hook(self._begin))
        self.callback(self.outputs.clear)

    def cache_finished(self, finished: Collection[nn.Module], waiting: Collection[nn.Module]) -> None:
        """From now on, cache the output of each submodule that has `finished` layers and no `waiting` ones."""
        if not waiting:
            return
        for part in self.block.children():
            inside = set(part.modules()) - {part}  # a lone layer's output can be far larger than the hidden state
            if inside.intersection(finished) and inside.isdisjoint(waiting) and "forward" not in vars(part):
                part.forward = partial(self._recall, part, part.forward)
                self.callback(delattr, part, "forward")

    def _begin(self, block: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.sample = id(arguments[0])
        self.calls.clear()

    def _recall(self, part: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.calls[part] += 1
        if (key := (self.sample, part, self.calls[part])) not in self.outputs:
            self.outputs[key] = forward(*args, **kwargs)
        return tree_map_only(Tensor, Tensor.clone, self.outputs[key])


@contextlib.contextmanager
def collecting(linears: Mapping[str, nn.Module], hessians: Collection[str]) -> Iterator[dict[str, Statistics]]:
    """Gather input statistics by layer. Layers with one input (q, k, v) share them; a layer never run has none."""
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
    """Gather the largest magnitude of each attention's keys and values, by the name of their KV-cache scale."""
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
    """Layers that share an input (such as q, k and v), and that input in the dense model for each sample."""

    names: list[str]
    dense_inputs: list[Tensor]


@fast_products()
def advance_dense(linears: Mapping[str, nn.Module], calls: Sequence[Call], stream: list[Tensor]) -> list[Stage]:
    """Run the hidden states `stream` through the dense block, in place. Returns the stages in the order they ran."""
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
    """Statistics of a stage's input in the partly compressed block, including its drift from the dense model's."""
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
