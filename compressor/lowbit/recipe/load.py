"""Find a recipe, read it, and say what is wrong with it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lowbit.checkpoint.files import read_text
from lowbit.errors import InputError
from lowbit.recipe.bundled import bundled_recipes, short_name
from lowbit.recipe.llm_compressor import TranslatedRecipe, is_llm_compressor, translate
from lowbit.recipe.schema import Recipe, advice_on_key
from lowbit.recipe.syntax import parse_yaml
from lowbit.reporting.wording import suggestion

LARGEST_RECIPE = 256_000
RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe


def find_recipe(name: str | os.PathLike[str]) -> Path:
    """A file of that name, or else a bundled recipe, with or without `.yaml`."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 - Path.exists raises on a long name
        return path
    bundled = bundled_recipes()
    short = short_name(os.fspath(name))
    if short in bundled:
        return bundled[short]
    advice = suggestion(short, bundled) or " Check the path."
    if found := re.fullmatch(r"[it]?q(\d)_\w+", short):  # llama.cpp's name for a mix of types
        advice = f" That is llama.cpp's name; the nearest recipe is {'gguf-q8' if found[1] in '678' else 'gguf-q4'}."
    raise InputError(f"The recipe '{name}' is neither a file nor a bundled recipe ({', '.join(bundled)}).{advice}")


def load_recipe(source: RecipeSource) -> tuple[str, Recipe]:
    """The recipe's name, and the recipe."""
    if isinstance(source, Recipe):
        return "lowbit", source
    if isinstance(source, Mapping):
        return "lowbit", _validate(source, "the recipe")
    path = find_recipe(source)
    recipe = _validate(parse_yaml(read_text(path, LARGEST_RECIPE, "replace"), str(source)), str(source))
    if recipe.calibration and recipe.calibration.text and (beside := path.parent / recipe.calibration.text).exists():
        recipe = recipe.model_copy(update={"calibration": recipe.calibration.model_copy(update={"text": str(beside)})})
    return path.stem, recipe


def with_budget(recipe: Recipe, size: int | None, bits: float | None) -> Recipe:
    """`--size` or `--bits` takes the place of the recipe's own limit, and keeps its choices."""
    if size is None and bits is None:
        return recipe
    budget = (recipe.budget.model_dump() if recipe.budget else {}) | {"size": size, "bits": bits}
    checked = _validate(
        {"quantize": recipe.quantize, "prune": recipe.prune, "overrides": recipe.overrides, "budget": budget},
        "--size or --bits",
    )
    return recipe.model_copy(update={"budget": checked.budget})


def dump_recipe(recipe: Recipe) -> bytes:
    return yaml.safe_dump(recipe.model_dump(mode="json", exclude_none=True), sort_keys=False).encode()


def _validate(data: Any, where: str) -> Recipe:
    try:
        if is_llm_compressor(data):
            keys, where = translate(data, where), f"{where}, in lowbit's keys"
            return TranslatedRecipe.model_validate(keys)
        return Recipe.model_validate(data)
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "too_short" or not fault["input"]]
        raise InputError(*(f"{where}: {_explain(fault)}" for fault in faults)) from None


def _explain(fault: ErrorDetails) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    words = [part for part in fault["loc"] if isinstance(part, str)]
    found = f"{fault['input']!r:.60}"
    match fault["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'.{advice_on_key(words[-1], words[:-1])}"
        case "missing":
            return f"'{key}' is missing. Add it."
        case "model_type":
            return f"{key or 'a recipe'} must be lines of 'key: value', not {found}."
        case "tuple_type":
            return f"{key} must be a list, with '- ' before each item, not {found}."
        case "too_short":
            return f"{key} is empty. Give at least one {'width' if words[-1] == 'choices' else 'pattern'}."
        case "value_error":
            return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    return f"{key} {fault['msg'].removeprefix('Input ').partition(', unable')[0]}, not {found}."
