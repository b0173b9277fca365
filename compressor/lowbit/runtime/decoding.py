"""Decoding: under CUDA graphs with a static cache where the model allows, and else by transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.runtime.fused import can_fuse, fuse
from lowbit.runtime.language import plain_generation
from lowbit.runtime.sampling import GREEDY, Sampling
from lowbit_kernels.attention import AttentionCache

# Is given each step's tokens [batch], and returns whether to stop.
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
    if model.device.type == "cuda" and can_fuse(model, capacity):
        return GraphDecoder(model, batch, capacity, sampling)
    return PlainDecoder(model, sampling)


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

    name = "graph"

    def __init__(self, model: Any, batch: int, capacity: int, sampling: Sampling = GREEDY) -> None:
        self.model, self.capacity, config = model, capacity, model.config
        new = functools.partial(torch.zeros, dtype=torch.long, device=model.device)
        self.tokens, self.slot, self.starts = new(batch, 1), new(1), new(batch)
        self.sampling, self.draws, self.written = sampling, sampling.draws(capacity, batch, model.device), new(1)
        self.no_mask = new(1, 1, 1, 1).bool()  # transformers passes a 4-D mask through untouched
        self.layers = fuse(model)
        heads = config.num_attention_heads, config.num_key_value_heads, self.layers[0].head_dim
        self.caches = [AttentionCache(self.slot, self.starts, capacity, *heads, model.dtype) for _ in self.layers]
        self.logits = torch.empty(batch, config.vocab_size, dtype=model.dtype, device=model.device)
        self._step = _Replayed(lambda: self._forward(self.tokens, self.no_mask))
        self._prefills: dict[tuple[int, bool], tuple[Tensor, _Replayed]] = {}

    @torch.no_grad()
    def run(self, ids: Tensor, mask: Tensor, steps: int, listener: Listener) -> None:
        """`mask` marks the real tokens, which padding precedes."""
        if ids.shape[1] + steps > self.capacity:
            raise ValueError(f"{ids.shape[1]} + {steps} tokens do not fit a cache of {self.capacity}")
        for layer, cache in zip(self.layers, self.caches, strict=True):
            layer.cache = cache
        self.slot.zero_()
        self.written.zero_()
        self.starts.copy_((mask == 0).sum(1))
        key = ids.shape[1], bool(self.starts.any())
        if key not in self._prefills:
            prompt = torch.empty_like(ids)
            self._prefills[key] = prompt, _Replayed(lambda: self._forward(prompt, self._prompt_mask(*key)))
        self._prefills[key][0].copy_(ids)
        for step in range(steps):
            (self._step if step else self._prefills[key][1])(self.model.device)
            if listener(self.tokens[:, 0].clone()):
                break

    def _prompt_mask(self, length: int, padded: bool) -> Tensor:
        if not padded:
            return self.no_mask
        slots = torch.arange(length, device=self.slot.device)
        visible = (slots <= slots[:, None]) & (slots >= self.starts[:, None, None])
        return (visible | (slots == slots[:, None]))[:, None]  # padding sees itself, or it would be NaN

    def _forward(self, ids: Tensor, mask: Tensor) -> None:
        positions = self.slot - self.starts[:, None]
        if ids.shape[1] > 1:
            positions = (positions + torch.arange(ids.shape[1], device=ids.device)).clamp(min=0)
        output = self.model(
            input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False, logits_to_keep=1
        )
        self.logits.copy_(output.logits[:, 0])
        self.tokens.copy_(self.sampling.pick(self.logits, self.draws[self.written][0]))
        self.written += 1
        self.slot += ids.shape[1]


class _Replayed:
    """Runs plainly the first time, which compiles the kernels, and from a CUDA graph after that."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work, self.has_run = work, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, device: torch.device) -> None:
        if not self.has_run or device.type != "cuda":
            self.has_run = True
            self.work()
            return
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(device), torch.cuda.graph(self.graph):
                self.work()
        self.graph.replay()
