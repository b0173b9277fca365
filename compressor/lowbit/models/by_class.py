"""Survey a checkpoint by the classes of the modules that transformers would load it into."""

import contextlib
import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lowbit.checkpoint.header import Spec
from lowbit.models.matrix import EXPERT_NAME, Stack, spelling_of
from lowbit.models.roles import Module, Role, Section, Survey, role_of_linear, role_of_other
from lowbit.models.skeleton import Skeleton, UnknownModel
from lowbit.reporting.wording import some


def survey_skeleton(skeleton: Skeleton, config: Mapping[str, Any], specs: Mapping[str, Spec]) -> Survey:
    by_name = dict(skeleton.model.named_modules(remove_duplicate=False))
    towers, ties = _towers(skeleton.model), skeleton.model.all_tied_weights_keys
    tied, in_float32 = {*ties, *ties.values()}, skeleton.model._keep_in_fp32_modules_strict or ()
    modules, misshapen = {}, {}
    filled: dict[str, str] = {}  # parameter -> a stored tensor that loads into it
    stacks: dict[str, Stack] = {}
    for tensor, spec in specs.items():
        parameter, converted = skeleton.destination(tensor)
        name = tensor.removesuffix(".weight")
        if parameter is None and (path := skeleton.experts_of(tensor)):
            if f"{path}.down_proj" not in filled:
                stacks |= _stacks(skeleton, path, tensor, spec.dtype)
                filled |= {held: tensor for held in skeleton.state if re.fullmatch(rf"{path}\.\w+_proj", held)}
            module = Module(name, Role.TOWER if path.startswith(towers) else Role.EXPERT, name)
        elif parameter is None:
            module = Module(name, Role.UNKNOWN, name)
        else:
            filled[parameter] = tensor
            if not converted and spec.shape != (expected := tuple(skeleton.state[parameter].shape)):
                misshapen[tensor] = f"{tensor} is {list(spec.shape)}, not {list(expected)}"
            owner = by_name[parameter.rpartition(".")[0]] if parameter.endswith(".weight") else None
            role = Role.TOWER if parameter.startswith(towers) else _role(name, spec.shape, owner, converted)
            if role.compressible and name == tensor:  # its name has no `.weight` for a format's suffixes to replace
                role = Role.CONVERTED
            elif role == Role.LINEAR and parameter in tied:
                role = Role.SHARED
            elif role == Role.LINEAR and any(re.search(pattern, parameter) for pattern in in_float32):
                role = Role.FLOAT32
            loaded_as = name if owner is None else parameter.removesuffix(".weight")
            is_linear = isinstance(owner, nn.Linear) and _is_plain(owner) and not converted and name != tensor
            module = Module(name, role, loaded_as, converted, _section(name, role, owner, is_linear, skeleton.model))
        if len(spec.shape) >= 2:
            modules[tensor] = module

    problems = []
    missing = _missing(skeleton, set(filled))
    missing += [f"{m}.weight" for stack in stacks.values() for m in stack.modules if f"{m}.weight" not in specs]
    if missing:
        problems.append(f"The checkpoint lacks {some(missing)}, which config.json calls for. Fetch the whole model.")
    if misshapen:
        problems.append(
            f"config.json does not describe these weights: {some(misshapen.values(), 2)}. Use their own config."
        )
    if problems and "auto_map" in config:
        raise UnknownModel("The model has code of its own, which lowbit never runs")
    unstored = [n for n, module in by_name.items() if isinstance(module, nn.Linear) and f"{n}.weight" not in filled]
    twins = {filled[copy]: filled[original] for copy, original in ties.items() if {copy, original} <= filled.keys()}
    head = next((name for name in unstored if by_name[name] is skeleton.model.get_output_embeddings()), None)
    tied_head = skeleton.saved_name(f"{head}.weight") if head and f"{head}.weight" in ties else None
    return Survey(
        skeleton.family,
        modules,
        twins,
        unstored=unstored,
        tied_head=tied_head,
        problems=problems,
        misfits=[*missing, *misshapen],
        stacks=stacks,
    )


def _role(name: str, shape: tuple[int, ...], owner: nn.Module | None, converted: bool) -> Role:
    if isinstance(owner, nn.Embedding):
        return Role.EMBEDDING
    if isinstance(owner, Conv1D):
        return Role.TRANSPOSED
    if converted and len(shape) == 2 and role_of_linear(name) == Role.EXPERT:
        return Role.EXPERT  # stored one by one, and stacked as they load
    if isinstance(owner, nn.Linear) and _is_plain(owner):
        role = role_of_linear(name)
        return Role.CONVERTED if converted and role.compressible else role
    return role_of_other(name, shape)


def _section(name: str, role: Role, owner: nn.Module | None, is_linear: bool, model: Any) -> Section | None:
    if role == Role.TOWER:
        return "towers" if is_linear and re.search(r"\.(layers?|blocks)\.\d+\.", name) else None
    if role == Role.HEAD and is_linear and owner is model.get_output_embeddings():
        return "head"
    with contextlib.suppress(NotImplementedError, AttributeError):  # the model has no tokens
        if role == Role.EMBEDDING and owner is model.get_input_embeddings():
            return "embeddings"
    return None


def _is_plain(linear: nn.Linear) -> bool:
    """Whether a subclass of nn.Linear still computes x W^T. Falcon's linear layer does; a router does not."""
    if type(linear).forward is nn.Linear.forward:
        return True
    probe = copy.copy(linear)
    weight, x = torch.randint(-2, 3, (2, 8, 8), generator=torch.Generator().manual_seed(0)).bfloat16()
    vars(probe)["_parameters"] = {"weight": weight, "bias": None}
    try:
        found = probe.forward(x)
    except Exception:  # its forward needs other shapes or arguments
        return False
    return isinstance(found, torch.Tensor) and found.dtype == x.dtype and torch.equal(found, x @ weight.t())


def _stacks(skeleton: Skeleton, path: str, example: str, dtype: torch.dtype) -> dict[str, Stack]:
    """The tensors in which transformers saves the experts of the module at `path`."""
    separate, layout = EXPERT_NAME.match(example), skeleton.experts[path]
    names = spelling_of(separate["leaf"], skeleton.family) if separate else None
    assert separate and names
    stacks = {}
    for parameter in layout.leaves(names):
        spec = Spec(dtype, tuple(skeleton.state[f"{path}.{parameter}"].shape))
        stack = layout.stack(parameter, separate["prefix"], names, spec, layout.transposed)
        stacks[skeleton.saved_name(f"{path}.{parameter}")] = stack
    return stacks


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
    ties, filled = model.all_tied_weights_keys, filled | skeleton.split_off(filled)
    tied = {ties[name] for name in filled & ties.keys()} | filled
    tied |= {name for name, source in ties.items() if source in tied}
    optional = model._keys_to_ignore_on_load_missing
    names = (name for name, _ in model.named_parameters() if name not in tied)
    return [name for name in names if not any(re.search(pattern, name) for pattern in optional)]
