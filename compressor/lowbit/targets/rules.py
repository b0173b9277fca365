"""What formats and servers demand of a checkpoint's layers, whatever its container."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from lowbit.formats import FORMATS
from lowbit.models.roles import Role, Survey
from lowbit.quant.scheme import Layer
from lowbit.reporting.wording import condensed, some
from lowbit.targets.base import Target


def broken_rules(target: Target, layers: Mapping[str, Layer], survey: Survey) -> list[str]:
    listed = list(layers.values())
    problems = [*_fit_target(target, listed, survey), *_shapes_fit_formats(listed), *_groups_divide(listed)]
    if target.joins_layers:
        problems += [*_fused_layers_agree(layers, survey), *_experts_agree(layers, survey)]
    return problems


def unloadable(layers: Sequence[Layer], survey: Survey) -> dict[str, str]:
    """Layers that stay dense because their family or their shape rules out their format: name -> why."""
    family = survey.family
    found: dict[str, str] = {}
    quantized = [layer for layer in layers if layer.format != "dense"]
    for pattern, reason in family.dense.items():
        found |= {layer.name: reason for layer in quantized if re.search(pattern, layer.name)}
    joined = {name for names in fused_sets(survey, with_experts=True) for name in names}
    for layer in quantized:
        if (grid := layer.scheme.weights) and (grid.fixed_group or grid.block.is_tile):
            # A block may hang over a matrix's last rows, but not into the matrix that is joined below it.
            rows = grid.block.rows if layer.name in joined else 1
            if layer.columns % (grid.block.columns or 1) or layer.rows % (rows or 1):
                found[layer.name] = f"its shape is no multiple of the {grid.block}"
    return found


def with_fused(reasons: Mapping[str, str], survey: Survey) -> dict[str, str]:
    """Layers that stay dense, with those that must share their scheme."""
    found = dict(reasons)
    for names in (*fused_sets(survey), survey.names(Role.EXPERT)):
        if reason := next((reasons[name] for name in names if name in reasons), None):
            found |= {name: reasons.get(name, reason) for name in names}
    return found


def fused_sets(survey: Survey, with_experts: bool = False) -> list[list[str]]:
    """The linear layers that servers join into one matrix."""
    whole = {leaf: name for name, leaves in survey.family.fused.items() for leaf in leaves}
    roles = (Role.LINEAR, Role.EXPERT) if with_experts else (Role.LINEAR,)
    sets: dict[tuple[str, str], list[str]] = {}
    for module in survey.modules.values():
        parent, _, leaf = module.name.rpartition(".")
        if leaf in whole and (module.role in roles or module.section == "towers"):
            sets.setdefault((parent, whole[leaf]), []).append(module.name)
    return list(sets.values())


def _fit_target(target: Target, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
    own, used = [format.name for format in target.formats], {layer.format for layer in layers}
    if foreign := sorted(used.difference(own)):
        mixed = some(sorted(used) if used.intersection(own) else [own[0], *foreign])
        yield f"One checkpoint cannot mix {mixed}. Use format: pack-quantized, or one method."
    else:
        yield from target.problems(layers, survey)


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
    mixed: dict[str, list[str]] = {}
    for names in fused_sets(survey):
        schemes = {name.rpartition(".")[2]: _scheme_of(name, layers) for name in names}
        if len(set(schemes.values())) > 1:
            text = "; ".join(f"{leaf}: {scheme}" for leaf, scheme in schemes.items())
            mixed.setdefault(text, []).append(names[0].rpartition(".")[0])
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
