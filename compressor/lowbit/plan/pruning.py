"""What pruning adds to a plan."""

from dataclasses import replace

from lowbit.checkpoint.data import CPU
from lowbit.formats.stored import StoredModel
from lowbit.plan.selection import Selection
from lowbit.quant.scheme import Layer
from lowbit.quant.sparsity import is_two_of_four
from lowbit.reporting.wording import condensed, count, some

DROPPED_FORMAT = (
    "Current vLLM and current transformers both refuse sparse-24-bitmask. It loads in transformers up to 5.9 with "
    "compressed-tensors 0.14, and in vLLM up to 0.18. For anything else use 'format: dense', or 'lowbit decompress'."
)


def settle(selection: Selection, source: StoredModel) -> None:
    """Refuse widths that cannot be pruned, and spare the layers that are 2:4 already."""
    pruned = [layer for name, layer in selection.layers.items() if selection.treatments[name].prune]
    if misfits := [layer for layer in pruned if layer.columns % 4]:
        selection.problems.append(
            f"2:4 pruning needs a width that is a multiple of 4, and {some(condensed(x.name for x in misfits), 2)} "
            f"has {misfits[0].columns}. Add those layers to 'ignore'."
        )
    if selection.problems:
        return
    spared = [layer.name for layer in pruned if _is_pruned(layer, source)]
    for name in spared:
        selection.treatments[name] = replace(selection.treatments[name], prune="magnitude", refine=0)
    selection.removes_weights = len(spared) < len(pruned)
    if spared:
        selection.warnings.append(f"Already 2:4, and so not pruned further: {count(len(spared), 'layer')}.")
    if any(layer.format == "sparse-24-bitmask" for layer in pruned):
        selection.warnings.append(DROPPED_FORMAT)


def _is_pruned(layer: Layer, source: StoredModel) -> bool:
    if layer.name in source.layers:
        return source.layers[layer.name].scheme.sparse
    return is_two_of_four(source.first_rows(layer.name, 4)) and is_two_of_four(source.matrix(layer.name, CPU))
