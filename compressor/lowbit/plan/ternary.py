"""What ternary adds to a plan: whether the source was made for it, and how its scales are kept."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from lowbit.formats.stored import StoredModel
from lowbit.methods.ternary import exact_scales
from lowbit.models import Survey
from lowbit.plan.selection import Selection
from lowbit.quant.scheme import Layer
from lowbit.reporting.wording import condensed, some

NOT_TERNARY = "not ternary in the source"
_SAMPLE = 1 << 16  # weights of each layer


def kept_dense(source: StoredModel, survey: Survey) -> dict[str, str]:
    """Layers that a BitNet source leaves in full precision, and that rounding would ruin."""
    names = [module.name for module in survey.modules.values() if module.role.compressible]
    if any(layer.scheme.type == "ternary" for layer in source.layers.values()):
        return {name: NOT_TERNARY for name in names if name not in source.layers}
    return {name: NOT_TERNARY for name in names if source.declared.training.leaves_dense(name)}


def settle(selection: Selection, source: StoredModel, survey: Survey) -> bool:
    """Fix the ternary layers' scale storage. Returns whether they were not trained to be ternary."""
    layers = [layer for layer in selection.layers.values() if layer.scheme.type == "ternary"]
    selection.problems += _what_would_break(selection, source, survey)
    if not layers or selection.problems:
        return False
    exact = all(_is_ternary(source, layer) for layer in layers)
    biased = any(f"{layer.name}.bias" in source.plain for layer in layers)
    for layer in layers:
        divided = layer.name in source.layers and source.layers[layer.name].inverse_scales
        # bitnet's usual convention divides. Its other one keeps an exact scale, but wrongly scales a bias.
        divides = layer.format == "bitblas" or (layer.format == "bitnet" and (not exact or divided or biased))
        dtype = source.layers[layer.name].scale_dtype if layer.name in source.layers else layer.dtype
        dtype = torch.float32 if exact and divides != divided else dtype  # an inverse needs more digits
        selection.layers[layer.name] = replace(layer, scale_dtype=dtype, inverse_scales=divides)
    return not (exact or source.declared.training.ternary or source.config.get("model_type") == "bitnet")


def _is_ternary(source: StoredModel, layer: Layer) -> bool:
    if layer.name in source.layers:
        return source.layers[layer.name].scheme.type == "ternary"
    sample = source.first_rows(layer.name, _SAMPLE // layer.columns + 1)
    return exact_scales(sample, by_row=layer.scheme.group == "channel") is not None


def _what_would_break(selection: Selection, source: StoredModel, survey: Survey) -> Iterator[str]:
    training, kept = source.declared.training, kept_dense(source, survey)
    rounded = [m.name for m in survey.modules.values() if m.role.compressible and m.name not in kept]
    chosen = {name: layer for name, layer in selection.layers.items() if layer.scheme.type == "ternary"}
    if training.input_norm_eps is not None:
        if any(name not in chosen or chosen[name].format != "bitnet" for name in rounded):
            yield "The source's layers each have a norm (use_rms_norm) that only bitnet holds. Use the recipe ternary."
    elif training.ternary and (others := [name for name in rounded if name not in chosen]):
        yield (
            f"The source holds BitNet master weights, which work only when rounded to ternary, and the recipe does "
            f"not round {some(condensed(others), 2)} so. Use a ternary recipe, with nothing ignored."
        )
    packed = any(layer.scheme.type == "ternary" for layer in source.layers.values())
    if packed and (others := [name for name in selection.layers if name not in chosen]):
        yield f"The source is already compressed to ternary, and {some(others, 1)} would not be. Use a ternary recipe."
