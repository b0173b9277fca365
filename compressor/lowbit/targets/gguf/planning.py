"""What GGUF asks of a plan: the language model alone, llama.cpp's types, and a packed embedding and head."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from lowbit.checkpoint.data import same_bytes
from lowbit.errors import InputError
from lowbit.formats.gguf import scheme_of, type_of
from lowbit.models.roles import Section, Survey
from lowbit.models.stored import StoredModel
from lowbit.quant.ggml import FALLBACK_TYPES, GGML_GRIDS, TYPE_BY_BITS
from lowbit.quant.scheme import Layer, Scheme
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.wording import condensed, count, natural, some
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


def in_own_types(recipe: Recipe) -> Recipe:
    """With `type: int` replaced by llama.cpp's best type of that many bits."""
    for key, settings in recipe.quantizers.items():
        if conflict := _conflict(settings):
            raise InputError(f"{key}: {conflict}")
    if recipe.format not in ("auto", "gguf"):
        raise InputError(f"The format {recipe.format} cannot hold llama.cpp's types. Use format: gguf.")
    if unfit := [key for key in ("prune", "towers", "kv_cache") if getattr(recipe, key)]:
        raise InputError(f"GGUF has no place for '{unfit[0]}'. Remove that key.")
    if budget := recipe.budget:
        budget = budget.model_copy(update={"choices": tuple(bits for bits in budget.widths if bits in TYPE_BY_BITS)})
        if not budget.choices:
            raise InputError(f"budget.choices: GGUF has none of them. Use {', '.join(map(str, TYPE_BY_BITS))}.")
    return recipe.map_quantizers(_own_type).model_copy(update={"format": "gguf", "budget": budget})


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
    if wanted in FALLBACK_TYPES and not GGML_GRIDS[wanted].divides(columns):
        return Scheme(FALLBACK_TYPES[wanted].standard())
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


Value = TypeVar("Value")

_LEFT_OUT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")
_PREFIX = re.compile(r"^(model\.language_model|language_model\.model)\.")


def has_tower(source: StoredModel) -> bool:
    return source.config.get("model_type") == "gemma3" and isinstance(source.config.get("text_config"), dict)


def language_model(source: StoredModel) -> StoredModel:
    config = source.config
    if has_tower(source):
        shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
        config = config["text_config"] | {key: config[key] for key in shared if key in config}
        config |= {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    model = replace(
        source,
        declared=replace(source.declared, config=config, tensors=_renamed(source.declared.tensors)),
        layers={name: replace(layer, name=name) for name, layer in _renamed(source.layers).items()},
        parts=_renamed(source.parts),
        plain=_renamed(source.plain),
        matrices=_renamed(source.matrices),
        views=_renamed(source.views),
        bias_updates=_renamed(source.bias_updates),
    )
    ties = model.stored_ties(model.survey()) if "lm_head.weight" in model.plain else {}
    if not ties:
        return model
    if not all(same_bytes(model.plain[copy], model.plain[original]) for copy, original in ties.items()):
        return replace(model, declared=replace(model.declared, config=config | {"tie_word_embeddings": False}))
    plain = {name: location for name, location in model.plain.items() if name != "lm_head.weight"}
    return replace(model, plain=plain, matrices={name: x for name, x in model.matrices.items() if name != "lm_head"})


def _renamed(by_name: Mapping[str, Value]) -> dict[str, Value]:
    kept = {name: value for name, value in by_name.items() if not _LEFT_OUT.fullmatch(name)}
    return {_PREFIX.sub("model.", name).removeprefix("language_model."): value for name, value in kept.items()}
