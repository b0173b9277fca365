"""Experts that are stored stacked in 3-D tensors, seen as the separate layers that loaders take compressed."""

from dataclasses import replace

from lowbit.checkpoint.header import Location, Spec
from lowbit.formats.dialects.base import Declared

_GATE_UP, _DOWN = ".experts.gate_up_proj", ".experts.down_proj"
# The parent module and the projections, as families name them on disk.
_SPELLINGS = ((".mlp", "gate_proj", "up_proj", "down_proj"), (".block_sparse_moe", "w1", "w3", "w2"))


def unstack(model: Declared) -> Declared:
    """Only where transformers itself would stack such layers again. Any other model is returned as it is."""
    parents = [name.removesuffix(_GATE_UP) for name in model.tensors if name.endswith(_GATE_UP)]
    if not parents or not all(_is_plain_stack(parent, model) for parent in parents):
        return model
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(model.config)
    except UnknownModel:
        return model
    stacked = skeleton.destination(parents[0] + _GATE_UP)[0]
    for module, *leaves in _SPELLINGS:
        separate = f"{parents[0].replace('.mlp', module)}.experts.0.{leaves[0]}.weight"
        if stacked and skeleton.destination(separate) == (stacked, True):
            tensors = dict(model.tensors)
            for parent in parents:
                tensors |= _split(parent, tensors.pop(parent + _GATE_UP), tensors.pop(parent + _DOWN), leaves)
            return replace(model, tensors={name.replace(".mlp.", f"{module}."): t for name, t in tensors.items()})
    return model


def _is_plain_stack(parent: str, model: Declared) -> bool:
    down = model.tensors.get(parent + _DOWN)
    match model.tensors[parent + _GATE_UP].spec.shape, down and down.spec.shape:
        case (experts, twice, width), (_, _, inner) as shape:
            return bool(shape == (experts, width, inner) and twice == 2 * inner)
    return False


def _split(parent: str, gate_up: Location, down: Location, leaves: list[str]) -> dict[str, Location]:
    experts, width, inner = down.spec.shape
    wide, tall = Spec(gate_up.spec.dtype, (inner, width)), Spec(down.spec.dtype, (width, inner))
    return {
        f"{parent}.experts.{i}.{leaf}.weight": whole.part(spec, index * spec.nbytes)
        for i in range(experts)
        for leaf, (whole, spec, index) in zip(
            leaves, ((gate_up, wide, 2 * i), (gate_up, wide, 2 * i + 1), (down, tall, i)), strict=True
        )
    }
