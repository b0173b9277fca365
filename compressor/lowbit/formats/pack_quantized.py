"""compressed-tensors' `pack-quantized`: integers of 2 to 8 bits in int32 words."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats.base import Format
from lowbit.formats.bits import pack_rows, unpack_rows, words_for
from lowbit.formats.ternary import ternary_weights
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.reports import Reader


class PackQuantized(Format):
    name = "pack-quantized"

    def holds(self, scheme: Scheme) -> bool:
        return (scheme.type, scheme.activations) in (("int", "none"), ("ternary", "token")) and scheme.group != "tensor"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        bits = layer.scheme.bits
        specs = {
            "weight_packed": Spec(torch.int32, (layer.rows, words_for(layer.columns, bits))),
            "weight_scale": Spec(layer.scale_dtype, layer.scale_shape),
            "weight_shape": Spec(torch.int64, (2,)),
        }
        if not layer.scheme.symmetric:
            specs["weight_zero_point"] = Spec(torch.int32, (words_for(layer.rows, bits), layer.scale_shape[1]))
        return specs

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        tensors = {
            "weight_packed": pack_rows(weights.codes, layer.scheme.bits),
            "weight_scale": weights.factors,
            "weight_shape": torch.tensor([layer.rows, layer.columns]),
        }
        if weights.zeros is not None:  # packed down the columns
            tensors["weight_zero_point"] = pack_rows(weights.zeros.t(), layer.scheme.bits).t()
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        bits, scales, zeros = layer.scheme.bits, tensors["weight_scale"], None
        codes = unpack_rows(tensors["weight_packed"], bits, layer.columns)
        if not layer.scheme.symmetric:
            zeros = unpack_rows(tensors["weight_zero_point"].t(), bits, layer.rows).t().contiguous()
        return (
            ternary_weights(codes, scales, layer) if layer.scheme.type == "ternary" else Weights(codes, scales, zeros)
        )

    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        schemes = {layer.scheme for layer in layers}
        needed = "compressed-tensors"
        if not all(scheme.symmetric for scheme in schemes):
            needed += " 0.21 or later"
        elif any(32 % scheme.bits for scheme in schemes):
            needed += " 0.18 or later"
        if any(isinstance(scheme.group, int) and scheme.group < 16 for scheme in schemes):
            vllm = Reader(name="vLLM", loads=False, note="its kernels need groups of 16 or more")
        else:
            vllm = Reader(name="vLLM", loads=True)
        return [Reader(name="transformers", loads=True, note=f"with {needed}"), vllm]
