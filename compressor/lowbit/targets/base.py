"""What a container provides. Every one can be read, and a target can be written too."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.shards import Layout
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.models.families import Family
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, StoredModel
from lowbit.quant.grid import CHANNEL, GRIDS, TENSOR, TOKEN, Block
from lowbit.quant.scheme import Layer, Scheme, ternary_scheme
from lowbit.readers import Contents
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.reports import InspectReport, Reader


@dataclass(frozen=True)
class ModelMetadata:
    """What a container may have to hold besides tensors."""

    config: dict[str, Any]
    files: Mapping[str, Path]  # the source's, for its tokenizer
    hub_id: str | None
    licence: Mapping[str, str]  # by the keys of a model card
    whole: StoredModel  # the source, with the towers that a view leaves out


@dataclass(frozen=True)
class Container:
    """A way for a checkpoint to declare its compressed layers. This base class reads one that declares none."""

    name: ClassVar[str] = "dense"
    loads_in_transformers: ClassVar[bool] = True  # if no layer is compressed; otherwise `decompress` converts it

    def recognises(self, checkpoint: Checkpoint) -> bool:
        block = checkpoint.config.get(QUANTIZATION_CONFIG)
        return isinstance(block, dict) and block.get("quant_method") == self.name

    def read(self, checkpoint: Checkpoint) -> Declared:
        """The layers as a loader would see them, from the config and the headers."""
        return Declared(checkpoint.config, checkpoint.tensors)

    def own_readers(self, contents: Contents) -> list[Reader]:
        """What loads a checkpoint that another tool wrote, if anything is known of that."""
        return []

    def as_source(self, model: StoredModel) -> StoredModel:
        """The model that `read` gave, with its tensors and its files as transformers has them."""
        return model

    def part_of(self, source: StoredModel) -> StoredModel:
        """The part of a source that this container holds, under the names that `read` gives."""
        return source

    def decompressed(self, model: StoredModel) -> tuple[StoredModel, list[str]]:
        """`as_source` for `decompress`. A fault that a dense copy survives gives a warning, not an error."""
        return self.as_source(model), []


class Target(Container, ABC):
    """A container that lowbit writes. Planning calls these methods in this order.

    The defaults suit safetensors that transformers and vLLM load.
    """

    formats: ClassVar[Sequence[Format]]  # `format: auto` takes the first that holds a layer's scheme
    # By `--for`: the readers, of which one must load the output.
    programs: ClassVar[Mapping[str, Sequence[str]]] = {
        "vllm": ("vLLM", "vLLM with lowbit"),
        "transformers": ("transformers",),
        "sglang": ("SGLang",),
    }
    safe_recipe: ClassVar[str] = "rtn4-hq"  # advised when a model is refused
    suited_recipes: ClassVar[Mapping[str, str]] = {}  # for `--for`, in its place: calibrated, distilled or ternary
    three_bit_recipe: ClassVar[str | None] = "gptq3"  # advised too, if it is nearer to what was asked
    card_metadata: ClassVar[Mapping[str, str]] = {}  # for the hub, in place of what the source's card has
    joins_layers: ClassVar[bool] = True  # its readers need one scheme for q, k and v, for gate and up, and for experts
    packs_tables: ClassVar[bool] = False  # it compresses the embedding and the head unasked
    ternary_block: ClassVar[Block] = CHANNEL  # a ternary matrix's one scale is repeated for each of these
    holds_input_norms: ClassVar[bool] = False  # BitNet's `use_rms_norm`

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        """Whether a recipe is meant for this target."""
        return any(recipe.format == format.name for format in self.formats)

    def checked(self, recipe: Recipe) -> Recipe:
        """The recipe in this target's own types. Raises InputError if it asks for what the target cannot hold."""
        if recipe.embeddings and (recipe.embeddings.type, recipe.embeddings.activations) != ("int", "none"):
            raise InputError("embeddings: readers take only integer weights there. Use keys such as 'bits: 8'.")
        return recipe

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        """The model that the output stands for, and warnings. No reader loads a packed table that is tied."""
        return source.untied() if recipe.head or recipe.embeddings else source, []

    def survey(self, source: StoredModel) -> Survey:
        return source.survey()

    def completed(self, recipe: Recipe, survey: Survey) -> Recipe:
        """The recipe with this target's defaults for the model."""
        return recipe

    def scheme_for(self, settings: Quantize, spec: Spec, needs_symmetry: bool) -> Scheme:
        """The scheme of one matrix. Scales have the model's dtype, since loaders cast them to it."""
        if settings.is_absmean:
            return ternary_scheme(self.ternary_block, spec.dtype)
        assert settings.bits is not None and settings.block is not None
        kind, block = GRIDS[settings.type], settings.block
        symmetric = needs_symmetry if settings.symmetric == "auto" else settings.symmetric
        scale_dtype = torch.float32 if kind.fixed_group else spec.dtype
        # vLLM's kernel for FP8 activations folds integer weights' scales into a table, as magnitudes.
        positive = settings.activation_type == "fp8" and not kind.is_float
        weights = kind(settings.bits, block, scale_dtype, zero_points=not symmetric, positive_scales=positive)
        if settings.activations == "none":
            return Scheme(weights)
        spans = {"token": TOKEN, "tensor": TENSOR, "group": Block(1, block.columns)}
        inputs = GRIDS[settings.activation_type or settings.type]
        return Scheme(weights, inputs(max(inputs.allowed_bits), spans[settings.activations], scale_dtype))

    def warnings(self, layers: Mapping[str, Layer], settings: Mapping[str, Quantize]) -> Iterable[str]:
        """Warnings about the planned layers. `settings` has what the recipe asks of each quantized one."""
        return ()

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        """Layers that would stop a reader of an otherwise good checkpoint, and so stay dense: name -> why."""
        return {}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterable[str]:
        """Why its readers could not load these layers, each with a remedy."""
        return ()

    def inverts_ternary_scales(self, is_exact: bool, was_inverse: bool, has_biases: bool) -> bool:
        """Whether to store 1 / scale. `is_exact` says that the source is ternary already."""
        return False

    @abstractmethod
    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        """The JSON files that declare these layers, by name."""

    def declare_cache_scales(self, config: dict[str, Any]) -> None:
        """Add to the config of `documents` that keys and values are cached in FP8, with the stored scales."""
        raise InputError(f"The {self.name} format has no place for 'kv_cache'. Remove that key.")

    def stored_as(self, name: str) -> tuple[str, int]:
        """A module's or tensor's name on disk, and its place among those that share the name and are joined by rows."""
        return name, 0

    def layout(self, model: ModelMetadata, shard_size: int) -> Layout:
        return Layout(shard_size, self.stored_as)

    @abstractmethod
    def readers(self, contents: Contents) -> list[Reader]:
        """Which software loads a checkpoint, and on what evidence."""

    def usage(self, repo: str | None, contents: InspectReport) -> dict[str, str]:
        """Shell commands that run the output, by title. With none, the card shows its readers' own."""
        return {}


def cache_scales(tensors: Mapping[str, Location]) -> dict[str, Location]:
    """The KV cache's scales, named `<attention>.k_scale` and `.v_scale`. Some tools put them under the projections."""
    scales = (name for name in tensors if name.endswith((".k_scale", ".v_scale")))
    return {re.sub(r"\.[kv]_proj(?=\.[kv]_scale$)", "", name): tensors[name] for name in scales}


def without_cache_scales(tensors: Mapping[str, Location]) -> dict[str, Location]:
    """Scales of a quantized attention cache mean nothing without their config."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith((".k_scale", ".v_scale", ".q_scale"))}


def dense_names(layers: Sequence[Layer], survey: Survey) -> list[str]:
    """Every name that a loader may know a dense linear layer by."""
    compressed = {layer.name for layer in layers}
    unlisted = () if compressed.intersection(survey.names(Role.EMBEDDING)) else (Role.EMBEDDING,)
    dense = (m for m in survey.modules.values() if m.name not in compressed and m.role not in unlisted)
    return list(dict.fromkeys([*(alias for module in dense for alias in module.names), *survey.unstored]))
