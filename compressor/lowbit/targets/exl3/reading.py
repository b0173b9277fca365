"""The layers of an EXL3 checkpoint as transformers' model has them. exllamav3 pads them, and stores some apart."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec
from lowbit.errors import InputError
from lowbit.formats.exl3 import SUFFIXES, Joined, JoinedLayer, Shrunk, stored_layer
from lowbit.models.families import text_config
from lowbit.models.matrix import EXPERT_NAME, spelling_of
from lowbit.models.stored import Declared, dense_config, loaded_dtype
from lowbit.quant.scheme import Layer
from lowbit.quant.trellis import padded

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
    try:
        skeleton = Skeleton(config)
    except UnknownModel:  # nothing tells its layers from their padding
        return Declared(config, tensors, [*layers.values()])
    _join_(layers, tensors, skeleton)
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


def _join_(layers: dict[str, Layer], tensors: dict[str, Location], skeleton: "Skeleton") -> None:
    """Replace the parts of each matrix that the model has only whole, and rename their tensors."""
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in layers if not EXPERT_NAME.match(name)):
        for leaf, leaves in skeleton.family.fused.items():
            name, apart = f"{parent}.{leaf}", [f"{parent}.{part}" for part in leaves]
            if all(part in layers for part in apart) and _shape(name, skeleton) and not _shape(apart[0], skeleton):
                parts = tuple(replace(layers.pop(f"{parent}.{part}"), name=part) for part in leaves)
                first, rows = parts[0], sum(part.rows for part in parts)
                layers[name] = JoinedLayer(name, rows, first.columns, first.dtype, first.scheme, Joined.name, parts)
                for tensor in (f"{part}.{suffix}" for part in leaves for suffix in SUFFIXES):
                    if found := tensors.pop(f"{parent}.{tensor}", None):
                        tensors[f"{name}.{tensor}"] = found


def _unpadded_(layer: Layer, tensors: dict[str, Location], skeleton: "Skeleton") -> Layer:
    """The layer in the model's shape. Its bias loses its padding too."""
    if (shape := _shape(layer.name, skeleton)) in (None, layer.shape):
        return layer
    if isinstance(layer, JoinedLayer) or tuple(map(padded, shape)) != layer.shape:
        raise InputError(
            f"{layer.name} holds {layer.rows} x {layer.columns} weights, and config.json implies {shape[0]} x "
            f"{shape[1]}. Correct config.json, or use the original model."
        )
    if (bias := tensors.get(f"{layer.name}.bias")) and bias.spec.shape == (layer.rows,):
        tensors[f"{layer.name}.bias"] = bias.part(Spec(bias.spec.dtype, shape[:1]))
    return replace(layer, rows=shape[0], columns=shape[1])


def _shape(name: str, skeleton: "Skeleton") -> tuple[int, ...] | None:
    """Of a layer in the model, if it has that layer."""
    if (path := skeleton.experts_of(f"{name}.weight")) and (expert := EXPERT_NAME.match(name)):
        layout, names = skeleton.experts[path], spelling_of(expert["leaf"], skeleton.family)
        return (layout.width, layout.inner) if names and names.down == expert["leaf"] else (layout.inner, layout.width)
    parameter, is_converted = skeleton.destination(f"{name}.weight")
    return tuple(skeleton.state[parameter].shape) if parameter and not is_converted else None
