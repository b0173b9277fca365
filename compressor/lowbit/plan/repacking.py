"""What a source that is quantized already adds to a plan: which layers keep their codes, and which do not."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from lowbit.checkpoint.data import read
from lowbit.checkpoint.header import FLOATS
from lowbit.errors import InputError
from lowbit.formats.read_only import Reordered
from lowbit.methods import LayerMethods
from lowbit.models.stored import StoredModel
from lowbit.quant.grid import IntGrid
from lowbit.quant.scheme import PRUNED, Layer, Scheme
from lowbit.quant.weights import holds
from lowbit.reporting.wording import condensed, count, some
from lowbit.sources.adapter import EQUALIZED, was_equalized
from lowbit.targets.base import Target

_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")


def global_scales(source: StoredModel) -> dict[str, float]:
    """Each layer's that has one, as it is stored."""
    parts = ((name, source.parts[name].get(suffix)) for name in source.layers for suffix in _GLOBAL_SCALES)
    return {name: float(read(part)) for name, part in parts if part and part.spec.size == 1}


def repackable(
    layers: Mapping[str, Layer], methods: Mapping[str, LayerMethods], source: StoredModel, scales: Mapping[str, float]
) -> dict[str, Layer]:
    """The layers that hold the source's numbers exactly, each with the source's type of scale."""
    found = {}
    for name, layer in layers.items():
        old = source.layers.get(name)
        if old is None or not (_is_quantized(old) and old.scheme.weights and layer.scheme.weights):
            continue
        if old.format == Reordered.name or (methods[name].prune and not old.scheme.sparse):
            continue
        if holds(layer.grid, old.grid, layer.shape):
            found[name] = _with_scale_dtype(layer, old.grid.scale_dtype)

    def shares_its_global_scale(name: str) -> bool:
        fused = methods[name].fused if found[name].grid.has_global_scale else ()
        return all(other in found and scales.get(other) == scales.get(name) for other in fused)

    return {name: layer for name, layer in found.items() if shares_its_global_scale(name)}


def _with_scale_dtype(layer: Layer, dtype: torch.dtype) -> Layer:
    if layer.grid.fixed_group:
        return layer
    dtype, inputs = dtype if dtype in FLOATS else torch.float32, layer.scheme.activations
    weights, inputs = replace(layer.grid, scale_dtype=dtype), inputs and replace(inputs, scale_dtype=dtype)
    return replace(layer, scheme=replace(layer.scheme, weights=weights, activations=inputs))


def _is_quantized(layer: Layer) -> bool:
    """Ternary sources have rules of their own."""
    return layer.scheme != PRUNED and not layer.scheme.is_ternary


def source_schemes(source: StoredModel) -> list[str]:
    """What was done to the source before. That it was equalized is passed on from each output to the next."""
    schemes = {str(layer.scheme) for layer in source.declared.layers if _is_quantized(layer)}
    with contextlib.suppress(InputError):  # a damaged record stops only a job that depends on it
        schemes |= {EQUALIZED} if was_equalized(source.checkpoint) else set()
    return sorted(schemes)


def warnings(
    target: Target, layers: Mapping[str, Layer], repacked: Mapping[str, Layer], source: StoredModel
) -> Iterator[str]:
    quantized = [layer for layer in source.declared.layers if _is_quantized(layer)]
    if repacked:
        note = f"Repacked from the source's own codes, with no new loss: {count(len(repacked), 'layer')}."
        if cast := [x for x in repacked.values() if not x.grid.fixed_group and x.grid.scale_dtype != x.dtype]:
            kept, loaded = (str(dtype).removeprefix("torch.") for dtype in (cast[0].grid.scale_dtype, cast[0].dtype))
            note += f" Their scales stay {kept}, which a loader may cast to the model's {loaded}."
        yield note
    if twice := [x for x in quantized if x.name in layers and x.name not in repacked and layers[x.name].scheme.weights]:
        first = twice[0]
        yield (
            f"Rounded twice, so that the errors add up: {count(len(twice), 'layer')}, "
            f"{some(condensed(x.name for x in twice), 2)}. The source has {first.scheme}. The original model gives a "
            f"better result.{_way_to_repack(target, first, layers[first.name], source)}"
        )
    if decoded := [x.name for x in quantized if x.name not in layers]:
        yield f"Decoded, and left dense: {count(len(decoded), 'layer')}, {some(condensed(decoded), 2)}."


def _way_to_repack(target: Target, old: Layer, new: Layer, source: StoredModel) -> str:
    grid = old.scheme.weights
    if (
        grid is None
        or not any(format.holds(Scheme(grid)) for format in target.formats)
        or old.name not in source.layers
        or old.format == Reordered.name
        or holds(new.grid, grid, old.shape)
    ):
        return ""
    if grid.fixed_group:
        return f" 'type: {grid.type}' would keep its codes."
    if not isinstance(grid, IntGrid):
        return ""
    keys = f"bits: {grid.bits}, group_size: {grid.block.columns or 'channel'}"
    if grid.zero_points and ".experts." in old.name:  # readers take no zero points there, so the codes absorb them
        return "" if grid.bits == 8 else f" 'bits: 8, {keys.partition(', ')[2]}' would keep its numbers."
    return f" '{keys}{', symmetric: false' if grid.zero_points else ''}' would keep its codes."
