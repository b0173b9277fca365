"""Quantizers and pruners by name, and `compress_layer`, which applies them. No method knows of files or formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from lowbit.methods import gptq, pruning, qtip
from lowbit.methods.codebook import codebook_gptq, round_to_codebook
from lowbit.methods.gptq import Statistics
from lowbit.methods.rtn import head_importance, round_to_nearest
from lowbit.methods.ternary import ternarize
from lowbit.quant.ggml import CodeBook
from lowbit.quant.grid import Grid, NVFP4Grid
from lowbit.quant.pieces import empty
from lowbit.quant.scheme import Layer
from lowbit.quant.trellis import TrellisGrid
from lowbit.quant.weights import Weights, regrid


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
    squares = inputs.squares if inputs else None
    if isinstance(grid, TrellisGrid):
        return qtip.find_codes(matrix, grid, None)
    if isinstance(grid, CodeBook):
        return round_to_codebook(matrix, grid, squares)
    return round_to_nearest(matrix, grid, clip, squares)


def _gptq(matrix: Tensor, grid: Grid, inputs: Statistics | None, mask: Tensor | None, clip: bool) -> Weights:
    if isinstance(grid, TrellisGrid):
        return qtip.find_codes(matrix, grid, inputs)
    if isinstance(grid, CodeBook):
        return codebook_gptq(matrix, grid, inputs)
    return gptq.gptq(matrix, grid, inputs, mask, clip)


# By the name that a recipe's `method` gives.
QUANTIZERS = {
    "rtn": Quantizer(_nearest),
    "imatrix": Quantizer(_nearest, Needs.INPUT_NORMS),
    "gptq": Quantizer(_gptq, Needs.HESSIAN),
    "ternary": Quantizer(lambda matrix, grid, *_: ternarize(matrix, grid)),
}
PRUNERS = {
    "magnitude": Pruner(pruning.magnitude),
    "wanda": Pruner(pruning.wanda, Needs.INPUT_NORMS),
    "sparsegpt": Pruner(pruning.sparsegpt, Needs.HESSIAN),
}


@dataclass(frozen=True)
class LayerMethods:
    """The methods for one layer, in the order in which they run."""

    prune: str | None = None
    refine: int = 0  # epochs
    quantize: str | None = None
    clip: bool = False
    is_head: bool = False  # with no statistics, `clip` guesses the columns' input energy
    fused: tuple[str, ...] = ()  # the layers that share this layer's global scale, itself included
    weighted: bool = False  # `clip` weighs columns by their input energy, even if the quantizer needs no statistics
    repack: bool = False  # no method runs: the source's codes fit the layer's grid exactly

    @property
    def pruner_needs(self) -> Needs:
        return PRUNERS[self.prune].needs if self.prune else Needs.NOTHING

    @property
    def quantizer_needs(self) -> Needs:
        least = Needs.INPUT_NORMS if self.weighted else Needs.NOTHING
        return max(QUANTIZERS[self.quantize].needs, least) if self.quantize else Needs.NOTHING

    @property
    def needs(self) -> Needs:
        return max(self.pruner_needs, self.quantizer_needs)

    def prune_matrix(self, matrix: Tensor, inputs: Statistics | None = None) -> tuple[Tensor, Tensor | None]:
        return PRUNERS[self.prune].run(matrix, inputs) if self.prune else (matrix, None)

    def quantize_matrix(
        self,
        matrix: Tensor,
        mask: Tensor | None,
        layer: Layer,
        inputs: Statistics | None = None,
        largest: Sequence[float] = (),
    ) -> Weights:
        """Quantize a matrix that may be pruned. Pruned weights stay exactly zero.

        `largest` has the magnitude that sets the global scale, for each layer that is concatenated in `matrix`.
        """
        if self.quantize is None:
            return Weights(matrix.to(layer.dtype), mask=mask)
        run, grid = QUANTIZERS[self.quantize].run, layer.grid
        if self.is_head and self.clip and self.quantize == "rtn" and (squares := head_importance(matrix)) is not None:
            inputs = replace(Statistics.empty(len(squares), matrix.device, with_hessian=False), squares=squares)
        if not isinstance(grid, NVFP4Grid):
            return replace(run(matrix, grid, inputs, mask, self.clip), mask=mask)
        scales, scaled = [*map(grid.global_scale, largest)], empty(matrix.shape, matrix.dtype, matrix.device)
        for scale, part, out in zip(scales, matrix.chunk(len(scales)), scaled.chunk(len(scales)), strict=True):
            torch.mul(part, scale, out=out)
        global_scale = matrix.new_tensor(scales, dtype=torch.float32)
        return replace(run(scaled, grid, inputs, mask, self.clip), global_scale=global_scale, mask=mask)


class SourceWeights(Protocol):
    def weights(self, name: str, device: torch.device) -> Weights: ...
    def largest(self, name: str, device: torch.device) -> float: ...


def compress_layer(
    source: SourceWeights,
    layer: Layer,
    methods: LayerMethods,
    matrix: Tensor,
    mask: Tensor | None = None,
    inputs: Statistics | None = None,
    fused_sets: Sequence[Sequence[str]] = (),
) -> Weights:
    """Repack a layer, or else prune and quantize its `matrix`. Plain, calibrated and batched jobs all come here.

    A `mask` means that the matrix is pruned already. For concatenated layers, `fused_sets` has each layer's `fused`.
    """
    if methods.repack:
        return regrid(source.weights(layer.name, matrix.device), layer.grid)
    if mask is None:
        matrix, mask = methods.prune_matrix(matrix)
    sets = fused_sets or [methods.fused or [layer.name]]
    has_global_scale = isinstance(layer.scheme.weights, NVFP4Grid)
    largest = [max(source.largest(name, matrix.device) for name in names) for names in sets if has_global_scale]
    return methods.quantize_matrix(matrix, mask, layer, inputs, largest)
