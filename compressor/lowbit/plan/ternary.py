"""What ternary adds to a plan: whether the source was made for it, and how its scales are stored."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from lowbit.methods import LayerMethods
from lowbit.models.roles import Survey
from lowbit.models.stored import StoredModel
from lowbit.plan.measurements import Measurements
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.reporting.wording import condensed, some
from lowbit.targets.base import Target

NOT_TERNARY = "not ternary in the source"


def kept_dense(source: StoredModel, survey: Survey) -> dict[str, str]:
    """Layers that a BitNet source leaves in full precision, and that rounding would ruin."""
    if _ternary(source.layers):
        return {name: NOT_TERNARY for name in survey.compressible if name not in source.layers}
    return {name: NOT_TERNARY for name in survey.compressible if source.ternary.leaves_dense(name)}


def problems(target: Target, layers: Mapping[str, Layer], source: StoredModel, survey: Survey) -> Iterator[str]:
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
