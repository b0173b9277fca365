"""Select modules in a compressed-tensors config so that every reader finds the same ones.

Readers match against their own names for the modules, and those differ by reader, by release, and by the class that
loads a multimodal model. The end of a name is what they agree on, so a pattern holds as little of it as it can.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lowbit.models.experts import SEPARATE
from lowbit.models.families import EXPERT_SPELLINGS, text_config
from lowbit.models.roles import Module, Role, Survey

EXPERTS = r"re:.*\.experts(\..*)?$"
_IN_BLOCK = re.compile(r"(?:.*?\.)??(?P<blocks>\w+)\.(?P<number>\d+)\.(?P<tail>.*)")
_DRAFT = re.compile(r"(?:^|\.)(mtp(?=\.layers)|mtp_\w+)\.")
_WRAPPERS = ("model", "thinker", "language_model")


def aliases(module: Module, survey: Survey) -> list[str]:
    """The names by which readers look a module up, but for what a wrapper puts before them."""
    if expert := SEPARATE.match(module.name):  # servers ask for the first expert alone, and may respell it
        leaves = (leaf for names in EXPERT_SPELLINGS for leaf in (names.gate, names.up, names.down))
        return [module.name, *(f"{expert['prefix']}.0.{leaf}" for leaf in leaves if expert["index"] == "0")]
    names = module.names
    for name in module.names:
        parent, _, leaf = name.rpartition(".")
        names += [f"{parent}.{whole}" for whole, parts in survey.family.fused.items() if leaf in parts]
    return names


def patterns(modules: Sequence[Module], others: Iterable[Module], survey: Survey) -> list[str]:
    """Regular expressions that match `modules` and none of `others`, or exact names where none can."""
    outside = {alias for module in others for alias in aliases(module, survey)}
    by_leaf: dict[str, list[str]] = {}
    found = []
    for module in modules:
        if module.role == Role.EXPERT:
            found.append(EXPERTS)
            continue
        for alias in aliases(module, survey):
            by_leaf.setdefault(alias.rpartition(".")[2], []).append(alias)
    for leaf, names in by_leaf.items():
        rivals = [name for name in outside if name.rpartition(".")[2] == leaf]
        by_block = _by_block(names)
        if not rivals:
            found.append(rf"re:(.*\.)?{re.escape(leaf)}$")
        elif by_block and not any(re.match(pattern[3:], name) for pattern in by_block for name in rivals):
            found += by_block
        else:
            found += names
    return list(dict.fromkeys(found))


def tower_patterns(towers: Sequence[Module], compressed: Sequence[Module]) -> list[str]:
    """One for each tower's root. The names beneath it differ between releases of transformers."""
    taken = {part for module in compressed for name in module.names for part in name.split(".")} | {*_WRAPPERS}
    roots = (next((p for p in name.split(".") if p not in taken), None) for tower in towers for name in tower.names)
    return [rf"re:(.*\.)?{re.escape(root)}(\..*)?$" for root in dict.fromkeys(roots) if root and not root.isdigit()]


def draft_patterns(config: Mapping[str, Any], survey: Survey) -> list[str]:
    """For the draft (MTP) layers, which stay dense: one for each name that a server gives their root.

    A server fuses their projections and stacks their experts, so the stored names would not match. It would then build
    them packed, load nothing into them, and accept no draft. The config counts too, as they may lie in another file.
    """
    text, roots = text_config(config), []
    blocks, drafts = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    if text.get("mtp_num_hidden_layers") or text.get("model_type") == "qwen3_next":
        roots.append("mtp")
    roots += [match[1] for name in survey.names(Role.UNKNOWN) if (match := _DRAFT.search(name))]
    if type(blocks) is int and type(drafts) is int and 0 < drafts <= blocks:  # they follow the last block
        roots.append(rf"layers\.({'|'.join(map(str, range(blocks, blocks + drafts)))})")
    used = [name for module in survey.modules.values() if module.role != Role.UNKNOWN for name in module.names]

    def unless_used(root: str) -> list[str]:
        pattern = re.compile(rf"(.*\.)?{root}\..*")
        return [] if any(map(pattern.match, used)) else [f"re:{pattern.pattern}"]

    found = [pattern for root in dict.fromkeys(roots) for pattern in unless_used(root)]
    return found and found + unless_used(r"model\.decoder")  # SGLang's name for a draft block


def _by_block(names: Sequence[str]) -> list[str]:
    numbers: dict[tuple[str, str], dict[str, None]] = {}
    for name in names:
        if not (found := _IN_BLOCK.fullmatch(name)):
            return []
        numbers.setdefault((found["blocks"], found["tail"]), {})[found["number"]] = None
    return [rf"re:(.*\.)?{blocks}\.({'|'.join(n)})\.{re.escape(tail)}$" for (blocks, tail), n in numbers.items()]
