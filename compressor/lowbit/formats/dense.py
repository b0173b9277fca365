"""A pruned matrix with its zeros stored. It needs no declaration, so anything loads it."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError
from lowbit.formats.base import Format
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.sparsity import is_two_of_four, keep_largest
from lowbit.quant.weights import Weights
from lowbit.reporting.reports import Reader


class Dense(Format):
    name = "dense"

    def holds(self, scheme: Scheme) -> bool:
        return scheme.type == "float"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"weight": Spec(layer.dtype, (layer.rows, layer.columns))}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"weight": weights.codes}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        matrix = tensors["weight"]
        if layer.columns % 4 or not is_two_of_four(matrix):
            raise InputError(f"{layer.name} was pruned, but is not 2:4. Fetch it again, or compress again.")
        return Weights(matrix, mask=keep_largest(matrix != 0))

    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        return [Reader(name="transformers", loads=True), Reader(name="vLLM", loads=True)]
