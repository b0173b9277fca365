"""Layers that other tools wrote in schemes that lowbit reads but does not write."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError
from lowbit.formats.base import Format
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import first_line


@dataclass(frozen=True)
class ForeignLayer(Layer):
    parts: tuple[tuple[str, Spec], ...] = ()  # as they were found
    block: tuple[int, int] = (1, 1)  # the rows and columns that share an FP8 scale
    declaration: str = ""  # its compressed-tensors group, as JSON


class Foreign(Format):
    writable = False

    def holds(self, scheme: Scheme) -> bool:
        return False

    def specs(self, layer: Layer) -> dict[str, Spec]:
        assert isinstance(layer, ForeignLayer)
        return dict(layer.parts)

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        raise NotImplementedError(f"{self.name} is only read")

    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        return [Reader(name="transformers", loads=True, note="another tool's format, which lowbit has not tried there")]


class ScaledFP8(Foreign):
    """FP8 with a grid of scales: one, one for each row, or one for each block."""

    name = "fp8-blocks"
    SCALES = ("weight_scale_inv", "weight_scale")  # both multiply

    @classmethod
    def layer(cls, base: Layer, parts: Mapping[str, Spec], block: Sequence[int] | None) -> ForeignLayer:
        rows, columns = base.rows, base.columns
        count = next((parts[name].size for name in cls.SCALES if name in parts), 0)
        grids = [(rows, columns), *([(block[0], block[1])] if block else []), (1, columns)]
        fitting = [(r, c) for r, c in grids if min(r, c) > 0 and -(-rows // r) * -(-columns // c) == count]
        if not fitting:
            raise InputError(f"{base.name} has {count} FP8 scales, which fit no blocks of it. Use the original model.")
        group = math.gcd(columns, fitting[0][1])
        scheme = Scheme("fp8", 8, "channel" if group == columns else group)
        return ForeignLayer(
            **vars(replace(base, scheme=scheme, format=cls.name)), parts=tuple(parts.items()), block=fitting[0]
        )

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        assert isinstance(layer, ForeignLayer)
        (height, width), groups = layer.block, layer.scale_shape[1]
        grid = next(tensors[name] for name in self.SCALES if name in tensors).float().view(-(-layer.rows // height), -1)
        scales = grid.repeat_interleave(height, 0).repeat_interleave(width * groups // layer.columns, 1)
        return Weights(tensors["weight"], scales[: layer.rows, :groups].contiguous())


class ByLibrary(Foreign):
    """Anything else that compressed-tensors itself can decode, such as NVFP4. No kernel runs it."""

    name = "compressed-tensors"

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        assert isinstance(layer, ForeignLayer)
        group = json.loads(layer.declaration)
        try:
            compressor = BaseCompressor.get_value_from_registry(group["format"])
            matrix = compressor.decompress(dict(tensors), QuantizationScheme.model_validate(group))["weight"]
            return Weights(matrix.to(layer.dtype).view(layer.rows, layer.columns))
        except Exception as error:  # it has no error class of its own
            raise InputError(
                f"compressed-tensors cannot decode {layer.name} ({first_line(error)}). Upgrade it, or use the original."
            ) from error
