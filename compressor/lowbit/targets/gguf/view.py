"""The part of a source that a GGUF holds: the language model, under its family's usual names.

Rows can be moved after rounding, so the layout moves them. Blocks run along a row, so a matrix whose columns move is
changed here, before any rounding, and transformers' model is built to take it so.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lowbit.checkpoint.header import read_header
from lowbit.checkpoint.names import DRAFT_FILES
from lowbit.checkpoint.rewrite import Swap
from lowbit.errors import InputError
from lowbit.models.families import EXPERT_SPELLINGS, REORIENTED
from lowbit.models.language_model import language_model, renamed, transposed, with_config, with_reoriented
from lowbit.models.matrix import Matrix, Merged, Stack
from lowbit.models.roles import Role, Survey, role_of_linear
from lowbit.models.stored import StoredModel
from lowbit.reporting.wording import condensed, some
from lowbit.targets.gguf.architectures import architecture_of
from lowbit.targets.gguf.hyperparameters import from_config
from lowbit.targets.gguf.settings import BLOCKS, DRAFTS, Keys
from lowbit.targets.gguf.tensors import Naming, TensorMap
from lowbit.targets.whole import TABLE, survey_whole

_OWN_PREFIX = re.compile(r"^(model|transformer|backbone|bert)\.")
_OLD_LEAVES = {".gamma": ".weight", ".beta": ".bias"}  # of the first BERTs' norms
_DRAFT_STACK = re.compile(r"(mtp\..*\.experts)\.(gate_up|down)_proj")


def convertible(source: StoredModel) -> tuple[StoredModel, list[str]]:
    """The view, and warnings. Raises InputError if llama.cpp would not compute the same."""
    model, left_out = _view(source)
    architecture = architecture_of(model.config)
    names = TensorMap(architecture.naming, from_config(model.config))
    if unplaced := [name for name in model.specs() if not names.place(name)]:
        raise InputError(
            f"llama.cpp's '{architecture.name}' has no place for {some(condensed(unplaced))}. Use another format."
        )
    if architecture.needs_head and "lm_head.weight" not in model.specs():
        raise InputError(
            f"llama.cpp's '{architecture.name}' needs a head, and this model has none. Use another format."
        )
    warnings = [f"Left out, since llama.cpp has no place for them: {some(condensed(left_out))}."] if left_out else []
    if "auto_map" in source.config:
        warnings.append("llama.cpp computes this family as transformers does, whatever the checkpoint's own code says.")
    return model, warnings


def part_of(source: StoredModel) -> StoredModel:
    return _view(source)[0]


def _view(source: StoredModel) -> tuple[StoredModel, list[str]]:
    """The view, and the names of the tensors that it leaves out: draft blocks and pretraining heads."""
    from lowbit.models.skeleton import checked_parse, class_name

    model = language_model(_with_draft_file(source))
    architecture, config = architecture_of(model.config), dict(model.config)
    naming, blocks = architecture.naming, checked_parse(config).num_hidden_layers
    model = _with_separate_experts(renamed(model, partial(_usual_name, naming)))
    drafts = 0
    if draft := naming.draft:  # a fine-tune often keeps the field and drops the block
        first = f"{next(iter(draft.parts)).format(blocks=blocks)}.weight"
        config[draft.count_field] = drafts = int(first in model.specs())
    if architecture.is_encoder:
        config["architectures"] = [class_name(config["model_type"], with_head=False)]
    names = TensorMap(naming, Keys(architecture.name, {BLOCKS: blocks + drafts, DRAFTS: drafts}))

    def is_left_out(name: str) -> bool:
        return (_is_draft(name, blocks) or name.startswith("cls.")) and not names.place(name)

    left_out = [name for name in model.specs() if is_left_out(name)]
    model = with_config(renamed(model, lambda name: None if is_left_out(name) else name), config)
    if "lm_head" in model.matrices and not any(map(TABLE.fullmatch, [*model.matrices, *model.layers])):
        table = naming.prefix + next(iter(naming.outside))  # a tied table may be stored under either name
        model = renamed(model, lambda name: name.replace("lm_head", table))
    return reoriented(model.untied() if architecture.needs_head else model, for_gguf=True), left_out


def _with_draft_file(model: StoredModel) -> StoredModel:
    """Some checkpoints have their draft block in a file that the index does not list."""
    checkpoint = model.checkpoint
    files = [name for name in DRAFT_FILES if name in checkpoint.files and name not in checkpoint.shards]
    tensors = {name: location for file in files for name, location in read_header(checkpoint.files[file]).items()}
    matrices = {name.removesuffix(".weight"): Matrix(x) for name, x in tensors.items() if len(x.spec.shape) == 2}
    return replace(
        model,
        checkpoint=replace(checkpoint, shards=[*checkpoint.shards, *files]),
        plain=tensors | model.plain,
        matrices={**matrices, **model.matrices},
    )


def _usual_name(naming: Naming, name: str) -> str | None:
    """A headless checkpoint has no prefix, and some families have had two."""
    if naming.unused and re.search(naming.unused, name):
        return None
    inner = re.sub(r"\.(gamma|beta)$", lambda leaf: _OLD_LEAVES[leaf[0]], _OWN_PREFIX.sub("", name))
    is_in_body = inner.startswith((f"{naming.blocks}.", *naming.outside))
    return naming.prefix + inner if is_in_body else inner


def _is_draft(name: str, blocks: int) -> bool:
    index = re.match(r"\w+\.layers\.(\d+)\.", name)
    return name.startswith("mtp.") or bool(index and int(index[1]) >= blocks)


def _with_separate_experts(model: StoredModel) -> StoredModel:
    """A draft block's stacks are still whole, since transformers builds no such block."""
    plain, matrices, leaves = dict(model.plain), dict(model.matrices), EXPERT_SPELLINGS[0]
    for name, location in model.plain.items():
        if (found := _DRAFT_STACK.fullmatch(name)) and len(location.spec.shape) == 3:
            held = (leaves.down,) if found[2] == "down" else (leaves.gate, leaves.up)
            experts = tuple(tuple(f"{found[1]}.{i}.{leaf}" for leaf in held) for i in range(location.spec.shape[0]))
            matrices |= Stack(location.spec, experts).split(plain.pop(name))
    return replace(model, plain=plain, matrices=matrices)


def reoriented(model: StoredModel, for_gguf: bool) -> StoredModel:
    """GPT-2's matrices are transposed, and the columns of Qwen3.5's `out_proj` follow its value heads."""
    from lowbit.models.skeleton import checked_parse

    pattern = architecture_of(model.config).naming.reoriented
    if not pattern or bool(model.config.get(REORIENTED)) == for_gguf:
        return model
    specs = {name.removesuffix(".weight"): spec for name, spec in model.specs().items() if re.fullmatch(pattern, name)}
    config = checked_parse(model.config)
    if heads := getattr(config, "linear_num_key_heads", None):
        swap = Swap((1, heads, config.linear_num_value_heads // heads, -1))
        moved = partial(_with_moved_columns, swap.apply if for_gguf else swap.undo, model)
        changed = {module: Merged(partial(moved, module), spec) for module, spec in specs.items()}
    else:
        changed = {module: transposed(model, module, spec) for module, spec in specs.items()}
    return with_reoriented(model, changed, for_gguf)


def _with_moved_columns(
    move: Callable[[Tensor], Tensor], model: StoredModel, module: str, device: torch.device
) -> Tensor:
    return move(model.matrix(module, device).t()).t()


def survey_of(model: StoredModel) -> Survey:
    """A draft block's matrices are compressed like the others, although transformers does not know them."""
    survey = survey_whole(model)
    if not (draft := architecture_of(model.config).naming.draft) or not model.config[draft.count_field]:
        return survey
    modules = dict(survey.modules)
    for tensor, module in modules.items():
        if module.role == Role.UNKNOWN:
            role = role_of_linear(module.name)
            modules[tensor] = replace(module, role=Role.LINEAR if role == Role.HEAD else role)
    return replace(survey, modules=modules)
