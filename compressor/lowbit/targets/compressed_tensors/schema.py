"""The part of the config that lowbit knows. Importing compressed-tensors' own models takes seconds."""

from typing import Any, Final, Literal

from pydantic import BaseModel, Field, PositiveInt

SPARSE: Final = "sparse-24-bitmask"


class QuantizationArgs(BaseModel):
    type: Literal["int", "float"] = "int"
    num_bits: int = Field(8, ge=2, le=8)
    symmetric: bool = True
    strategy: Literal["group", "channel", "tensor", "token", "block", "tensor_group"]
    group_size: int | None = None
    dynamic: bool | Literal["local"] = False
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    scale_dtype: str | None = None


class ConfigGroup(BaseModel):
    targets: list[str]
    format: str | None = None
    weights: QuantizationArgs
    input_activations: QuantizationArgs | None = None


class SparsityConfig(BaseModel):
    format: Literal["sparse-24-bitmask", "dense"]
    sparsity_structure: str | None = None
    targets: list[str] | None = None
    ignore: list[str] | None = None


class QuantizationConfig(BaseModel):
    quantization_status: Literal["compressed"]
    format: str
    ignore: list[str] | None = None
    config_groups: dict[str, dict[str, Any]]  # each a ConfigGroup, or a scheme that only compressed-tensors knows
