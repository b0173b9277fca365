"""What linear layers and experts share: a rank's part of the stored tensors -> a layer on lowbit's kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.quant.grid import CHANNEL, TENSOR
from lowbit.quant.scheme import Layer
from lowbit.readers.vllm import column_multiple
from lowbit.runtime.layers import packed_linear
from lowbit_kernels import KernelError, PackedLinear, check_gpu
from lowbit_vllm import features
from lowbit_vllm.names import LOGGER

logger = init_logger(LOGGER)


class Split(Enum):
    """How a stored tensor is divided among ranks, and joined with those of the other parts of a merged layer."""

    MATRIX = auto()  # as the weights are, by rows or by columns
    ROWS = auto()  # an entry for each row, which every rank needs when the columns are divided
    SCALAR = auto()  # one number for each part
    SHAPE = auto()  # the whole matrix's shape, which is not needed


def split_of(suffix: str, spec: Spec, layer: Layer) -> Split:
    if suffix in ("shape", "weight_shape"):
        return Split.SHAPE
    if spec.shape == (1,):
        return Split.SCALAR
    if suffix in ("weight_scale", "weight_zero_point", "sw") and not layer.scheme.group_size:
        return Split.ROWS
    return Split.MATRIX


def obstacle(layer: Layer, shares_columns: bool) -> str | None:
    """Why the kernels cannot take a rank's part of a layer, if they cannot."""
    if reason := features.obstacle():
        return reason
    if not current_platform.is_cpu():
        if not current_platform.is_cuda():
            return "lowbit's kernels need an NVIDIA GPU"
        if layer.dtype.itemsize != 2:
            return "lowbit's kernels need --dtype bfloat16 or float16"
        try:
            check_gpu(torch.device("cuda", torch.cuda.current_device()))
        except KernelError as error:
            return str(error)
    if (layer.scheme.group_size or 8) % 8:
        return "lowbit's kernels need groups that are a multiple of 8"
    multiple = column_multiple(layer) if shares_columns else layer.scheme.group_size or 1
    if layer.columns % multiple:
        return f"a rank's {layer.columns} inputs are no multiple of {multiple}"
    return None


def check_dtype(name: str, tensor: Tensor, expected: torch.dtype) -> None:
    """Copying would convert codes of another type without a word."""
    if tensor.dtype != expected and not (tensor.dtype in FLOATS and expected in FLOATS):
        raise InputError(f"{name} is stored as {tensor.dtype}, but config.json implies {expected}. Compress again.")


def pack(layer: Layer, stored: Mapping[str, Tensor], parts: Sequence[int]) -> PackedLinear:
    """`layer` is merged from matrices with `parts` rows. Each scalar in `stored` has an entry for each of them."""
    tensors = dict(stored)

    def by_row(scalars: Tensor) -> Tensor:
        return torch.cat([scalar.expand(rows) for scalar, rows in zip(scalars, parts, strict=True)])

    if layer.scheme.weights and layer.grid.block == TENSOR:
        tensors["weight_scale"] = by_row(tensors["weight_scale"])
        layer = replace(layer, scheme=replace(layer.scheme, weights=replace(layer.grid, block=CHANNEL)))
    if "weight_global_scale" in tensors:
        tensors["weight_global_scale"] = by_row(tensors["weight_global_scale"])
    # The parts have one input, and so one scale for it. If a checkpoint's differ, the widest range clips none.
    if "input_scale" in tensors:
        tensors["input_scale"] = tensors["input_scale"].amax(0, keepdim=True)
    if "input_global_scale" in tensors:
        tensors["input_global_scale"] = tensors["input_global_scale"].amin(0, keepdim=True)
    return packed_linear(FORMATS[layer.format].decode(tensors, layer), layer.scheme)


def take_parameters(module: torch.nn.Module, suffixes: Sequence[str], prefix: str = "") -> dict[str, Tensor]:
    """Remove the loaded tensors from a module, so that their memory is freed once they are packed."""
    tensors = {suffix: module.get_parameter(prefix + suffix).data for suffix in suffixes}
    for suffix in suffixes:
        delattr(module, prefix + suffix)
    return tensors


def add_empty_weight(module: Any, dtype: torch.dtype) -> None:
    """vLLM's latent attention and LoRA read a layer's device and dtype from its weight."""
    module.weight = torch.nn.Parameter(next(module.packed.buffers()).new_empty(0, dtype=dtype), requires_grad=False)


def log_kernel(what: str, layer: Layer, packed: PackedLinear) -> None:
    twin = ", as its slow torch twin" if current_platform.is_cpu() else ""
    logger.info_once("lowbit: %s in %s run on %s%s", what, str(layer.scheme), type(packed).__name__, twin)
