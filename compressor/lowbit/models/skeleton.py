"""A transformers model built on the meta device, and the mapping from a checkpoint's tensors to its parameters."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D

from lowbit.errors import InputError
from lowbit.models.families import REORIENTED, family_of
from lowbit.models.matrix import EXPERT_NAME, ExpertLayout, spelling_of
from lowbit.reporting.wording import first_line

_POOLER = r"(^|\.)pooler\."


class UnknownModel(Exception):
    """transformers cannot build this model without running the checkpoint's own code."""


class Unbuildable(UnknownModel):
    """transformers knows the model's type, and refuses its config."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' log messages and all warnings."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@dataclass(frozen=True)
class Conversion:
    """How transformers loads one stored tensor: into which parameter, and through which converter, if any."""

    parameter: str  # the first, if the tensor is split
    pattern: str | None = None
    converter: Any = None

    @property
    def operations(self) -> list[Any]:
        return self.converter.operations if self.converter else []

    def only(self, *kinds: type) -> bool:
        return all(type(operation) in kinds for operation in self.operations)


class Skeleton:
    def __init__(self, config: Mapping[str, Any], runnable: torch.dtype | None = None) -> None:
        """With `runnable`, the parameters have that dtype, and buffers that the model computes are real."""
        parsed, kind = parse_config(config), config["model_type"]
        try:
            with quietly(), _meta_parameters() if runnable else torch.device("meta"):
                self.model: Any = model_class(parsed)._from_config(parsed, dtype=runnable or torch.float32)
                if config.get(REORIENTED):
                    _reorient(self.model)
        except Exception as error:  # each model's code has its own ways to reject a config
            raise Unbuildable(f"transformers cannot build this '{kind}' model ({first_line(error)})") from error
        # An encoder's pooler is often left out, and only a classifier reads it.
        self.model._keys_to_ignore_on_load_missing = {*(self.model._keys_to_ignore_on_load_missing or ()), _POOLER}
        self.family = family_of(config)
        self.state: dict[str, torch.Tensor] = self.model.state_dict()
        self.experts = {path: found for path, m in self.model.named_modules() if (found := ExpertLayout.of(m))}
        transforms = get_model_conversion_mapping(self.model)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, WeightConverter)]

    def conversion(self, tensor: str) -> Conversion | None:
        """How a stored tensor is loaded. None if the model has no place for it."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(tensor, self._renamings, self._converters, prefix, self.state)
        if name not in self.state:
            return Conversion(tensor) if tensor in self.state else None
        return Conversion(name, pattern, next((c for c in self._converters if pattern in c.source_patterns), None))

    def destination(self, tensor: str) -> tuple[str | None, bool]:
        """The parameter that a stored tensor loads into, and whether it is split or merged on the way."""
        found = self.conversion(tensor)
        return (found.parameter, found.converter is not None) if found else (None, False)

    def stack_of(self, tensor: str, shape: tuple[int, ...]) -> tuple[str, str, bool] | None:
        """For a stored stack: the experts' module, its parameter, and whether an expert is inputs x outputs."""
        if (found := self.conversion(tensor)) is None:
            return None
        path, _, parameter = found.parameter.rpartition(".")
        if path not in self.experts or not parameter.endswith("_proj") or not found.only(Transpose):
            return None
        expected = self.state[found.parameter].shape
        flipped = any(not operation.check_dims or shape != expected for operation in found.operations)
        if shape != ((expected[0], expected[2], expected[1]) if flipped else expected):
            return None
        return path, parameter, self.experts[path].transposed != flipped

    def experts_of(self, tensor: str) -> str | None:
        """For one expert's stored matrix: the path of its experts module, even if transformers would not load it."""
        if not (separate := EXPERT_NAME.match(tensor)) or not spelling_of(separate["leaf"], self.family):
            return None
        found = self.conversion(tensor) or self.conversion(f"{separate['prefix']}.down_proj")
        if found is None or not found.only(MergeModulelist, Concatenate, Transpose):
            return None
        path = found.parameter.rpartition(".")[0]
        return path if path in self.experts else None

    def saved_name(self, parameter: str) -> str:
        """The name under which transformers saves a parameter that it saves whole."""
        saved = revert_weight_conversion(self.model, {parameter: self.state[parameter]})
        return str(next(iter(saved)))

    def split_off(self, parameters: Iterable[str]) -> set[str]:
        """The other parameters that are filled along with `parameters`, where a converter splits one tensor."""
        pairs = {(c.target_patterns[0], other) for c in self._converters for other in c.target_patterns[1:]}
        return {name.replace(first, other) for name in parameters for first, other in pairs if first in name}


def _reorient(model: torch.nn.Module) -> None:
    """Make a Conv1D a linear layer, and give Qwen3.5's `out_proj` its value heads in [copy, key head] order."""
    module: Any
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            model.set_submodule(name, torch.nn.Linear(module.nx, module.nf, dtype=module.weight.dtype))
        elif name.endswith(".linear_attn"):
            module.norm.register_forward_hook(partial(_by_copy, module.num_k_heads, module.num_v_heads))


def _by_copy(key_heads: int, value_heads: int, norm: object, inputs: object, heads: torch.Tensor) -> torch.Tensor:
    return heads.reshape(-1, key_heads, value_heads // key_heads, heads.shape[-1]).transpose(1, 2).reshape(heads.shape)


def parse_config(config: Mapping[str, Any]) -> Any:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UnknownModel(f"transformers does not know the model type '{kind}'")
    config_class: Any = transformers.CONFIG_MAPPING[kind]
    try:
        with quietly():
            return config_class.from_dict(config_class._decode_special_floats(_without_implementations(config)))
    except Exception as error:  # each config class has its own ways to reject a value
        reason = first_line(error.__cause__ or error)
        raise Unbuildable(f"transformers refuses the config of this '{kind}' model ({reason})") from error


def checked_parse(config: Mapping[str, Any]) -> Any:
    """`parse_config`, for a job that cannot do without transformers' defaults."""
    try:
        return parse_config(config)
    except UnknownModel as reason:
        raise InputError(f"{reason}. Correct config.json.") from None


def class_name(model_type: str, with_head: bool = True) -> str:
    """The class that `AutoModelForCausalLM` takes for a type, or else `AutoModel`."""
    from transformers.models.auto import modeling_auto

    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if with_head else modeling_auto.MODEL_MAPPING_NAMES
    return str(names.get(model_type))


def _meta_parameters() -> Any:
    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if any(name.endswith("ForCausalLM") for name in config.architectures or ()) and type(config) in causal:
        return causal[type(config)]
    return transformers.MODEL_MAPPING[type(config)]


def _without_implementations(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop keys such as `attn_implementation`, which can name code on the hub that transformers would run."""
    return {
        key: _without_implementations(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in config.items()
        if "_implementation" not in key
    }
