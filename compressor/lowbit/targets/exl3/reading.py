"""The layers of an EXL3 checkpoint as transformers' model has them. exllamav3 pads them, and stores some apart."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint.data import same_bytes
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec
from lowbit.errors import InputError
from lowbit.formats.exl3 import SUFFIXES, Joined, JoinedLayer, Shrunk, Tiles, stored_layer
from lowbit.models.families import text_config
from lowbit.models.matrix import EXPERT_NAME, spelling_of
from lowbit.models.stored import Declared, dense_config, loaded_dtype
from lowbit.quant.scheme import Layer
from lowbit.quant.trellis import padded
from lowbit.targets.exl3.fused import Parts, fused_matrices, taken_apart

if TYPE_CHECKING:
    from lowbit.models.skeleton import Skeleton

# By `model_type`: the families whose weights exllamav3 changes before it codes them. No file says so.
SHRUNK_EXPERTS = ("laguna", "mistral4")  # their up projections are divided by 128
REARRANGED = ("gpt_oss", "mimo_v2", "mimo_v2_flash")


def read(checkpoint: Checkpoint) -> Declared:
    from lowbit.models.skeleton import Skeleton, UnknownModel

    config, tensors = dense_config(checkpoint.config), dict(checkpoint.tensors)
    if (kind := text_config(config).get("model_type")) in REARRANGED:
        raise InputError(f"exllamav3 rearranges a '{kind}' model, and lowbit cannot undo that. Use the original model.")
    layers = {layer.name: layer for layer in _stored_layers(tensors, loaded_dtype(config, torch.float16))}
    if kind in SHRUNK_EXPERTS:
        shrunk = (name for name in layers if EXPERT_NAME.match(name) and name.endswith(".up_proj"))
        layers |= {name: replace(layers[name], format=Shrunk.name) for name in shrunk}
    if any(name.endswith("lm_head") for name in layers):
        config = _untied(config)
    for leaf, parts in fused_matrices(config).items():
        for parent in sorted({name.rpartition(".")[0] for name in layers if name.rpartition(".")[2] in parts}):
            layers[f"{parent}.{leaf}"] = _joined_(f"{parent}.{leaf}", parts, layers, tensors)
    try:
        skeleton = Skeleton(config)
    except UnknownModel:  # nothing tells its layers from their padding
        return Declared(config, tensors, [*layers.values()])
    return Declared(config, tensors, [_unpadded_(layer, tensors, skeleton) for layer in layers.values()])


def _stored_layers(tensors: Mapping[str, Location], dtype: torch.dtype) -> Iterator[Layer]:
    modules: dict[str, dict[str, Spec]] = {}
    for name, location in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix in SUFFIXES:
            modules.setdefault(module, {})[suffix] = location.spec
    for name, specs in modules.items():
        if "trellis" not in specs:
            raise InputError(f"{name:.80}.trellis is missing. {FETCH_AGAIN}")
        if f"{name}.signs" in tensors:
            raise InputError(f"lowbit reads no coded embedding, such as {name:.80}. Use the original model.")
        yield stored_layer(name, specs, dtype)


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    """exllamav3 codes a copy of a tied head. Its older releases leave the config as it was."""
    nested = {"text_config": _untied(text)} if isinstance(text := config.get("text_config"), dict) else {}
    return config | {"tie_word_embeddings": False} | nested


def _joined_(name: str, parts: Parts, layers: dict[str, Layer], tensors: dict[str, Location]) -> Layer:
    """Take a matrix's parts out of `layers`, and rename their tensors. One that was coded whole is a plain layer."""
    parent = name.rpartition(".")[0]
    if dense := [leaf for leaf in parts if f"{parent}.{leaf}" not in layers]:
        raise InputError(f"{parent}.{dense[0]} is not coded, as the rest of {name} is. Use the original model.")
    apart = [replace(layers.pop(f"{parent}.{leaf}"), name=leaf, rows=rows) for leaf, rows in parts.items()]
    stored = {
        suffix: {leaf: tensors.pop(key) for leaf in parts if (key := f"{parent}.{leaf}.{suffix}") in tensors}
        for suffix in SUFFIXES
    }
    whole = replace(apart[0], name=name, rows=sum(parts.values()))
    if not _were_coded_whole(apart, stored):
        tensors |= {f"{name}.{leaf}.{suffix}": x for suffix, found in stored.items() for leaf, x in found.items()}
        return JoinedLayer(name, *whole.shape, whole.dtype, whole.scheme, Joined.name, tuple(apart))
    for suffix, spec in Tiles().specs(whole).items():
        pieces = tuple(stored[suffix].values())
        tensors[f"{name}.{suffix}"] = replace(pieces[0], spec=spec, rewrite=taken_apart(suffix, parts), pieces=pieces)
    return whole


def _were_coded_whole(parts: list[Layer], stored: Mapping[str, Mapping[str, Location]]) -> bool:
    first = parts[0]
    for part in parts:
        specs = {suffix: found[part.name].spec for suffix, found in stored.items() if part.name in found}
        if part.rows != padded(part.rows) or specs != Tiles().specs(replace(first, rows=part.rows)):
            return False
    return all(same_bytes(stored["suh"][first.name], scales) for scales in stored["suh"].values())


def _unpadded_(layer: Layer, tensors: dict[str, Location], skeleton: "Skeleton") -> Layer:
    """The layer in the model's shape. Its bias loses its padding too."""
    if (shape := _shape(layer.name, skeleton)) in (None, layer.shape):
        return layer
    if isinstance(layer, JoinedLayer):
        return replace(layer, columns=shape[1], parts=tuple(replace(x, columns=shape[1]) for x in layer.parts))
    if tuple(map(padded, shape)) != layer.shape:
        raise InputError(
            f"{layer.name} holds {layer.rows} x {layer.columns} weights, and config.json implies {shape[0]} x "
            f"{shape[1]}. Correct config.json, or use the original model."
        )
    if (bias := tensors.get(f"{layer.name}.bias")) and bias.spec.shape == (layer.rows,):
        tensors[f"{layer.name}.bias"] = bias.part(Spec(bias.spec.dtype, shape[:1]))
    return replace(layer, rows=shape[0], columns=shape[1])


def _shape(name: str, skeleton: "Skeleton") -> tuple[int, ...] | None:
    """A layer's shape in transformers' model, or None if the model has no such layer."""
    if (path := skeleton.experts_of(f"{name}.weight")) and (expert := EXPERT_NAME.match(name)):
        layout, names = skeleton.experts[path], spelling_of(expert["leaf"], skeleton.family)
        return layout.shape(is_down=names is not None and names.down == expert["leaf"])
    parameter, is_converted = skeleton.destination(f"{name}.weight")
    return tuple(skeleton.state[parameter].shape) if parameter and not is_converted else None
