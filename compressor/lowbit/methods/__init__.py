"""Tensor maths. A method turns a matrix into `Weights`, and knows no file or format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from lowbit.methods import pruning
from lowbit.methods.gptq import gptq
from lowbit.methods.rtn import round_to_nearest
from lowbit.methods.statistics import Statistics
from lowbit.methods.ternary import ternarize
from lowbit.quant.grid import Grid, NVFP4Grid
from lowbit.quant.pieces import empty
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights


class Needs(IntEnum):
    """What calibration must gather for a method. Each level includes those below it."""

    NOTHING = 0
    INPUT_NORMS = 1
    HESSIAN = 2


@dataclass(frozen=True)
class Quantizer:
    run: Callable[[Tensor, Grid, Statistics | None, Tensor | None, bool], Weights]  # matrix, grid, inputs, mask, clip
    needs: Needs = Needs.NOTHING


@dataclass(frozen=True)
class Pruner:
    run: Callable[[Tensor, Statistics | None], tuple[Tensor, Tensor]]  # returns the pruned matrix and its mask
    needs: Needs = Needs.NOTHING


def _nearest(matrix: Tensor, grid: Grid, inputs: Statistics | None, mask: Tensor | None, clip: bool) -> Weights:
    return round_to_nearest(matrix, grid, clip, inputs.squares if inputs else None)


# By the name that a recipe's `method` gives.
QUANTIZERS = {
    "rtn": Quantizer(_nearest),
    "imatrix": Quantizer(_nearest, Needs.INPUT_NORMS),
    "gptq": Quantizer(gptq, Needs.HESSIAN),
    "ternary": Quantizer(lambda matrix, grid, *_: ternarize(matrix, grid)),
}
PRUNERS = {
    "magnitude": Pruner(pruning.magnitude),
    "wanda": Pruner(pruning.wanda, Needs.INPUT_NORMS),
    "sparsegpt": Pruner(pruning.sparsegpt, Needs.HESSIAN),
}


@dataclass(frozen=True)
class Treatment:
    """The methods for one layer, in the order in which they run."""

    prune: str | None = None
    refine: int = 0  # epochs
    quantize: str | None = None
    clip: bool = False
    fused: tuple[str, ...] = ()  # the layers that share its global scale, itself among them
    weighted: bool = False  # `clip` weighs each column by its inputs, even if the quantizer needs none
    repack: bool = False  # no method runs, since the layer's grid holds the source's own codes

    @property
    def pruner_needs(self) -> Needs:
        return PRUNERS[self.prune].needs if self.prune else Needs.NOTHING

    @property
    def quantizer_needs(self) -> Needs:
        least = Needs.INPUT_NORMS if self.weighted else Needs.NOTHING
        return max(QUANTIZERS[self.quantize].needs, least) if self.quantize else Needs.NOTHING

    def prune_matrix(self, matrix: Tensor, inputs: Statistics | None = None) -> tuple[Tensor, Tensor | None]:
        return PRUNERS[self.prune].run(matrix, inputs) if self.prune else (matrix, None)

    def quantize_matrix(
        self,
        matrix: Tensor,
        mask: Tensor | None,
        layer: Layer,
        inputs: Statistics | None = None,
        largest: Callable[[str], float] | None = None,
    ) -> Weights:
        """Every grid has zero on it, so pruned weights stay exactly zero.

        `largest` gives a layer's largest magnitude in the source, which a global scale needs.
        """
        if self.quantize is None:
            return Weights(matrix.to(layer.dtype), mask=mask)
        run, grid = QUANTIZERS[self.quantize].run, layer.grid
        if not isinstance(grid, NVFP4Grid):
            return replace(run(matrix, grid, inputs, mask, self.clip), mask=mask)
        assert largest is not None
        shared = [max(map(largest, self.fused or [layer.name]))]
        weights = with_global_scales(matrix, grid, shared, lambda scaled: run(scaled, grid, inputs, mask, self.clip))
        return replace(weights, mask=mask)


def with_global_scales(
    matrix: Tensor, grid: NVFP4Grid, largest: Sequence[float], quantize: Callable[[Tensor], Weights]
) -> Weights:
    """`matrix` is layers joined by rows, and `largest` has the magnitude that sets each one's global scale."""
    scales, scaled = [*map(grid.global_scale, largest)], empty(matrix.shape, matrix.dtype, matrix.device)
    for scale, layer, out in zip(scales, matrix.chunk(len(scales)), scaled.chunk(len(scales)), strict=True):
        torch.mul(layer, scale, out=out)
    return replace(quantize(scaled), global_scale=matrix.new_tensor(scales, dtype=torch.float32))
