"""What every dialect provides."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.models import Survey
from lowbit.quant.scheme import Layer

BLOCK = "quantization_config"
_PARTS = (
    *(f"weight{end}" for end in ("", "_packed", "_shape", "_scale_inv", "_g_idx")),
    *(f"{side}_{kind}" for side in ("weight", "input", "output") for kind in ("scale", "zero_point", "global_scale")),
    "activation_scale",
)


@dataclass(frozen=True)
class Training:
    """What a BitNet checkpoint says about the way its layers compute."""

    ternary: bool = False  # its float weights are rounded at each call, so they are no use as they are
    dense_modules: list[str] | None = None  # patterns of the layers that are not
    input_norm_eps: float | None = None  # each layer normalises its input first

    def leaves_dense(self, name: str) -> bool:
        """As transformers reads `modules_to_not_convert`."""
        for pattern in self.dense_modules or ():
            with contextlib.suppress(re.error):
                if name.endswith(pattern) or re.match(rf"(?:{pattern})(?:(?<=\.)|\.|$)", name):
                    return True
        return False


@dataclass(frozen=True)
class Declared:
    """A checkpoint under transformers' own names, with no compression block in its config."""

    config: dict[str, Any]
    tensors: dict[str, Location]
    layers: list[Layer] = field(default_factory=list)
    training: Training = field(default_factory=Training)
    scaled_biases: bool = False  # a layer's scale multiplies its bias too


class Dialect(ABC):
    name: ClassVar[str]

    def recognises(self, checkpoint: Checkpoint) -> bool:
        block = checkpoint.config.get(BLOCK)
        return isinstance(block, dict) and block.get("quant_method") == self.name

    @abstractmethod
    def read(self, checkpoint: Checkpoint) -> Declared:
        """The layers as a loader would see them, from the config and the headers."""

    @abstractmethod
    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        """The JSON files that declare these layers, by name."""

    def objections(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        """Why these layers cannot be declared, if they cannot."""
        yield from ()

    def stored_as(self, name: str) -> tuple[str, int]:
        """A module's or tensor's name on disk. Those that share one are joined by rows, in the order given."""
        return name, 0


def without_block(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != BLOCK}


def without_cache_scales(tensors: Mapping[str, Location]) -> dict[str, Location]:
    """Scales of a quantized attention cache mean nothing without their config."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith((".k_scale", ".v_scale", ".q_scale"))}


def parts_of(module: str, tensors: Mapping[str, Location]) -> dict[str, Spec]:
    """The tensors that other tools store for a compressed layer, by suffix."""
    return {suffix: tensors[name].spec for suffix in _PARTS if (name := f"{module}.{suffix}") in tensors}


def loaded_dtype(config: Mapping[str, Any], stored: torch.dtype) -> torch.dtype:
    """Loaders cast weights and scales to the config's dtype, so where that is a narrow one it decides."""
    stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(stated, stored)


def dense_names(layers: Sequence[Layer], survey: Survey) -> list[str]:
    """Every name that a loader may know a dense linear layer by."""
    compressed = {layer.name for layer in layers}
    dense = (m for m in survey.modules.values() if m.name not in compressed and not m.is_embedding)
    return list(dict.fromkeys([*(alias for module in dense for alias in module.names), *survey.unstored]))
