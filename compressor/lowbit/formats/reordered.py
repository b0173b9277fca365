"""Layers whose groups are not runs of columns: `g_idx` gives each column's group. No kernel runs them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec
from lowbit.errors import InputError
from lowbit.formats.base import Format
from lowbit.quant.pieces import copied_pieces
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights


@dataclass(frozen=True)
class ReorderedLayer(Layer):
    packing: Format  # of its codes and scales


class Reordered(Format):
    name = "g_idx"

    @classmethod
    def adopt(cls, layer: Layer, packing: Format, suffix: str, tensors: dict[str, Location]) -> Layer:
        """The layer as its index `suffix` shows it to be. An index that says nothing new is dropped from `tensors`."""
        name, group = f"{layer.name}.{suffix}", layer.scheme.group_size or layer.columns
        if name not in tensors:
            return layer
        location = tensors.pop(name)
        if location.spec != Spec(torch.int32, (layer.columns,)):
            raise InputError(f"{name} is {location.spec}, not int32 [{layer.columns}]. {FETCH_AGAIN}")
        index = read(location)
        is_unset = bool((index == -1).all())  # compressed-tensors fills it so at first
        if layer.columns % group == 0 and (is_unset or (index == torch.arange(layer.columns) // group).all()):
            return layer
        if index.min() < 0 or index.max() >= layer.scale_shape[1]:
            raise InputError(f"{name} names groups that the layer does not have. {FETCH_AGAIN}")
        tensors[f"{layer.name}.g_idx"] = location
        return ReorderedLayer(layer.name, *layer.shape, layer.dtype, layer.scheme, cls.name, packing)

    def specs(self, layer: Layer) -> dict[str, Spec]:
        assert isinstance(layer, ReorderedLayer)
        return layer.packing.specs(layer) | {"g_idx": Spec(torch.int32, (layer.columns,))}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        assert isinstance(layer, ReorderedLayer)
        stored, index = layer.packing.decode(tensors, layer), tensors["g_idx"]
        matrix = torch.empty_like(stored.codes, dtype=torch.float32)
        for rows, codes in copied_pieces(stored.codes):
            zeros = None if stored.zeros is None else stored.zeros[rows][:, index]
            matrix[rows] = layer.grid.decode_(codes, stored.block_scales[rows][:, index], zeros)
        return Weights(matrix, input_scale=stored.input_scale)
