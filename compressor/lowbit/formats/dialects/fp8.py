"""transformers' `fp8` and `fbgemm_fp8`, in which many models are published. They are only read."""

from collections.abc import Sequence
from typing import Any

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.formats.dialects.base import (
    BLOCK,
    Declared,
    Dialect,
    loaded_dtype,
    parts_of,
    without_block,
    without_cache_scales,
)
from lowbit.formats.foreign import ScaledFP8
from lowbit.models import Survey
from lowbit.quant.scheme import UNQUANTIZED, Layer


class FP8Dialect(Dialect):
    name = "fp8"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        block = checkpoint.config.get(BLOCK)
        return isinstance(block, dict) and block.get("quant_method") in ("fp8", "fbgemm_fp8")

    def read(self, checkpoint: Checkpoint) -> Declared:
        match checkpoint.config[BLOCK].get("weight_block_size"):
            case [int(), int()] as block:
                pass
            case _:
                block = None
        dtype, layers = loaded_dtype(checkpoint.config, torch.float32), []
        for tensor, location in checkpoint.tensors.items():
            spec, name = location.spec, tensor.removesuffix(".weight")
            if spec.dtype == torch.float8_e4m3fn and len(spec.shape) == 2 and spec.size and name != tensor:
                base = Layer(name, spec.shape[0], spec.shape[1], dtype, UNQUANTIZED, "", torch.float32)
                layers.append(ScaledFP8.layer(base, parts_of(name, checkpoint.tensors), block))
        return Declared(without_block(checkpoint.config), without_cache_scales(checkpoint.tensors), list(layers))

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        raise NotImplementedError(f"{self.name} is only read")
