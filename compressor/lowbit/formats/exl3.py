"""EXL3's layer: packed tiles in `trellis`, scales in `suh` and `svh`, and a marker that names the code book.

`lowbit_kernels.trellis` describes the tiles. lowbit writes `Tiles`, and only reads the other formats here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowbit.checkpoint.header import FETCH_AGAIN, Spec
from lowbit.errors import InputError
from lowbit.formats import FORMATS, Format
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.trellis import JoinedWeights, TrellisGrid, TrellisWeights, padded
from lowbit.quant.weights import Weights
from lowbit_kernels.trellis import RATES, TILE

MULTIPLIERS = {"mul1": 0x83DCD12D, "mcg": 0xCBAC1FED}  # what a marker holds. The code book 3inst has none
DTYPES = {"trellis": torch.int16, "suh": torch.float16, "svh": torch.float16, "su": torch.int16, "sv": torch.int16}
DTYPES |= dict.fromkeys(MULTIPLIERS, torch.int32)
SUFFIXES = tuple(DTYPES)


class Tiles(Format):
    name = "exl3"

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme.weights, TrellisGrid) and scheme.is_weight_only

    def specs(self, layer: Layer) -> dict[str, Spec]:
        grid, (rows, columns) = _grid(layer), map(padded, layer.shape)
        tiles = Spec(DTYPES["trellis"], (columns // TILE, rows // TILE, int(TILE * grid.rate)))
        marker = {grid.book: Spec(DTYPES[grid.book], ())} if grid.book in MULTIPLIERS else {}
        return {"trellis": tiles, **self._scale_specs(rows, columns), **marker}

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        assert isinstance(weights, TrellisWeights)
        marker = torch.tensor(MULTIPLIERS["mul1"]).int()
        return {"trellis": weights.codes, "suh": weights.column_scales, "svh": weights.block_scales, "mul1": marker}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> TrellisWeights:
        rows, columns = self._scales(tensors)
        return TrellisWeights(
            tensors["trellis"], grid=_grid(layer), scales=rows, column_scales=columns, shape=layer.shape
        )

    def _scale_specs(self, rows: int, columns: int) -> dict[str, Spec]:
        return {"suh": Spec(DTYPES["suh"], (columns,)), "svh": Spec(DTYPES["svh"], (rows,))}

    def _scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The row scales and the column scales."""
        return tensors["svh"], tensors["suh"]


class WithSigns(Tiles):
    """The oldest files have a bit for each channel in place of a scale, which is set for -1."""

    name = "exl3-signs"

    def _scale_specs(self, rows: int, columns: int) -> dict[str, Spec]:
        return {"su": Spec(DTYPES["su"], (columns // 16,)), "sv": Spec(DTYPES["sv"], (rows // 16,))}

    def _scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        shifts = torch.arange(16, device=tensors["su"].device)
        rows, columns = (1 - 2 * (tensors[suffix][:, None] >> shifts & 1).flatten().half() for suffix in ("sv", "su"))
        return rows, columns


class Shrunk(Tiles):
    """Stored divided by 128, so that its outputs fit in float16."""

    name = "exl3-shrunk"

    def _scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["svh"], tensors["suh"] * 128


@dataclass(frozen=True)
class JoinedLayer(Layer):
    parts: tuple[Layer, ...]  # each is named by the prefix of its tensors' suffixes


class Joined(Format):
    """A matrix such as `qkv_proj`, whose parts were coded apart."""

    name = "exl3-joined"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        assert isinstance(layer, JoinedLayer)
        return {f"{x.name}.{suffix}": spec for x in layer.parts for suffix, spec in FORMATS[x.format].specs(x).items()}

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        assert isinstance(layer, JoinedLayer)

        def decoded(part: Layer) -> TrellisWeights:
            format = FORMATS[part.format]
            assert isinstance(format, Tiles)
            return format.decode({suffix: tensors[f"{part.name}.{suffix}"] for suffix in format.specs(part)}, part)

        return JoinedWeights.of(*map(decoded, layer.parts))


def stored_layer(name: str, specs: Mapping[str, Spec], dtype: torch.dtype) -> Layer:
    """The layer that tensors with these suffixes stand for, with its padding. Only their shapes tell the rate."""
    tiles = specs["trellis"]
    if len(tiles.shape) != 3 or not tiles.size or (rate := tiles.shape[2] / TILE) not in RATES:
        raise InputError(f"{name:.80}.trellis is {tiles}, which is no EXL3 layer of 1 to 8 bits. {FETCH_AGAIN}")
    book = next((book for book in MULTIPLIERS if book in specs), "3inst")
    grid = TrellisGrid(int(rate), book=book, has_half_bit=bool(rate % 1))
    layer = Layer(name, TILE * tiles.shape[1], TILE * tiles.shape[0], dtype, Scheme(grid), Tiles.name)
    return replace(layer, format=WithSigns.name) if "su" in specs else layer


def _grid(layer: Layer) -> TrellisGrid:
    assert isinstance(layer.grid, TrellisGrid)
    return layer.grid
