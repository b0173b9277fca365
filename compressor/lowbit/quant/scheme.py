"""How a layer is compressed, apart from any method or file format."""

from dataclasses import dataclass
from typing import Literal

import torch

Group = int | Literal["channel", "tensor"]
Activations = Literal["none", "token", "tensor"]


@dataclass(frozen=True)
class Scheme:
    type: Literal["int", "fp8", "ternary", "float"]  # "float" is not quantized
    bits: int
    group: Group
    symmetric: bool = True
    activations: Activations = "none"
    sparse: bool = False  # stored as 2:4

    def __str__(self) -> str:
        if self.type == "float":
            return "2:4" if self.sparse else "another tool's scheme"
        number = f"int{self.bits}" if self.type == "int" else self.type
        parts = [
            f"2:4 {number}" if self.sparse else number,
            f"group {self.group}" if isinstance(self.group, int) else f"per {self.group}",
        ]
        if not self.symmetric:
            parts.append("asymmetric")
        if self.activations != "none":
            parts.append(f"8-bit activations per {self.activations}")
        return ", ".join(parts)


TERNARY = Scheme("ternary", 2, "tensor", activations="token")
UNQUANTIZED = Scheme("float", 16, "tensor")
PRUNED = Scheme("float", 16, "tensor", sparse=True)


@dataclass(frozen=True)
class Layer:
    """A compressed linear layer with `rows` outputs and `columns` inputs, in a model of type `dtype`."""

    name: str
    rows: int
    columns: int
    dtype: torch.dtype
    scheme: Scheme
    format: str
    scale_dtype: torch.dtype
    inverse_scales: bool = False  # the file holds 1 / scale

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def code_dtype(self) -> torch.dtype:
        return {"float": self.dtype, "fp8": torch.float8_e4m3fn}.get(self.scheme.type, torch.int8)

    @property
    def scale_shape(self) -> tuple[int, int]:
        if isinstance(self.scheme.group, int):
            return self.rows, self.columns // self.scheme.group
        return (self.rows if self.scheme.group == "channel" else 1), 1
