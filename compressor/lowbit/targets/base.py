"""What a container provides: reading for every one, and writing for a target."""

import contextlib
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.shards import Layout
from lowbit.errors import InputError
from lowbit.models.roles import Role, Survey
from lowbit.quant.scheme import Layer
from lowbit.recipe.patterns import Expression, check_config_patterns
from lowbit.reporting.reports import Reader

QUANTIZATION_CONFIG = "quantization_config"


@dataclass(frozen=True)
class BitNetSettings:
    """What a BitNet checkpoint says about the way its layers compute."""

    master_weights: bool = False  # its floats are rounded to ternary at each call, and are of no use unrounded
    dense_modules: tuple[str, ...] = ()  # patterns of the layers that are not rounded
    input_norm_eps: float | None = None  # each layer normalises its input first
    scaled_biases: bool = False  # a layer's scale multiplies its bias too

    def leaves_dense(self, name: str) -> bool:
        """As transformers reads `modules_to_not_convert`."""
        return name.endswith(self.dense_modules) or any(expression.match(name) for expression in self._expressions)

    @functools.cached_property
    def _expressions(self) -> list[Expression]:
        check_config_patterns(len(self.dense_modules))
        expressions = []
        for pattern in self.dense_modules:
            with contextlib.suppress(re.error):
                expressions.append(Expression(rf"(?:{pattern})(?:(?<=\.)|\.|$)"))
        return expressions


@dataclass(frozen=True)
class Declared:
    """What a checkpoint says that it holds: under transformers' own names, and with the dense model's config."""

    config: dict[str, Any]
    tensors: dict[str, Location]
    layers: Sequence[Layer] = ()
    bitnet: BitNetSettings = BitNetSettings()
    cache_scales: Mapping[str, Location] = field(default_factory=dict)  # of an FP8 cache of keys and values
    for_sentence_transformers: bool = False  # known only to a plan, which has looked at the source's files


@dataclass(frozen=True)
class Contents:
    """A checkpoint as a reader meets it, whether it is planned or on disk."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Spec]  # by their stored names
    layers: Sequence[Layer]
    survey: Survey
    files: Mapping[str, Path] = field(default_factory=dict)  # of the folder, or of a planned one's source

    @property
    def experts(self) -> list[Layer]:
        return experts_among(self.layers, self.survey)


@dataclass(frozen=True)
class About:
    """What a container may have to hold besides tensors."""

    config: dict[str, Any]
    files: Mapping[str, Path]  # the source's, for its tokenizer
    hub_id: str | None
    licence: Mapping[str, str]  # by the keys of a model card


def experts_among(layers: Iterable[Layer], survey: Survey) -> list[Layer]:
    return [layer for layer in layers if survey.module(layer.name).role == Role.EXPERT]


class Container(ABC):
    """A way for a checkpoint to declare its compressed layers."""

    name: ClassVar[str]

    def recognises(self, checkpoint: Checkpoint) -> bool:
        block = checkpoint.config.get(QUANTIZATION_CONFIG)
        return isinstance(block, dict) and block.get("quant_method") == self.name

    @abstractmethod
    def read(self, checkpoint: Checkpoint) -> Declared:
        """The layers as a loader would see them, from the config and the headers."""

    def own_readers(self, contents: Contents) -> list[Reader]:
        """What loads a checkpoint in a container that lowbit does not write, if anything is known of that."""
        return []


class Target(Container):
    joins_layers: ClassVar[bool] = True  # its readers need one scheme for q, k and v, for gate and up, and for experts

    @abstractmethod
    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        """The JSON files that declare these layers, by name."""

    def declare_cache_scales(self, config: dict[str, Any]) -> None:
        """Add to the config of `documents` that keys and values are cached in FP8, with the stored scales."""
        raise InputError(f"The {self.name} format has no place for 'kv_cache'. Remove that key.")

    @abstractmethod
    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        """Why its readers could not load these layers, each with a remedy."""

    @abstractmethod
    def readers(self, contents: Contents) -> list[Reader]:
        """Which software loads a checkpoint, and on what evidence."""

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        """Layers that would stop a reader of an otherwise good checkpoint, and so stay dense: name -> why."""
        return {}

    def stored_as(self, name: str) -> tuple[str, int]:
        """A module's or tensor's name on disk, and its place among those that share the name and are joined by rows."""
        return name, 0

    def layout(self, about: About, shard_size: int) -> Layout:
        return Layout(shard_size, self.stored_as)


def dense_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != QUANTIZATION_CONFIG}


def cache_scales(tensors: Mapping[str, Location]) -> dict[str, Location]:
    """By `<attention>.k_scale` and `<attention>.v_scale`. Some tools put them under the projections."""
    scales = (name for name in tensors if name.endswith((".k_scale", ".v_scale")))
    return {re.sub(r"\.[kv]_proj(?=\.[kv]_scale$)", "", name): tensors[name] for name in scales}


def without_cache_scales(tensors: Mapping[str, Location]) -> dict[str, Location]:
    """Scales of a quantized attention cache mean nothing without their config."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith((".k_scale", ".v_scale", ".q_scale"))}


def loaded_dtype(config: Mapping[str, Any], stored: torch.dtype) -> torch.dtype:
    """Loaders cast weights and scales to the config's dtype, so a 16-bit one there wins over the stored one."""
    stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(stated, stored)


def dense_names(layers: Sequence[Layer], survey: Survey) -> list[str]:
    """Every name that a loader may know a dense linear layer by."""
    compressed = {layer.name for layer in layers}
    unlisted = () if compressed.intersection(survey.names(Role.EMBEDDING)) else (Role.EMBEDDING,)
    dense = (m for m in survey.modules.values() if m.name not in compressed and m.role not in unlisted)
    return list(dict.fromkeys([*(alias for module in dense for alias in module.names), *survey.unstored]))
