"""A trainable compressed model that computes exactly what its files would, and the limits on its memory.

Each parameter is held in units of its own learning rate, so that one optimizer serves them all at a rate of 1. Rounding
uses the straight-through estimator.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lowbit.calibration.sampling import hidden_size, vocabulary_size
from lowbit.formats import FORMATS
from lowbit.methods import LayerMethods
from lowbit.models.stored import StoredModel
from lowbit.quant.scheme import Layer
from lowbit.quant.trellis import TrellisWeights
from lowbit.quant.weights import Weights, keep_largest
from lowbit.runtime.layers import round_inputs
from lowbit.runtime.lazy_model import LazyModel
from lowbit_kernels import TrellisLinear

GAIN_RATE = 1e-3  # the learning rate of a scale or a norm's weight, relative to its size
CODE_RATE = 2e-3  # the learning rate of a code, relative to the grid's spacing; five times as much does harm
_MOST_TOKENS = {"cpu": 1024, "cuda": 8192}  # in one forward pass
_SAVED_PER_LOGIT = 24  # bytes for each token and word: both models' logits, and their gradients
_SAVED_PER_WEIGHT = 12  # bytes that autograd keeps: the codes, and the decoded weight in two types
_SAVED_PER_CHANNEL = 100  # bytes that autograd keeps for each token, block and channel of the residual stream


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, with the gradient of `exact`."""
    return rounded + (exact - exact.detach())


class Gain(nn.Module):
    """Multiplies a tensor by a trained factor for every `run` adjacent numbers, and rounds the result to `dtype`."""

    def __init__(self, start: Tensor, dtype: torch.dtype, run: int = 1) -> None:
        super().__init__()
        self.log, self.dtype = nn.Parameter(torch.zeros_like(start[..., ::run], dtype=torch.float32)), dtype

    def forward(self, start: Tensor) -> Tensor:
        exact = (start.view(*self.log.shape, -1) * (self.log[..., None] * GAIN_RATE).exp()).view_as(start)
        return straight_through(exact, exact.detach().to(self.dtype))


class StudentLinear(nn.Module, ABC):
    """A quantized linear layer whose scales are trained, unless they are too coarse or are stored as inverses."""

    def __init__(self, layer: Layer, weights: Weights, bias: Tensor | None) -> None:
        super().__init__()
        self.layer, self.bias, self.grid = layer, bias, weights.grid
        self.fixed = replace(weights, codes=weights.codes.new_empty(0), mask=None)
        self.groups = (layer.rows, weights.row_scales.shape[1] if self.grid else 1, -1)
        self.zeros = None if weights.zeros is None else weights.zeros[..., None]
        is_trained = self.grid and self.grid.has_fine_scales
        self.gain = Gain(weights.block_scales, layer.grid.scale_dtype, layer.grid.superblock) if is_trained else None

    @abstractmethod
    def codes(self) -> Tensor:
        """A new float32 tensor, in the shape `groups`."""

    @abstractmethod
    def mask(self) -> Tensor | None: ...

    def scales(self) -> Tensor:
        scales: Tensor = self.gain(self.fixed.block_scales) if self.gain else self.fixed.block_scales
        return scales

    def group_scales(self) -> Tensor:
        """[rows, groups, 1]: the factor on each group's codes, with any global scale applied."""
        scales = self.layer.grid.block.by_row(self.scales().float(), self.layer.shape)[..., None]
        return scales if self.fixed.global_scale is None else scales / self.fixed.global_scale

    @property
    def weight(self) -> Tensor:
        values = self.grid.decode_(self.codes(), self.group_scales(), self.zeros) if self.grid else self.codes()
        return values.view(self.layer.shape)

    def forward(self, x: Tensor) -> Tensor:
        if self.layer.scheme.activations:
            rounded = round_inputs(x.detach().reshape(-1, x.shape[-1]), self.layer.scheme, self.fixed.input_scale)
            x = straight_through(x, rounded.view(x.shape))
        return nn.functional.linear(x, self.weight, self.bias)

    @torch.no_grad()
    def trained(self) -> Weights:
        codes = self.codes().view(self.layer.shape).to(self.fixed.codes.dtype)
        scales = self.scales().to(self.fixed.block_scales.dtype) if self.grid else None
        zeros = self.fixed.zeros
        if self.gain and scales is not None:  # GGUF's are trained in float32
            scales, zeros = self.layer.grid.stored(scales, zeros)
        return replace(self.fixed, codes=codes, scales=scales, zeros=zeros, mask=self.mask())


class FixedCodes(StudentLinear):
    """Trains only scales. The codes stay packed, and are unpacked at each call."""

    def __init__(self, layer: Layer, weights: Weights, bias: Tensor | None) -> None:
        super().__init__(layer, weights, bias)
        self.packed = FORMATS[layer.format].encode(weights, layer)

    def codes(self) -> Tensor:
        return self._unpacked().codes.reshape(self.groups).to(torch.float32, copy=True)

    def mask(self) -> Tensor | None:
        return self._unpacked().mask

    def _unpacked(self) -> Weights:
        return FORMATS[self.layer.format].decode(self.packed, self.layer)


class TrainedCodes(StudentLinear):
    """Trains the codes too, through a latent float behind each one. Pruned weights stay zero."""

    def __init__(
        self, layer: Layer, weights: Weights, bias: Tensor | None, source: Tensor, methods: LayerMethods
    ) -> None:
        super().__init__(layer, weights, bias)
        self.limits = (-1, 1) if methods.quantize == "ternary" else self.grid.limits if self.grid else None
        self.kept = weights.mask
        if methods.prune and self.kept is None:  # a format that stores the zeros
            self.kept = keep_largest(weights.dense() != 0)
        codes, errors = weights.codes.float().view(self.groups), (source - weights.dense()).view(self.groups)
        if self.grid:
            errors /= self.group_scales().detach()
        # Uniform rounding has an RMS error of spacing / sqrt(12). Estimating the spacing so suits any grid.
        spacing = max(math.sqrt(12) * _root_mean_square(errors), 0.01 * _root_mean_square(codes)) or 1
        self.unit = CODE_RATE * spacing
        self.latent = nn.Parameter(self._initial_latents(codes, errors) / self.unit)

    def codes(self) -> Tensor:
        exact = self.latent * self.unit
        codes = straight_through(exact, self._nearest(exact.detach()))
        if self.kept is None:
            return codes
        return torch.where(self.kept.view(self.groups), codes, 0 if self.zeros is None else self.zeros)

    def mask(self) -> Tensor | None:
        return self.kept

    def _nearest(self, values: Tensor) -> Tensor:
        if self.grid is None or self.limits is None:
            return values.to(self.layer.dtype).float()
        return self.grid.nearest_(values.clamp(*self.limits))

    def _initial_latents(self, codes: Tensor, errors: Tensor) -> Tensor:
        """Each code, moved most of the way toward the source's weight, but never so far that it rounds differently."""
        moved, run = torch.zeros_like(codes), self.grid.run if self.grid else 1
        for halvings in range(1, 8):
            further = torch.add(moved, errors, alpha=0.5**halvings)
            stays = (self._nearest(codes + further) == codes).view(-1, run).all(1, keepdim=True)
            moved = torch.where(stays, further.view(-1, run), moved.view(-1, run)).view_as(codes)
        return codes + 0.9 * moved


class RotatedCodes(nn.Module):
    """Trains the scales on both sides of trellis codes. The codes stay packed, and are unpacked at each call."""

    def __init__(self, layer: Layer, weights: TrellisWeights, bias: Tensor | None) -> None:
        super().__init__()
        self.layer, self.fixed, self.bias = layer, weights, bias
        self.row_gain, self.column_gain = (Gain(x, x.dtype) for x in (weights.block_scales, weights.column_scales))
        ones = map(torch.ones_like, (weights.column_scales, weights.block_scales))
        self.unscaled = TrellisLinear(weights.codes, *ones, shape=layer.shape)

    def forward(self, x: Tensor) -> Tensor:
        rows: Tensor = self.row_gain(self.fixed.block_scales)[: self.layer.rows]
        columns = self.column_gain(self.fixed.column_scales)[: self.layer.columns]
        y: Tensor = nn.functional.linear(x * columns, self.unscaled.dense(torch.bfloat16 if x.is_cuda else x.dtype))
        return (y * rows if self.bias is None else y * rows + self.bias).to(y.dtype)

    @torch.no_grad()
    def trained(self) -> Weights:
        rows, columns = self.row_gain(self.fixed.block_scales), self.column_gain(self.fixed.column_scales)
        return replace(self.fixed, scales=rows.half(), column_scales=columns.half())


class Student(LazyModel):
    def __init__(
        self,
        written: StoredModel,
        source: StoredModel,
        methods: Mapping[str, LayerMethods],
        trains_codes: bool,
        device: torch.device,
    ) -> None:
        super().__init__(written, device)
        self.source, self.methods, self.trains_codes = source, methods, trains_codes
        self.layers: dict[str, StudentLinear | RotatedCodes] = {}
        self._tables: list[str] = []
        self.load(self.parameter_of)
        if self._tables:
            self._decode_tables()
        self.norms = {name: self.module_of(name) for name in self.parameter_of if self._is_norm(name)}
        for name, norm in self.norms.items():
            gain = Gain(norm.get_parameter("weight"), self.specs[name].dtype)
            parametrize.register_parametrization(norm, "weight", gain)

    def trained_norms(self) -> Iterator[tuple[str, Tensor]]:
        for name, norm in self.norms.items():
            weight: Any = norm.weight
            yield name, weight.detach().to(self.specs[name].dtype)

    def _is_norm(self, name: str) -> bool:
        is_vector = name.endswith(".weight") and len(self.specs[name].shape) == 1
        return is_vector and name not in self._conversions and self.parameter_of[name].endswith(".weight")

    def _load_layer(self, name: str, layer: Layer, weights: Weights) -> None:
        module: Any = self.module_of(name)
        bias = getattr(module, "bias", None)
        if isinstance(weights, TrellisWeights):
            self.layers[layer.name] = RotatedCodes(layer, weights, bias)
        elif self.trains_codes:
            source = self.source.matrix(layer.name, self.device)
            self.layers[layer.name] = TrainedCodes(layer, weights, bias, source, self.methods[layer.name])
        else:
            self.layers[layer.name] = FixedCodes(layer, weights, bias)
        if isinstance(module, nn.Embedding):
            self._tables.append(layer.name)
        else:
            self.replace(name, self.layers[layer.name])

    def _decode_tables(self) -> None:
        """An embedding keeps its class, which may scale its outputs. It and a tied head take the trained weight."""
        for module in [module for module in self.model.modules() if isinstance(module, nn.Embedding | nn.Linear)]:
            if module.weight.is_meta and (names := [name for name in self.names_of(module) if name in self._tables]):
                module.weight = nn.Parameter(torch.empty(0, device=self.device), False)
                parametrize.register_parametrization(module, "weight", _Decoded(self.layers[names[0]]), unsafe=True)


class _Decoded(nn.Module):
    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table

    def forward(self, placeholder: Tensor) -> Tensor:
        weight: Tensor = self.table.weight
        return weight


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def fit_to_memory(student: Student, length: int, batch: int, room: int) -> tuple[int, bool]:
    """How many windows go in one pass, and whether blocks are computed again, so that a pass takes at most `room`."""
    blocks, weights = len(student.blocks), sum(spec.size for spec in student.specs.values())

    def needed(windows: int, kept_blocks: int) -> int:
        per_token = _SAVED_PER_LOGIT * vocabulary_size(student)
        per_token += (_SAVED_PER_CHANNEL * kept_blocks + 4 * blocks) * hidden_size(student)
        return windows * length * per_token + _SAVED_PER_WEIGHT * weights * kept_blocks // blocks

    most = max(1, _MOST_TOKENS[student.device.type] // length)
    sizes = [windows for windows in range(min(batch, most), 0, -1) if batch % windows == 0]
    if needed(sizes[0], blocks) <= room:
        return sizes[0], False
    return next((windows for windows in sizes if needed(windows, 1) <= room), 1), True
