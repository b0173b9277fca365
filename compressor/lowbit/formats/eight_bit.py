"""compressed-tensors' `int-quantized` and `float-quantized`: a byte for each weight."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats.base import Format
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.reports import Reader


def scale_specs(layer: Layer) -> dict[str, Spec]:
    specs = {"weight_scale": Spec(layer.scale_dtype, (1,) if layer.scheme.group == "tensor" else layer.scale_shape)}
    if layer.scheme.activations == "tensor":
        specs["input_scale"] = Spec(layer.scale_dtype, (1,))
    return specs


def scale_tensors(weights: Weights, layer: Layer) -> dict[str, Tensor]:
    tensors = {"weight_scale": weights.factors, "input_scale": weights.input_scale}
    return {name: t.view(spec.shape) for name, spec in scale_specs(layer).items() if (t := tensors[name]) is not None}


def scaled_weights(codes: Tensor, tensors: Mapping[str, Tensor], layer: Layer, mask: Tensor | None = None) -> Weights:
    scales = tensors["weight_scale"].view(layer.scale_shape)
    return Weights(codes, scales, mask=mask, input_scale=tensors.get("input_scale"))


class EightBit(Format):
    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"weight": Spec(layer.code_dtype, (layer.rows, layer.columns))} | scale_specs(layer)

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"weight": weights.codes} | scale_tensors(weights, layer)

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return scaled_weights(tensors["weight"], tensors, layer)

    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        return [
            Reader(name="transformers", loads=True, note="with compressed-tensors"),
            Reader(name="vLLM", loads=True),
        ]


class IntQuantized(EightBit):
    name = "int-quantized"

    def holds(self, scheme: Scheme) -> bool:  # vLLM refuses this format without activations
        return (scheme.type, scheme.bits, scheme.symmetric) == ("int", 8, True) and scheme.activations != "none"


class FloatQuantized(EightBit):
    name = "float-quantized"

    def holds(self, scheme: Scheme) -> bool:
        return scheme.type == "fp8"
