"""The part of a source that a GGUF holds: the language model alone, with an embedding and a head that may be packed."""

from dataclasses import replace

from lowbit.errors import InputError
from lowbit.models.language_model import is_tower, language_model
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


def has_tower(source: StoredModel) -> bool:
    return any(map(is_tower, source.specs()))
