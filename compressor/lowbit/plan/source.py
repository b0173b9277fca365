"""What the source's own weights add to a plan: which are 2:4 or ternary already, and whose codes can be kept."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from lowbit.checkpoint.data import read, same_bytes
from lowbit.checkpoint.header import FLOATS
from lowbit.equalize.folds import FoundFolds, find_folds
from lowbit.errors import InputError
from lowbit.formats.read_only import Reordered
from lowbit.methods import LayerMethods
from lowbit.methods.ternary import exact_scales
from lowbit.models.roles import Survey
from lowbit.models.stored import StoredModel
from lowbit.quant.grid import CHANNEL, IntGrid
from lowbit.quant.scheme import PRUNED, Layer, Scheme, ternary_scheme
from lowbit.quant.weights import can_represent, is_two_of_four
from lowbit.recipe.schema import Recipe
from lowbit.reporting.wording import condensed, count, some
from lowbit.sources.adapter import EQUALIZED, was_equalized
from lowbit.targets.base import Target

NOT_TERNARY = "not ternary in the source"
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_TERNARY_SAMPLE = 1 << 16  # weights of each layer
_SPARSE_SAMPLE = 4  # rows, which rule out nearly every dense matrix before the rest is read


@dataclass(frozen=True)
class Measurements:
    """Facts that only the weights, or a run of the model's code, can give. They are taken before the plan is made."""

    sparse: frozenset[str] = frozenset()  # modules that are 2:4 already
    ternary: frozenset[str] = frozenset()  # modules that are ternary already
    untied: tuple[str, ...] = ()  # tensors that differ from the one that the config ties them to
    found: FoundFolds = field(default_factory=FoundFolds)  # for `equalize`
    global_scales: Mapping[str, float] = field(default_factory=dict)  # of the source's layers that have one


def needs_weights(recipe: Recipe) -> bool:
    """Whether the plan depends on more than the headers, ties aside."""
    return bool(recipe.prune) or recipe.is_ternary


def measure(target: Target, source: StoredModel, survey: Survey, recipe: Recipe) -> Measurements:
    sparse = {name for name, layer in source.layers.items() if layer.scheme.sparse}
    ternary = {name for name, layer in source.layers.items() if layer.scheme.is_ternary}
    names = [name for name in survey.compressible if name in source.matrices] if needs_weights(recipe) else []
    for name in names:
        matrix = source.matrices[name]
        columns = matrix.spec.shape[1]
        if matrix.spec.dtype not in FLOATS or matrix.spec.size == 0:
            continue
        if recipe.is_ternary:
            sample = matrix.select(slice(_TERNARY_SAMPLE // columns + 1)).read()
            if exact_scales(sample, by_row=target.ternary_block == CHANNEL) is not None:
                ternary.add(name)
        elif columns % 4 == 0 and all(is_two_of_four(m.read()) for m in (matrix.select(slice(_SPARSE_SAMPLE)), matrix)):
            sparse.add(name)
    ties = source.stored_ties(survey).items()
    untied = tuple(copy for copy, original in ties if not same_bytes(source.plain[copy], source.plain[original]))
    found = find_folds(source.config, survey, source.specs()) if recipe.equalize else FoundFolds()
    return Measurements(frozenset(sparse), frozenset(ternary), untied, found, global_scales(source))


def kept_dense(source: StoredModel, survey: Survey) -> dict[str, str]:
    """Layers that a BitNet source leaves in full precision, and that rounding would ruin."""
    if _ternary(source.layers):
        return {name: NOT_TERNARY for name in survey.compressible if name not in source.layers}
    return {name: NOT_TERNARY for name in survey.compressible if source.ternary.leaves_dense(name)}


def ternary_problems(target: Target, layers: Mapping[str, Layer], source: StoredModel, survey: Survey) -> Iterator[str]:
    """Ways in which a recipe would break a BitNet source."""
    kept, chosen = kept_dense(source, survey), _ternary(layers)
    rounded = [name for name in survey.compressible if name not in kept]
    if source.ternary.input_norm_eps is not None:
        if not target.holds_input_norms or any(name not in chosen for name in rounded):
            yield "The source's layers each have a norm (use_rms_norm) that only bitnet holds. Use the recipe ternary."
    elif source.ternary.master_weights and (others := [name for name in rounded if name not in chosen]):
        yield (
            f"The source holds BitNet master weights, which work only when rounded to ternary, and the recipe does "
            f"not round {some(condensed(others), 2)} so. Use a ternary recipe, with nothing ignored."
        )
    others = [name for name in layers if name not in chosen and not survey.module(name).section]
    if _ternary(source.layers) and others:
        yield f"The source is already compressed to ternary, and {some(others, 1)} would not be. Use a ternary recipe."


def is_untrained(
    methods: Mapping[str, LayerMethods], source: StoredModel, survey: Survey, measured: Measurements
) -> bool:
    """Whether layers are made ternary with no sign that the model was trained for it."""
    exact = {name for name in methods if methods[name].quantize == "ternary"} <= measured.ternary
    return not (exact or source.ternary.master_weights or survey.family.trained_ternary)


def with_stored_scales(
    target: Target, layers: Mapping[str, Layer], source: StoredModel, measured: Measurements
) -> dict[str, Layer]:
    """The layers, with each ternary one's scale stored so that a source that is ternary already loses nothing."""
    result, chosen = dict(layers), _ternary(layers)
    exact = chosen.keys() <= measured.ternary
    biased = any(f"{name}.bias" in source.plain for name in chosen)
    for name, layer in chosen.items():
        if layer.grid.fixed_group:  # its scales have one form
            continue
        stored = source.layers[name].scheme.weights if name in source.layers else None
        was_inverse = stored is not None and stored.inverse_scales
        inverse = target.inverts_ternary_scales(exact, was_inverse, biased)
        dtype = stored.scale_dtype if stored else layer.dtype
        if exact and inverse != was_inverse:
            dtype = torch.float32  # an inverse needs more digits
        result[name] = replace(layer, scheme=ternary_scheme(layer.grid.block, dtype, inverse))
    return result


def _ternary(layers: Mapping[str, Layer]) -> dict[str, Layer]:
    return {name: layer for name, layer in layers.items() if layer.scheme.is_ternary}


def global_scales(source: StoredModel) -> dict[str, float]:
    """The stored global scale of each NVFP4 layer."""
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
        if can_represent(layer.grid, old.grid, layer.shape):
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


def requantization_warnings(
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
        or can_represent(new.grid, grid, old.shape)
    ):
        return ""
    if grid.fixed_group:
        return f" 'type: {grid.type}' would keep its codes."
    if not isinstance(grid, IntGrid):
        return ""
    group = f"group_size: {grid.block.columns or 'channel'}"
    if grid.zero_points and ".experts." in old.name:  # readers take no zero points there, so the codes absorb them
        return "" if grid.bits == 8 else f" 'bits: 8, {group}' would keep its numbers."
    return f" 'bits: {grid.bits}, {group}{', symmetric: false' if grid.zero_points else ''}' would keep its codes."
