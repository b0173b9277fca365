"""Run compressed layers: the kernel for each scheme, simulated rounding of activations, and KV-cache hooks."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lowbit.formats.microscaled import nibbles
from lowbit.quant.ggml import GGMLGrid
from lowbit.quant.grid import TENSOR, AffineGrid, FP4Grid, FP8Grid, Grid, IntGrid, MXFP8Grid, TernaryGrid
from lowbit.quant.scheme import Scheme
from lowbit.quant.trellis import JoinedWeights, TrellisWeights
from lowbit.quant.weights import Weights
from lowbit_kernels import (
    ActivationFormat,
    FP4Linear,
    PackedLinear,
    SideBySide,
    Sparse24Linear,
    TrellisLinear,
    UnsupportedError,
    W2A8Linear,
    W8A8Linear,
    WeightOnlyLinear,
    fake_quantize,
    rounding_twin,
)

KVTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (keys, values) -> (keys, values)


def packed_linear(weights: Weights, scheme: Scheme, bias: Tensor | None = None) -> PackedLinear:
    """The kernel-backed layer for `scheme`, on the device that `weights` are on."""
    codes, input_scale = weights.codes, weights.input_scale
    if isinstance(weights, JoinedWeights):
        return SideBySide.of([packed_linear(part, scheme) for part in weights.parts], bias)
    if isinstance(weights, TrellisWeights):
        suh, svh = weights.column_scales, weights.block_scales
        return TrellisLinear(codes, suh, svh, bias, book=weights.grid.book, shape=weights.shape)
    if scheme.sparse:
        assert weights.mask is not None
        codes = codes.bfloat16() if codes.itemsize == 4 else codes  # there are no fp32 tensor cores
        return Sparse24Linear(codes, weights.mask, weights.scales, bias, input_scale=input_scale)
    activations = _activation_format(scheme.activations) if scheme.activations else None
    rounding: dict[str, Any] = {"activations": activations, "input_scale": input_scale}
    match scheme.weights:
        case GGMLGrid():
            raise UnsupportedError("llama.cpp's types run in llama.cpp")
        case TernaryGrid():
            return W2A8Linear(codes, weights.block_scales, bias)
        case IntGrid() | FP8Grid() if scheme.is_w8a8:
            return W8A8Linear(codes, weights.block_scales, bias, input_scale=input_scale)
        case FP4Grid(has_global_scale=is_nvfp4):
            scales = weights.block_scales.to(torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu)
            shared = weights.global_scale
            by_row = None if shared is None else shared.reshape(-1).repeat_interleave(len(codes) // shared.numel())
            return FP4Linear(nibbles(codes), scales, bias, global_scale=by_row, **rounding)
        case AffineGrid(bits=bits) as grid:
            assert weights.zeros is not None
            offsets = grid.offsets(weights.block_scales, weights.zeros)
            return WeightOnlyLinear(codes, weights.block_scales, None, bias, bits=bits, offsets=offsets)
        case MXFP8Grid():
            return WeightOnlyLinear(codes, weights.block_scales.bfloat16(), None, bias, bits=8, **rounding)
        case IntGrid(bits=bits) | FP8Grid(bits=bits):
            return WeightOnlyLinear(codes, weights.row_scales, weights.zeros, bias, bits=bits, **rounding)
    raise UnsupportedError("no kernel serves this scheme")


def round_inputs(x: Tensor, scheme: Scheme, input_scale: Tensor | None, expert: bool = False) -> Tensor:
    """Inputs [M, K] as the layer's kernel rounds them, in float32. For an `expert`, W8A8 runs as weight-only."""
    if scheme.activations is None:
        return x.float()
    if not (scheme.sparse or scheme.is_ternary or (scheme.is_w8a8 and not expert)):
        return fake_quantize(x, _activation_format(scheme.activations), input_scale).float()
    codes, scales = rounding_twin(x, scheme.activations.code_dtype, input_scale)
    return codes.float() * scales[:, None]


def _activation_format(grid: Grid) -> ActivationFormat:
    element: Any = "fp4" if isinstance(grid, FP4Grid) else "fp8" if grid.is_float else "int8"
    if grid.fixed_group:
        return ActivationFormat(element, grid.fixed_group, "e4m3" if grid.has_global_scale else "e8m0")
    return ActivationFormat(element, grid.block.columns or 0, "fixed" if grid.block == TENSOR else "input")


class RoundingLinear(nn.Module):
    """Simulates a quantized layer: dequantized weights, and inputs rounded as the scheme says."""

    def __init__(self, weight: Tensor, bias: Tensor | None, scheme: Scheme, input_scale: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias, self.scheme, self.input_scale = weight, bias, scheme, input_scale

    def forward(self, x: Tensor) -> Tensor:
        rounded = round_inputs(x.reshape(-1, x.shape[-1]), self.scheme, self.input_scale)
        return nn.functional.linear(rounded.to(x.dtype).view(x.shape), self.weight, self.bias)


def cache_argument(attention: nn.Module) -> str | None:
    """The name under which an attention module is given its cache, which differs by release and by family."""
    parameters = inspect.signature(attention.forward).parameters
    return next((name for name in ("cache", "past_key_values", "past_key_value") if name in parameters), None)


def intercept(attention: nn.Module, transform: KVTransform) -> RemovableHandle:
    """Pass an attention's keys (after RoPE) and values through `transform`, even if the model runs with no cache."""
    argument = str(cache_argument(attention))

    def wrap(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        older = kwargs.pop("past_key_values", None)
        return args, kwargs | {argument: _TransformingCache(kwargs.get(argument, older), transform)}

    return attention.register_forward_pre_hook(wrap, with_kwargs=True)


def round_cache(attention: nn.Module, scales: Mapping[str, Tensor]) -> None:
    """From now on, keys and values are rounded to FP8 with the scales `k_scale` and `v_scale`."""
    intercept(attention, partial(_rounded, scales["k_scale"], scales["v_scale"]))


def _rounded(key_scale: Tensor, value_scale: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    def rounded(x: Tensor, scale: Tensor) -> Tensor:
        scale = scale.to(x).view(-1, 1, 1)  # one, or one for each head
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale

    return rounded(keys, key_scale), rounded(values, value_scale)


class _TransformingCache:
    def __init__(self, real: Any, transform: KVTransform) -> None:
        self.real, self.transform = real, transform

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        changed = self.transform(keys, values)
        return changed if self.real is None else self.real.update(*changed, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """With no real cache, answer as an empty one, since Llama 4's layers ask for its length."""
        from transformers import DynamicCache  # not at the top: verification imports this module on the rtn4 path

        return getattr(DynamicCache() if self.real is None else self.real, name)
