"""Register kernels as torch operators, and the base of the layers that call them."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor

from lowbit_kernels.codec import Packed
from lowbit_kernels.launcher import OLDEST_ARCH, require
from lowbit_kernels.layout import TILE_ROWS

# Not torch.library.custom_op, whose first call spends seconds importing the compiler stack.
_library = torch.library.Library("lowbit", "DEF")

HALF_TYPES = (torch.bfloat16, torch.float16)


def define(schema: str, *, cuda: Callable[..., Any], twin: Callable[..., Any], meta: Callable[..., Any]) -> Any:
    """Define `torch.ops.lowbit.<name>`: the kernel on a GPU, and its torch twin on the CPU."""
    name = _library.define(schema)
    for key, function in (("CUDA", cuda), ("CPU", twin), ("Meta", meta)):
        _library.impl(name, function, key)
    return getattr(torch.ops.lowbit, name).default


class PackedLinear(torch.nn.Module):
    """A linear layer, for inference, whose weights stay packed. It lives where its codes were."""

    bias: Tensor | None
    joins_at = TILE_ROWS  # the outputs of layers that are joined must be multiples of this
    _decode: Callable[[], Tensor] | None = None

    def __init__(self, like: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        require(like.device, OLDEST_ARCH, "lowbit's kernels")
        if like.ndim != 2 or like.numel() == 0:
            raise ValueError(f"the weights must be a matrix with entries, not {list(like.shape)}")
        self.out_features, self.in_features = like.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias is {list(bias.shape)}, not [{self.out_features}]")
        self._home = like.device
        self.hold(bias=bias)

    def offer_weight(self, decode: Callable[[], Tensor]) -> None:
        """Give the layer a `weight`, for model code that reads one. It is decoded when it is first asked for."""
        self._decode = decode

    @functools.cached_property
    def weight(self) -> Tensor:
        if self._decode is None:
            raise AttributeError("weight")
        return self._decode()

    def hold(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.to(self._home).contiguous())
        if self._home.type == "cuda":  # a kernel reads weights before the one ahead of it has ended
            torch.cuda.current_stream(self._home).synchronize()

    def hold_floats(self, **tensors: Tensor | None) -> None:
        """Keep float32 values as integers, so that casting the module to another dtype leaves them alone."""
        for name, tensor in tensors.items():
            self.hold(**{name: None if tensor is None else tensor.float().contiguous().view(torch.int32)})

    def floats(self, name: str) -> Tensor | None:
        held = getattr(self, name)
        return None if held is None else held.view(torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        self.check_input(x)
        y = self.multiply(x.reshape(-1, self.in_features), self.bias_as(x.dtype))
        return y.view(*x.shape[:-1], self.out_features)

    def check_input(self, x: Tensor) -> None:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"the input is {x.shape[-1]} wide, but the layer takes {self.in_features}")
        if x.is_cuda and x.dtype not in HALF_TYPES:
            raise ValueError(f"the kernels take bfloat16 or float16 inputs, not {x.dtype}")
        if x.device != (device := next(self.buffers()).device):
            raise ValueError(f"the input is on {x.device}, but the layer is on {device}")

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """[M, K] -> [M, N]"""
        raise NotImplementedError

    @property
    def rounds_to(self) -> torch.dtype | None:
        """The 8-bit type that each token is rounded to, if `from_rounded` can take tokens that are rounded already."""
        return None

    def from_rounded(self, x: Tensor, x_scales: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def packed(self, dtype: torch.dtype) -> Packed:
        """The weights as the product kernels take them, for inputs of `dtype`."""
        raise NotImplementedError

    def with_buffers(self, out_features: int, **buffers: Tensor | None) -> Self:
        """A layer that shares all else with this one."""
        layer = copy.copy(self)
        layer._buffers, layer.out_features = self._buffers | buffers, out_features
        return layer

    def split(self, count: int) -> list[Self]:
        """`count` layers of whole tiles, which share this one's memory and would join into it."""
        parts = {name: held.chunk(count) for name, held in self.named_buffers() if name != "input_scale"}
        rows = self.out_features // count
        return [self.with_buffers(rows, **{name: held[i] for name, held in parts.items()}) for i in range(count)]

    @staticmethod
    def alike(layers: Sequence[torch.nn.Module]) -> bool:
        """Whether they are single packed layers of whole tiles, which differ only in their outputs."""

        def traits(layer: torch.nn.Module) -> object:
            settings = {key: value for key, value in vars(layer).items() if key[0] != "_" and key != "out_features"}
            shapes = {
                name: held.tolist() if name == "input_scale" else held.shape[1:] for name, held in layer.named_buffers()
            }
            return type(layer), settings, shapes

        first = traits(layers[0])
        whole = all(isinstance(layer, PackedLinear) and layer.out_features % layer.joins_at == 0 for layer in layers)
        return whole and not [*layers[0].children()] and all(traits(layer) == first for layer in layers)

    @staticmethod
    def joined(layers: Sequence[torch.nn.Module]) -> "PackedLinear | None":
        """One layer with all their outputs, if they are alike. Buffers go tile by tile, so they simply join."""
        if not PackedLinear.alike(layers):
            return None
        packed = cast(Sequence[PackedLinear], layers)
        joined = packed[0].with_buffers(sum(layer.out_features for layer in packed))
        joined._home, joined._decode = next(joined.buffers()).device, None
        joined.hold_joined(packed)
        return joined

    def hold_joined(self, layers: Sequence[Self]) -> None:
        names = [name for name, _ in self.named_buffers() if name != "input_scale"]
        self.hold(**{name: torch.cat([layer.get_buffer(name) for layer in layers]) for name in names})

    def check_rounded(self, x: Tensor, x_scales: Tensor, dtype: torch.dtype) -> None:
        if x.dtype != dtype or x.shape != (len(x_scales), self.in_features) or x_scales.dtype != torch.float32:
            raise ValueError(
                f"expected {dtype} [M, {self.in_features}] with float32 scales [M], not {x.dtype} {[*x.shape]}"
            )

    def bias_as(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.bias is None else self.bias.to(dtype)

    def row_scales(self, scales: Tensor) -> Tensor:
        """One float32 for each output, from a scale for each row or for the whole matrix."""
        if scales.numel() not in (1, self.out_features):
            raise ValueError(f"this kernel takes one scale, or one for each row, not {list(scales.shape)}")
        return scales.float().reshape(-1).expand(self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class SideBySide(PackedLinear):
    """Layers that share an input, and are too unlike to be joined. Their own biases are not used."""

    def __init__(self, layers: Sequence[PackedLinear], bias: Tensor | None = None) -> None:
        shape = sum(layer.out_features for layer in layers), layers[0].in_features
        super().__init__(next(layers[0].buffers()).new_empty(()).expand(shape), bias)
        self.layers = torch.nn.ModuleList(layers)

    @classmethod
    def of(cls, layers: Sequence[PackedLinear], bias: Tensor | None = None) -> PackedLinear:
        """One layer with all their outputs, in one product if it can be."""
        if (joined := layers[0] if len(layers) == 1 else PackedLinear.joined(layers)) is None:
            return cls(layers, bias)
        return joined.with_buffers(joined.out_features, bias=bias)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.cat([cast(PackedLinear, layer).multiply(x, None) for layer in self.layers], 1)
        return y if bias is None else y + bias
