"""Roles from the modules of transformers' own model class."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lowbit.models.roles import Module, Role, Survey, role_of_linear, role_of_other
from lowbit.models.skeleton import Skeleton, UnknownModel
from lowbit.reporting.wording import some

__all__ = ["UnknownModel", "survey_by_class", "survey_skeleton"]


def survey_by_class(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Survey:
    return survey_skeleton(Skeleton(config), config, shapes)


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
    return Survey(modules, twins, unstored=unstored, problems=problems)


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
