"""Call a model's blocks one at a time, with the arguments that the model itself would give them."""

import contextlib
import copy
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache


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
            args, kwargs = tree_map_only(Cache, copy.deepcopy, (args, kwargs))  # XLM makes one whatever it is told
        return hidden_of(self.block(hidden, *args, **kwargs))


def hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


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
