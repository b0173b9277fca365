"""GGUF, llama.cpp's container: one file with the tensors, the hyperparameters and the tokenizer."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from lowbit.checkpoint.config import checked_config
from lowbit.checkpoint.data import read
from lowbit.checkpoint.files import parse_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.gguf import Blocks, lay_out_gguf
from lowbit.checkpoint.header import Location, Rewrite, Spec
from lowbit.checkpoint.names import CONFIG, VOCABULARIES
from lowbit.checkpoint.shards import Layout, Shard, divided
from lowbit.errors import InputError
from lowbit.formats.gguf import GGUFBlocks, scheme_of, type_of
from lowbit.models.families import Family
from lowbit.models.language_model import language_model
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import Declared, StoredModel, loaded_dtype
from lowbit.quant.ggml import GGML_GRIDS
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, with_evidence
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.reports import InspectReport, Reader
from lowbit.reporting.wording import some
from lowbit.targets.base import ModelMetadata, Target
from lowbit.targets.gguf import hyperparameters, schemes, view
from lowbit.targets.gguf.architectures import Architecture, architecture_of
from lowbit.targets.gguf.metadata import Description, describe, server_command, usage

OWN_CONFIG = "lowbit.config"  # the source's config.json, so that `decompress` gives back the same kind of model
_LONGEST_ROPE = 4096


class GGUF(Target):
    name, formats = "gguf", (GGUFBlocks(),)
    programs: ClassVar = {"llama.cpp": ("llama.cpp",), "ollama": ("Ollama",)}
    safe_recipe, three_bit_recipe = "gguf-q4", None
    joins_layers, packs_tables, loads_in_transformers = False, True, False

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_gguf

    def read(self, checkpoint: Checkpoint) -> Declared:
        path, config = checkpoint.files[checkpoint.shards[0]], config_of(checkpoint)
        architecture, dtype = architecture_of(config), loaded_dtype(config, torch.float32)
        tensors, layers = {}, []
        for stored, whole in checkpoint.tensors.items():
            if stored in hyperparameters.ROPE_TENSORS:
                continue
            stem, _, suffix = stored.rpartition(".")
            module, spec = architecture.module_of(stem), whole.spec
            ranks = (3,) if module and "{}" in module else (2,) if isinstance(spec, Blocks) else (1, 2)
            if module is None or suffix not in ("weight", "bias") or len(spec.shape) not in ranks:
                raise InputError(
                    f"{path} has {stored:.80} ({spec}), which lowbit cannot place in a model of its family."
                )
            for name, location in _matrices(module, whole, _rewrite(architecture, checkpoint.config, stored, spec)):
                if isinstance(spec, Blocks):
                    layers.append(Layer(name, spec.shape[-2], spec.columns, dtype, scheme_of(spec.type), self.name))
                tensors[f"{name}.{'blocks' if isinstance(spec, Blocks) else suffix}"] = location
        return Declared(config, tensors, layers)

    def check_as_source(self) -> None:
        raise InputError("A GGUF is not compressed again. Use the original model, or else 'lowbit decompress' first.")

    def part_of(self, source: StoredModel) -> StoredModel:
        return language_model(source)

    def decompressed(self, model: StoredModel) -> tuple[dict[str, Any], list[str]]:
        config, warnings = model.config, []
        if not model.layers:  # so that loading does not round F16 or F32 weights to bf16
            largest = max(model.specs().values(), key=lambda spec: spec.size)
            config = config | {"dtype": str(largest.dtype).removeprefix("torch.")}
        if model.checkpoint.files.keys().isdisjoint(VOCABULARIES):
            warnings.append("No tokenizer lies beside the GGUF, so the output has none. Copy the original model's.")
        return config, warnings

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        return recipe.format == self.name or any(q.type in GGML_GRIDS for q in recipe.quantizers.values())

    def checked(self, recipe: Recipe) -> Recipe:
        return schemes.in_own_types(recipe)

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        notes = ["The GGUF holds the language model, and not the vision tower."] if view.has_tower(source) else []
        if "auto_map" in source.config:
            notes.append(
                "llama.cpp computes this family as transformers does, whatever the checkpoint's own code says."
            )
        return view.convertible(source), notes

    def survey(self, source: StoredModel) -> Survey:
        return view.with_sections(source.survey())

    def completed(self, recipe: Recipe, survey: Survey) -> Recipe:
        return schemes.with_tables(recipe, survey)

    def scheme_for(self, settings: Quantize, spec: Spec, needs_symmetry: bool) -> Scheme:
        return schemes.scheme_for(settings, spec.shape[1])

    def warnings(self, layers: Mapping[str, Layer], settings: Mapping[str, Quantize]) -> Iterator[str]:
        return schemes.substitutions(settings, layers)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        return {CONFIG: source.config}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        types, stacks = {layer.name: type_of(layer.scheme) for layer in layers}, dict[str, dict[str, str]]()
        for name in survey.names(Role.EXPERT):
            stacks.setdefault(re.sub(r"(?<=\.experts\.)\d+", "*", name), {})[types.get(name, "dense")] = name
        if mixed := [stack for stack, examples in stacks.items() if len(examples) > 1]:
            listed = "; ".join(f"{name}: {type}" for type, name in stacks[mixed[0]].items())
            yield f"GGUF holds {some(mixed, 2)} in one type, and these differ ({listed}). Treat them alike."

    def readers(self, contents: Contents) -> list[Reader]:
        server = Reader(name="llama.cpp", loads=True, command=server_command(contents))
        return with_evidence(contents, [server, Reader(name="Ollama", loads=True)])

    def own_readers(self, contents: Contents) -> list[Reader]:
        readers = self.readers(contents)
        return (
            readers
            if OWN_CONFIG in contents.config
            else [r.model_copy(update={"evidence": "untested"}) for r in readers]
        )

    def usage(self, repo: str | None, contents: InspectReport) -> dict[str, str]:
        return usage(repo, contents)

    def layout(self, model: ModelMetadata, shard_size: int) -> Layout:
        architecture, found = architecture_of(model.config), hyperparameters.from_config(model.config)
        description = describe(model, architecture.name, found.keys["vocab_size"])
        metadata = {
            **{f"{architecture.name}.{key}": value for key, value in found.keys.items()},
            OWN_CONFIG: json.dumps(model.config, separators=(",", ":")),
        }
        warnings = found.warnings + description.warnings
        return _OneFile(
            shard_size,
            lambda name: architecture.stored_as(name) or (name, 0),
            warnings,
            architecture=architecture,
            description=description,
            metadata=metadata,
            vectors=found.vectors,
        )


@dataclass(frozen=True, kw_only=True)
class _OneFile(Layout):
    architecture: Architecture
    description: Description
    metadata: dict[str, Any]
    vectors: Mapping[str, Sequence[float]]

    def stored_form(self, name: str, spec: Spec) -> tuple[Spec, Rewrite | None]:
        stored = self.stored_as(name)[0]
        if len(spec.shape) == 1 or "ffn_gate_inp" in stored:  # llama.cpp takes vectors and routers in float32
            spec = Spec(torch.float32, spec.shape)
        return spec, _rewrite(self.architecture, self.metadata, stored, spec)

    def shards(self, groups: Iterable[Mapping[str, Spec]]) -> Sequence[Shard]:
        stacked = [{name: self._stacked(name, spec) for name, spec in group.items()} for group in groups]
        file, keys = self.description.file({name: spec for group in stacked for name, spec in group.items()})
        return lay_out_gguf(file, keys | self.metadata, self.vectors, divided(stacked, self.largest))

    def files(self, shards: Sequence[Shard], documents: Mapping[str, bytes]) -> dict[str, bytes]:
        kept = {name: content for name, content in documents.items() if name != CONFIG}
        return kept | self.description.beside(shards[0].name)

    def _stacked(self, name: str, spec: Spec) -> Spec:
        if "_exps." not in name:
            return spec
        experts = self.metadata[f"{self.architecture.name}.expert_count"]
        return replace(spec, shape=(experts, spec.shape[0] // experts, spec.shape[1]))


def _rewrite(architecture: Architecture, metadata: Mapping[str, Any], stored: str, spec: Spec) -> Rewrite | None:
    """A float32 tensor always has one, since the source's may be narrower."""
    heads = metadata.get(f"{architecture.name}.attention.head_count")
    kv_heads = metadata.get(f"{architecture.name}.attention.head_count_kv", heads)
    if not (type(heads) is type(kv_heads) is int and min(heads, kv_heads) > 0):
        raise InputError(f"The GGUF has {heads!r:.20} heads and {kv_heads!r:.20} for keys. Convert the model again.")
    rewrite = architecture.rewrite(stored, heads, kv_heads)
    if rewrite.heads and spec.shape[0] % (2 * rewrite.heads):
        raise InputError(
            f"The {spec.shape[0]} rows of {stored} are not {rewrite.heads} heads. Use the model's own config."
        )
    is_small_float32 = spec.dtype == torch.float32 and "_exps." not in stored
    return rewrite if rewrite != Rewrite() or is_small_float32 else None


def _matrices(module: str, whole: Location, rewrite: Rewrite | None) -> Iterator[tuple[str, Location]]:
    """A tensor by its module's name, or each expert of a stack."""
    if len(whole.spec.shape) < 3:
        yield module, replace(whole, rewrite=rewrite)
        return
    one = replace(whole.spec, shape=whole.spec.shape[1:])
    for index in range(whole.spec.shape[0]):
        yield module.format(index), whole.part(one, index * one.nbytes)


def config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    path, metadata = checkpoint.files[checkpoint.shards[0]], checkpoint.config
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path} is one part of a split GGUF. Join the parts with 'llama-gguf-split --merge'.")
    if isinstance(own := metadata.get(OWN_CONFIG), str):
        return checked_config(parse_json(own, f"{OWN_CONFIG} of {path}"), path)
    shapes = {name: location.spec.shape for name, location in checkpoint.tensors.items()}
    ropes = {name: checkpoint.tensors[name] for name in hyperparameters.ROPE_TENSORS if name in shapes}
    vectors = {name: read(x).flatten().tolist() for name, x in ropes.items() if x.spec.size <= _LONGEST_ROPE}
    return checked_config(hyperparameters.to_config(metadata, shapes, vectors), path)
