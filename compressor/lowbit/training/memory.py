"""Keep a backward pass through a whole model within the device's memory."""

from functools import partial

import psutil
import torch
from torch.utils.checkpoint import checkpoint

from lowbit.calibration.sampling import hidden_size
from lowbit.runtime.lazy_model import LazyModel

_MOST_TOKENS = {"cpu": 1024, "cuda": 8192}
_MOST_LOGITS = 1 << 28
_SAVED_PER_WEIGHT = 12  # bytes that autograd keeps: the codes, and the decoded weight in two types
_SAVED_PER_CHANNEL = 100  # and for each token, block and channel of the residual stream


def total_memory(device: torch.device) -> int:
    """What is free changes from run to run, and a resumed run must make the same choices."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def windows_per_pass(lazy: LazyModel, length: int) -> int:
    vocabulary: int = lazy.model.config.get_text_config().vocab_size
    return max(1, min(_MOST_TOKENS[lazy.device.type], _MOST_LOGITS // vocabulary) // length)


def checkpoint_if_large(lazy: LazyModel, length: int) -> bool:
    """Run each block again in the backward pass, if what autograd would keep of them all is too much. True if so."""
    channels = windows_per_pass(lazy, length) * length * len(lazy.blocks) * hidden_size(lazy)
    weights = sum(spec.size for spec in lazy.specs.values())
    if _SAVED_PER_CHANNEL * channels + _SAVED_PER_WEIGHT * weights <= total_memory(lazy.device) / 3:
        return False
    for block in lazy.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return True
