"""compressed-tensors' `int-quantized` and `float-quantized`: a byte for each weight."""

from collections.abc import Mapping

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats import Format
from lowbit.quant.grid import TENSOR, FP8Grid, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights


def scale_specs(layer: Layer) -> dict[str, Spec]:
    grid = layer.grid
    specs = {"weight_scale": Spec(grid.scale_dtype, (1,) if grid.block == TENSOR else layer.scale_shape)}
    if layer.scheme.is_static:
        specs["input_scale"] = Spec(grid.scale_dtype, (1,))
    return specs


def scale_tensors(weights: Weights, layer: Layer) -> dict[str, Tensor]:
    tensors = {"weight_scale": weights.block_scales, "input_scale": weights.input_scale}
    return {name: t.view(spec.shape) for name, spec in scale_specs(layer).items() if (t := tensors[name]) is not None}


def scaled_weights(codes: Tensor, tensors: Mapping[str, Tensor], layer: Layer, mask: Tensor | None = None) -> Weights:
    scales = tensors["weight_scale"].view(layer.scale_shape)
    return Weights(codes, layer.grid, scales, mask=mask, input_scale=tensors.get("input_scale"))


class EightBit(Format):
    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"weight": Spec(layer.grid.code_dtype, layer.shape)} | scale_specs(layer)

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"weight": weights.codes} | scale_tensors(weights, layer)

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return scaled_weights(tensors["weight"], tensors, layer)


class IntQuantized(EightBit):
    name, row_by_row = "int-quantized", True

    def holds(self, scheme: Scheme) -> bool:
        is_symmetric = isinstance(scheme.weights, IntGrid) and not scheme.has_zero_points
        return is_symmetric and not scheme.is_weight_only  # vLLM refuses this format without activations


class FloatQuantized(EightBit):
    name, row_by_row = "float-quantized", True

    def holds(self, scheme: Scheme) -> bool:
        return type(scheme.weights) is FP8Grid
