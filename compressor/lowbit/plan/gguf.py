"""What GGUF adds to a plan: the types of the embedding and the head, and of widths that a type does not divide."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from lowbit.errors import InputError
from lowbit.formats.gguf import scheme_of, type_of
from lowbit.models.roles import Section, Survey
from lowbit.quant.ggml import GGML_GRIDS, NARROWER, TYPE_BY_BITS
from lowbit.quant.scheme import Layer, Scheme
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.wording import condensed, count, natural, some
from lowbit.sources.language_model import language_model
from lowbit.sources.model import StoredModel
from lowbit.targets.gguf import hyperparameters
from lowbit.targets.gguf.architectures import architecture_of

_SECTIONS: dict[str, Section] = {"model.embed_tokens": "embeddings", "lm_head": "head"}


def convertible(source: StoredModel) -> StoredModel:
    """The part of a model that a GGUF holds. Raises InputError if llama.cpp would not compute the same."""
    model = language_model(source)
    architecture = architecture_of(model.config)
    hyperparameters.from_config(model.config)
    if unplaced := [name for name in model.specs() if not architecture.stored_as(name)]:
        raise InputError(
            f"llama.cpp's '{architecture.name}' has no place for {some(condensed(unplaced))}. Use another format, or "
            f"the checkpoint of a {architecture.causal_class}."
        )
    return model


def refuse_as_source(source: StoredModel) -> None:
    if source.checkpoint.is_gguf:
        raise InputError("A GGUF is not compressed again. Use the original model, or else 'lowbit decompress' first.")


def with_sections(survey: Survey) -> Survey:
    """llama.cpp takes any embedding and head packed, even tied ones."""
    modules = {name: replace(module, section=_SECTIONS.get(module.name)) for name, module in survey.modules.items()}
    return replace(survey, modules=modules)


def with_tables(recipe: Recipe, survey: Survey) -> Recipe:
    """The recipe with settings for the embedding and the head. A table that is both gets the head's, if it has any."""
    layers = recipe.quantize.resolved() if recipe.quantize else Quantize(bits=8)

    def default(least_bits: int) -> Quantize:
        return Quantize(type=TYPE_BY_BITS[max(layers.bits or 0, least_bits)], clip=layers.clip)

    if "lm_head.weight" not in survey.modules:
        return recipe.model_copy(update={"embeddings": recipe.head or recipe.embeddings or default(6), "head": None})
    return recipe.model_copy(update={"embeddings": recipe.embeddings or default(4), "head": recipe.head or default(6)})


def _wanted(settings: Quantize) -> str:
    return "tq2_0" if settings.method == "ternary" else settings.type


def scheme_for(settings: Quantize, columns: int) -> Scheme:
    wanted = _wanted(settings)
    if wanted in NARROWER and not GGML_GRIDS[wanted].divides(columns):
        return Scheme(NARROWER[wanted].standard())
    return scheme_of(wanted.upper())


def substitutions(settings: Mapping[str, Quantize], layers: Mapping[str, Layer]) -> Iterator[str]:
    """`settings` are by layer."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault((_wanted(settings[name]).upper(), type_of(layer.scheme)), []).append(name)
    for (wanted, given), names in groups.items():
        if wanted != given:
            listed = f"{count(len(names), 'layer')}, {some(condensed(sorted(names, key=natural)), 2)}"
            yield f"{given} in place of {wanted}, which needs a width that is a multiple of 256: {listed}."
