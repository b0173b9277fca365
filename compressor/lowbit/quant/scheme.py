"""Descriptions without tensors: a quantization scheme, a compressed layer, and a fold of scales between layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.quant.grid import TENSOR, TOKEN, Block, Grid, IntGrid, TernaryGrid


@dataclass(frozen=True)
class Scheme:
    """The grids of a layer's weights and input activations. None keeps the model's own float type."""

    weights: Grid | None = None
    activations: Grid | None = None
    sparse: bool = False  # stored as 2:4

    @property
    def is_ternary(self) -> bool:
        return isinstance(self.weights, TernaryGrid)

    @property
    def is_weight_only(self) -> bool:
        return self.weights is not None and self.activations is None

    @property
    def is_static(self) -> bool:
        """Whether activations have one calibrated scale. Otherwise their scales are found at run time."""
        return self.activations is not None and self.activations.block == TENSOR

    @property
    def has_input_scale(self) -> bool:
        """Whether calibration must measure the range of the activations."""
        return self.is_static or (self.activations is not None and self.activations.has_global_scale)

    @property
    def is_w8a8(self) -> bool:
        """Whether weights and activations share one 8-bit type and have no groups, so codes multiply directly."""
        weights, inputs = self.weights, self.activations
        if weights is None or inputs is None:
            return False
        return weights.bits == 8 and weights.name == inputs.name and not (weights.block.columns or inputs.block.columns)

    def takes_folds(self, calibrated: bool) -> bool:
        """Whether `equalize` may rescale the layer's columns. Ternary weights would be spoiled.

        Without calibration, equalizing moves outliers from weights to activations, which must then have more bits.
        """
        if self.weights is None or self.is_ternary:
            return False
        return calibrated or self.activations is None or self.activations.bits > self.weights.bits

    def input_scale(self, largest: torch.Tensor) -> torch.Tensor:
        """The stored scale for activations up to `largest`. Codes multiply by a static one, divide by a global one."""
        assert self.activations is not None
        if self.is_static:
            return self.activations.stored_scales(largest.reshape(1) / self.activations.limits[1])
        return 448 * self.activations.limits[1] / largest.reshape(1).float().clamp(min=1e-20)

    @property
    def group_size(self) -> int | None:
        return self.weights.block.columns if self.weights else None

    @property
    def has_zero_points(self) -> bool:
        return self.weights is not None and self.weights.zero_points

    def __str__(self) -> str:
        if self.weights is None:
            return "2:4" if self.sparse else "another tool's scheme"
        parts = [f"2:4 {self.weights.name}" if self.sparse else self.weights.name, str(self.weights.block)]
        if self.has_zero_points:
            parts.append("asymmetric")
        if inputs := self.activations:
            kind = f"{inputs.bits}-bit" if inputs.is_float == self.weights.is_float else inputs.name
            span = f"group of {inputs.block.columns}" if inputs.block.columns else "token"
            parts.append(f"{kind} activations per {'tensor' if self.is_static else span}")
        return ", ".join(parts)


PRUNED = Scheme(sparse=True)


def ternary_scheme(block: Block, scale_dtype: torch.dtype, inverse_scales: bool = False) -> Scheme:
    """BitNet's scheme: ternary weights, and int8 activations with a scale for each token."""
    return Scheme(TernaryGrid(2, block, scale_dtype, inverse_scales=inverse_scales), IntGrid(8, TOKEN))


@dataclass(frozen=True)
class Layer:
    """A compressed linear layer with `rows` outputs and `columns` inputs, in a model of type `dtype`."""

    name: str
    rows: int
    columns: int
    dtype: torch.dtype
    scheme: Scheme
    format: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def grid(self) -> Grid:
        """The weights' grid, for callers that know them to be quantized."""
        assert self.scheme.weights is not None
        return self.scheme.weights

    @property
    def scale_shape(self) -> tuple[int, int]:
        return self.grid.block.counts(self.shape)


@dataclass(frozen=True)
class Fold:
    """A rescaling that keeps the model's function: `producer`'s outputs times s, each consumer's columns over s.

    s has a factor for each channel. Channels come in heads of size `head`, which start at the producer's rows `first`,
    `first + stride` and so on. Consumers read each head `repeats` times in a row, as in grouped-query attention.
    """

    producer: str  # a norm or a layer
    consumers: tuple[str, ...]
    first: int = 0
    head: int = 1
    stride: int = 1
    repeats: int = 1
    power: int = 1  # the consumers read the outputs to this power: 2 after a squared ReLU
    gate: str | None = None  # the layer whose outputs gate the producer's; may be its own other rows
    norm: str | None = None  # the norm before the producer
    offset: int = 0  # a norm's gain is offset + weight
    heeds_gains: bool = False  # a norm's gains guide the factors; in outputs up to 0.3.0 they did not

    @property
    def shared_consumer(self) -> str | None:
        """The first consumer that every token passes through, if any does."""
        return next((name for name in self.consumers if ".experts." not in name), None)

    def rows(self, channels: int) -> Tensor:
        """The producer's row for each channel."""
        index = torch.arange(channels)
        return self.first + index // self.head * self.stride + index % self.head

    def spread(self, factors: Tensor) -> Tensor:
        """Expand a factor for each channel to a factor for each column of the consumers."""
        return factors.view(-1, 1, self.head).expand(-1, self.repeats, -1).flatten()
