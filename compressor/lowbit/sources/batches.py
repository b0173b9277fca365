"""Small experts as one tall matrix, so that work on them costs by the byte and not by the tensor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowbit.checkpoint import data
from lowbit.checkpoint.header import Location
from lowbit.formats import FORMATS
from lowbit.formats.eight_bit import FloatQuantized, IntQuantized
from lowbit.formats.microscaled import MXFP4, MXFP8, NVFP4, MXFP4Blocks
from lowbit.formats.pack_quantized import PackQuantized
from lowbit.models.experts import SEPARATE
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit.sources.model import StoredModel

# In these, the bytes of a tall matrix are those of its parts, end to end.
_ROW_BY_ROW = {
    format.name for format in (PackQuantized, IntQuantized, FloatQuantized, NVFP4, MXFP4, MXFP4Blocks, MXFP8)
}
_SHAPE = "weight_shape"  # but for this tensor
_MOST_WEIGHTS = {"cpu": 1 << 23, "cuda": 1 << 26}  # about as many as a dense layer has
_MOST_LAYERS = 256


@dataclass(frozen=True)
class Batch:
    """Layers that differ in name alone. Any one layer is a batch too."""

    layers: Sequence[Layer]

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def tall(self) -> Layer:
        return replace(self.layers[0], rows=len(self.layers) * self.layers[0].rows)

    def singly(self) -> list["Batch"]:
        return [Batch([layer]) for layer in self.layers]

    def matrix(self, model: StoredModel, device: torch.device) -> Tensor:
        """`model.matrix` of each, joined."""
        if len(self.layers) == 1:
            return model.matrix(self.layers[0].name, device)
        places = [place for name in self.names if (place := model.matrix_location(name))]
        if len(places) == len(self.layers) and len({place.spec for place in places}) == 1:
            return data.read_each(places, device).view(places[0].spec.dtype).view(-1, places[0].spec.shape[1])
        return torch.cat([model.matrix(name, device) for name in self.names])

    def weights(self, model: StoredModel, device: torch.device) -> Weights:
        """`model.weights` of each, joined."""
        if len(self.layers) == 1:
            return model.weights(self.layers[0].name, device)
        format, tensors = FORMATS[self.tall.format], {}
        for suffix, spec in format.specs(self.tall).items():
            if suffix != _SHAPE:
                stored = data.read_each([model.parts[name][suffix] for name in self.names], device)
                tensors[suffix] = stored.view(spec.dtype).view(-1, *spec.shape[1:])
        return format.decode(tensors, self.tall)

    def write(self, weights: Weights, places: Mapping[str, Location]) -> None:
        tensors = FORMATS[self.tall.format].encode(weights, self.tall)
        if _SHAPE in tensors:
            tensors[_SHAPE] = torch.tensor([layer.shape for layer in self.layers])
        for suffix, tensor in tensors.items():
            data.write_each([places[f"{name}.{suffix}"] for name in self.names], tensor)


def in_batches(layers: Iterable[Layer], device: torch.device) -> list[Batch]:
    """Alike experts of one block share batches of nearly equal size. Every other layer is alone."""
    kinds: dict[object, list[Layer]] = {}
    for layer in layers:
        expert = SEPARATE.match(layer.name)
        kind = (expert["prefix"], replace(layer, name="")) if expert and _joins(layer) else layer.name
        kinds.setdefault(kind, []).append(layer)
    batches = []
    for alike in kinds.values():
        most = min(max(_MOST_WEIGHTS[device.type] // alike[0].size, 1), _MOST_LAYERS)
        count = -(-len(alike) // most)
        batches += [Batch(alike[i * len(alike) // count : (i + 1) * len(alike) // count]) for i in range(count)]
    return batches


def _joins(layer: Layer) -> bool:
    """Whether its rows fill whole blocks of scales, whole words of zero points, and whole tiles of a kernel."""
    if layer.format not in _ROW_BY_ROW or layer.scheme.has_input_scale or layer.grid.block.rows is None:
        return False
    return layer.rows % layer.grid.block.rows == layer.rows % 32 == 0
