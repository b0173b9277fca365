"""YAML -> dicts, lists and strings.

Every scalar stays a string, and the schema gives it a type. So `"4"` is as good as `4`, and `2:4` does
not become the number 124.
"""

import re
from typing import Any

import yaml

from lowbit.errors import InputError

DEEPEST_NESTING = 16
MOST_VALUES = 20_000  # after aliases are expanded

# Web pages and word processors put in no-break spaces, curly quotes and invisible marks.
_AS_PASTED = str.maketrans("\u00a0\u2018\u2019\u201c\u201d", " ''\"\"", "\u200b\ufeff")


def parse_yaml(text: str, where: str) -> Any:
    roots = _compose_with_tabs(text.translate(_AS_PASTED), where)
    documents = [document for root in roots if (document := _Reader(where).read(root)) is not None]
    if len(documents) > 1:
        raise InputError(f"{where} holds {len(documents)} YAML documents. Keep one recipe in a file.")
    return documents[0] if documents else {}


def _compose_with_tabs(text: str, where: str) -> list[yaml.Node]:
    """Beside spaces or a list's dashes, keys line up only at the width that a tab had in the author's editor."""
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


class _Reader:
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
