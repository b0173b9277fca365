"""A checkpoint seen as a model (`StoredModel`): its compressed layers and dense tensors, read on demand.

`Batch` joins small experts into one matrix, so that their cost goes by the byte and not by the tensor.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from lowbit.checkpoint import data
from lowbit.checkpoint.data import read
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.models.matrix import EXPERT_NAME, Matrix, Merged, Stack, read_trained
from lowbit.models.roles import Survey
from lowbit.models.survey import survey
from lowbit.quant.pieces import all_finite, largest_magnitudes
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit.recipe.patterns import Expression, check_config_patterns
from lowbit.reporting.wording import natural

QUANTIZATION_CONFIG = "quantization_config"
_SHAPE = "weight_shape"  # the one tensor of a `row_by_row` format that does not concatenate
_MOST_WEIGHTS = {"cpu": 1 << 23, "cuda": 1 << 26}  # in a batch: about as many as a dense layer has
_MOST_LAYERS = 256


@dataclass(frozen=True)
class TernarySettings:
    """What a BitNet checkpoint says about the way its layers compute."""

    master_weights: bool = False  # the stored floats are training weights, rounded to ternary at each call
    dense_modules: tuple[str, ...] = ()  # patterns of the layers that are not rounded
    input_norm_eps: float | None = None  # each layer normalises its input first
    scaled_biases: bool = False  # a layer's scale multiplies its bias too

    def leaves_dense(self, name: str) -> bool:
        """Whether `name` matches `dense_modules`, by transformers' rules for `modules_to_not_convert`."""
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
    """What a checkpoint declares: its tensors under transformers' names, its layers, and the dense model's config."""

    config: dict[str, Any]
    tensors: dict[str, Location]
    layers: Sequence[Layer] = ()
    ternary: TernarySettings = TernarySettings()
    cache_scales: Mapping[str, Location] = field(default_factory=dict)  # the scales of an FP8 KV cache
    for_sentence_transformers: bool = False  # known only to a plan, which has looked at the source's files


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if the config has none, or has something other than a mapping there."""
    return block if isinstance(block := config.get(QUANTIZATION_CONFIG), dict) else {}


def dense_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != QUANTIZATION_CONFIG}


def loaded_dtype(config: Mapping[str, Any], stored: torch.dtype) -> torch.dtype:
    """Loaders cast weights and scales to the config's dtype, so a 16-bit one there wins over the stored one."""
    stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(stated, stored)


def layer_specs(layer: Layer) -> dict[str, Spec]:
    """A layer's tensors by their full names."""
    return {f"{layer.name}.{suffix}": spec for suffix, spec in FORMATS[layer.format].specs(layer).items()}


@dataclass(frozen=True)
class StoredModel:
    """An open checkpoint. Each tensor belongs to a compressed layer (`parts`) or is dense; none is held in memory."""

    checkpoint: Checkpoint
    declared: Declared
    layers: dict[str, Layer]
    parts: dict[str, dict[str, Location]]  # each layer's tensors, by suffix
    plain: dict[str, Location]  # all other tensors, except stacks of experts
    matrices: Mapping[str, Matrix | Merged]  # the dense weight of each module that has one, experts included
    stacks: dict[str, Stack]  # stored stacks that transformers would not build again from `matrices`
    views: Mapping[str, Mapping[str, Matrix]] = field(default_factory=dict, kw_only=True)  # of parts within stacks
    bias_updates: Mapping[str, tuple[Location, float]] = field(default_factory=dict, kw_only=True)  # with scales
    _largest: dict[str, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def config(self) -> dict[str, Any]:
        return self.declared.config

    @property
    def ternary(self) -> TernarySettings:
        return self.declared.ternary

    def dense_specs(self) -> dict[str, Spec]:
        """The tensors that are not compressed."""
        specs = {name: location.spec for name, location in self.plain.items()}
        return specs | {f"{name}.weight": matrix.spec for name, matrix in self.matrices.items()}

    def specs(self) -> dict[str, Spec]:
        """The tensors that the model would have if it were dense."""
        specs = self.dense_specs() | {f"{x.name}.weight": Spec(x.dtype, x.shape) for x in self.layers.values()}
        return {name: specs[name] for name in sorted(specs, key=natural)}

    def survey(self) -> Survey:
        found = survey(self.config, self.specs())
        return replace(found, stacks=self.stacks) if self.stacks else found

    def stored_ties(self, survey: Survey) -> dict[str, str]:
        """Tied tensors that are both stored dense: the copy -> the original."""
        return {copy: original for copy, original in survey.ties.items() if {copy, original} <= self.plain.keys()}

    def untied(self) -> Self:
        """The model with its own head, a copy of the embedding, in place of a tied one."""
        survey, plain, matrices = self.survey(), dict(self.plain), dict(self.matrices)
        table = next((tensor for tensor, module in survey.modules.items() if module.section == "embeddings"), None)
        if survey.tied_head and table and (matrix := matrices.get(table.removesuffix(".weight"))):
            matrices[survey.tied_head.removesuffix(".weight")] = matrix
            if table in plain:  # an embedding that an adapter replaces is not in `plain`
                plain[survey.tied_head] = plain[table]
        elif not survey.ties:
            return self
        config = self.config | {"tie_word_embeddings": False}
        if isinstance(text := config.get("text_config"), dict):
            config["text_config"] = text | {"tie_word_embeddings": False}
        return replace(self, declared=replace(self.declared, config=config), plain=plain, matrices=matrices)

    def narrowed(self, dtypes: Mapping[str, torch.dtype]) -> Self:
        """The model with these dense matrices, by tensor name, rounded to a 16-bit type as they are read."""
        matrices = dict(self.matrices)
        for name, dtype in dtypes.items():
            wide = matrices[module := name.removesuffix(".weight")]
            matrices[module] = Merged(functools.partial(_narrowed, name, wide, dtype), Spec(dtype, wide.spec.shape))
        plain = {name: location for name, location in self.plain.items() if name not in dtypes}
        return replace(self, plain=plain, matrices=matrices) if dtypes else self

    def weights(self, name: str, device: torch.device) -> Weights:
        layer, parts, views = self.layers[name], self.parts[name], self.views.get(name)
        tensors = {suffix: views[suffix].read(device) if views else read(parts[suffix], device) for suffix in parts}
        return FORMATS[layer.format].decode(tensors, layer)

    def matrix(self, name: str, device: torch.device) -> Tensor:
        """The weight of the module `name`: in its stored type, or decoded to float32."""
        return self.weights(name, device).dense() if name in self.layers else self.matrices[name].read(device)

    def matrix_location(self, name: str) -> Location | None:
        """Where a module's weight lies, if a file holds it exactly as `matrix` returns it."""
        matrix = self.matrices.get(name)
        return matrix.location if isinstance(matrix, Matrix) else None

    def largest(self, name: str, device: torch.device) -> float:
        """The largest magnitude in a module's weight. Cached, since fused layers share a global scale."""
        if name not in self._largest:
            self._largest[name] = self._magnitude(name, device)
        return self._largest[name]

    def _magnitude(self, name: str, device: torch.device) -> float:
        return largest_magnitudes(self.matrix(name, device), 1)[0]

    def note_largest(self, names: Sequence[str], joined: Tensor) -> None:
        """Fill the cache of `largest` for modules whose matrices are already read, and concatenated in `joined`."""
        self._largest.update(zip(names, largest_magnitudes(joined, len(names)), strict=True))

    def has_bias(self, name: str) -> bool:
        return f"{name}.bias" in self.plain

    def is_verbatim(self, name: str) -> bool:
        """Whether a tensor is stored under this name, and can be copied with no change to its bytes."""
        is_changed = name in self.bias_updates or self._is_scaled_bias(name)
        return name in self.plain and not (self.plain[name].rewrite or is_changed)

    def _is_scaled_bias(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return self.ternary.scaled_biases and leaf == "bias" and module in self.layers

    def tensor(self, name: str, device: torch.device) -> Tensor:
        """Read a tensor that `specs` lists, dequantized if it is a compressed layer's weight."""
        module = name.rpartition(".")[0]
        if name not in self.plain and module in self.layers:
            return self.weights(module, device).dense(self.layers[module].dtype)
        if name not in self.plain:
            return self.matrices[module].read(device)
        tensor = read(self.plain[name], device)
        if name in self.bias_updates:
            update, scale = self.bias_updates[name]
            return (tensor.double() + scale * read_trained(update, device).double()).to(tensor.dtype)
        return tensor.mul_(read(self.parts[module]["weight_scale"], device)) if self._is_scaled_bias(name) else tensor


def _narrowed(name: str, matrix: Matrix | Merged, dtype: torch.dtype, device: torch.device) -> Tensor:
    wide = matrix.read(device)
    if not all_finite(narrow := wide.to(dtype)) and all_finite(wide):
        raise InputError(f"{name} is too large for {dtype}. Set 'dtype: float32' in the recipe.")
    return narrow


@dataclass(frozen=True)
class Batch:
    """One or more layers that differ only in name, treated as one matrix (`joined`) concatenated by rows."""

    layers: Sequence[Layer]

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def joined(self) -> Layer:
        return replace(self.layers[0], rows=len(self.layers) * self.layers[0].rows)

    def singly(self) -> list["Batch"]:
        return [Batch([layer]) for layer in self.layers]

    def matrix(self, model: StoredModel, device: torch.device) -> Tensor:
        """Each layer's `model.matrix`, concatenated by rows."""
        if len(self.layers) == 1:
            return model.matrix(self.layers[0].name, device)
        places = [place for name in self.names if (place := model.matrix_location(name))]
        if len(places) == len(self.layers) and len({place.spec for place in places}) == 1:
            return data.read_each(places, device).view(places[0].spec.dtype).view(-1, places[0].spec.shape[1])
        return torch.cat([model.matrix(name, device) for name in self.names])

    def weights(self, model: StoredModel, device: torch.device) -> Weights:
        """Each layer's `model.weights`, concatenated by rows."""
        if len(self.layers) == 1:
            return model.weights(self.layers[0].name, device)
        format, tensors = FORMATS[self.joined.format], {}
        for suffix, spec in format.specs(self.joined).items():
            if suffix != _SHAPE:
                stored = data.read_each([model.parts[name][suffix] for name in self.names], device)
                tensors[suffix] = stored.view(spec.dtype).view(-1, *spec.shape[1:])
        return format.decode(tensors, self.joined)

    def write(self, weights: Weights, places: Mapping[str, Location]) -> None:
        tensors = FORMATS[self.joined.format].encode(weights, self.joined)
        if _SHAPE in tensors:
            tensors[_SHAPE] = torch.tensor([layer.shape for layer in self.layers])
        for suffix, tensor in tensors.items():
            data.write_each([places[f"{name}.{suffix}"] for name in self.names], tensor)


def in_batches(layers: Iterable[Layer], device: torch.device) -> list[Batch]:
    """Group a block's experts of equal shape and scheme into even batches. Any other layer is a batch of one."""
    kinds: dict[object, list[Layer]] = {}
    for layer in layers:
        expert = EXPERT_NAME.match(layer.name)
        kind = (expert["prefix"], replace(layer, name="")) if expert and _can_batch(layer) else layer.name
        kinds.setdefault(kind, []).append(layer)
    batches = []
    for alike in kinds.values():
        most = min(max(_MOST_WEIGHTS[device.type] // alike[0].size, 1), _MOST_LAYERS)
        count = -(-len(alike) // most)
        batches += [Batch(alike[i * len(alike) // count : (i + 1) * len(alike) // count]) for i in range(count)]
    return batches


def _can_batch(layer: Layer) -> bool:
    """Whether the layer's rows fill whole blocks of scales, whole words of zero points and whole kernel tiles."""
    if not FORMATS[layer.format].row_by_row or layer.scheme.has_input_scale or layer.grid.block.rows is None:
        return False
    return layer.rows % layer.grid.block.rows == layer.rows % 32 == 0
