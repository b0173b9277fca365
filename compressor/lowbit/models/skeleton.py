"""A transformers model without weights: how checkpoint names map onto it, and what its modules say about them."""

import contextlib
import copy
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from lowbit.models.families import family_of
from lowbit.models.roles import Module, Role, Survey, role_of_linear, role_of_other
from lowbit.reporting.wording import first_line, some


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


def survey_skeleton(skeleton: Skeleton, config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Survey:
    by_name = dict(skeleton.model.named_modules(remove_duplicate=False))
    towers = _towers(skeleton.model)
    modules, filled, misshapen = {}, {}, []
    for tensor, shape in shapes.items():
        parameter, converted = skeleton.destination(tensor)
        name = tensor.removesuffix(".weight")
        if parameter is None:
            module = Module(name, Role.UNKNOWN, name)
        else:
            filled[parameter] = tensor
            if not converted and shape != (expected := tuple(skeleton.state[parameter].shape)):
                misshapen.append(f"{tensor} is {list(shape)}, not {list(expected)}")
            owner = by_name[parameter.rpartition(".")[0]] if parameter.endswith(".weight") else None
            role = Role.TOWER if parameter.startswith(towers) else _role(name, shape, owner, converted)
            module = Module(name, role, name if owner is None else parameter.removesuffix(".weight"))
        if len(shape) >= 2:
            modules[tensor] = module

    problems = []
    if missing := _missing(skeleton, set(filled)):
        problems.append(f"The checkpoint lacks {some(missing)}, which config.json calls for. Fetch the whole model.")
    if misshapen:
        problems.append(f"config.json does not describe these weights: {some(misshapen, 2)}. Use their own config.")
    if problems and "auto_map" in config:
        raise UnknownModel("The model has code of its own, which lowbit never runs")
    unstored = [n for n, module in by_name.items() if isinstance(module, nn.Linear) and f"{n}.weight" not in filled]
    ties = skeleton.model.all_tied_weights_keys.items()
    twins = {filled[copy]: filled[original] for copy, original in ties if copy in filled and original in filled}
    return Survey(family_of(config), modules, twins, unstored=unstored, problems=problems)


def _role(name: str, shape: tuple[int, ...], owner: nn.Module | None, converted: bool) -> Role:
    if isinstance(owner, nn.Embedding):
        return Role.EMBEDDING
    if isinstance(owner, Conv1D):
        return Role.TRANSPOSED
    if converted and len(shape) == 2 and role_of_linear(name) == Role.EXPERT:
        return Role.EXPERT  # stored one by one, and stacked as they load
    if type(owner) is nn.Linear and not converted:
        return role_of_linear(name)
    return role_of_other(name, shape)


def _towers(model: Any) -> tuple[str, ...]:
    """Name prefixes of the sub-models that stand beside a language model."""
    own = {type(model.config), type(model.config.get_text_config())}
    if len(own) == 1:
        return ()
    models = ((name, module) for name, module in model.named_modules() if isinstance(module, PreTrainedModel))
    return tuple(f"{name}." for name, module in models if type(module.config) not in own)


def _missing(skeleton: Skeleton, filled: set[str]) -> list[str]:
    """Parameters that transformers would leave random."""
    model = skeleton.model
    ties = model.all_tied_weights_keys
    tied = {ties[name] for name in filled & ties.keys()} | filled
    tied |= {name for name, source in ties.items() if source in tied}
    optional = [*(model._keys_to_ignore_on_load_missing or ()), r"(^|\.)pooler\."]
    optional += [re.escape(target) for c in skeleton.converters for target in c.target_patterns[1:]]
    names = (name for name, _ in model.named_parameters() if name not in tied)
    return [name for name in names if not any(re.search(pattern, name) for pattern in optional)]
