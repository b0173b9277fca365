"""Matrices that transformers has whole, such as Phi-3's `qkv_proj`, and that exllamav3 stores as several layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.rewrite import Rewrite, Split
from lowbit_kernels.trellis import TILE

Parts = Mapping[str, int]  # the last part of each layer's name, and its rows


def fused_matrices(config: Mapping[str, Any]) -> dict[str, Parts]:
    """The parts of each fused matrix, by the last component of its name, such as `qkv_proj`."""
    if (kind := config.get("model_type")) not in ("phi3", "glm4"):
        return {}
    from lowbit.models.skeleton import checked_parse

    parsed = checked_parse(config)
    found: dict[str, Parts] = {"gate_up_proj": dict.fromkeys(("gate_proj", "up_proj"), parsed.intermediate_size)}
    if kind == "phi3":
        head = getattr(parsed, "head_dim", None) or parsed.hidden_size // parsed.num_attention_heads
        keys = head * parsed.num_key_value_heads
        found["qkv_proj"] = {"q_proj": head * parsed.num_attention_heads, "k_proj": keys, "v_proj": keys}
    return found


class _Cut(Split):
    def apply(self, tensor: Tensor) -> Any:
        return tensor.split(self.sizes, self.axis)

    def undo(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)


class _Copy(Split):
    def apply(self, tensor: Tensor) -> Any:
        return [tensor] * len(self.sizes)

    def undo(self, *parts: Tensor) -> Tensor:
        return parts[0]


def taken_apart(suffix: str, parts: Parts) -> Rewrite:
    """Splits one tensor of a fused matrix among its parts. Each part gets a copy of the input scales."""
    rows = tuple(parts.values())
    cuts = {"trellis": _Cut(tuple(n // TILE for n in rows), axis=1), "svh": _Cut(rows)}
    return Rewrite(split=cuts.get(suffix, _Copy(rows)))
