"""NVIDIA ModelOpt's NVFP4 and FP8 checkpoints, declared in config.json or in a file of their own."""

from typing import Any

import torch

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.names import MODELOPT_CONFIG
from lowbit.errors import InputError
from lowbit.formats.eight_bit import FloatQuantized
from lowbit.formats.read_only import ModelOptFP4
from lowbit.quant.grid import CHANNEL, TENSOR, TOKEN, Block, FP8Grid, NVFP4Grid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.targets.base import (
    QUANTIZATION_CONFIG,
    Container,
    Declared,
    cache_scales,
    dense_config,
    loaded_dtype,
    without_cache_scales,
)

_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")


class ModelOpt(Container):
    name = "modelopt"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        block = checkpoint.config.get(QUANTIZATION_CONFIG)
        method = str(block.get("quant_method")) if isinstance(block, dict) else ""
        return method.startswith(self.name) or MODELOPT_CONFIG in checkpoint.files

    def read(self, checkpoint: Checkpoint) -> Declared:
        if (algorithm := _settings(checkpoint).get("quant_algo")) not in _ALGORITHMS:
            raise InputError(f"lowbit cannot read ModelOpt's {algorithm!r:.60}. Use the original model.")
        dtype, tensors = loaded_dtype(checkpoint.config, torch.bfloat16), without_cache_scales(checkpoint.tensors)
        names = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
        layers = [_layer(name, dtype, tensors) for name in names]
        return Declared(dense_config(checkpoint.config), tensors, layers, cache_scales=cache_scales(checkpoint.tensors))


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    own = read_json(checkpoint.files[MODELOPT_CONFIG]) if MODELOPT_CONFIG in checkpoint.files else {}
    stated = (own.get("quantization"), own, checkpoint.config.get(QUANTIZATION_CONFIG))
    return next((block for block in stated if isinstance(block, dict) and "quant_algo" in block), {})


def _layer(name: str, dtype: torch.dtype, tensors: dict[str, Location]) -> Layer:
    """The tensors' types tell the scheme. Scales get the shapes that the formats have, where ModelOpt has scalars."""
    weight, scales = tensors.get(f"{name}.weight"), tensors[f"{name}.weight_scale"].spec
    if weight is None or len(weight.spec.shape) != 2 or not weight.spec.size or f"{name}.pre_quant_scale" in tensors:
        raise InputError(f"{name} is in a layout of ModelOpt's that lowbit cannot read. Use the original model.")
    (rows, columns), is_static = weight.spec.shape, f"{name}.input_scale" in tensors
    for suffix in ("weight_scale", "weight_scale_2", "input_scale"):
        if (found := tensors.get(f"{name}.{suffix}")) and len(found.spec.shape) < 2:
            shape = (1,) if found.spec.size == 1 else (found.spec.size, 1)
            tensors[f"{name}.{suffix}"] = found.part(Spec(found.spec.dtype, shape))
    if weight.spec.dtype == torch.uint8:
        grid = NVFP4Grid(4, Block(1, 16))
        return Layer(name, rows, 2 * columns, dtype, Scheme(grid, grid if is_static else None), ModelOptFP4.name)
    if not scales.dtype.is_floating_point:
        raise InputError(f"The scales of {name} are {scales}, which lowbit cannot read. Use the original model.")
    weights = FP8Grid(8, TENSOR if scales.size == 1 else CHANNEL, scales.dtype)
    scheme = Scheme(weights, FP8Grid(8, TENSOR if is_static else TOKEN, scales.dtype))
    return Layer(name, rows, columns, dtype, scheme, FloatQuantized.name)
