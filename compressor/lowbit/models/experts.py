"""Experts that are stacked in 3-D tensors, seen as the separate layers that loaders take compressed."""

from collections.abc import Mapping
from typing import Any

from lowbit.checkpoint.header import Location
from lowbit.models.families import ExpertNames, family_of
from lowbit.models.matrix import Matrix

_GATE_UP, _DOWN = ".experts.gate_up_proj", ".experts.down_proj"


def unstack(config: Mapping[str, Any], tensors: dict[str, Location]) -> tuple[dict[str, Location], dict[str, Matrix]]:
    """The tensors without their stacks, and each expert's matrices by module name.

    Stacks are split only where transformers would stack the separate layers again.
    """
    parents = [name.removesuffix(_GATE_UP) for name in tensors if name.endswith(_GATE_UP)]
    if not parents or not all(_is_plain_stack(parent, tensors) for parent in parents):
        return tensors, {}
    names = _separate_names(parents[0], config)
    if names is None:
        return tensors, {}
    rest, matrices = dict(tensors), {}
    for parent in parents:
        gate_up, down = rest.pop(parent + _GATE_UP), rest.pop(parent + _DOWN)
        experts, _, inner = down.spec.shape
        for i in range(experts):
            prefix, both = f"{parent.replace('.mlp', f'.{names.parent}')}.experts.{i}", Matrix.of_expert(gate_up, i)
            matrices[f"{prefix}.{names.gate}"] = both.select(slice(inner))
            matrices[f"{prefix}.{names.up}"] = both.select(slice(inner, None))
            matrices[f"{prefix}.{names.down}"] = Matrix.of_expert(down, i)
    return {name.replace(".mlp.", f".{names.parent}."): location for name, location in rest.items()}, matrices


def _is_plain_stack(parent: str, tensors: Mapping[str, Location]) -> bool:
    down = tensors.get(parent + _DOWN)
    match tensors[parent + _GATE_UP].spec.shape, down and down.spec.shape:
        case (experts, twice, width), (_, _, inner) as shape:
            return bool(shape == (experts, width, inner) and twice == 2 * inner)
    return False


def _separate_names(parent: str, config: Mapping[str, Any]) -> ExpertNames | None:
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        return None
    stacked = skeleton.destination(parent + _GATE_UP)[0]
    for names in family_of(config).experts:
        separate = f"{parent.replace('.mlp', f'.{names.parent}')}.experts.0.{names.gate}.weight"
        if stacked and skeleton.destination(separate) == (stacked, True):
            return names
    return None
