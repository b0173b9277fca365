"""Write the `quantization_config` that declares the layers, with patterns that every reader resolves alike."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from lowbit.models.families import EXPERT_SPELLINGS, text_config
from lowbit.models.matrix import EXPERT_NAME
from lowbit.models.roles import Module, Role, Survey
from lowbit.quant.grid import CHANNEL, TENSOR, Block, FP8Grid, Grid
from lowbit.quant.scheme import Layer
from lowbit.readers import experts_among
from lowbit.readers.transformers import misreading_of
from lowbit.targets.base import dense_names
from lowbit.targets.compressed_tensors.reading import (
    SPARSE,
    ConfigGroup,
    QuantizationArgs,
    QuantizationConfig,
    SparsityConfig,
)

_NOTHING_QUANTIZED: Final[dict[str, Any]] = {
    "quantization_status": "compressed",
    "format": "dense",
    "config_groups": {"none": {"targets": [], "format": "dense"}},
}
# transformers 5.27 skips `sparsity_config`, and would fill the sparse layers with random weights. These keys make
# it raise instead, with the text of the last one, which the releases that do read the format ignore.
_STOP_NEWER_READERS: Final = _NOTHING_QUANTIZED | {"moe_sparsity_config": "2:4 bitmask needs compressed-tensors 0.14"}
# transformers sends every tensor that it converts while loading through the experts' scheme, even a dense one, and
# only an FP8 scheme lets a dense tensor pass. It takes this group for the experts', and no module matches it.
_LET_DENSE_TENSORS_PASS: Final = ConfigGroup(
    targets=["re:no experts are quantized"],
    format="float-quantized",
    weights=QuantizationArgs(type="float", num_bits=8, strategy="channel"),
)


def declaration(layers: Sequence[Layer], survey: Survey, config: Mapping[str, Any]) -> dict[str, Any]:
    """The block's keys. It is empty if every layer is stored dense and no reader must be stopped."""
    block: dict[str, Any] = {}
    if quantized := [layer for layer in layers if layer.scheme.weights]:
        block = _quantization_config(quantized, survey).model_dump()
        block["ignore"] += draft_patterns(config, survey)
    if sparse := [layer for layer in layers if layer.format == SPARSE]:
        ignore = list(dict.fromkeys([*dense_names(sparse, survey), *_ignored(sparse, survey)]))
        ignore += draft_patterns(config, survey)
        sparsity = SparsityConfig(format=SPARSE, sparsity_structure="2:4", targets=["Linear"], ignore=ignore)
        block = _STOP_NEWER_READERS | block | {"sparsity_config": sparsity.model_dump()}
    elif misreading := misreading_of(layers, survey):
        block = block or copy.deepcopy(_NOTHING_QUANTIZED)
        # transformers raises on a group's unknown key, and prints it. Servers pass over it.
        stop = f"transformers {misreading}. Serve this model in vLLM, or expand it with 'lowbit decompress'"
        next(iter(block["config_groups"].values()))[stop] = True
    return block


def _quantization_config(layers: Sequence[Layer], survey: Survey) -> QuantizationConfig:
    """A group per scheme. The first targets `Linear`: the experts' group, as transformers needs, or the largest."""
    members: dict[tuple[str, str, str | None], list[Layer]] = {}
    for layer in layers:
        kind = _format_of_codes(layer), str(layer.scheme), survey.module(layer.name).section
        members.setdefault(kind, []).append(layer)

    def rank(group: list[Layer]) -> tuple[bool, bool, int]:
        return bool(experts_among(group, survey)), not survey.module(group[0].name).section, len(group)

    ranked = sorted(members.values(), key=rank, reverse=True)
    targets = [_targets(group, layers, survey) for group in ranked[1:]]
    targets.insert(0, ["Linear"] if rank(ranked[0])[1] else _targets(ranked[0], layers, survey))
    groups = [_config_group(names, group[0]) for names, group in zip(targets, ranked, strict=True)]
    if experts_among(layers, survey):
        if any("experts" in target for names in targets for target in names):  # transformers would take that group
            groups[0].targets.append(EXPERTS)
    elif any(module.converted for module in survey.modules.values()):
        groups.insert(0, _LET_DENSE_TENSORS_PASS)
    formats = {format for format, _, _ in members}
    return QuantizationConfig(
        quantization_status="compressed",
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=_ignored(layers, survey),
        config_groups={f"group_{i}": group.model_dump(exclude_unset=True) for i, group in enumerate(groups)},
    )


def _targets(group: Sequence[Layer], layers: Sequence[Layer], survey: Survey) -> list[str]:
    own = {layer.name for layer in group}
    others = (survey.module(layer.name) for layer in layers if layer.name not in own)
    modules = [survey.module(layer.name) for layer in group]
    if modules[0].section == "towers":
        return tower_patterns(modules, [m for m in survey.modules.values() if m.role != Role.TOWER])
    found = patterns(modules, others, survey)
    return ["Embedding", *found] if modules[0].section == "embeddings" else found  # vLLM may know it by class alone


def _ignored(layers: Sequence[Layer], survey: Survey) -> list[str]:
    """Each dense module by its exact names, and by a pattern for readers that call it something else."""
    names = {layer.name for layer in layers}
    compressed = [survey.module(layer.name) for layer in layers]
    dense = [module for module in survey.modules.values() if module.name not in names]
    towers = [module for module in dense if module.role == Role.TOWER]
    in_blocks = [module for module in dense if module.role.is_linear_in_block or module.section == "towers"]
    sections = {module.section for module in compressed}
    if "towers" not in sections:
        in_blocks = [module for module in in_blocks if not module.section]
    experts = {name for module in dense if module.role == Role.EXPERT for name in module.names}
    exact = [name for name in dense_names(layers, survey) if name not in experts]
    if survey.names(Role.TOWER) and "head" not in sections:  # a class for text alone has the head at its root
        exact.append("lm_head")
    return list(dict.fromkeys([*exact, *patterns(in_blocks, compressed, survey), *tower_patterns(towers, compressed)]))


def _format_of_codes(layer: Layer) -> str:
    """The format that a sparse layer's codes are in once its zeros are put back."""
    if layer.format != SPARSE:
        return layer.format
    return "float-quantized" if layer.grid.is_float else "int-quantized"


def _config_group(targets: list[str], layer: Layer) -> ConfigGroup:
    activations = layer.scheme.activations
    return ConfigGroup(
        targets=targets,
        format=_format_of_codes(layer),
        weights=_arguments(layer.grid, dynamic=False),
        input_activations=_arguments(activations, dynamic=not layer.scheme.is_static) if activations else None,
    )


def _arguments(grid: Grid, dynamic: bool) -> QuantizationArgs:
    """Keys that only newer schemes need are left unset for the others, since older readers refuse them."""
    strategies: dict[Block, Any] = {TENSOR: "tensor", CHANNEL: "token" if dynamic else "channel"}
    arguments = QuantizationArgs(
        type="float" if grid.is_float else "int",
        num_bits=grid.bits,
        symmetric=not grid.zero_points,
        strategy=strategies.get(grid.block, "group"),
        group_size=grid.block.columns,
        dynamic=dynamic,
    )
    if grid.has_global_scale:
        arguments.strategy, arguments.dynamic = "tensor_group", "local" if dynamic else False
    if grid.fixed_group:
        arguments.scale_dtype = "torch.float8_e4m3fn" if grid.has_global_scale else "torch.uint8"
    if grid.block.rows and grid.block.rows > 1 and grid.block.columns:
        arguments.strategy, arguments.group_size = "block", None
        arguments.block_structure = grid.block.rows, grid.block.columns
    return arguments


def cache_scheme() -> dict[str, Any]:
    return _arguments(FP8Grid(8, TENSOR), dynamic=False).model_dump(exclude_unset=True)


EXPERTS = r"re:.*\.experts(\..*)?$"
_IN_BLOCK = re.compile(r"(?:.*?\.)??(?P<blocks>\w+)\.(?P<number>\d+)\.(?P<tail>.*)")
_DRAFT = re.compile(r"(?:^|\.)(mtp(?=\.layers)|mtp_\w+)\.")
_WRAPPERS = ("model", "thinker", "language_model")


def aliases(module: Module, survey: Survey) -> list[str]:
    """The names by which readers look a module up, without a wrapper's prefix."""
    if expert := EXPERT_NAME.match(module.name):  # servers ask for the first expert alone, and may respell it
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
    """A pattern for each tower's root. The names beneath it differ between releases of transformers."""
    taken = {part for module in compressed for name in module.names for part in name.split(".")} | {*_WRAPPERS}
    roots = (next((p for p in name.split(".") if p not in taken), None) for tower in towers for name in tower.names)
    return [rf"re:(.*\.)?{re.escape(root)}(\..*)?$" for root in dict.fromkeys(roots) if root and not root.isdigit()]


def draft_patterns(config: Mapping[str, Any], survey: Survey) -> list[str]:
    """Patterns that keep the draft (MTP) layers dense: one for each name that a server gives their root.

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
