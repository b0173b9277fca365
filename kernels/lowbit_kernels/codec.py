"""What the two product kernels are told about a weight layout, and about one call."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class RouteOperands(ctypes.Structure):
    """`Routes` in `cuda/routes.cuh`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("batches", "choices")),
        *((name, ctypes.c_int) for name in ("experts", "settled")),
    )


class OwnerOperands(ctypes.Structure):
    """`Owners` in `cuda/routes.cuh`."""

    _fields_ = (("experts", ctypes.c_void_p), *((name, ctypes.c_int) for name in ("stride", "count")))


class Operands(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "scales", "extra", "x", "x_scales", "bias", "y")),
        *((name, ctypes.c_int) for name in "MNK"),
        ("routes", RouteOperands),
    )


@dataclass(frozen=True)
class Codec:
    """A C++ codec type and the file that defines it. Bytes are for one tile and step, 16 x 128 weights."""

    source: str
    name: str
    code_bytes: int
    scale_bytes: int = 0
    extra_bytes: int = 0
    activations: torch.dtype | None = None  # the 8-bit type that inputs are rounded to
    sparse: bool = False
    tiles_well: bool = True  # whether the tiled kernel takes it
    slow_to_unpack: bool = False  # enough so that more warps gain more than shared loads of x do

    @property
    def input_bytes(self) -> int:
        return 1 if self.activations else 2


class Packed(NamedTuple):
    """A layer's weights as a kernel takes them. `codes` is uint8 [tiles, steps, bytes]."""

    codec: Codec
    codes: Tensor
    scales: Tensor | None
    extra: Tensor | None
