"""A layer's experts in one product, on the kernels that serve a single matrix."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lowbit_kernels import pointwise
from lowbit_kernels.activations import fake_quantize
from lowbit_kernels.errors import UnsupportedError
from lowbit_kernels.layout import TILE_ROWS, aligned
from lowbit_kernels.ops import PackedLinear
from lowbit_kernels.product import launch_routed
from lowbit_kernels.rounding import round_activations, rounding_twin
from lowbit_kernels.routing import Routes, combine, dispatch
from lowbit_kernels.trellis_linear import TrellisLinear
from lowbit_kernels.unpacking import UnpackingLinear
from lowbit_kernels.w8a8 import W8A8Linear


class ExpertLinear(torch.nn.Module):
    """One projection of all `experts`. The outputs of `layers`, end to end, are those of the experts in turn.

    So there may be a layer for each expert, or a gate and an up projection for each, or one tall layer for all.
    """

    input_scales: Tensor | None  # float32 kept as int32: one, or one for each expert

    def __init__(self, layers: Sequence[PackedLinear], experts: int) -> None:
        super().__init__()
        layers = [layer.as_weight_only() if isinstance(layer, W8A8Linear) else layer for layer in layers]
        outputs = sum(layer.out_features for layer in layers)
        if not layers or experts < 1 or outputs % experts:
            raise ValueError(f"{outputs} outputs cannot be divided among {experts} experts")
        self.experts, self.in_features, self.out_features = experts, layers[0].in_features, outputs // experts
        if obstacle := self.obstacle(layers, experts):
            raise UnsupportedError(f"the expert kernel needs {obstacle}")
        scales = _input_scales(layers, experts)
        if scales is not None:
            scales = (scales[0, :1] if (scales == scales[0, 0]).all() else scales[:, 0]).clone()
            layers = _without_input_scales(layers)
        self.register_buffer("input_scales", scales)
        stack = layers[0] if len(layers) == 1 else PackedLinear.joined(layers)
        assert stack is not None
        self.stack = stack

    @staticmethod
    def obstacle(layers: Sequence[PackedLinear], experts: int) -> str | None:
        """What the kernel needs and these layers lack, if anything."""
        outputs, multiple = [layer.out_features for layer in layers], layers[0].joins_at
        if any(size % multiple for size in (sum(outputs) // experts, *outputs)):
            return f"matrices whose outputs are a multiple of {multiple}"
        scales = _input_scales(layers, experts)
        if scales is not None and (scales != scales[:, :1]).any():
            return "one input scale for an expert's gate and up projections"
        if not PackedLinear.alike(layers if scales is None else _without_input_scales(layers)):
            return "one scheme and input width for all experts"
        return None

    def forward(self, rows: Tensor, routes: Routes, *, settled: bool = False) -> Tensor:
        """A row of outputs for each choice. `rows` come from `dispatch`, or from a product with the same routes.

        `settled` says that such a product ran before on this stream. The weights then load while it ends.
        """
        self.stack.check_input(rows)
        total = routes.choices.numel()
        shared = routes.places is None and len(rows) == len(routes.choices)
        if rows.ndim != 2 or not (len(rows) == total or shared) or routes.experts != self.experts:
            raise ValueError(f"rows {[*rows.shape]} and their routes are not what `dispatch` gives for these experts")
        if rows.device != routes.choices.device:
            raise ValueError(f"the rows are on {rows.device}, but their routes are on {routes.choices.device}")
        if total == 0:
            return rows.new_empty(0, self.out_features)
        if not rows.is_cuda:
            return self.twin(rows, routes)
        if isinstance(self.stack, TrellisLinear):
            return self.stack.multiply_routed(rows, routes, settled)
        weights, bias = self.stack.packed(rows.dtype), self.stack.bias_as(rows.dtype)
        x, x_scales = self._rounded(rows, routes, weights.codec.activations)
        y = rows.new_empty(total, self.out_features)
        launch_routed(weights, aligned(x), x_scales, bias, y, routes, settled)
        return y

    def twin(self, rows: Tensor, routes: Routes) -> Tensor:
        """The same, an expert at a time."""
        rows = _one_for_each_choice(rows, routes)
        y = rows.new_zeros(len(rows), self.out_features)
        for index in routes.row_experts.unique().tolist():
            if 0 <= index < self.experts:
                chosen = routes.row_experts == index
                y[chosen] = self.expert(index)(rows[chosen])
        return y

    def expert(self, index: int) -> PackedLinear:
        """One expert as a layer, which shares the stack's memory."""
        buffers = {name: held.unflatten(0, (self.experts, -1))[index] for name, held in self.stack.named_buffers()}
        if self.input_scales is not None:
            buffers["input_scale"] = self.input_scales.expand(self.experts)[index, None]
        return self.stack.with_buffers(self.out_features, **buffers)

    def _rounded(self, rows: Tensor, routes: Routes, codes: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        """The input as the codec takes it. If that is as 8-bit `codes`, each row has a scale."""
        given = None if self.input_scales is None else self.input_scales.view(torch.float32)
        if given is not None and len(given) > 1:
            rows, given = _one_for_each_choice(rows, routes), given[routes.row_experts.clamp(0, self.experts - 1)]
            if codes is not None:
                return rounding_twin(rows, codes, given)
        if codes is not None:
            rounded: tuple[Tensor, Tensor] = round_activations(rows, codes, given)
            return rounded
        if isinstance(self.stack, UnpackingLinear) and self.stack.activations is not None:
            return fake_quantize(rows, self.stack.activations, given), None
        return rows, None

    def extra_repr(self) -> str:
        return f"experts={self.experts}, in_features={self.in_features}, out_features={self.out_features}"


class _GateAndUp(torch.nn.Module):
    """Two projections that are too unlike to share a product."""

    def __init__(self, gate: ExpertLinear, up: ExpertLinear) -> None:
        super().__init__()
        self.gate, self.up = gate, up
        self.experts, self.in_features, self.out_features = up.experts, up.in_features, 2 * up.out_features

    def forward(self, rows: Tensor, routes: Routes, *, settled: bool = False) -> Tensor:
        return torch.cat([self.gate(rows, routes, settled=settled), self.up(rows, routes, settled=True)], 1)


ExpertProduct = ExpertLinear | _GateAndUp


def expert_product(layers: Sequence[PackedLinear], experts: int) -> ExpertProduct:
    """As `ExpertLinear`, but the experts' gates may have another scheme than their up projections."""
    if len(layers) == 2 * experts and ExpertLinear.obstacle(layers, experts):
        return _GateAndUp(ExpertLinear(layers[::2], experts), ExpertLinear(layers[1::2], experts))
    return ExpertLinear(layers, experts)


class PackedExperts(torch.nn.Module):
    """A mixture of experts, each of which computes down(activation(up(x))).

    `activation` is a function of each row, or the name of one that gates the second half of a row with the first.
    """

    def __init__(self, up: ExpertProduct, down: ExpertProduct, activation: str | Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        if up.experts != down.experts:
            raise ValueError(f"the up projection has {up.experts} experts, but the down projection {down.experts}")
        if isinstance(activation, str):
            if activation not in pointwise.ACTIVATIONS:
                raise UnsupportedError(f"{activation!r} is not among {[*pointwise.ACTIVATIONS]}; pass a function")
            if up.out_features != 2 * down.in_features:
                raise ValueError(f"a gate halves {up.out_features} outputs, but {down.in_features} inputs follow")
            activation = partial(pointwise.gated, activation=activation)
        self.up, self.down, self.activation = up, down, activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Tokens [T, K], with their experts and those experts' weights, both [T, top_k]."""
        rows, routes = dispatch(hidden_states, top_k_index, self.up.experts)
        if len(rows) == 0:
            return rows.new_empty(0, self.down.out_features)
        inner = self.activation(self.up(rows, routes))
        return combine(self.down(inner, routes, settled=True), routes, top_k_weights)


def _input_scales(layers: Sequence[PackedLinear], experts: int) -> Tensor | None:
    """For each expert and tile."""
    held = [getattr(layer, "input_scale", None) for layer in layers]
    scales = [scale.reshape(1) for scale in held if scale is not None]
    if len(scales) < len(layers):
        return None
    by_tile = torch.cat([s.expand(layer.out_features // TILE_ROWS) for s, layer in zip(scales, layers, strict=True)])
    return by_tile.view(experts, -1)


def _without_input_scales(layers: Sequence[PackedLinear]) -> list[PackedLinear]:
    return [layer.with_buffers(layer.out_features, input_scale=None) for layer in layers]


def _one_for_each_choice(rows: Tensor, routes: Routes) -> Tensor:
    return rows if len(rows) == routes.choices.numel() else rows.repeat_interleave(routes.choices.shape[1], 0)
