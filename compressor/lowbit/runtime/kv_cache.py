"""See, or change, the keys and values on their way into an attention layer's cache."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache

Change = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def cache_argument(attention: nn.Module) -> str | None:
    """The name under which an attention module is given its cache, which differs by release and by family."""
    parameters = inspect.signature(attention.forward).parameters
    return next((name for name in ("cache", "past_key_values", "past_key_value") if name in parameters), None)


def intercept(attention: nn.Module, change: Change) -> RemovableHandle:
    """`change` gets the keys, with their positions applied, and the values, even where the model runs with no cache."""

    argument = str(cache_argument(attention))

    def wrap(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        older = kwargs.pop("past_key_values", None)
        return args, kwargs | {argument: _Cache(kwargs.get(argument, older), change)}

    return attention.register_forward_pre_hook(wrap, with_kwargs=True)


def round_cache(attention: nn.Module, scales: Mapping[str, Tensor]) -> None:
    """From now on, keys and values are rounded to FP8 with the scales `k_scale` and `v_scale`."""
    intercept(attention, partial(_rounded, scales["k_scale"], scales["v_scale"]))


def _rounded(key_scale: Tensor, value_scale: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    def rounded(x: Tensor, scale: Tensor) -> Tensor:
        scale = scale.to(x).view(-1, 1, 1)  # one, or one for each head
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale

    return rounded(keys, key_scale), rounded(values, value_scale)


class _Cache:
    def __init__(self, real: Any, change: Change) -> None:
        self.real, self.change = real, change

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        changed = self.change(keys, values)
        return changed if self.real is None else self.real.update(*changed, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """With no real cache, a layer that asks for its length, as Llama 4's do, hears of an empty one."""
        return getattr(DynamicCache() if self.real is None else self.real, name)
