"""transformers' `fp8` and `fbgemm_fp8`, in which many models are published."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError
from lowbit.formats.read_only import FP8Blocks
from lowbit.models.experts import Unstacked
from lowbit.models.matrix import Matrix
from lowbit.quant.grid import Block, FP8Grid
from lowbit.quant.scheme import Layer, Scheme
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
        settings = _Settings.of(checkpoint.config)
        tensors, layers = without_cache_scales(checkpoint.tensors), []
        for name, location in checkpoint.tensors.items():
            spec = location.spec
            if name.endswith(".weight") and spec.dtype == torch.float8_e4m3fn and len(spec.shape) == 2 and spec.size:
                module = name.removesuffix(".weight")
                layer = FP8Blocks.adopt(module, settings.dtype, settings.block, tensors, settings.exponents)
                layers.append(replace(layer, scheme=replace(layer.scheme, activations=settings.activations)))
        return Declared(dense_config(checkpoint.config), tensors, layers)


@dataclass(frozen=True)
class _Settings:
    dtype: torch.dtype
    block: list[int]  # rows and columns, if they are stated
    exponents: bool
    activations: FP8Grid | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        stated = config[QUANTIZATION_CONFIG] if isinstance(config.get(QUANTIZATION_CONFIG), dict) else {}
        match stated.get("weight_block_size"):
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                block = [rows, columns]
            case _:
                block = []
        dtype = loaded_dtype(config, torch.float32)
        is_dynamic = block[1:] == [128] and stated.get("activation_scheme", "dynamic") == "dynamic"
        exponents = str(stated.get("scale_fmt")).lower() in ("ue8m0", "e8m0")
        return cls(dtype, block, exponents, FP8Grid(8, Block(1, 128), dtype) if is_dynamic else None)


def stacked_layers(config: Mapping[str, Any], unstacked: Unstacked) -> Iterator[tuple[Layer, dict[str, Matrix]]]:
    """Each projection of the experts that are stacked in FP8, with its views of the codes and of the scales."""
    settings = _Settings.of(config)
    for stack, scales in unstacked.scaled:
        first, (count, *shape) = stack.modules[0], stack.spec.shape
        blocks = (Block(*settings.block or shape), Block(*shape), Block(1, shape[1]), Block(shape[0], 1))
        stored = scales.spec.shape if scales.spec.size > count else (scales.spec.size, 1, 1)
        if (block := next((b for b in blocks if stored == (count, *b.counts(shape))), None)) is None:
            raise InputError(f"The FP8 scales of {first} are {scales.spec}, and fit no blocks. Use the original model.")
        scales = scales.part(Spec(FP8Blocks.scale_dtype(first, scales.spec, settings.exponents), stored))
        height, width = (block.columns, block.rows) if stack.transposed else (block.rows, block.columns)
        assert height and width
        for index, names in enumerate(stack.experts):
            for name in names:
                codes = unstacked.matrices[name]
                (rows, columns), own = codes.spec.shape, codes.rows
                assert own is not None
                # Where a block spans the gate and the up projection, each takes its scale for several lower blocks.
                shared = 1 if own.step > 1 else math.gcd(height, rows if len(names) > 1 else 0)
                grid = FP8Grid(
                    8, Block(shared, width if width < columns or settings.block else None), scales.spec.dtype
                )
                view = replace(Matrix.of_expert(scales, index, stack.transposed), rows=own[::shared], repeats=height)
                layer = Layer(name, rows, columns, settings.dtype, Scheme(grid, settings.activations), FP8Blocks.name)
                yield layer, {"weight": codes, "weight_scale": view}
