"""Lay out a model as a GGUF file: its keys, and each tensor under llama.cpp's name and in llama.cpp's form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint.gguf import lay_out_gguf
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import CONFIG, is_projector
from lowbit.checkpoint.rewrite import Rewrite
from lowbit.checkpoint.shards import Layout, Part, Shard, divided
from lowbit.errors import InputError
from lowbit.targets.base import ModelMetadata
from lowbit.targets.gguf.architectures import architecture_of
from lowbit.targets.gguf.hyperparameters import from_config
from lowbit.targets.gguf.metadata import Description, describe
from lowbit.targets.gguf.pooling import add_pooling
from lowbit.targets.gguf.reading import OWN_CONFIG
from lowbit.targets.gguf.settings import EXPERTS
from lowbit.targets.gguf.tensors import TensorMap, is_float32, stored_shapes
from lowbit.targets.gguf.towers import lay_out_tower


def lay_out(model: ModelMetadata, shard_size: int) -> Layout:
    keys = from_config(model.config)
    add_pooling(keys, model)
    names = TensorMap(architecture_of(model.config).naming, keys)
    description = describe(model, keys.architecture, keys.get("vocab_size"))
    tower, notes = lay_out_tower(model.whole, description.name)
    metadata = {f"{keys.architecture}.{key}": value for key, value in keys.values.items()}
    return _GGUFLayout(
        shard_size,
        lambda name: (place.names[0], place.expert) if (place := names.place(name)) else (name, 0),
        [*keys.warnings, *description.warnings, *notes],
        names=names,
        description=description,
        metadata=metadata | {OWN_CONFIG: json.dumps(model.config, separators=(",", ":"))},
        tower=tower,
        projectors={
            name: path for name, path in model.files.items() if model.whole.checkpoint.is_gguf and is_projector(name)
        },
    )


@dataclass(frozen=True, kw_only=True)
class _GGUFLayout(Layout):
    names: TensorMap
    description: Description
    metadata: dict[str, Any]
    tower: Sequence[Shard]
    projectors: Mapping[str, Path]  # the files of towers that lie beside a GGUF source

    def place(self, name: str, spec: Spec, group: dict[str, Spec]) -> Part:
        place = self.names.place(name)
        assert place is not None
        rewrite, is_widened = self.names.rewrite(place), is_float32(place, spec.shape)
        if rewrite == Rewrite() and not is_widened:
            return Part.appended(group, place.names[0], spec)
        spec = Spec(torch.float32, spec.shape) if is_widened else spec
        try:
            shapes = zip(place.names, stored_shapes(rewrite, spec.shape), strict=True)
        except (RuntimeError, IndexError):
            raise InputError(f"config.json does not describe {name}, which is {spec}. Use its own config.") from None
        pieces = tuple(Part.appended(group, stored, replace(spec, shape=shape)) for stored, shape in shapes)
        return replace(pieces[0], spec=spec, rewrite=rewrite, pieces=pieces)

    def shards(self, groups: Iterable[Mapping[str, Spec]]) -> Sequence[Shard]:
        stacked = [{name: self._stacked(name, spec) for name, spec in group.items()} for group in groups]
        file, keys = self.description.file({name: spec for group in stacked for name, spec in group.items()})
        sections = lay_out_gguf(file, keys | self.metadata, self.names.keys.vectors, divided(stacked, self.largest))
        return [*sections, *self.tower]

    def files(self, shards: Sequence[Shard], documents: Mapping[str, bytes]) -> Mapping[str, bytes | Path]:
        kept = {name: content for name, content in documents.items() if name != CONFIG}
        return {**kept, **self.projectors, **self.description.side_files(shards[0].name)}

    def _stacked(self, name: str, spec: Spec) -> Spec:
        if not name.endswith("_exps.weight"):
            return spec
        experts = self.names.keys.get(EXPERTS)
        return replace(spec, shape=(experts, spec.shape[0] // experts, spec.shape[1]))
