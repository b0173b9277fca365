"""Each expert's projections as linear layers, where transformers stacks them in 3-D tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from lowbit.models.experts import ExpertLayout, takes_equal_batches
from lowbit.models.families import ExpertNames


class SeparateExperts(nn.Module):
    """Expert 3's down projection is the module `3.down_proj`. Biases and norms keep the names that they had."""

    def __init__(self, stacked: Any, layout: ExpertLayout, names: ExpertNames) -> None:
        super().__init__()
        self.layout, self.num_experts = layout, layout.count
        (self.first, self.inputs), _ = layout.leaves(names).items()
        self.output, dtype = names.down, stacked.down_proj.dtype
        shapes = dict.fromkeys(self.inputs, (layout.width, layout.inner)) | {self.output: (layout.inner, layout.width)}
        for index in range(layout.count):
            linears = {
                name: nn.Linear(*shape, bias=False, device="meta", dtype=dtype) for name, shape in shapes.items()
            }
            self.add_module(str(index), nn.ModuleDict(linears))
        for name, part in (*stacked.named_children(), *stacked.named_parameters(recurse=False)):
            if not name.endswith("_proj"):
                setattr(self, name, part)
        self.activation = stacked._apply_gate if layout.gated and hasattr(stacked, "_apply_gate") else self._activate
        self.normalise = stacked._apply_post_expert_norm if getattr(stacked, "has_post_expert_norm", False) else None

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        for index in top_k_index[top_k_index < self.num_experts].unique().tolist():
            tokens, ranks = torch.where(top_k_index == index)
            y = self.run_expert(index, hidden[tokens])
            if self.normalise:
                y = self.normalise(y, top_k_index[tokens, ranks])
            output.index_add_(0, tokens, (y * top_k_weights[tokens, ranks, None]).to(output.dtype))
        return output

    def run_expert(self, index: int, x: Tensor) -> Tensor:
        expert = self.get_submodule(str(index))
        parts = [expert.get_submodule(name)(x) for name in self.inputs]
        joined = torch.stack(parts, -1 if self.layout.interleaved else -2).flatten(-2)
        inner = self.activation(self._biased(joined, self.first, index))
        return self._biased(expert.get_submodule(self.output)(inner), "down_proj", index)

    def _biased(self, y: Tensor, parameter: str, index: int) -> Tensor:
        biases = getattr(self, f"{parameter}_bias", None)
        return y if biases is None else y + biases[index]

    def _activate(self, joined: Tensor) -> Any:
        function = self.get_submodule("act_fn")
        if not self.layout.gated:
            return function(joined)
        gate, up = joined.chunk(2, -1)
        return function(gate) * up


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
