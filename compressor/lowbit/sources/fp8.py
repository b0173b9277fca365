"""transformers' `fp8` and `fbgemm_fp8`, in which many models are published."""

from dataclasses import replace

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.formats.read_only import FP8Blocks
from lowbit.quant.grid import Block, FP8Grid
from lowbit.targets.base import (
    QUANTIZATION_CONFIG,
    Container,
    Declared,
    dense_config,
    loaded_dtype,
    without_cache_scales,
)


class FP8(Container):
    name = "fp8"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        block = checkpoint.config.get(QUANTIZATION_CONFIG)
        return isinstance(block, dict) and block.get("quant_method") in ("fp8", "fbgemm_fp8")

    def read(self, checkpoint: Checkpoint) -> Declared:
        declared = checkpoint.config[QUANTIZATION_CONFIG]
        match declared.get("weight_block_size"):
            case [int(rows), int(columns)]:
                block = [rows, columns]
            case _:
                block = []
        exponents = str(declared.get("scale_fmt")).lower() in ("ue8m0", "e8m0")
        dtype, tensors = loaded_dtype(checkpoint.config, torch.float32), without_cache_scales(checkpoint.tensors)
        layers = []
        for name, location in checkpoint.tensors.items():
            spec = location.spec
            if name.endswith(".weight") and spec.dtype == torch.float8_e4m3fn and len(spec.shape) == 2 and spec.size:
                layer = FP8Blocks.adopt(name.removesuffix(".weight"), dtype, block, tensors, exponents)
                if block[1:] == [128] and declared.get("activation_scheme", "dynamic") == "dynamic":
                    layer = replace(layer, scheme=replace(layer.scheme, activations=FP8Grid(8, Block(1, 128), dtype)))
                layers.append(layer)
        return Declared(dense_config(checkpoint.config), tensors, layers)
