"""A transformers model without weights, and the way checkpoint names map onto it."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from lowbit.reporting.wording import first_line


class UnknownModel(Exception):
    """transformers cannot build this model without running the checkpoint's own code."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers' remarks on a config are not ours to print."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class Skeleton:
    def __init__(self, config: Mapping[str, Any], runnable: torch.dtype | None = None) -> None:
        """With `runnable`, the parameters have that dtype, and buffers that the model computes are real."""
        kind = config.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise UnknownModel(f"transformers does not know the model type '{kind}'")
        try:
            with quietly(), _meta_parameters() if runnable else torch.device("meta"):
                parsed = transformers.CONFIG_MAPPING[kind].from_dict(_without_implementations(config))
                self.model: Any = _model_class(parsed)._from_config(parsed, dtype=runnable or torch.float32)
        except Exception as error:  # each model's code has its own ways to reject a config
            raise UnknownModel(f"transformers cannot build this '{kind}' model ({first_line(error)})") from error
        self.state: dict[str, torch.Tensor] = self.model.state_dict()
        transforms = get_model_conversion_mapping(self.model)
        self.renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self.converters = [t for t in transforms if isinstance(t, WeightConverter)]

    def destination(self, tensor: str) -> tuple[str | None, bool]:
        """The parameter that a stored tensor loads into, and whether it is split or merged on the way."""
        prefix = self.model.base_model_prefix
        name, converter = rename_source_key(tensor, self.renamings, self.converters, prefix, self.state)
        if name in self.state:
            return name, converter is not None
        return (tensor if tensor in self.state else None), False


def _meta_parameters() -> Any:
    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if any(name.endswith("ForCausalLM") for name in config.architectures or ()) and type(config) in causal:
        return causal[type(config)]
    return transformers.MODEL_MAPPING[type(config)]


def _without_implementations(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keys such as `attn_implementation` can name code on the hub, which transformers would fetch and run."""
    return {
        key: _without_implementations(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if "_implementation" not in key
    }
