"""Experts, which transformers stacks in 3-D tensors: loaded as separate linear layers, then grouped to run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from lowbit.models.families import ExpertNames
from lowbit.models.matrix import ExpertLayout, takes_equal_batches
from lowbit_kernels import ExpertLinear, PackedLinear, combine, dispatch, expert_product, pointwise


class SeparateExperts(nn.Module):
    """Experts as separate linear layers, such as `3.down_proj`, run in a loop. Biases and norms keep their names."""

    def __init__(self, stacked: Any, layout: ExpertLayout, names: ExpertNames) -> None:
        super().__init__()
        self.layout, self.num_experts = layout, layout.count
        (self.first, self.inputs), _ = layout.leaves(names).items()
        self.output, dtype = names.down, stacked.down_proj.dtype
        shapes = {name: layout.shape(name == self.output)[::-1] for name in (*self.inputs, self.output)}
        for index in range(layout.count):
            linears = {
                name: nn.Linear(*shape, bias=False, device="meta", dtype=dtype) for name, shape in shapes.items()
            }
            self.add_module(str(index), nn.ModuleDict(linears))
        for name, part in (*stacked.named_children(), *stacked.named_parameters(recurse=False)):
            if not name.endswith("_proj"):
                setattr(self, name, part)
        self.original: Callable[[], Any] = lambda: stacked  # in a lambda, so that it is no submodule
        self.activation = _activation(stacked, layout)
        self.normalise = stacked._apply_post_expert_norm if getattr(stacked, "has_post_expert_norm", False) else None

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The choices are sorted by expert, so that a GPU is waited for only once. An index past the last is none."""
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.bincount(minlength=self.num_experts).tolist()[: self.num_experts]
        experts, order = experts[: sum(counts)], order[: sum(counts)]
        inputs = hidden[order // top_k_index.shape[1]].split(counts)
        y = torch.cat([self.run_expert(index, x) for index, x in enumerate(inputs) if len(x)] or [hidden[:0]])
        if self.normalise:
            y = self.normalise(y, experts)
        by_choice = y.new_zeros(top_k_index.numel(), hidden.shape[1]).index_copy_(0, order, y)
        return (by_choice.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(1).to(hidden.dtype)

    def run_expert(self, index: int, x: Tensor) -> Tensor:
        return self._biased(self.get_submodule(f"{index}.{self.output}")(self.inner(index, x)), "down_proj", index)

    def inner(self, index: int, x: Tensor) -> Tensor:
        """The input of an expert's down projection."""
        parts = [self.get_submodule(f"{index}.{name}")(x) for name in self.inputs]
        inner: Tensor = self.activation(self._biased(self.join(parts, -1), self.first, index))
        return inner

    def layers(self, names: tuple[str, ...]) -> list[Any]:
        """The projections with these `names`, of each expert in turn."""
        return [self.get_submodule(f"{index}.{name}") for index in range(self.num_experts) for name in names]

    def join(self, parts: list[Tensor], dim: int) -> Tensor:
        """Join the gate's and the up projection's outputs along a negative `dim`, in the order of their stack."""
        return torch.stack(parts, dim if self.layout.interleaved else dim - 1).flatten(dim - 1, dim)

    def _biased(self, y: Tensor, parameter: str, index: int) -> Tensor:
        biases = getattr(self, f"{parameter}_bias", None)
        return y if biases is None else y + biases[index]


class _EqualBatches(SeparateExperts):
    """Every expert is given every token, as zeros where it was not chosen. Those rows give zeros, and are skipped."""

    def forward(self, hidden: Tensor) -> Tensor:  # type: ignore[override]
        batches = hidden.view(self.num_experts, -1, hidden.shape[-1])
        output, chosen = torch.zeros_like(batches), batches.ne(0).any(-1)
        for index in chosen.any(-1).nonzero().flatten().tolist():
            output[index, chosen[index]] = self.run_expert(index, batches[index, chosen[index]]).to(output.dtype)
        return output.view_as(hidden)


def separate(stacked: Any, layout: ExpertLayout, names: ExpertNames) -> SeparateExperts:
    return (_EqualBatches if takes_equal_batches(stacked) else SeparateExperts)(stacked, layout, names)


class GroupedExperts(nn.Module):
    """All experts in two launches of the grouped kernel. Nothing synchronizes, so a CUDA graph can capture it."""

    def __init__(self, loop: SeparateExperts) -> None:
        super().__init__()
        self.num_experts = loop.num_experts
        self.interleaved = loop.layout.interleaved and len(loop.inputs) > 1  # a single matrix has that order already
        self.up = self._grouped(loop.layers(loop.inputs), getattr(loop, f"{loop.first}_bias", None), self.interleaved)
        self.down = self._grouped(loop.layers((loop.output,)), getattr(loop, "down_proj_bias", None), False)
        stacked = _with_loaded_parts(loop)
        self.normalise, self.activation = loop.normalise, _fused_activation(stacked, loop.layout) or loop.activation
        for name, child in stacked.named_children():  # so that they move with the model
            self.add_module(name, child)

    def _grouped(self, layers: list[PackedLinear], biases: Tensor | None, interleaved: bool) -> nn.Module:
        if biases is not None:
            biases = biases.unflatten(1, (-1, 2)).mT if interleaved else biases
            by_layer = zip(layers, biases.reshape(len(layers), -1), strict=True)
            layers = [layer.with_buffers(layer.out_features, bias=bias) for layer, bias in by_layer]
        return expert_product(layers, self.num_experts)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rows, routes = dispatch(hidden, top_k_index, self.num_experts)
        joined = self.up(rows, routes)
        if self.interleaved:
            joined = joined.unflatten(1, (2, -1)).mT.flatten(1)
        y = self.down(self.activation(joined), routes, settled=True)
        if self.normalise:
            y = self.normalise(y, routes.row_experts.clamp(0, self.num_experts - 1))
        return combine(y, routes, top_k_weights)


class _GroupedEqualBatches(GroupedExperts):
    def forward(self, hidden: Tensor) -> Tensor:  # type: ignore[override]
        owners = torch.arange(len(hidden), device=hidden.device)[:, None] // (len(hidden) // self.num_experts)
        choices = owners.where(hidden.ne(0).any(1, keepdim=True), -1)
        return super().forward(hidden, choices, torch.ones_like(hidden[:, :1]))


def group_experts(model: nn.Module) -> None:
    """Give each loaded `SeparateExperts` the fastest form that its layers allow.

    Packed experts run on the expert kernel, and dense ones go back into transformers' own module. The loop stays for a
    mix of the two, and for layers that `ExpertLinear.obstacle` rejects.
    """
    for path in [path for path, module in model.named_modules() if isinstance(module, SeparateExperts)]:
        loop: Any = model.get_submodule(path)
        up, down = loop.layers(loop.inputs), loop.layers((loop.output,))
        if all(type(layer) is nn.Linear for layer in up + down):
            model.set_submodule(path, _restacked(loop))
        elif all(isinstance(layer, PackedLinear) for layer in up + down) and not any(
            ExpertLinear.obstacle(loop.layers((name,)), loop.num_experts) for name in (*loop.inputs, loop.output)
        ):
            grouped = _GroupedEqualBatches if isinstance(loop, _EqualBatches) else GroupedExperts
            model.set_submodule(path, grouped(loop))


def _with_loaded_parts(loop: SeparateExperts) -> Any:
    """transformers' original module, given every loaded parameter except its stacks of matrices."""
    stacked = loop.original()
    for name, parameter in loop.named_parameters(recurse=False):
        setattr(stacked, name, parameter)
    return stacked


def _restacked(loop: SeparateExperts) -> Any:
    stacked = _with_loaded_parts(loop)
    for parameter, names in ((loop.first, loop.inputs), ("down_proj", (loop.output,))):
        stack = loop.join([torch.stack([layer.weight for layer in loop.layers((name,))]) for name in names], -2)
        setattr(stacked, parameter, nn.Parameter(stack.mT.contiguous() if loop.layout.transposed else stack, False))
    return stacked


def _activation(stacked: Any, layout: ExpertLayout) -> Any:
    if not layout.gated:
        return stacked.act_fn
    return stacked._apply_gate if hasattr(stacked, "_apply_gate") else partial(_gated, stacked.act_fn)


def _fused_activation(stacked: Any, layout: ExpertLayout) -> Any:
    """`_activation` as one kernel launch, or None unless it is a plain gate that the kernels implement."""
    if not layout.gated or (hasattr(stacked, "_apply_gate") and stacked._apply_gate.__name__ != "_default_apply_gate"):
        return None
    known = (name for name in pointwise.ACTIVATIONS if type(stacked.act_fn) is type(ACT2FN[name]))
    return next((partial(pointwise.gated, activation=name) for name in known), None)


def _gated(function: nn.Module, joined: Tensor) -> Any:
    gate, up = joined.chunk(2, -1)
    return function(gate) * up
