"""Tensor maths. A method turns a matrix into `Weights`, and knows no file or format."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from lowbit.methods import pruning
from lowbit.methods.gptq import gptq
from lowbit.methods.rtn import round_to_nearest
from lowbit.methods.statistics import Statistics
from lowbit.methods.ternary import ternarize
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights

# A quantizer is given the matrix, the layer, its inputs if it needs them, the mask, and the recipe's `clip`.
QUANTIZERS: dict[str, Callable[[Tensor, Layer, Statistics | None, Tensor | None, bool], Weights]] = {
    "rtn": lambda matrix, layer, inputs, mask, clip: round_to_nearest(matrix, layer, clip),
    "gptq": gptq,
    "ternary": lambda matrix, layer, *_: ternarize(matrix, layer),
}
PRUNERS: dict[str, Callable[[Tensor, Statistics | None], tuple[Tensor, Tensor]]] = {
    "magnitude": pruning.magnitude,
    "wanda": pruning.wanda,
    "sparsegpt": pruning.sparsegpt,
}
NEED_INPUTS = {"wanda", "sparsegpt", "gptq"}
NEED_HESSIAN = {"sparsegpt", "gptq"}


@dataclass(frozen=True)
class Treatment:
    """The methods for one layer, in the order in which they run."""

    prune: str | None = None
    refine: int = 0  # epochs
    quantize: str | None = None
    clip: bool = False

    def prune_matrix(self, matrix: Tensor, inputs: Statistics | None = None) -> tuple[Tensor, Tensor | None]:
        return PRUNERS[self.prune](matrix, inputs) if self.prune else (matrix, None)

    def finish(self, matrix: Tensor, mask: Tensor | None, layer: Layer, inputs: Statistics | None = None) -> Weights:
        """Every grid has zero on it, so pruned weights stay exactly zero."""
        if self.quantize is None:
            return Weights(matrix.to(layer.dtype), mask=mask)
        return replace(QUANTIZERS[self.quantize](matrix, layer, inputs, mask, self.clip), mask=mask)
