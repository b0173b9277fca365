"""transformers' `bitnet` format: four slabs of rows share a byte, two bits each."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats.base import Format
from lowbit.formats.ternary import stored_scales, ternary_weights
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights, pieces
from lowbit.reporting.reports import Reader


class BitNet(Format):
    name = dialect = "bitnet"
    multiples = (4, 1)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.type == "ternary" and scheme.group == "tensor"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {
            "weight": Spec(torch.uint8, (layer.rows // 4, layer.columns)),
            "weight_scale": Spec(layer.scale_dtype, (1,)),
        }

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        slabs = weights.codes.view(torch.uint8).view(4, -1, layer.columns)
        packed = torch.full_like(slabs[0], 0b01010101)  # each field's offset of 1; a code of -1 wraps it to 0
        for rows in pieces(packed):
            for i, slab in enumerate(slabs):
                packed[rows].add_(slab[rows], alpha=4**i)
        return {"weight": packed, "weight_scale": stored_scales(weights, layer)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        packed = tensors["weight"]
        slabs = packed.new_empty(4, *packed.shape)
        for rows in pieces(packed):
            for i, slab in enumerate(slabs):
                torch.sub(packed[rows] >> 2 * i & 3, 1, out=slab[rows])
        return ternary_weights(slabs.view(torch.int8).flatten(0, 1), tensors["weight_scale"], layer)

    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        caveat = "" if layers[0].inverse_scales else ", and never --quantization humming, which misreads these scales"
        return [
            Reader(name="transformers", loads=True, note="with accelerate"),
            Reader(name="vLLM", loads=False, note=f"use the recipe ternary-vllm{caveat}"),
        ]
