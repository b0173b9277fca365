"""What each matrix of a checkpoint is in its model: a block's linear layer, a head, a router, ..."""

from collections.abc import Mapping
from typing import Any

from lowbit.models.by_name import survey_by_name
from lowbit.models.llama_like import survey_llama_like
from lowbit.models.roles import Module, Role, Survey

__all__ = ["Module", "Role", "Survey", "survey"]


def survey(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Survey:
    """Ask transformers, unless the answer is known without its slow import or it has none."""
    if known := survey_llama_like(config, shapes):
        return known
    from lowbit.models.by_class import UnknownModel, survey_by_class

    try:
        return survey_by_class(config, shapes)
    except UnknownModel as reason:
        return survey_by_name(shapes, f"{reason}, so layers were told apart by their names and shapes.")
