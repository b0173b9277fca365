"""BitBLAS's int8 x int2 layout: in each run of 16 columns, column i goes to byte i % 4, bit 2 * (i // 4)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats.base import Format
from lowbit.formats.ternary import stored_scales, ternary_weights
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights, pieces, reinterpret
from lowbit.reporting.reports import Reader


def interleave(codes: Tensor) -> Tensor:
    """int8 [N, K] -> `qweight`. As 32-bit words, a run is four words laid over each other."""
    packed = codes.new_empty((len(codes), codes.shape[1] // 16), dtype=torch.int32)
    for rows in pieces(codes):
        a, b, c, d = reinterpret(codes[rows] + 2, torch.int32).view(-1, packed.shape[1], 4).unbind(2)
        packed[rows] = a | b << 2 | c << 4 | d << 6
    return reinterpret(packed, torch.int8)


class BitBLAS(Format):
    name = dialect = "bitblas"
    multiples = (1, 16)

    def holds(self, scheme: Scheme) -> bool:
        return scheme.type == "ternary" and scheme.group == "channel"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {
            "qweight": Spec(torch.int8, (layer.rows, layer.columns // 4)),
            "sw": Spec(layer.scale_dtype, (layer.rows,)),
        }

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"qweight": interleave(weights.codes), "sw": stored_scales(weights, layer)}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        runs = reinterpret(tensors["qweight"], torch.int32)
        codes = runs.new_empty((layer.rows, layer.columns), dtype=torch.int8)
        for rows in pieces(codes):
            fields = torch.stack([runs[rows] >> shift & 0x03030303 for shift in (0, 2, 4, 6)], 2)
            torch.sub(reinterpret(fields, torch.int8), 2, out=codes[rows])
        return ternary_weights(codes, tensors["sw"], layer)

    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        return [
            Reader(name="BitBLAS", loads=True, note="its kernels; its BitNet example needs a BitNet model"),
            Reader(name="transformers", loads=False, note="use the recipe ternary"),
            Reader(name="vLLM", loads=False, note="use the recipe ternary-vllm"),
        ]
