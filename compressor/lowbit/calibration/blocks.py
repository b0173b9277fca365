"""Call a model's blocks one at a time, and gather statistics on their layers' inputs and their keys and values.

Drift is the difference between a layer's input in the partly compressed model and its input in the dense one.
"""

import contextlib
import copy
import inspect
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from transformers import Cache

from lowbit.methods.gptq import Statistics
from lowbit.runtime.experts import SeparateExperts
from lowbit.runtime.layers import intercept
from lowbit.runtime.lazy_model import LazyModel
from lowbit.workers import return_free_memory

_LARGE_BYTES, _WINDOWS_PER_TRIM = 1 << 20, 4


@dataclass(frozen=True)
class Call:
    """One block, bound to the masks and positions of one batch of windows."""

    block: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    windows: slice  # the samples that make up the batch
    isolated: bool = False  # the block gets copies, since it may change its input or add to state that blocks share

    def __call__(self, hidden: Tensor) -> Tensor:
        args, kwargs = self.args, self.kwargs
        if hidden.is_cpu and hidden.nbytes >= _LARGE_BYTES and self.windows.stop % _WINDOWS_PER_TRIM == 0:
            return_free_memory()  # what is kept of each call leaves holes in the heap, as large as itself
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
    with ExitStack() as stack:
        for kind in kinds:
            matmul = backends[kind].matmul  # for products in place, which autocast leaves alone
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "bf16" if kind == "cpu" else "tf32"
            stack.enter_context(torch.autocast(kind, torch.bfloat16, cache_enabled=False))
        yield


def repeatable_attention(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A GPU's fused attention adds its gradients in no fixed order."""
    return sdpa_kernel([SDPBackend.MATH] if device.type == "cuda" else [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])


@dataclass(frozen=True)
class Mixture:
    """A block's routed experts."""

    name: str
    module: SeparateExperts
    layers: list[tuple[list[str], str]]  # for each expert, the names of the layers that read its input, and of its last


def mixtures_of(lazy: LazyModel, layers: Iterable[str]) -> list[Mixture]:
    """The mixtures that hold any of these layers, except those whose experts are not told the router's choices."""
    found: dict[str, Mixture] = {}
    for name in layers:
        prefix, path = name.rsplit(".", 2)[0], lazy.parameter_of[f"{name}.weight"].rsplit(".", 3)[0]
        if prefix not in found and type(module := lazy.model.get_submodule(path)) is SeparateExperts:
            experts = (f"{prefix}.{index}" for index in range(module.num_experts))
            names = [([f"{one}.{leaf}" for leaf in module.inputs], f"{one}.{module.output}") for one in experts]
            found[prefix] = Mixture(prefix, module, names)
    return list(found.values())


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
def collecting(
    linears: Mapping[str, nn.Module],
    hessians: Collection[str],
    weights_of: Callable[[str], Tensor | None] | None = None,
) -> Iterator[dict[str, Statistics]]:
    """Gather input statistics by layer. Layers with one input (q, k, v) share them; a layer never run has none.

    `weights_of` gives a layer's weights for the tokens that are running.
    """
    statistics: dict[str, Statistics] = {}
    followers: set[str] = set()
    latest: tuple[Tensor, str] | None = None

    def observe(name: str, x: Tensor) -> None:
        nonlocal latest
        if name not in statistics:
            if latest and latest[0] is x and (name in hessians) == (latest[1] in hessians):
                statistics[name] = statistics[latest[1]]
                followers.add(name)
            else:
                statistics[name] = Statistics.empty(x.shape[-1], x.device, name in hessians)
        if name not in followers:
            statistics[name].add(x, weights=weights_of and weights_of(name))
            latest = x, name

    with _observing_inputs(linears, observe):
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

    with ExitStack() as hooks:
        for name, module in attentions.items():
            hooks.enter_context(intercept(module, partial(observe, name)))
        yield largest


class _Reached(Exception):
    """Ends a block's call at the layer whose input was wanted."""


@dataclass
class Stage:
    """Modules that share an input (such as q, k and v), and that input in the dense model for each batch."""

    names: list[str]
    dense_inputs: list[Tensor]


@fast_products()
def find_stages(modules: Mapping[str, nn.Module], call: Call, hidden: Tensor) -> list[Stage]:
    """The stages of a block, in the order in which they run. A mixture is a stage of its own."""
    inputs: dict[str, Tensor] = {}
    stages: dict[object, Stage] = {}
    with _observing_inputs(modules, inputs.setdefault):
        call(hidden)
    for name, x in inputs.items():
        key = name if isinstance(modules[name], SeparateExperts) else id(x)
        stages.setdefault(key, Stage([], [])).names.append(name)
    return list(stages.values())


@fast_products()
def advance_dense(
    modules: Mapping[str, nn.Module], stages: Sequence[Stage], calls: Sequence[Call], stream: list[Tensor]
) -> None:
    """Run the hidden states `stream` through the dense block, in place, and keep the inputs of `stages`."""
    inputs: dict[str, Tensor] = {}
    with _observing_inputs({stage.names[0]: modules[stage.names[0]] for stage in stages}, inputs.setdefault):
        for i, call in enumerate(calls):
            stream[i] = call(stream[i])
            for stage in stages:
                stage.dense_inputs.append(inputs.pop(stage.names[0]).bfloat16())


@contextlib.contextmanager
def _observing_inputs(modules: Mapping[str, nn.Module], observe: Callable[[str, Tensor], object]) -> Iterator[None]:
    def hook(name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        observe(name, arguments[0])

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(hook, name)))
        yield


def arguments_of(module: nn.Module, call: Call, hidden: Tensor) -> tuple[Tensor, ...]:
    """Run a block as far as one of its modules, and return what that is given."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(*inspect.signature(module.forward).bind(*args, **kwargs).args)

    try:
        with module.register_forward_pre_hook(stop, with_kwargs=True):
            call(hidden)
    except _Reached as reached:
        return reached.args
    raise AssertionError("a layer that ran for one sample did not run for another")
