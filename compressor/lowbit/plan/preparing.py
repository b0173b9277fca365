"""Where a recipe changes how the source is seen, before anything is planned."""

from dataclasses import replace

from lowbit.models.matrix import Matrix
from lowbit.models.roles import Role, Survey
from lowbit.recipe.patterns import matcher
from lowbit.recipe.schema import Recipe
from lowbit.sources.model import StoredModel


def untied_for(source: StoredModel, recipe: Recipe) -> StoredModel:
    """No reader loads a packed table that is tied. So if either end is compressed, the head gets a copy of its own."""
    if not (recipe.head or recipe.embeddings):
        return source
    survey, plain = source.survey(), dict(source.plain)
    table = next((tensor for tensor, module in survey.modules.items() if module.section == "embeddings"), None)
    if survey.tied_head and table in plain:
        plain[survey.tied_head] = plain[table]
    elif not survey.ties:
        return source
    config = source.config | {"tie_word_embeddings": False}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {"tie_word_embeddings": False}
    copied = {name.removesuffix(".weight"): Matrix(plain[name]) for name in plain.keys() - source.plain.keys()}
    declared = replace(source.declared, config=config)
    return replace(source, declared=declared, plain=plain, matrices=source.matrices | copied)


def survey_for(source: StoredModel, recipe: Recipe) -> Survey:
    """The source's survey. Where its roles are only guessed, the recipe's `targets` say what is a linear layer."""
    survey, specs = source.survey(), source.specs()
    if not survey.guessed:
        return survey
    patterns, modules = [matcher(pattern) for pattern in recipe.targets], dict(survey.modules)
    for tensor, module in modules.items():
        is_matrix = tensor.endswith(".weight") and len(specs[tensor].shape) == 2
        if is_matrix and module.role != Role.EXPERT and any(matches(module.name) for matches in patterns):
            modules[tensor] = replace(module, role=Role.LINEAR)
    return replace(survey, modules=modules)
