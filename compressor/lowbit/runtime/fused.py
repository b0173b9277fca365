"""Swap the parts of a Llama-like model for ones that decode in a few launches.

transformers' own model and blocks still run. Only norms, attention and the MLP are replaced.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lowbit.models.families import FAMILIES, Family
from lowbit_kernels import PackedLinear, attention, pointwise

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others ask the host for the length


def can_fuse(model: Any, capacity: int) -> bool:
    config = model.config
    if not FAMILIES.get(config.model_type, Family()).llama_like or not type(model).__name__.endswith("ForCausalLM"):
        return False
    dim = model.model.layers[0].self_attn.head_dim
    return bool(
        config.hidden_act in pointwise.ACTIVATIONS
        and config.rope_parameters.get("rope_type") in _FIXED_ROPES
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
        and (getattr(config, "sliding_window", None) or capacity) >= capacity
        and config.hidden_size % 8 == config.intermediate_size % 8 == dim % 2 == 0
        and dim <= attention.WIDEST_HEAD
    )


def fuse(model: Any) -> list["Attention"]:
    """In place, after which only a Decoder can run the model. Fusing it again changes nothing."""
    body = model.model
    if not isinstance(body.norm, Norm):
        body.norm = Norm(body.norm)
        for block in body.layers:
            block.input_layernorm = Norm(block.input_layernorm)
            block.post_attention_layernorm = Norm(block.post_attention_layernorm)
            block.self_attn, block.mlp = Attention(block.self_attn), GatedMLP(block.mlp)
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)
    return [block.self_attn for block in body.layers]


class Norm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.eps = original.weight, original.variance_epsilon

    def forward(self, x: Tensor) -> Any:
        return pointwise.rms_norm(x, self.weight, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_up, self.down = _joined([original.gate_proj, original.up_proj]), original.down_proj
        self.activation, self.norm = original.config.hidden_act, _optional_norm(original, "ffn_sub_norm")

    def forward(self, x: Tensor) -> Any:
        return self.down(self.norm(pointwise.gated(self.gate_up(x), self.activation)))


class Attention(nn.Module):
    cache: attention.AttentionCache

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv, self.out = _joined([original.q_proj, original.k_proj, original.v_proj]), original.o_proj
        self.head_dim, self.scale, self.eps = original.head_dim, original.scaling, original.config.rms_norm_eps
        self.gains = (original.q_norm.weight, original.k_norm.weight) if hasattr(original, "q_norm") else None
        self.norm = _optional_norm(original, "attn_sub_norm")

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        """A mask of one element stands for a prompt with no padding."""
        queries = self.cache.store(self.qkv(hidden_states), *position_embeddings, self.gains, self.eps)
        if hidden_states.shape[1] == 1:
            mixed = self.cache.attend(queries, self.scale)
        else:
            mixed = self.cache.attend_to_prompt(
                queries, self.scale, attention_mask if attention_mask.numel() > 1 else None
            )
        return self.out(self.norm(mixed)), None


class _SideBySide(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], -1)


def _joined(layers: list[Any]) -> nn.Module:
    """One layer with all their outputs."""
    if all(type(layer) is nn.Linear for layer in layers) and len({layer.bias is None for layer in layers}) == 1:
        joined = nn.Linear(1, 1, bias=False, device="meta")
        joined.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]), False)
        if layers[0].bias is not None:
            joined.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]), False)
        return joined
    return PackedLinear.joined(layers) or _SideBySide(layers)


def _optional_norm(module: nn.Module, name: str) -> nn.Module:
    return Norm(getattr(module, name)) if hasattr(module, name) else nn.Identity()
