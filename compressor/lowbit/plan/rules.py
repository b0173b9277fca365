"""What loaders demand of the layers in one checkpoint."""

import math
from collections.abc import Iterator

from lowbit.formats import FORMATS
from lowbit.formats.dialects import DIALECTS
from lowbit.models import Role, Survey
from lowbit.plan.selection import Selection
from lowbit.reporting.wording import condensed, some

# Servers join each of these sets into one matrix.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FUSED_SET = {leaf: leaves for leaves in FUSED for leaf in leaves}


def broken_rules(selection: Selection, survey: Survey) -> list[str]:
    return [
        *_formats_fit(selection, survey),
        *_groups_divide(selection),
        *_fused_layers_agree(selection, survey),
        *_experts_load(selection, survey),
    ]


def _formats_fit(selection: Selection, survey: Survey) -> Iterator[str]:
    layers = list(selection.layers.values())
    formats = [FORMATS[name] for name in sorted({layer.format for layer in layers})]
    if len({format.dialect for format in formats}) > 1:
        yield f"One checkpoint cannot mix {some(f.name for f in formats)}. Use format: pack-quantized, or one method."
    elif formats:
        yield from DIALECTS[formats[0].dialect].objections(layers, survey)
    for format in formats:
        for side, multiple in zip(("rows", "columns"), format.multiples, strict=True):
            if misfits := [x for x in layers if x.format == format.name and getattr(x, side) % multiple]:
                yield (
                    f"The format {format.name} needs a multiple of {multiple} {side}, and "
                    f"{some(condensed(x.name for x in misfits), 2)} has {getattr(misfits[0], side)}. "
                    "Ignore those layers, or use another format."
                )


def _groups_divide(selection: Selection) -> Iterator[str]:
    layers = selection.layers.values()
    for group in sorted({x.scheme.group for x in layers if isinstance(x.scheme.group, int)}):
        users = [layer for layer in layers if layer.scheme.group == group]
        common = math.gcd(*(layer.columns for layer in users))
        fitting = [str(size) for size in (256, 128, 64, 32, 16) if common % size == 0]
        remedy = f"Use group_size: {', '.join([*fitting, 'channel'])} or auto."
        if misfits := [layer for layer in users if layer.columns % group]:
            widths = some(map(str, sorted({layer.columns for layer in misfits})))
            names = some(condensed(layer.name for layer in misfits), 2)
            yield f"The group size {group} does not divide the {widths} inputs of {names}. {remedy}"
        elif group % 8:
            yield f"No kernel runs the group size {group}, which is no multiple of 8. {remedy}"


def _scheme_of(name: str, selection: Selection) -> str:
    return str(selection.layers[name].scheme) if name in selection.layers else "dense"


def _fused_layers_agree(selection: Selection, survey: Survey) -> Iterator[str]:
    sets: dict[tuple[str, tuple[str, ...]], dict[str, str]] = {}
    for module in survey.modules.values():
        parent, _, leaf = module.name.rpartition(".")
        if leaf in _FUSED_SET and module.role == Role.LINEAR:
            sets.setdefault((parent, _FUSED_SET[leaf]), {})[leaf] = _scheme_of(module.name, selection)
    mixed: dict[str, list[str]] = {}
    for (parent, _), schemes in sets.items():
        if len(set(schemes.values())) > 1:
            mixed.setdefault("; ".join(f"{leaf}: {s}" for leaf, s in schemes.items()), []).append(parent)
    for schemes_text, parents in mixed.items():
        yield (
            f"In {some(condensed(parents))}, layers that servers fuse into one matrix have different schemes "
            f"({schemes_text}). Override or ignore them together."
        )


def _experts_load(selection: Selection, survey: Survey) -> Iterator[str]:
    experts = [module.name for module in survey.modules.values() if module.role == Role.EXPERT]
    examples = {_scheme_of(name, selection): name for name in reversed(experts)}
    if len(examples) > 1:
        listed = "; ".join(f"{name}: {scheme}" for scheme, name in examples.items())
        yield f"transformers applies one scheme to all experts, and these differ ({listed}). Treat them alike."
    layer = selection.layers.get(experts[0]) if len(examples) == 1 else None
    if layer and (not layer.scheme.symmetric or layer.format == "int-quantized"):
        yield (
            f"transformers cannot load experts in {layer.scheme}. Override '*.experts.*' with symmetric "
            "weights and no activations, or with FP8, or ignore them."
        )
