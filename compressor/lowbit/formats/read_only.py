"""Formats that lowbit only reads: block-scaled FP8, `g_idx` (act-order), and whatever compressed-tensors decodes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.header import FETCH_AGAIN, FLOATS, Location, Spec
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.quant.grid import CHANNEL, TENSOR, Block, FP8Grid
from lowbit.quant.pieces import copied_pieces
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.wording import first_line

# The suffixes under which other tools store a layer's tensors.
SUFFIXES = (
    *(f"weight{end}" for end in ("", "_packed", "_shape", "_scale_inv", "_g_idx")),
    *(f"{side}_{kind}" for side in ("weight", "input", "output") for kind in ("scale", "zero_point", "global_scale")),
    "activation_scale",
)


class FP8Blocks(Format):
    """FP8 with a scale for the whole tensor, for each row, or for each block."""

    name = "fp8-blocks"

    @classmethod
    def adopt(
        cls, name: str, dtype: torch.dtype, block: Sequence[int], tensors: dict[str, Location], exponents: bool = False
    ) -> Layer:
        """Describe the layer `name`. In `tensors`, give its entries this format's names and drop activation scales.

        With `exponents`, a scale that is stored as a byte stands for a power of two.
        """
        found = {suffix: tensors.pop(f"{name}.{suffix}") for suffix in SUFFIXES if f"{name}.{suffix}" in tensors}
        scales, shape = found.get("weight_scale_inv") or found.get("weight_scale"), found["weight"].spec.shape
        count = scales.spec.size if scales else 0
        stated = [Block(*block)] if len(block) == 2 and min(block) > 0 else []
        fitting = [b for b in (TENSOR, *stated, CHANNEL) if b.counts(shape)[0] * b.counts(shape)[1] == count]
        if scales is None or not fitting:
            raise InputError(f"{name} has {count} FP8 scales, which fit no blocks of it. Use the original model.")
        scale_dtype = cls.scale_dtype(name, scales.spec, exponents)
        tensors[f"{name}.weight"] = found["weight"]
        tensors[f"{name}.weight_scale"] = scales.part(Spec(scale_dtype, fitting[0].counts(shape)))
        return Layer(name, shape[0], shape[1], dtype, Scheme(FP8Grid(8, fitting[0], scale_dtype)), cls.name)

    @staticmethod
    def scale_dtype(name: str, scales: Spec, exponents: bool) -> torch.dtype:
        dtype = torch.float8_e8m0fnu if exponents and scales.dtype == torch.uint8 else scales.dtype
        if dtype not in (*FLOATS, torch.float64, torch.float8_e8m0fnu):
            raise InputError(
                f"The scales of {name} are {scales}, and config.json does not say what those mean. If they are "
                "exponents, set scale_fmt: ue8m0 in its quantization_config. Else use the original model."
            )
        return dtype

    def specs(self, layer: Layer) -> dict[str, Spec]:
        scales = Spec(layer.grid.scale_dtype, layer.scale_shape)
        return {"weight": Spec(layer.grid.code_dtype, layer.shape), "weight_scale": scales}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return Weights(tensors["weight"], layer.grid, tensors["weight_scale"].float())


@dataclass(frozen=True)
class OpaqueLayer(Layer):
    """A layer whose scheme lowbit has no grid for."""

    parts: tuple[tuple[str, Spec], ...]  # its tensors, by suffix
    config_group: str  # as JSON

    @property
    def has_unknown_activations(self) -> bool:
        return self.scheme.activations is None and bool(json.loads(self.config_group).get("input_activations"))


class LibraryDecoded(Format):
    """Any other scheme, decoded by the compressed-tensors library. No kernel runs such a layer."""

    name = "compressed-tensors"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        assert isinstance(layer, OpaqueLayer)
        return dict(layer.parts)

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        assert isinstance(layer, OpaqueLayer)
        group = json.loads(layer.config_group)
        try:
            compressor = BaseCompressor.get_value_from_registry(group["format"])
            matrix = compressor.decompress(dict(tensors), QuantizationScheme.model_validate(group))["weight"]
            return Weights(matrix.to(layer.dtype).view(layer.shape))
        except Exception as error:  # the library has no error class of its own
            raise InputError(
                f"compressed-tensors cannot decode {layer.name} ({first_line(error)}). Upgrade it, or use the original."
            ) from error


@dataclass(frozen=True)
class ReorderedLayer(Layer):
    packing: Format  # of its codes and scales


class Reordered(Format):
    """Act-order: a group's columns are not adjacent, and `g_idx` [K] has each column's group. No kernel runs it."""

    name = "g_idx"

    @classmethod
    def adopt(cls, layer: Layer, packing: Format, suffix: str, tensors: dict[str, Location]) -> Layer:
        """The layer, as a `ReorderedLayer` if its group index `suffix` reorders. A trivial index leaves `tensors`."""
        name, group = f"{layer.name}.{suffix}", layer.scheme.group_size or layer.columns
        if name not in tensors:
            return layer
        location = tensors.pop(name)
        if location.spec != Spec(torch.int32, (layer.columns,)):
            raise InputError(f"{name} is {location.spec}, not int32 [{layer.columns}]. {FETCH_AGAIN}")
        index = read(location)
        is_unset = bool((index == -1).all())  # compressed-tensors' initial value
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
