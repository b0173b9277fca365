"""The part of a source that a GGUF holds: the language model alone, with an embedding and a head that may be packed."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from lowbit.checkpoint.data import same_bytes
from lowbit.errors import InputError
from lowbit.models.roles import Section, Survey
from lowbit.models.stored import StoredModel
from lowbit.reporting.wording import condensed, some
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


def with_sections(survey: Survey) -> Survey:
    """llama.cpp takes any embedding and head packed, even tied ones."""
    modules = {name: replace(module, section=_SECTIONS.get(module.name)) for name, module in survey.modules.items()}
    return replace(survey, modules=modules, stacks={})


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
