"""GGUF, llama.cpp's container: one file with the tensors, the hyperparameters and the tokenizer."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowbit.checkpoint.config import checked_config
from lowbit.checkpoint.data import read
from lowbit.checkpoint.files import parse_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.gguf import Blocks, lay_out_gguf, library
from lowbit.checkpoint.header import Location, Rewrite, Spec
from lowbit.checkpoint.names import CONFIG
from lowbit.checkpoint.shards import Layout, Shard, divided
from lowbit.errors import InputError
from lowbit.formats.gguf import scheme_of, type_of
from lowbit.models.roles import Role, Survey
from lowbit.quant.scheme import Layer
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import some
from lowbit.targets.base import About, Contents, Declared, Target, loaded_dtype
from lowbit.targets.gguf import hyperparameters
from lowbit.targets.gguf.architectures import Architecture, architecture_of
from lowbit.targets.gguf.vocabulary import read_vocabulary
from lowbit.targets.tested import with_evidence

OWN_CONFIG = "lowbit.config"  # the source's config.json, so that `decompress` gives back the same kind of model
_FILE_TYPES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
_LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_LONGEST_ROPE = 4096


class GGUF(Target):
    name = "gguf"
    joins_layers = False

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
        return with_evidence(contents, [Reader(name=name, loads=True) for name in ("llama.cpp", "Ollama")])

    def own_readers(self, contents: Contents) -> list[Reader]:
        readers = self.readers(contents)
        return readers if OWN_CONFIG in contents.config else [Reader(name=r.name, loads=True) for r in readers]

    def layout(self, about: About, shard_size: int) -> Layout:
        architecture, found = architecture_of(about.config), hyperparameters.from_config(about.config)
        vocabulary = read_vocabulary(about.files, about.config, found.keys["vocab_size"])
        metadata = {
            **{f"general.{key}": value for key, value in _general(about, vocabulary.strips_as_phi3).items()},
            **{f"{architecture.name}.{key}": value for key, value in found.keys.items()},
            OWN_CONFIG: json.dumps(about.config, separators=(",", ":")),
            **{f"tokenizer.{key}": value for key, value in vocabulary.keys.items()},
        }
        warnings = found.warnings + vocabulary.warnings
        return _OneFile(
            shard_size,
            lambda name: architecture.stored_as(name) or (name, 0),
            warnings,
            architecture=architecture,
            metadata=metadata,
            vectors=found.vectors,
        )


@dataclass(frozen=True, kw_only=True)
class _OneFile(Layout):
    architecture: Architecture
    metadata: dict[str, Any]
    vectors: Mapping[str, Sequence[float]]

    def stored_form(self, name: str, spec: Spec) -> tuple[Spec, Rewrite | None]:
        stored = self.stored_as(name)[0]
        if len(spec.shape) == 1 or "ffn_gate_inp" in stored:  # llama.cpp takes vectors and routers in float32
            spec = Spec(torch.float32, spec.shape)
        return spec, _rewrite(self.architecture, self.metadata, stored, spec)

    def shards(self, groups: Iterable[Mapping[str, Spec]]) -> Sequence[Shard]:
        stacked = [{name: self._stacked(name, spec) for name, spec in group.items()} for group in groups]
        bytes_by_type: Counter[str] = Counter()
        for name, spec in (entry for group in stacked for entry in group.items()):
            if isinstance(spec, Blocks):
                bytes_by_type[spec.type] += spec.nbytes * name.startswith("blk.")
        commonest = bytes_by_type.most_common(1)[0][0]
        file_type = int(library().LlamaFileType[f"MOSTLY_{_FILE_TYPES.get(commonest, commonest)}"])
        metadata = self.metadata | {"general.file_type": file_type}
        return lay_out_gguf(metadata, self.vectors, divided(stacked, self.largest))

    def files(self, shards: Sequence[Shard], documents: Mapping[str, bytes]) -> dict[str, bytes]:
        return {name: content for name, content in documents.items() if name != CONFIG}

    def _stacked(self, name: str, spec: Spec) -> Spec:
        if "_exps." not in name:
            return spec
        experts = self.metadata[f"{self.architecture.name}.expert_count"]
        return replace(spec, shape=(experts, spec.shape[0] // experts, spec.shape[1]))


def _general(about: About, strips_as_phi3: bool) -> dict[str, Any]:
    owner, _, name = (about.hub_id or str(about.config["model_type"])).rpartition("/")
    # llama.cpp applies Phi-3's rule for spaces if it finds this in the name, and fails if the tokens do not fit.
    shown = f"{name} (phi3)" if strips_as_phi3 else re.sub(r"(?i)(phi|jina|bert)-?", r"\1 ", name)
    keys = {"architecture": architecture_of(about.config).name, "type": "model", "name": shown}
    keys |= {_LICENCE_KEYS[key]: text for key, text in about.licence.items()}
    if about.hub_id:
        keys |= {"base_model.0.name": name, "base_model.0.organization": owner}
        keys["base_model.0.repo_url"] = f"https://huggingface.co/{about.hub_id}"
    counts = {"quantization_version": library().GGML_QUANT_VERSION, "base_model.count": int(bool(about.hub_id))}
    return {key: value for key, value in (keys | counts).items() if value}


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
