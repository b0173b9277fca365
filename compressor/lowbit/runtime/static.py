"""Any decoder's own code on transformers' static cache, where a step is the same launches every time."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import StaticCache
from transformers.cache_utils import LinearAttentionLayer, StaticLayer, StaticSlidingWindowLayer

_REPLAYABLE_LAYERS = (
    "StaticLayer",
    "StaticSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "DummyLayer",
)


def has_static_cache(model: Any) -> bool:
    """By transformers' own word, and if every layer of the cache keeps its length on the device."""
    if not model._can_compile_fullgraph or model.config.is_encoder_decoder:
        return False
    return all(type(layer).__name__ in _REPLAYABLE_LAYERS for layer in StaticCache(model.config, 1).layers)


class StaticSteps:
    replays_prefill = False  # recurrent layers note in Python whether they have a state

    def __init__(self, model: Any, slot: Tensor, starts: Tensor, capacity: int) -> None:
        self.model, self.slot, self.starts = model, slot, starts
        self.slots = torch.arange(capacity, device=slot.device)
        self.cache = StaticCache(model.config, capacity)
        # A sliding layer counts in Python, which a graph would not repeat. A full one serves: the mask has the window.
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
    """`torch.tensor(0.0, device=...)`, as in eager attention's mask, copies from the host. A graph can only fill."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs or {})
        return func(*args, **kwargs or {})
