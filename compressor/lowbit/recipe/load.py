"""Find a recipe, parse its YAML as people write and paste it, validate it, and explain its errors.

Model cards use the same size-limited YAML parser.
"""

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
from lowbit.quant.ggml import GGML_GRIDS
from lowbit.recipe.bundled import bundled_recipes, short_name
from lowbit.recipe.llm_compressor import TranslatedRecipe, is_llm_compressor, translate
from lowbit.recipe.schema import Override, Quantize, Recipe, advice_on_key
from lowbit.reporting.wording import suggestion

LARGEST_RECIPE = 256_000
DEEPEST_NESTING = 16
MOST_VALUES = 20_000  # after aliases are expanded
# Web pages and word processors put in no-break spaces, curly quotes and invisible marks.
_TO_PLAIN_TEXT = str.maketrans("\u00a0\u2018\u2019\u201c\u201d", " ''\"\"", "\u200b\ufeff")
# The nearest type, for those of llama.cpp's names that do not begin with one that lowbit writes.
_MAIN_TYPES = {"iq3_m": "iq3_s", "iq3_xs": "iq3_s", "iq2_m": "iq2_s", "iq1_m": "iq2_xxs", "iq1_s": "iq2_xxs"}
_MAIN_TYPES |= {"q5_1": "q5_k", "tq1_0": "tq2_0"}
_NEAREST_RECIPES = {"tq2": "gguf-ternary", "q2": "gguf-q2", "q3": "gguf-q3", "q4": "gguf-q4", "q8": "gguf-q8"}
_BUDGET_OPTIONS = {"size": "--size", "bits": "--bits", "kl": "--target-kl", "memory": "--fit", "context": "--context"}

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
    raise InputError(f"The recipe '{name}' is neither a file nor a bundled recipe ({', '.join(bundled)}).{advice}")


def load_recipe(source: RecipeSource) -> tuple[str, Recipe]:
    """The recipe's name, and the recipe."""
    if isinstance(source, Recipe):
        return "lowbit", source
    if isinstance(source, Mapping):
        return "lowbit", _validate(source, "the recipe")
    if not os.path.isfile(source) and (named := _by_llama_cpp_name(os.fspath(source))):  # noqa: PTH113 - as above
        return os.fspath(source).upper(), named
    path = find_recipe(source)
    recipe = _validate(parse_yaml(read_text(path, LARGEST_RECIPE, "replace"), str(source)), str(source))
    if recipe.calibration and recipe.calibration.text and (beside := path.parent / recipe.calibration.text).exists():
        recipe = recipe.model_copy(update={"calibration": recipe.calibration.model_copy(update={"text": str(beside)})})
    return path.stem, recipe


def _by_llama_cpp_name(name: str) -> Recipe | None:
    """For a name such as Q4_K_M: the nearest bundled recipe, with that name's main type in every layer."""
    name = name.lower()
    type = _MAIN_TYPES.get(name) or re.sub(r"(?<=_k)_(xl|l|m|s)$", "", name)
    if type not in GGML_GRIDS:
        return None
    nearest = _NEAREST_RECIPES.get(type.removeprefix("i").partition("_")[0], _NEAREST_RECIPES["q4"])
    recipe = load_recipe(bundled_recipes()[nearest])[1]
    if recipe.is_ternary:
        return recipe
    return recipe.model_copy(update={"quantize": Quantize(type=type).over(recipe.quantize), "budget": None})


def with_budget(recipe: Recipe, limits: Mapping[str, object]) -> Recipe:
    """The recipe with the command's `limits`, by the keys of `budget`, in place of its own. Its choices are kept."""
    if not (given := {key: limit for key, limit in limits.items() if limit is not None}):
        return recipe
    kept = {"choices", "memory"} if given.keys() == {"context"} else {"choices"}
    budget = (recipe.budget.model_dump(include=kept) if recipe.budget else {}) | given
    checked = _validate(
        {"quantize": recipe.quantize, "prune": recipe.prune, "overrides": recipe.overrides, "budget": budget},
        " and ".join(_BUDGET_OPTIONS[key] for key in given),
    )
    return recipe.model_copy(update={"budget": checked.budget})


def with_choices(
    recipe: Recipe, patterns: Mapping[str, Quantize], sections: Mapping[str, Quantize], main: Quantize
) -> Recipe:
    """The recipe with no budget. `main` goes wherever no override or section states other keys."""
    overrides = [
        Override(match=o.match, quantize=o.quantize.over(recipe.quantize).resolved()) for o in recipe.overrides
    ]
    for choice in dict.fromkeys(patterns.values()):
        if choice != main:
            match = tuple(pattern for pattern in patterns if patterns[pattern] == choice)
            overrides.append(Override(match=match, quantize=choice.over(recipe.quantize)))
    update = {section: choice.over(recipe.sections[section]) for section, choice in sections.items()}
    layers = {"quantize": main.over(recipe.quantize), "shared": None, "overrides": tuple(overrides)}
    return recipe.model_copy(update={**layers, **update, "budget": None})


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


def parse_yaml(text: str, where: str) -> Any:
    """One YAML document as dicts, lists and strings. Scalars stay strings, so that `2:4` is not read in base 60."""
    roots = _compose_with_tabs(text.translate(_TO_PLAIN_TEXT), where)
    documents = [document for root in roots if (document := _NodeReader(where).read(root)) is not None]
    if len(documents) > 1:
        raise InputError(f"{where} holds {len(documents)} YAML documents. Keep one recipe in a file.")
    return documents[0] if documents else {}


def _compose_with_tabs(text: str, where: str) -> list[yaml.Node]:
    """Parse with tabs expanded. Where tabs and spaces are mixed, only the author's tab width is valid, so try each."""
    errors = []
    for expanded in dict.fromkeys(without_tabs(text, width) for width in (4, *range(2, DEEPEST_NESTING + 1, 2))):
        try:
            return compose_yaml(expanded, where)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def without_tabs(text: str, width: int = 4) -> str:
    return re.sub(r"(?m)^ *\t[ \t]*", lambda indent: indent[0].expandtabs(width), text).replace("\t", " ")


def compose_yaml(text: str, where: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> list[yaml.Node]:
    """Each document as a tree of nodes, in which aliases are not yet expanded."""
    try:
        _refuse_deep_nesting(text, where)
        return list(yaml.compose_all(text, loader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        alias = "alias" in f"{error.context} {error.problem}"
        remedy = "Put a pattern that starts with * in quotes." if alias else "Check its indentation and quotes."
        raise InputError(f"{where}{line}: not valid YAML ({error.problem}). {remedy}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{where} holds characters that YAML forbids. Save it as plain text.") from error


def _refuse_deep_nesting(text: str, where: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST_NESTING:
            raise InputError(f"{where} nests deeper than the limit of {DEEPEST_NESTING} levels. Flatten it.")


class _NodeReader:
    """Turns YAML nodes into values. It normalizes keys, refuses repeated ones, and limits the expansion of aliases."""

    def __init__(self, where: str) -> None:
        self.where, self.values = where, 0

    def read(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MOST_VALUES or depth > DEEPEST_NESTING:
            raise InputError(
                f"{self.where} expands past the limit of {MOST_VALUES:,} values or {DEEPEST_NESTING} levels. "
                "Use fewer aliases, and patterns in place of long lists."
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        if "\ufffd" in node.value:  # a comment may be in any encoding
            raise InputError(f"{self.where}, line {node.start_mark.line + 1} is not UTF-8. Save it as UTF-8.")
        return None if node.tag.endswith(":null") else node.value.strip()

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            place = f"{self.where}, line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a plain word. Check the braces.")
            key = re.sub(r"[- ]", "_", key_node.value.strip().lower())
            value = self.read(value_node, depth + 1)
            if key in own:
                raise InputError(f"{place}: the key '{key}' is repeated. Keep one of the two.")
            parents = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in parents:
                    inherited = parent | inherited
            else:
                own[key] = value
        return inherited | own
