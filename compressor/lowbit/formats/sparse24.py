"""2:4 weights: in compressed-tensors' `sparse-24-bitmask`, or with their zeros stored."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.formats.eight_bit import scale_specs, scale_tensors, scaled_weights
from lowbit.quant.pieces import INTEGERS, pieces, reinterpret
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights, is_two_of_four, keep_largest, kept_of_four

_GATHER = 0x0102040810204080  # a multiplier that gathers eight bytes of 0 or 1 into the top byte, lowest bit first


class Sparse24(Format):
    """The kept values in column order, and a bit for each column."""

    name = "sparse-24-bitmask"
    multiples = (1, 4)
    sparse = True

    def holds(self, scheme: Scheme) -> bool:
        return scheme.sparse and (scheme.weights is None or scheme.is_w8a8)

    def specs(self, layer: Layer) -> dict[str, Spec]:
        grid = layer.scheme.weights
        specs = {
            "compressed": Spec(grid.code_dtype if grid else layer.dtype, (layer.rows, layer.columns // 2)),
            "bitmask": Spec(torch.uint8, (layer.rows, -(-layer.columns // 8))),
            "shape": Spec(torch.int64, (2, 1)),
        }
        return specs if grid is None else specs | scale_specs(layer)

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        assert weights.mask is not None
        bits = weights.codes.view(INTEGERS[weights.codes.itemsize])
        kept, bitmask = [], []
        for rows in pieces(bits):
            mask = weights.mask[rows]
            kept.append(bits[rows].masked_select(mask).view(len(mask), -1))
            eights = reinterpret(pad(mask, (0, -layer.columns % 8)), torch.int64)
            bitmask.append((eights * _GATHER >> 56).to(torch.uint8))
        tensors = {
            "compressed": torch.cat(kept).view(weights.codes.dtype),
            "bitmask": torch.cat(bitmask),
            "shape": torch.tensor([[layer.rows], [layer.columns]]),
        }
        return tensors if layer.scheme.weights is None else tensors | scale_tensors(weights, layer)

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        kept, bitmask = tensors["compressed"], tensors["bitmask"]
        places = 1 << torch.arange(8, dtype=torch.uint8, device=kept.device)
        mask = (bitmask[..., None] & places).bool().flatten(1)[:, : layer.columns].contiguous()
        codes = kept.new_zeros(mask.shape, dtype=INTEGERS[kept.itemsize])
        for rows in pieces(codes):
            if (wrong := kept_of_four(mask[rows]) != 2).any():
                row, group = wrong.nonzero()[0].tolist()
                raise InputError(
                    f"The mask of {layer.name} is not 2:4: row {rows.start + row} does not keep two of the columns "
                    f"{4 * group} to {4 * group + 3}. Fetch it again, or compress again."
                )
            codes[rows].masked_scatter_(mask[rows], kept[rows].view(codes.dtype))
        if layer.scheme.weights is None:
            return Weights(codes.view(kept.dtype), mask=mask)
        return scaled_weights(codes.view(kept.dtype), tensors, layer, mask)


class Dense(Format):
    """A pruned matrix with its zeros stored. The config needs no entry for it, so every loader reads it."""

    name = "dense"

    def holds(self, scheme: Scheme) -> bool:
        return scheme.weights is None

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return {"weight": Spec(layer.dtype, layer.shape)}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        return {"weight": weights.codes}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        matrix = tensors["weight"]
        if layer.columns % 4 or not is_two_of_four(matrix):
            raise InputError(f"{layer.name} was pruned, but is not 2:4. Fetch it again, or compress again.")
        return Weights(matrix, mask=keep_largest(matrix != 0))
