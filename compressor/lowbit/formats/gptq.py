"""GPTQ's and AutoAWQ's layouts, which lowbit only reads. Both store inputs x outputs, as unsigned codes."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.formats.base import Format
from lowbit.formats.pack_quantized import unpack_rows, words_for
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights


class GPTQv2(Format):
    """`qweight` is packed down its columns, and `qzeros` along its rows, each as a little-endian stream."""

    name = "gptq_v2"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        bits, groups = layer.grid.bits, layer.scale_shape[1]
        return {
            "qweight": Spec(torch.int32, (words_for(layer.columns, bits), layer.rows)),
            "qzeros": Spec(torch.int32, (groups, words_for(layer.rows, bits))),
            "scales": Spec(layer.grid.scale_dtype, (groups, layer.rows)),
        }

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        grid = layer.grid
        zeros = self.zeros(tensors["qzeros"], grid.bits, layer.rows).t().contiguous() if grid.zero_points else None
        return Weights(self.codes(tensors["qweight"], layer), grid, tensors["scales"].t().contiguous(), zeros)

    def codes(self, packed: Tensor, layer: Layer) -> Tensor:
        return unpack_rows(packed.t(), layer.grid.bits, layer.columns)

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        """[groups, outputs], signed like the codes."""
        return unpack_rows(packed, bits, outputs)


class GPTQ(GPTQv2):
    """The first convention stores each zero point less one, so that the least of them wraps around."""

    name = "gptq"

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        stored, half = unpack_rows(packed, bits, outputs), 1 << bits - 1
        return torch.where(stored == half - 1, -half, stored + 1)


class GPTQModel(GPTQv2):
    """GPTQModel takes those ones from whole words, so a zero point of 0 borrows from its neighbour."""

    name = "gptqmodel"
    # What it subtracts from successive words. At 3 bits, in releases before 7, that is not even one in each field.
    _OFFSETS: ClassVar = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        offsets = torch.tensor(self._OFFSETS[bits], device=packed.device).repeat(packed.shape[1])[: packed.shape[1]]
        return unpack_rows((packed + offsets).int(), bits, outputs)


class AWQ(GPTQv2):
    """`qweight` too is packed along its rows. From the lowest, a word's nibbles are outputs 0 2 4 6 1 3 5 7."""

    name = "awq"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return super().specs(layer) | {"qweight": Spec(torch.int32, (layer.columns, words_for(layer.rows, 4)))}

    def codes(self, packed: Tensor, layer: Layer) -> Tensor:
        return self.zeros(packed, 4, layer.rows).t().contiguous()

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        words = unpack_rows(packed, 4, 8 * packed.shape[1]).view(len(packed), -1, 2, 4)
        return words.transpose(2, 3).flatten(1)[:, :outputs]
