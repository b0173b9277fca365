"""What formats and servers demand of a checkpoint's layers, whatever its container."""

import math
from collections.abc import Iterator, Mapping, Sequence

from lowbit.formats import FORMATS
from lowbit.models.families import Family
from lowbit.models.roles import Role, Survey
from lowbit.quant.scheme import Layer
from lowbit.reporting.wording import condensed, some
from lowbit.targets import target_of


def broken_rules(layers: Mapping[str, Layer], survey: Survey) -> list[str]:
    listed = list(layers.values())
    return [
        *_one_container(listed, survey),
        *_shapes_fit_formats(listed),
        *_groups_divide(listed),
        *_fused_layers_agree(layers, survey),
        *_experts_agree(layers, survey),
    ]


def tensor_parallel_sizes(layers: Sequence[Layer], family: Family) -> list[int]:
    """The GPU counts, up to 8, across which every layer splits without cutting a group."""

    def splits(layer: Layer, gpus: int) -> bool:
        if layer.name.rpartition(".")[2] in family.row_parallel:
            return layer.columns % (gpus * (layer.scheme.group_size or 1)) == 0
        return layer.rows % gpus == 0

    return [gpus for gpus in (1, 2, 4, 8) if all(splits(layer, gpus) for layer in layers)]


def _one_container(layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
    formats = sorted({layer.format for layer in layers})
    if len({FORMATS[name].target for name in formats}) > 1:
        yield f"One checkpoint cannot mix {some(formats)}. Use format: pack-quantized, or one method."
    else:
        yield from target_of(layers).problems(layers, survey)


def _shapes_fit_formats(layers: Sequence[Layer]) -> Iterator[str]:
    for format in sorted({layer.format for layer in layers}):
        for side, multiple in zip(("rows", "columns"), FORMATS[format].multiples, strict=True):
            if misfits := [x for x in layers if x.format == format and getattr(x, side) % multiple]:
                yield (
                    f"The format {format} needs a multiple of {multiple} {side}, and "
                    f"{some(condensed(x.name for x in misfits), 2)} has {getattr(misfits[0], side)}. "
                    "Ignore those layers, or use another format."
                )


def _groups_divide(layers: Sequence[Layer]) -> Iterator[str]:
    for group in sorted({layer.scheme.group_size for layer in layers if layer.scheme.group_size}):
        users = [layer for layer in layers if layer.scheme.group_size == group]
        common = math.gcd(*(layer.columns for layer in users))
        fitting = [str(size) for size in (256, 128, 64, 32, 16) if common % size == 0]
        remedy = f"Use group_size: {', '.join([*fitting, 'channel'])} or auto."
        if misfits := [layer for layer in users if layer.columns % group]:
            widths = some(map(str, sorted({layer.columns for layer in misfits})))
            names = some(condensed(layer.name for layer in misfits), 2)
            yield f"The group size {group} does not divide the {widths} inputs of {names}. {remedy}"
        elif group % 8:
            yield f"No kernel runs the group size {group}, which is no multiple of 8. {remedy}"


def _scheme_of(name: str, layers: Mapping[str, Layer]) -> str:
    return str(layers[name].scheme) if name in layers else "dense"


def _fused_layers_agree(layers: Mapping[str, Layer], survey: Survey) -> Iterator[str]:
    fused_with = {leaf: leaves for leaves in survey.family.fused for leaf in leaves}
    sets: dict[tuple[str, tuple[str, ...]], dict[str, str]] = {}
    for name in survey.names(Role.LINEAR):
        parent, _, leaf = name.rpartition(".")
        if leaf in fused_with:
            sets.setdefault((parent, fused_with[leaf]), {})[leaf] = _scheme_of(name, layers)
    mixed: dict[str, list[str]] = {}
    for (parent, _), schemes in sets.items():
        if len(set(schemes.values())) > 1:
            mixed.setdefault("; ".join(f"{leaf}: {s}" for leaf, s in schemes.items()), []).append(parent)
    for schemes_text, parents in mixed.items():
        yield (
            f"In {some(condensed(parents))}, layers that servers fuse into one matrix have different schemes "
            f"({schemes_text}). Override or ignore them together."
        )


def _experts_agree(layers: Mapping[str, Layer], survey: Survey) -> Iterator[str]:
    examples = {_scheme_of(name, layers): name for name in reversed(survey.names(Role.EXPERT))}
    if len(examples) > 1:
        listed = "; ".join(f"{name}: {scheme}" for scheme, name in examples.items())
        yield f"transformers applies one scheme to all experts, and these differ ({listed}). Treat them alike."
