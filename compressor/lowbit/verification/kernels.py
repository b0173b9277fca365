"""Run a layer through its kernel, and compare with its plainly decoded weights."""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.checkpoint.data import CPU, read
from lowbit.errors import InputError, ResourceError
from lowbit.formats.reordered import ReorderedLayer
from lowbit.formats.ternary import interleave
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit.run.pool import choose_device
from lowbit.runtime.layers import packed_linear, round_inputs
from lowbit.sources.model import StoredModel
from lowbit_kernels import KernelError, PackedLinear, UnsupportedError, check_gpu
from lowbit_kernels.bitblas_backend import BitBLASLinear, load_bitblas

BACKENDS = ("auto", "cuda", "bitblas", "reference")
BATCHES = (1, 13, 130)  # decode, a ragged small batch, and prefill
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


def deviation(model: StoredModel, name: str, weights: Weights, bias: Tensor | None, backend: Backend) -> float:
    """The kernel's largest error, as a share of the size that each output is expected to have."""
    layer, device = model.layers[name], backend.device
    if isinstance(layer, ReorderedLayer):
        raise UnsupportedError("no kernel serves reordered groups")
    dtype = torch.float16 if layer.dtype == torch.float16 else torch.bfloat16  # never narrow the range
    generator = torch.Generator(device).manual_seed(zlib.crc32(layer.name.encode()))
    norms = torch.cat([values.norm(dim=1) for _, values in weights.decoded_pieces()])
    spread = 1 / max(float(norms.max()), 1)  # keeps the outputs within fp16
    if weights.input_scale is not None:  # inputs that use the fixed range, within the same limit
        scale = abs(float(weights.input_scale))
        spread = min(32 * scale if layer.scheme.is_static else 200 / max(scale, 1e-30), 1000 * spread)
    x = (torch.randn(sum(backend.batches), layer.columns, generator=generator, device=device) * spread).to(dtype)

    seen = round_inputs(x, layer.scheme, weights.input_scale)
    product = torch.cat([seen @ values.t() for _, values in weights.decoded_pieces()], 1)
    usual = norms * spread + max(torch.finfo(dtype).smallest_normal, NEGLIGIBLE)

    def largest_error(bias: Tensor | None) -> float:
        if backend.name == "bitblas":
            kernel = _on_bitblas(model, layer, weights, bias)
        else:
            kernel = packed_linear(weights, layer.scheme, bias)
        found = torch.cat([kernel(batch) for batch in x.split(backend.batches)]).float()
        expected = product if bias is None else product + bias
        return float(((found - expected).abs() / (expected.abs() + usual)).nan_to_num(nan=1e9, posinf=1e9).max())

    # A large bias would hide errors in the weights, so a layer with one is run both ways.
    return largest_error(None) if bias is None else max(largest_error(None), largest_error(bias))


def _on_bitblas(model: StoredModel, layer: Layer, weights: Weights, bias: Tensor | None) -> PackedLinear:
    """A checkpoint in BitBLAS's format goes in byte for byte, and other ternary ones are repacked."""
    if not layer.scheme.is_ternary or layer.columns % 16:
        raise UnsupportedError("BitBLAS runs only ternary layers whose width is a multiple of 16")
    exported = model.parts[layer.name].get("qweight")
    return BitBLASLinear(
        read(exported, weights.codes.device) if exported else interleave(weights.codes), weights.block_scales, bias
    )
