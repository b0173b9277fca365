"""A recipe in llama.cpp's types: what it may ask for, and what each matrix gets, the embedding and head included."""

from collections.abc import Iterator, Mapping

from lowbit.errors import InputError
from lowbit.formats.gguf import scheme_of, type_of
from lowbit.models.roles import Survey
from lowbit.quant.ggml import FALLBACK_TYPES, GGML_GRIDS, TYPE_BY_BITS
from lowbit.quant.scheme import Layer, Scheme
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.wording import condensed, count, natural, some
from lowbit.targets.whole import checked_whole, with_defaults


def in_own_types(recipe: Recipe) -> Recipe:
    """The recipe with `type: int` replaced by llama.cpp's best type of that many bits."""
    recipe = checked_whole("GGUF", recipe, TYPE_BY_BITS, _conflict)
    if recipe.format not in ("auto", "gguf"):
        raise InputError(f"The format {recipe.format} cannot hold llama.cpp's types. Use format: gguf.")
    return recipe.map_quantizers(_own_type).model_copy(update={"format": "gguf"})


def _conflict(settings: Quantize) -> str | None:
    if settings.is_absmean:
        return None
    if settings.method == "ternary":
        return "GGUF's ternary has groups of 256. Remove group_size, or use type: tq2_0 with another method."
    if settings.type not in ("int", "mxfp4", *GGML_GRIDS):
        return f"GGUF has no 'type: {settings.type}'. Use {', '.join(GGML_GRIDS)} or mxfp4."
    if settings.activations != "none":
        return "llama.cpp rounds activations in its own way. Remove 'activations'."
    if settings.type == "int" and (settings.bits or 4) not in TYPE_BY_BITS:
        return f"lowbit writes no GGUF type of {settings.bits} bits. Use {', '.join(map(str, TYPE_BY_BITS))}."
    if settings.type == "int" and settings.group_size not in ("auto", 32):
        return "GGUF's types have groups of their own. Remove group_size."
    return None


def _own_type(settings: Quantize) -> Quantize:
    if settings.type != "int" or settings.method == "ternary":
        return settings
    return Quantize(method=settings.method, type=TYPE_BY_BITS[settings.bits or 4], clip=settings.clip)


def with_tables(recipe: Recipe, survey: Survey) -> Recipe:
    """The recipe with settings for the embedding and the head."""
    layers = recipe.quantize.resolved() if recipe.quantize else Quantize(bits=8)
    bits = 4 if layers.method == "ternary" else layers.bits or 0
    embeddings = Quantize(type=TYPE_BY_BITS[max(bits, 3)], clip=layers.clip)
    head = Quantize(type=TYPE_BY_BITS[max(bits, min(bits + 2, 6))], clip=layers.clip)
    return with_defaults(recipe, survey, embeddings, head)


def _wanted(settings: Quantize) -> str:
    return "tq2_0" if settings.method == "ternary" else settings.type


def scheme_for(settings: Quantize, columns: int) -> Scheme:
    wanted = _wanted(settings)
    if wanted in FALLBACK_TYPES and not GGML_GRIDS[wanted].divides(columns):
        return Scheme(FALLBACK_TYPES[wanted].standard())
    return scheme_of(wanted.upper())


def substitutions(settings: Mapping[str, Quantize], layers: Mapping[str, Layer]) -> Iterator[str]:
    """Warnings for the layers that got a fallback type. `settings` are by layer."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault((_wanted(settings[name]).upper(), type_of(layer.scheme)), []).append(name)
    for (wanted, given), names in groups.items():
        if wanted != given:
            listed = f"{count(len(names), 'layer')}, {some(condensed(sorted(names, key=natural)), 2)}"
            yield f"{given} in place of {wanted}, which needs a width that is a multiple of 256: {listed}."
