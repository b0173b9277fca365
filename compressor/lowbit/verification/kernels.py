"""Run a layer through its kernel, and compare with its plainly decoded weights."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lowbit.checkpoint.data import CPU, read
from lowbit.errors import InputError, ResourceError
from lowbit.formats.read_only import ReorderedLayer
from lowbit.formats.ternary import interleave
from lowbit.models.matrix import EXPERT_NAME
from lowbit.models.stored import Batch, StoredModel
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit.runtime.layers import packed_linear, round_inputs
from lowbit.workers import choose_device
from lowbit_kernels import ExpertLinear, KernelError, PackedLinear, UnsupportedError, check_gpu, dispatch
from lowbit_kernels.bitblas_backend import BitBLASLinear, load_bitblas
from lowbit_kernels.layout import TILE_ROWS
from lowbit_kernels.trellis import BLOCK

BACKENDS = ("auto", "cuda", "bitblas", "reference")
BATCHES = (1, 13, 130)  # decode, a ragged small batch, and prefill
_FEW_FOR_AN_EXPERT = 4  # the expert kernel has one more path, for a few sorted rows
# Rounding to bf16 reaches about 0.01. One wrong scale among a hundred in a row gives about 0.1.
TOLERANCE = 0.025
NEGLIGIBLE = 1e-15  # far smaller outputs, from rows that have decayed to almost nothing, may underflow in a kernel


@dataclass(frozen=True)
class Backend:
    name: str | None  # None: no kernel can run
    device: torch.device = CPU
    obstacle: str = ""

    @property
    def batches(self) -> tuple[int, ...]:
        return (1,) * 4 if self.name == "bitblas" else BATCHES  # the one size at which BitBLAS is right

    def check_fit(self, model: StoredModel) -> None:
        if self.name == "bitblas" and not any(layer.scheme.is_ternary for layer in model.layers.values()):
            folder = model.checkpoint.folder
            raise InputError(f"BitBLAS runs only ternary layers, and {folder} has none. Leave out --backend.")

    @property
    def device_name(self) -> str:
        return "the CPU" if self.device == CPU else torch.cuda.get_device_name(self.device)


def choose_backend(name: str, require_gpu: bool) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"Unknown backend '{name}'. Use {', '.join(BACKENDS)}.")
    if name == "reference":
        if require_gpu:
            raise InputError("The reference backend runs no GPU kernel. Leave out --require-gpu, or --backend.")
        return Backend(name)
    device = choose_device("auto")
    try:
        check_gpu(device)
        if name == "bitblas":
            load_bitblas()
    except KernelError as obstacle:
        if require_gpu or name != "auto":
            option = "--require-gpu" if require_gpu else f"--backend {name}"
            raise ResourceError(f"No kernel can run: {obstacle}. Mend that, or leave out {option}.") from None
        return Backend(None, obstacle=str(obstacle))
    return Backend("cuda" if name == "auto" else name, device)


def kernel_deviations(
    model: StoredModel, batch: Batch, weights: Weights, bias: Tensor | None, backend: Backend
) -> list[float]:
    """The kernel's largest error in each layer, as a share of the size that each output is expected to have."""
    layer, count, device = batch.layers[0], len(batch.layers), backend.device
    if isinstance(layer, ReorderedLayer):
        raise UnsupportedError("no kernel serves reordered groups")
    is_whole = layer.rows % (BLOCK if layer.scheme.weights and layer.grid.rotated else TILE_ROWS) == 0
    as_experts = backend.name != "bitblas" and bool(EXPERT_NAME.match(layer.name)) and is_whole
    sizes = (*backend.batches, _FEW_FOR_AN_EXPERT) if as_experts else backend.batches
    dtype = torch.float16 if layer.dtype == torch.float16 else torch.bfloat16  # never narrow the range
    generator = torch.Generator(device).manual_seed(zlib.crc32(layer.name.encode()))
    norms = torch.cat([values.norm(dim=1) for _, values in weights.decoded_pieces()])
    spread = 1 / max(float(norms.max()), 1)  # keeps the outputs within fp16
    if weights.input_scale is not None:  # inputs that use the fixed range, within the same limit
        scale = abs(float(weights.input_scale))
        spread = min(32 * scale if layer.scheme.is_static else 200 / max(scale, 1e-30), 1000 * spread)
    x = (torch.randn(sum(sizes), layer.columns, generator=generator, device=device) * spread).to(dtype)

    seen = round_inputs(x, layer.scheme, weights.input_scale, as_experts)
    product = torch.cat([seen @ values.t() for _, values in weights.decoded_pieces()], 1)
    usual = norms * spread + max(torch.finfo(dtype).smallest_normal, NEGLIGIBLE)

    def largest_errors(bias: Tensor | None) -> Tensor:
        kernel: Callable[[Tensor], Tensor]
        if backend.name == "bitblas":
            kernel = _on_bitblas(model, layer, weights, bias)
        elif as_experts:
            kernel = partial(_through_all, ExpertLinear([packed_linear(weights, layer.scheme, bias)], count))
        else:
            kernel = packed_linear(weights, layer.scheme, bias)
        found = torch.cat([kernel(tokens) for tokens in x.split(sizes)]).float()
        expected = product if bias is None else product + bias
        errors: Tensor = ((found - expected).abs() / (expected.abs() + usual)).nan_to_num(nan=1e9, posinf=1e9)
        return errors.view(len(x), count, -1).amax((0, 2))

    # A large bias would hide errors in the weights, so a layer with one is run both ways.
    return (largest_errors(None) if bias is None else largest_errors(None).maximum(largest_errors(bias))).tolist()


def _through_all(experts: ExpertLinear, x: Tensor) -> Tensor:
    """Every token chooses every expert, so that the outputs are those of their matrices, joined by rows."""
    rows, routes = dispatch(x, torch.arange(experts.experts, device=x.device).repeat(len(x), 1), experts.experts)
    y = experts(rows, routes)
    in_order: Tensor = y if routes.places is None else y[routes.places]
    return in_order.view(len(x), -1)


def _on_bitblas(model: StoredModel, layer: Layer, weights: Weights, bias: Tensor | None) -> PackedLinear:
    """A checkpoint in BitBLAS's format goes in byte for byte, and other ternary ones are repacked."""
    if not layer.scheme.is_ternary or layer.columns % 16:
        raise UnsupportedError("BitBLAS runs only ternary layers whose width is a multiple of 16")
    exported = model.parts[layer.name].get("qweight")
    return BitBLASLinear(
        read(exported, weights.codes.device) if exported else interleave(weights.codes), weights.block_scales, bias
    )
