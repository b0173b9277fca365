"""Facts that only the weights, or a run of the model's code, can give. They are taken before the plan is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lowbit.checkpoint.data import same_bytes
from lowbit.checkpoint.header import FLOATS
from lowbit.equalize.folds import FoundFolds, find_folds
from lowbit.methods.ternary import exact_scales
from lowbit.models.roles import Survey
from lowbit.models.stored import StoredModel
from lowbit.plan.repacking import global_scales
from lowbit.quant.grid import CHANNEL
from lowbit.quant.weights import is_two_of_four
from lowbit.recipe.schema import Recipe
from lowbit.targets.base import Target

_TERNARY_SAMPLE = 1 << 16  # weights of each layer
_SPARSE_SAMPLE = 4  # rows, which rule out nearly every dense matrix before the rest is read


@dataclass(frozen=True)
class Measurements:
    sparse: frozenset[str] = frozenset()  # modules that are 2:4 already
    ternary: frozenset[str] = frozenset()  # modules that are ternary already
    untied: tuple[str, ...] = ()  # tensors that differ from the one that the config ties them to
    found: FoundFolds = field(default_factory=FoundFolds)  # for `equalize`
    global_scales: Mapping[str, float] = field(default_factory=dict)  # of the source's layers that have one


def needs_weights(recipe: Recipe) -> bool:
    """Whether the plan depends on more than the headers, ties aside."""
    return bool(recipe.prune) or recipe.is_ternary


def measure(target: Target, source: StoredModel, survey: Survey, recipe: Recipe) -> Measurements:
    sparse = {name for name, layer in source.layers.items() if layer.scheme.sparse}
    ternary = {name for name, layer in source.layers.items() if layer.scheme.is_ternary}
    names = [name for name in survey.compressible if name in source.matrices] if needs_weights(recipe) else []
    for name in names:
        matrix = source.matrices[name]
        columns = matrix.spec.shape[1]
        if matrix.spec.dtype not in FLOATS or matrix.spec.size == 0:
            continue
        if recipe.is_ternary:
            sample = matrix.select(slice(_TERNARY_SAMPLE // columns + 1)).read()
            if exact_scales(sample, by_row=target.ternary_block == CHANNEL) is not None:
                ternary.add(name)
        elif columns % 4 == 0 and all(is_two_of_four(m.read()) for m in (matrix.select(slice(_SPARSE_SAMPLE)), matrix)):
            sparse.add(name)
    ties = source.stored_ties(survey).items()
    untied = tuple(copy for copy, original in ties if not same_bytes(source.plain[copy], source.plain[original]))
    found = find_folds(source.config, survey, source.specs()) if recipe.equalize else FoundFolds()
    return Measurements(frozenset(sparse), frozenset(ternary), untied, found, global_scales(source))
