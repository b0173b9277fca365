"""Call a model's blocks one at a time, with the arguments that the model itself would give them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lowbit.errors import InputError
from lowbit.runtime.lazy_model import LazyModel


@dataclass(frozen=True)
class Call:
    """One block, bound to one sample's masks and positions."""

    block: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, hidden: Tensor) -> Tensor:
        output = self.block(hidden, *self.args, **self.kwargs)
        return output[0] if isinstance(output, tuple) else output  # type: ignore[no-any-return]


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Multiply in bf16 where the hardware can, with sums and the residual stream in float32."""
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


@torch.no_grad()
def record_calls(lazy: LazyModel, tokens: Tensor) -> tuple[list[Tensor], list[list[Call]]]:
    """The first block's input for each sample, and each block's call for each sample.

    The model runs with its blocks replaced by recorders, so no family needs a driver of its own.
    """
    inputs: list[Tensor] = []
    calls: list[list[Call]] = [[] for _ in lazy.blocks]
    first_forward = lazy.blocks[0].forward
    wraps_output: list[bool] = []  # whether blocks return a tuple, once the first has shown it

    def record(index: int, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        if index == 0:
            inputs.append(hidden)
        if hidden is not inputs[-1] or len(calls[index]) != len(inputs) - 1:
            raise InputError(
                f"{type(lazy.model).__name__} does more than pass each block's output to the next, so it cannot "
                "be calibrated. Use a recipe that needs no calibration."
            )
        if not wraps_output:
            wraps_output.append(isinstance(first_forward(hidden, *args[1:], **kwargs), tuple))
        calls[index].append(Call(lazy.blocks[index], args[1:], kwargs))
        return (hidden, None) if wraps_output[0] else hidden

    needed = lazy.outside + lazy.contents[0]
    lazy.load(needed)
    for index, block in enumerate(lazy.blocks):
        block.forward = partial(record, index)
    try:
        for sample in tokens.to(lazy.device).split(1):
            lazy.model.base_model(input_ids=sample, use_cache=False)
    finally:
        for block in lazy.blocks:
            del block.forward
        lazy.unload(needed)
    return inputs, calls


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

    def remember(self, finished: Collection[nn.Module], waiting: Collection[nn.Module]) -> None:
        """From now on, keep the output of each part that has finished layers, and none that are waiting."""
        if not waiting:
            return
        for part in self.block.children():
            inside = set(part.modules()) - {part}  # a lone layer's output can be far wider than the stream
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
