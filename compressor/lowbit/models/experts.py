"""Experts, which transformers holds in 3-D stacks, seen as the separate layers that loaders take compressed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch

from lowbit.checkpoint.header import Location, Spec
from lowbit.models.families import ExpertNames, Family
from lowbit.models.matrix import Matrix, Stack

if TYPE_CHECKING:
    from lowbit.models.skeleton import Skeleton

SEPARATE = re.compile(r"(?P<prefix>.*\.experts)\.(?P<index>\d+)\.(?P<leaf>\w+)(\.weight)?$")
_STACKED = re.compile(r"(?P<parent>.*?)\.(experts\..*|(in|out)put_linear\.weight)$")
_SCALES = ("_scale_inv", "_scale")


@dataclass(frozen=True)
class ExpertLayout:
    """How a module of transformers holds its experts."""

    count: int
    width: int
    inner: int
    gated: bool
    transposed: bool
    interleaved: bool

    @classmethod
    def of(cls, module: Any) -> Self | None:
        """None unless the module is a stack of experts whose arithmetic is known."""
        if not (hasattr(module, "is_transposed") or takes_equal_batches(module)):
            return None
        if getattr(getattr(module, "down_proj", None), "ndim", 0) != 3:
            return None
        transposed = getattr(module, "is_transposed", True)
        count, width, inner = (module.down_proj.mT if transposed else module.down_proj).shape
        interleaved = not getattr(module, "is_concatenated", True)
        return cls(count, width, inner, hasattr(module, "gate_up_proj"), transposed, interleaved)

    def leaves(self, names: ExpertNames) -> dict[str, tuple[str, ...]]:
        """Each stacked parameter, and the separate layers that it holds."""
        first = (
            {"gate_up_proj": tuple(dict.fromkeys((names.gate, names.up)))} if self.gated else {"up_proj": (names.up,)}
        )
        return first | {"down_proj": (names.down,)}

    def stack(self, parameter: str, prefix: str, names: ExpertNames, spec: Spec, transposed: bool) -> Stack:
        leaves = self.leaves(names)[parameter]
        experts = tuple(tuple(f"{prefix}.{i}.{leaf}" for leaf in leaves) for i in range(self.count))
        return Stack(spec, experts, transposed, self.interleaved)


def takes_equal_batches(module: Any) -> bool:
    """Llama 4's experts are given no routing: each gets an equal share of the input's rows."""
    return type(module).__name__ == "Llama4TextExperts"


def spelling_of(leaf: str, family: Family) -> ExpertNames | None:
    return next((names for names in family.expert_names if leaf in (names.gate, names.up, names.down)), None)


@dataclass(frozen=True)
class Unstacked:
    rest: dict[str, Location]
    matrices: dict[str, Matrix]  # each expert's, by module name
    stacks: dict[str, Stack]  # those that transformers would not build again from separate layers
    scaled: list[tuple[Stack, Location]] = field(default_factory=list)  # each stack in FP8, with its scales


def unstack(config: Mapping[str, Any], tensors: dict[str, Location]) -> Unstacked:
    """Take the stacks of experts out of a checkpoint's tensors. One that transformers cannot place stays whole."""
    stacked = (name for name, tensor in tensors.items() if len(tensor.spec.shape) == 3 and not name.endswith(_SCALES))
    found = {name: match for name in stacked if (match := _STACKED.match(name))}
    untouched = Unstacked(tensors, {}, {})
    if not found:
        return untouched
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        return untouched
    rest, stacks, scaled, parent = dict(tensors), {}, [], "mlp"
    matrices: dict[str, Matrix] = {}
    for name, match in found.items():
        if name.startswith("mtp."):  # a draft layer, which transformers does not build and servers take stacked
            continue
        if (placed := skeleton.stack_of(name, tensors[name].spec.shape)) is None:
            return untouched
        path, parameter, transposed = placed
        prefix = f"{match['parent']}.experts"
        merged = _merged_spelling(skeleton, prefix, path)
        names = merged or skeleton.family.expert_names[0]
        parent = names.parent or parent
        stack = skeleton.experts[path].stack(parameter, _under(parent, prefix), names, tensors[name].spec, transposed)
        matrices |= stack.split(rest.pop(name))
        if stack.spec.dtype == torch.float8_e4m3fn:
            beside = [rest.pop(name + suffix, None) for suffix in (*_SCALES, "_activation_scale")]
            if (scales := beside[0] or beside[1]) is None:
                return untouched
            scaled.append((stack, scales))
        if merged is None:
            stacks[name] = stack
    return Unstacked({_under(parent, name): location for name, location in rest.items()}, matrices, stacks, scaled)


def _merged_spelling(skeleton: "Skeleton", prefix: str, path: str) -> ExpertNames | None:
    """The spelling under which transformers stacks separate experts as it loads, if there is one."""
    for names in skeleton.family.expert_names:
        separate = f"{_under(names.parent or 'mlp', prefix)}.0.{names.down}.weight"
        if skeleton.destination(separate) == (f"{path}.down_proj", True):
            return names
    return None


def _under(parent: str, name: str) -> str:
    return name.replace(".mlp.", f".{parent}.")
