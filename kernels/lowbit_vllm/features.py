"""vLLM's features that touch a layer's weights: reloading, dummy and sharded loading, offloading and LoRA."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config

from lowbit.errors import InputError, ResourceError
from lowbit_vllm import internals

_ANY_CODES = b"\x66"  # 0110 is a 2:4 mask, and 01 and 10 are ternary codes in every format


def obstacle() -> str | None:
    """What the server was asked to do, and no layer on lowbit's kernels can."""
    config = get_current_vllm_config()
    if str(config.load_config.load_format).endswith(("sharded_state", "_sharded")):
        raise ResourceError(
            "A sharded state holds weights as lowbit's kernels repacked them, and those cannot be loaded again. "
            "Serve the compressed folder itself, and leave out --load-format."
        )
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "lowbit's kernels keep their weights in GPU memory, so offloading would free none"
    return None


def lora_obstacle(experts_name: str) -> str | None:
    lora = get_current_vllm_config().lora_config
    if lora and {experts_name, "experts"} & set(lora.target_modules or ["experts"]):
        return "LoRA on experts needs vLLM's own kernels; --lora-target-modules can leave the experts out"
    return None


def is_dummy() -> bool:
    return bool(get_current_vllm_config().load_config.load_format == "dummy")


def offer_dummy_value(param: Any, is_scalar: bool) -> None:
    """vLLM's random values are no valid mask, ternary code or global scale."""
    if not param.is_floating_point():
        param.dummy_weight_value = int.from_bytes(_ANY_CODES * param.itemsize)
    elif is_scalar:
        param.dummy_weight_value = 1


def pack_at_the_end(param: Any) -> None:
    """A reload packs a layer once it has counted enough copied values. This count is never reached."""
    param.weight_loader_numel = sys.maxsize


def install(layer: Any, packed: nn.Module, name: str) -> None:
    """Make `packed` the layer's. On a reload it is copied into the old one, whose addresses CUDA graphs hold."""
    internals.hide_from_reloads(packed.eval())
    if not hasattr(layer, "packed"):
        layer.packed = packed
        return
    if list(_layout(packed)) != list(_layout(layer.packed)):
        raise InputError(f"The new weights of {name} are in another scheme than the old. Restart the server with them.")
    for old, new in zip(layer.packed.buffers(), packed.buffers(), strict=True):
        old.copy_(new)
    if old.is_cuda:  # a kernel reads weights before the one ahead of it has ended
        torch.cuda.current_stream(old.device).synchronize()


def _layout(packed: nn.Module) -> Iterator[object]:
    """All that a recorded launch depends on, besides addresses."""
    for module in packed.modules():
        yield type(module), {key: value for key, value in vars(module).items() if isinstance(value, int | str)}
    yield from ((name, buffer.dtype, buffer.shape) for name, buffer in packed.named_buffers())
