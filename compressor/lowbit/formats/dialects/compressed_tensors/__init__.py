"""compressed-tensors' `quantization_config`, which tells loaders each layer's format and scheme."""

from collections.abc import Sequence
from typing import Any

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import CONFIG
from lowbit.formats.dialects.base import BLOCK, Declared, Dialect, without_block, without_cache_scales
from lowbit.formats.dialects.compressed_tensors.reading import declared_layers
from lowbit.formats.dialects.compressed_tensors.writing import declaration
from lowbit.models import Survey
from lowbit.quant.scheme import Layer


class CompressedTensors(Dialect):
    name = "compressed-tensors"

    def read(self, checkpoint: Checkpoint) -> Declared:
        tensors = without_cache_scales(checkpoint.tensors)
        return Declared(without_block(checkpoint.config), tensors, declared_layers(checkpoint))

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        block = declaration(layers, survey)
        return {CONFIG: source.config | ({BLOCK: {"quant_method": self.name} | block} if block else {})}
