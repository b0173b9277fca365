"""Read FP8 checkpoints (transformers' `fp8` and `fbgemm_fp8`), and NVIDIA ModelOpt's FP8 and NVFP4 ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.names import MODELOPT_CONFIG
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.formats.eight_bit import FloatQuantized
from lowbit.formats.microscaled import unpack_fp4
from lowbit.formats.read_only import FP8Blocks
from lowbit.models.matrix import Matrix, Unstacked
from lowbit.models.stored import Declared, dense_config, loaded_dtype, quantization_config
from lowbit.quant.grid import CHANNEL, TENSOR, TOKEN, Block, FP8Grid, NVFP4Grid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.targets.base import Container, cache_scales, without_cache_scales

_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")


@dataclass(frozen=True)
class _FP8Settings:
    dtype: torch.dtype
    block: list[int]  # rows and columns, if they are stated
    exponents: bool  # the scales are powers of two (UE8M0)
    activations: FP8Grid | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        stated = quantization_config(config)
        match stated.get("weight_block_size"):
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                block = [rows, columns]
            case _:
                block = []
        dtype = loaded_dtype(config, torch.float32)
        is_dynamic = block[1:] == [128] and stated.get("activation_scheme", "dynamic") == "dynamic"
        exponents = str(stated.get("scale_fmt")).lower() in ("ue8m0", "e8m0")
        return cls(dtype, block, exponents, FP8Grid(8, Block(1, 128), dtype) if is_dynamic else None)


class FP8(Container):
    name = "fp8"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return quantization_config(checkpoint.config).get("quant_method") in ("fp8", "fbgemm_fp8")

    def read(self, checkpoint: Checkpoint) -> Declared:
        settings = _FP8Settings.of(checkpoint.config)
        tensors, layers = without_cache_scales(checkpoint.tensors), []
        for name, location in checkpoint.tensors.items():
            spec = location.spec
            if name.endswith(".weight") and spec.dtype == torch.float8_e4m3fn and len(spec.shape) == 2 and spec.size:
                module = name.removesuffix(".weight")
                layer = FP8Blocks.adopt(module, settings.dtype, settings.block, tensors, settings.exponents)
                layers.append(replace(layer, scheme=replace(layer.scheme, activations=settings.activations)))
        return Declared(dense_config(checkpoint.config), tensors, layers)


def stacked_layers(config: Mapping[str, Any], unstacked: Unstacked) -> Iterator[tuple[Layer, dict[str, Matrix]]]:
    """Each projection of the experts that are stacked in FP8, with its views of the codes and of the scales."""
    settings = _FP8Settings.of(config)
    for stack, scales in unstacked.scaled:
        first, (count, *shape) = stack.modules[0], stack.spec.shape
        blocks = (Block(*settings.block or shape), Block(*shape), Block(1, shape[1]), Block(shape[0], 1))
        stored = scales.spec.shape if scales.spec.size > count else (scales.spec.size, 1, 1)
        if (block := next((b for b in blocks if stored == (count, *b.counts(shape))), None)) is None:
            raise InputError(f"The FP8 scales of {first} are {scales.spec}, and fit no blocks. Use the original model.")
        scales = scales.part(Spec(FP8Blocks.scale_dtype(first, scales.spec, settings.exponents), stored))
        block_rows, block_columns = (block.columns, block.rows) if stack.transposed else (block.rows, block.columns)
        assert block_rows and block_columns
        for index, names in enumerate(stack.experts):
            for name in names:
                codes = unstacked.matrices[name]
                (rows, columns), own = codes.spec.shape, codes.rows
                assert own is not None
                # If a block spans the gate and the up projection, both repeat its scale over blocks of fewer rows.
                shared = 1 if own.step > 1 else math.gcd(block_rows, rows if len(names) > 1 else 0)
                grid = FP8Grid(
                    8,
                    Block(shared, block_columns if block_columns < columns or settings.block else None),
                    scales.spec.dtype,
                )
                view = replace(
                    Matrix.of_expert(scales, index, stack.transposed), rows=own[::shared], repeats=block_rows
                )
                layer = Layer(name, rows, columns, settings.dtype, Scheme(grid, settings.activations), FP8Blocks.name)
                yield layer, {"weight": codes, "weight_scale": view}


class ModelOptFP4(Format):
    """NVFP4 as ModelOpt stores it. Its global scales multiply, where those of compressed-tensors divide."""

    name = "modelopt-nvfp4"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        specs = {
            "weight": Spec(torch.uint8, (layer.rows, layer.columns // 2)),
            "weight_scale": Spec(torch.float8_e4m3fn, layer.scale_shape),
            "weight_scale_2": Spec(torch.float32, (1,)),
        }
        return specs | {"input_scale": Spec(torch.float32, (1,))} if layer.scheme.activations else specs

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        return Weights(
            unpack_fp4(tensors["weight"]),
            layer.grid,
            tensors["weight_scale"].float(),
            input_scale=tensors["input_scale"].reciprocal() if layer.scheme.activations else None,
            global_scale=tensors["weight_scale_2"].reciprocal(),
        )


class ModelOpt(Container):
    name = "modelopt"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        method = str(quantization_config(checkpoint.config).get("quant_method"))
        return method.startswith(self.name) or MODELOPT_CONFIG in checkpoint.files

    def read(self, checkpoint: Checkpoint) -> Declared:
        if (algorithm := _modelopt_settings(checkpoint).get("quant_algo")) not in _MODELOPT_ALGORITHMS:
            raise InputError(f"lowbit cannot read ModelOpt's {algorithm!r:.60}. Use the original model.")
        dtype, tensors = loaded_dtype(checkpoint.config, torch.bfloat16), without_cache_scales(checkpoint.tensors)
        names = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
        layers = [_modelopt_layer(name, dtype, tensors) for name in names]
        return Declared(dense_config(checkpoint.config), tensors, layers, cache_scales=cache_scales(checkpoint.tensors))


def _modelopt_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    own = read_json(checkpoint.files[MODELOPT_CONFIG]) if MODELOPT_CONFIG in checkpoint.files else {}
    stated = (own.get("quantization"), own, quantization_config(checkpoint.config))
    return next((block for block in stated if isinstance(block, dict) and "quant_algo" in block), {})


def _modelopt_layer(name: str, dtype: torch.dtype, tensors: dict[str, Location]) -> Layer:
    """A layer, whose scheme follows from its tensors' dtypes. Scalar scales in `tensors` get the formats' shapes."""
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
