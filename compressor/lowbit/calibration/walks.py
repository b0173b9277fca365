"""Take all the samples through a model one block at a time, with no knowledge of its family.

Most models only pass each block's output to the next, so their calls are recorded beforehand (`Chain`). In any other,
such as an encoder-decoder, each sample's real forward pass is paused before every block (`PausedPasses`).
"""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache

from lowbit.calibration.blocks import Call, collecting, fast_products, hidden_of
from lowbit.calibration.sampling import hidden_size
from lowbit.methods.gptq import Statistics
from lowbit.reporting.progress import Progress
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample, batches

_BATCH_VALUES = {"cpu": 1 << 18, "cuda": 1 << 23}  # in a batch's hidden state

Batches = Sequence[tuple[slice, Sample]]  # each with the places of its samples


@dataclass
class Streams:
    """Each batch's hidden state before the next block: in the compressed model and, if needed, in the dense one."""

    compressed: list[Tensor]
    dense: list[Tensor] = field(default_factory=list)


class Walk(ABC):
    streams: Streams
    is_chain: bool  # whether `streams` are the only state that passes between blocks

    @abstractmethod
    def blocks(self, start: int = 0) -> Iterator[tuple[int, list[Call]]]:
        """Each block that the samples reach, and its call for each of them. Only a chain skips to `start`."""

    @abstractmethod
    def advance(self, calls: list[Call]) -> None:
        """Take the compressed stream through the block, whose weights must be loaded."""


def start_walk(lazy: LazyModel, samples: Sequence[Sample], follow_dense: bool, singly: bool = False) -> Walk:
    """Windows go in batches, unless `singly`. A batch is small beside the streams, and the same in every run."""
    joined = [*batches(samples, 0 if singly else _BATCH_VALUES[lazy.device.type] // hidden_size(lazy))]
    if not (lazy.model.config.is_encoder_decoder or lazy.walks_towers) and (recorded := record_calls(lazy, joined)):
        return Chain(*recorded, follow_dense)
    return PausedPasses(lazy, joined, follow_dense)


def dense_inputs(
    lazy: LazyModel, samples: Sequence[Sample], layers: Collection[str], progress: Progress, with_hessians: bool
) -> Iterator[tuple[str, Statistics]]:
    """Input statistics for each of `layers` that a token reaches, with nothing compressed on the way."""
    walk = start_walk(lazy, samples, follow_dense=False)
    progress.start("Measuring layers", len(lazy.blocks), "blocks")
    for index, calls in walk.blocks():
        lazy.load(names := lazy.contents[index])
        linears = lazy.linears(index, layers)
        with collecting(linears, hessians=linears if with_hessians else ()) as seen, torch.no_grad():
            walk.advance(calls)
        yield from seen.items()
        lazy.unload(names)
        progress.advance(1)


class Chain(Walk):
    is_chain = True

    def __init__(self, inputs: list[Tensor], calls: list[list[Call]], follow_dense: bool) -> None:
        self.calls, self.streams = calls, Streams(inputs, list(inputs) if follow_dense else [])

    def blocks(self, start: int = 0) -> Iterator[tuple[int, list[Call]]]:
        return ((index, self.calls[index]) for index in range(start, len(self.calls)))

    @fast_products()
    def advance(self, calls: list[Call]) -> None:
        stream = self.streams.compressed
        for i, hidden in enumerate(stream):
            stream[i] = calls[i](hidden)


class _NoChain(Exception):
    pass


@torch.no_grad()
def record_calls(lazy: LazyModel, joined: Batches) -> tuple[list[Tensor], list[list[Call]]] | None:
    """The first block's input for each batch, and each block's call for each batch. None if it is no `Chain`.

    The blocks are replaced by recorders that return NaN, which shows in any argument that is made from their output.
    """
    inputs: list[Tensor] = []
    calls: list[list[Call]] = [[] for _ in lazy.blocks]
    first_forward = lazy.blocks[0].forward
    extras: list[tuple[None, ...] | None] = []  # what follows the output in a tuple, once the first block has shown it
    placeholder = torch.empty(0)

    def record(index: int, *args: Any, **kwargs: Any) -> Any:
        nonlocal placeholder
        hidden, call = _split_call(lazy.blocks[index], args, kwargs, windows)
        if index == 0:
            inputs.append(hidden)
            placeholder = torch.full_like(hidden, torch.nan)
        elif hidden is not placeholder or hidden._version:
            raise _NoChain
        if len(calls[index]) != len(inputs) - 1 or (len(inputs) == 1 and _carries_state(call)):
            raise _NoChain
        if not extras:
            extras.append(_extras_of(first_forward, hidden, call))
        calls[index].append(call)
        return placeholder if extras[0] is None else (placeholder, *extras[0])

    needed = lazy.outside + lazy.contents[0]
    lazy.load(needed)
    for index, block in enumerate(lazy.blocks):
        block.forward = partial(record, index)
    try:
        for windows, batch in joined:  # noqa: B007 - `record` reads it
            lazy.model.base_model(**replace(batch, scored=None).inputs(lazy.model, lazy.device))
    except Exception:  # the model's code may reject the recorders; a real fault shows in `PausedPasses`
        return None
    finally:
        for block in lazy.blocks:
            del block.forward
        lazy.unload(needed)
    return (inputs, calls) if all(len(made) == len(joined) for made in calls) else None


def _split_call(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], windows: slice) -> tuple[Tensor, Call]:
    if args:
        return args[0], Call(block, args[1:], kwargs, windows)
    first = [*inspect.signature(type(block).forward).parameters][1]
    return kwargs[first], Call(block, (), {key: value for key, value in kwargs.items() if key != first}, windows)


def _carries_state(call: Call) -> bool:
    if any(isinstance(value, MutableMapping | list | Cache) for value in (*call.args, *call.kwargs.values())):
        return True
    return any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in tree_leaves((call.args, call.kwargs)))


def _extras_of(forward: Any, hidden: Tensor, call: Call) -> tuple[None, ...] | None:
    probe = hidden.clone()
    output = forward(probe, *call.args, **call.kwargs)
    extras = None if isinstance(output, Tensor) else tuple(output[1:])
    if probe._version or any(extra is not None for extra in extras or ()):
        raise _NoChain
    return extras


@dataclass
class _Pass:
    """One batch's forward pass, paused before block `index`. `index` is None once the pass has ended."""

    runner: Any
    windows: slice
    index: int | None = None
    call: Call | None = None
    hidden: Any = None
    dense: Any = None  # the block's input in the dense model


class PausedPasses(Walk):
    """Runs each sample's forward pass in a greenlet. The weights outside the blocks stay loaded throughout."""

    is_chain = False

    def __init__(self, lazy: LazyModel, joined: Batches, follow_dense: bool) -> None:
        self.lazy, self.follow_dense, self.streams = lazy, follow_dense, Streams([])
        self.passes = [_Pass(greenlet(partial(self._forward, batch)), rows) for rows, batch in joined]
        self.main_greenlet = getcurrent()
        self.waiting: list[_Pass] = []
        self.latest_output: Tensor | None = None

    def blocks(self, start: int = 0) -> Iterator[tuple[int, list[Call]]]:
        with contextlib.ExitStack() as stack:
            self.lazy.load(self.lazy.outside)
            stack.callback(self.lazy.unload, self.lazy.outside)
            stack.callback(self.passes.clear)
            for index, block in enumerate(self.lazy.blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(self._pause, index), with_kwargs=True))
                stack.enter_context(block.register_forward_hook(self._note_output))
            self.waiting = self.passes
            self.advance([])
            while indexes := [one.index for one in self.passes if one.index is not None]:
                index = min(indexes) if self.lazy.walks_towers else indexes[0]  # text waits for those in a tower
                self.waiting = [one for one in self.passes if one.index == index]
                self.streams.compressed = [one.hidden for one in self.waiting]
                self.streams.dense = [one.dense for one in self.waiting] if self.follow_dense else []
                yield index, [one.call for one in self.waiting if one.call]

    @torch.no_grad()
    @fast_products()
    def advance(self, calls: list[Call]) -> None:
        for i, one in enumerate(self.waiting):
            self.latest_output = None
            one.index, one.hidden, one.call = one.runner.switch()
            # The dense stream starts afresh wherever the model does more than pass an output on.
            passed_on = bool(self.streams.dense) and one.hidden is self.latest_output
            one.dense = self.streams.dense[i] if passed_on else one.hidden
        self.streams.compressed = [one.hidden for one in self.waiting if one.hidden is not None]

    def _forward(self, batch: Sample) -> tuple[None, None, None]:
        self.lazy.model(**batch.inputs(self.lazy.model, self.lazy.device))
        return None, None, None

    def _pause(self, index: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if getcurrent() is not self.main_greenlet:  # a method's own calls of the block do not pause
            windows = next(one.windows for one in self.waiting if one.runner is getcurrent())
            hidden, call = _split_call(block, args, kwargs, windows)
            self.main_greenlet.switch(index, hidden, replace(call, isolated=True))

    def _note_output(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.latest_output = hidden_of(output)
