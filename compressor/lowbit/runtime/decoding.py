"""Decoding: under CUDA graphs with a static cache where the model allows, and else by transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.runtime.fused import FusedSteps, can_fuse
from lowbit.runtime.graphs import Replayed
from lowbit.runtime.language import plain_generation
from lowbit.runtime.sampling import GREEDY, Sampling
from lowbit.runtime.static import StaticSteps, has_static_cache

# Is given each step's tokens [batch] on the host, and returns whether to stop.
Listener = Callable[[Tensor], bool]


def check_length(config: Any, prompt: int, new: int) -> None:
    longest = getattr(config.get_text_config(), "max_position_embeddings", None)
    if longest and prompt + new > longest:
        raise InputError(
            f"A prompt of {prompt:,} tokens and {new:,} new ones is past the model's context of {longest:,}. "
            "Shorten the prompt, or ask for fewer tokens."
        )


def decoder_for(model: Any, batch: int, capacity: int, sampling: Sampling = GREEDY) -> "PlainDecoder | GraphDecoder":
    """`capacity` is the prompt's length plus the new tokens. A fused model stays fused."""
    if model.device.type != "cuda" or not (can_fuse(model) or has_static_cache(model)):
        return PlainDecoder(model, sampling)
    return GraphDecoder(model, batch, capacity, sampling)


class PlainDecoder:
    name = "plain"

    def __init__(self, model: Any, sampling: Sampling = GREEDY) -> None:
        self.model, self.sampling = model, sampling

    def run(self, ids: Tensor, mask: Tensor, steps: int, listener: Listener) -> None:
        draws = iter(self.sampling.draws(steps, len(ids), ids.device))

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, self.sampling.pick(logits, next(draws)), 1)

        def stop(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(so_far),), listener(so_far[:, -1].cpu()), device=so_far.device)

        hooks = {"logits_processor": [pick], "stopping_criteria": [stop]}
        own, self.model.generation_config = self.model.generation_config, plain_generation(self.model)
        try:
            with quietly():
                self.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=steps, **hooks)
        finally:
            self.model.generation_config = own


class GraphDecoder:
    """Every input of a step lives in a tensor that the step itself advances, so the host only replays it."""

    logits: Tensor  # of the last decoding step

    def __init__(self, model: Any, batch: int, capacity: int, sampling: Sampling = GREEDY) -> None:
        self.model, self.capacity, self.sampling = model, capacity, sampling
        new = functools.partial(torch.zeros, dtype=torch.long, device=model.device)
        self.tokens, self.slot, self.starts, self.written = new(batch, 1), new(1), new(batch), new(1)
        self.draws = sampling.draws(capacity, batch, model.device)
        self.steps = (FusedSteps if can_fuse(model) else StaticSteps)(model, self.slot, self.starts, capacity)
        self.decode = Replayed(self._decode_once, model.device)
        self._prefills: dict[tuple[int, bool], tuple[Tensor, Callable[[], None]]] = {}

    @property
    def name(self) -> str:
        return "plain" if self.decode.waits else "graph"

    @torch.no_grad()
    @quietly()
    def run(self, ids: Tensor, mask: Tensor, steps: int, listener: Listener) -> None:
        """`mask` marks the real tokens, which padding precedes."""
        if ids.shape[1] + steps > self.capacity:
            raise ValueError(f"{ids.shape[1]} + {steps} tokens do not fit a cache of {self.capacity}")
        self.slot.zero_()
        self.written.zero_()
        self.starts.copy_((mask == 0).sum(1))
        self._prefill(ids, bool(self.starts.any()))
        for step in range(1, steps + 1):
            fetch = _start_fetching(self.tokens[:, 0])
            if step < steps:  # the GPU need not wait while the host looks at a token
                self.decode()
            if listener(fetch()):
                break

    def _prefill(self, ids: Tensor, padded: bool) -> None:
        key = ids.shape[1], padded
        if key not in self._prefills:
            prompt = torch.empty_like(ids)

            def work() -> None:
                self._advance(self.steps.prefill(prompt, padded), prompt.shape[1])

            self._prefills[key] = prompt, Replayed(work, ids.device) if self.steps.replays_prefill else work
        self._prefills[key][0].copy_(ids)
        self._prefills[key][1]()

    def _decode_once(self) -> None:
        self.logits = self.steps.decode(self.tokens)
        self._advance(self.logits, 1)

    def _advance(self, logits: Tensor, length: int) -> None:
        draws = self.draws[0]
        if self.sampling.temperature:
            draws = self.draws[self.written][0]
            self.written += 1
        self.tokens.copy_(self.sampling.pick(logits, draws))
        self.slot += length


def _start_fetching(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the copy on the host, and for no later work."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return lambda: copy
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def fetch() -> Tensor:
        copied.synchronize()
        return copy

    return fetch
