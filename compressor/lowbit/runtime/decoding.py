"""Generate tokens: sampling, and decoders that replay CUDA graphs where the model allows, or else call `generate`."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import StaticCache
from transformers.cache_utils import LinearAttentionLayer, StaticLayer, StaticSlidingWindowLayer

from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.runtime.fused import FusedSteps, can_fuse
from lowbit.runtime.graphs import Replayed
from lowbit.runtime.language import longest_context, plain_generation
from lowbit_kernels.argmax import argmax

# The layers of transformers' static cache that a CUDA graph can replay.
_REPLAYABLE_LAYERS = (
    "StaticLayer",
    "StaticSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "DummyLayer",
)
# Called with each step's tokens [batch] on the host. Returns whether to stop.
Listener = Callable[[Tensor], bool]


@dataclass(frozen=True)
class Sampling:
    """As in transformers: the temperature applies first, then top-k, then top-p. A temperature of 0 is greedy."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0  # 0 keeps all
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise InputError(f"--top-k must be 0, which keeps every token, or more, not {self.top_k}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")

    def draws(self, slots: int, batch: int, device: torch.device) -> Tensor:
        """Uniform numbers [slots, batch], drawn on the CPU so that a seed gives the same ones on every device."""
        return torch.rand(slots, batch, generator=torch.Generator().manual_seed(self.seed)).to(device)

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Tokens [batch, 1], from logits [batch, vocabulary] and draws [batch]. Nothing synchronizes."""
        if self.temperature == 0:
            return argmax(logits)
        logits, tokens = logits.float().sort(dim=1, descending=True, stable=True)
        logits = logits[:, : self.top_k or None]
        probabilities = ((logits - logits[:, :1]) / max(self.temperature, 1e-30)).softmax(1)
        if self.top_p < 1:
            probabilities[:, 1:] *= probabilities.cumsum(1)[:, :-1] < self.top_p
        cumulative = probabilities.cumsum(1)
        return tokens.gather(1, (cumulative < draws[:, None] * cumulative[:, -1:]).sum(1, keepdim=True))


GREEDY = Sampling()


def check_length(model: Any, prompt: int, new: int) -> None:
    longest = longest_context(model)
    if longest and prompt + new > longest:
        raise InputError(
            f"A prompt of {prompt:,} tokens and {new:,} new ones is past the model's context of {longest:,}. "
            "Shorten the prompt, or ask for fewer tokens."
        )


def decoder_for(model: Any, batch: int, capacity: int, sampling: Sampling = GREEDY) -> "PlainDecoder | GraphDecoder":
    """`capacity` is the prompt's length plus the new tokens. Fusing changes the model's blocks for good."""
    if model.device.type != "cuda" or not (can_fuse(model) or has_static_cache(model)):
        return PlainDecoder(model, sampling)
    return GraphDecoder(model, batch, capacity, sampling)


class PlainDecoder:
    name = "plain"

    def __init__(self, model: Any, sampling: Sampling = GREEDY, media: Mapping[str, Tensor] | None = None) -> None:
        self.model, self.sampling, self.media = model, sampling, media or {}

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
                self.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=steps, **self.media, **hooks)
        finally:
            self.model.generation_config = own


class GraphDecoder:
    """Decodes under CUDA graphs. A step updates its own inputs on the device, so the host only replays it."""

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
        """Generate up to `steps` tokens. `mask` marks the real tokens of `ids`, which are padded on the left."""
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
    """Start a copy to the host. Returns a function that waits for that copy alone, and returns it."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return lambda: copy
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def fetch() -> Tensor:
        copied.synchronize()
        return copy

    return fetch


def has_static_cache(model: Any) -> bool:
    """Whether transformers says that the model compiles whole, and a CUDA graph can replay each layer of its cache."""
    if not model._can_compile_fullgraph or model.config.is_encoder_decoder:
        return False
    return all(type(layer).__name__ in _REPLAYABLE_LAYERS for layer in StaticCache(model.config, 1).layers)


class StaticSteps:
    """Prefill and decode with the model's own code on a static cache, so every step launches the same kernels."""

    replays_prefill = False  # recurrent layers note in Python whether they have a state

    def __init__(self, model: Any, slot: Tensor, starts: Tensor, capacity: int) -> None:
        self.model, self.slot, self.starts = model, slot, starts
        self.slots = torch.arange(capacity, device=slot.device)
        self.cache = StaticCache(model.config, capacity)
        # A sliding layer counts in Python, which a graph would not replay. Use a full one: the mask has the window.
        for index, layer in enumerate(self.cache.layers):
            if isinstance(layer, StaticSlidingWindowLayer):
                self.cache.layers[index] = StaticLayer(capacity)
        self.recurrent = any(isinstance(layer, LinearAttentionLayer) for layer in self.cache.layers)
        parameters = inspect.signature(model.forward).parameters
        self.options: dict[str, Any] = {
            "cache_params" if "cache_params" in parameters else "past_key_values": self.cache
        }
        if "logits_to_keep" in parameters:
            self.options["logits_to_keep"] = 1

    def prefill(self, ids: Tensor, padded: bool) -> Tensor:
        self.cache.reset()
        positions = (self.slots[: ids.shape[1]] - self.starts[:, None]).clamp(min=0)
        return self._forward(ids, positions, self.slots[: ids.shape[1]] if self.recurrent else self.slots)

    def decode(self, ids: Tensor) -> Tensor:
        return self._forward(ids, self.slot - self.starts[:, None], self.slots)

    def _forward(self, ids: Tensor, positions: Tensor, masked: Tensor) -> Tensor:
        inputs = {"attention_mask": (masked >= self.starts[:, None]).long(), "position_ids": positions} | self.options
        with _ConstantsOnDevice():
            logits: Tensor = self.model(input_ids=ids, use_cache=True, **inputs).logits
        return logits[:, -1]


class _ConstantsOnDevice(TorchFunctionMode):
    """Turns `torch.tensor(0.0)`, as in eager attention's mask, into a fill: a graph cannot copy from the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs or {})
        return func(*args, **kwargs or {})
