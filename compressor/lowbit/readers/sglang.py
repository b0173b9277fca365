"""What SGLang 1.0 does with a checkpoint on an NVIDIA GPU. This is read from its source, and has not been run."""

import math
from collections import Counter
from collections.abc import Iterator

from lowbit.formats.sparse24 import Sparse24
from lowbit.quant.grid import TENSOR, FP8Grid, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, registry
from lowbit.reporting.reports import Reader

NAME = "SGLang"
COMMAND = "sglang serve --model-path MODEL"
WIDTHS = (4, 8)
_GROUPS = (None, 32, 64, 128)
_TILE = 64  # Marlin, its kernel for integer weights, needs an even number of these along one side


def verdict(contents: Contents) -> Reader:
    if refusal := next(_refusals(contents), None):
        return Reader(name=NAME, loads=False, note=refusal)
    return Reader(name=NAME, loads=True, note="NVIDIA, from Ampere on", command=COMMAND)


def _refusals(contents: Contents) -> Iterator[str]:
    if not any(str(name) in registry("sglang") for name in contents.config.get("architectures") or ()):
        yield "its registry lacks this architecture, though its transformers backend may take it"
    experts, rows = {layer.name for layer in contents.experts}, _merged_rows(contents)
    for layer in (layer for layer in contents.layers if layer.format != "dense"):
        scheme, section = layer.scheme, contents.survey.module(layer.name).section
        grid = scheme.weights
        if grid is None or scheme.is_ternary or layer.format == Sparse24.name:
            yield "it has no kernel for 2:4 or ternary weights"
        elif section == "embeddings" or (section == "head" and grid.block.is_tile):
            yield "it takes no packed embedding, and no head in blocks"
        elif layer.name in experts and not _takes_experts(scheme):
            yield f"it refuses experts in {scheme}"
        elif isinstance(grid, IntGrid):
            yield from _integer_refusals(layer, rows[layer.name])
        elif isinstance(grid, FP8Grid) and scheme.is_weight_only and grid.block.columns:
            yield "it takes FP8 weights in groups or blocks only with FP8 activations"


def _integer_refusals(layer: Layer, rows: int) -> Iterator[str]:
    scheme, grid = layer.scheme, layer.grid
    if not scheme.is_weight_only:
        if grid.bits != 8 or scheme.group_size or scheme.has_zero_points:
            yield "with 8-bit activations it takes only 8-bit weights, with no groups and no zero points"
    elif grid.bits not in WIDTHS or scheme.group_size not in _GROUPS or grid.block == TENSOR:
        yield "it takes integers of 4 or 8 bits, by channel or in groups of 32, 64 or 128"
    elif layer.columns % _TILE or (layer.columns // _TILE % 2 and math.ceil(rows / _TILE) % 2):
        leaf = layer.name.rpartition(".")[2]
        yield f"its integer kernel has no tiles for {leaf}, which it runs as {rows} x {layer.columns}"


def _merged_rows(contents: Contents) -> dict[str, int]:
    """For each layer, the outputs of the one that SGLang merges it into."""
    merged = {leaf: name for name, leaves in contents.survey.family.fused.items() for leaf in leaves}
    keys, rows = {}, Counter[tuple[str, str]]()
    for layer in contents.layers:
        parent, _, leaf = layer.name.rpartition(".")
        keys[layer.name] = key = parent, merged.get(leaf, leaf)
        rows[key] += layer.rows
    return {name: rows[key] for name, key in keys.items()}


def _takes_experts(scheme: Scheme) -> bool:
    assert scheme.weights is not None
    if isinstance(scheme.weights, IntGrid):
        return scheme.is_weight_only
    if isinstance(scheme.weights, FP8Grid):
        is_mixed = scheme.is_static and scheme.weights.block != TENSOR
        return not (scheme.is_weight_only or scheme.weights.fixed_group or is_mixed)
    return True
