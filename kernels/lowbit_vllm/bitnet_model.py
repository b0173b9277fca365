"""BitNet as a model of vLLM's own kind: its Llama, with a norm inside each branch and lowbit's fused steps."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.activations import ACT2FN
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.llama import LlamaForCausalLM

from lowbit_kernels import W2A8Linear, pointwise
from lowbit_kernels.attention import Heads, padded_dim
from lowbit_vllm.one_launch import packed_layer


def _fused(linear: Any) -> W2A8Linear | None:
    """The layer, if the norm before it can round its input."""
    packed = packed_layer(linear)
    return packed if isinstance(packed, W2A8Linear) and packed.in_features % 8 == 0 else None


def _normed_product(
    norm: RMSNorm, linear: Any, x: Tensor, residual: Tensor | None = None, gate: str | None = None
) -> tuple[Tensor, Tensor]:
    """The output of `linear` for the norm of `x` plus `residual`, and that sum. Only a fused one takes a `gate`."""
    packed, ranks = _fused(linear), get_tp_group()
    if packed is None:
        x = x if residual is None else x + residual
        return linear(norm(x)), x
    codes, scales, total = pointwise.rounded_norm(x, norm.weight, norm.variance_epsilon, residual, gate)
    if packed.in_features == codes.shape[1]:
        y = packed.from_rounded(codes, scales, x.dtype)
    else:  # the ranks share the columns, and each has rounded the whole row, as BitNet was trained to
        own = codes.chunk(ranks.world_size, 1)[ranks.rank_in_group].contiguous()
        y = ranks.all_reduce(packed.from_rounded(own, scales, x.dtype))
    return y if linear.bias is None else y + linear.bias, x if residual is None else total


class BitNetAttention(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config, quant = vllm_config.model_config.hf_config, vllm_config.quant_config
        hidden, queries = config.hidden_size, config.num_attention_heads
        dim = getattr(config, "head_dim", None) or hidden // queries
        common = {"bias": config.attention_bias, "quant_config": quant, "return_bias": False}
        keys = config.num_key_value_heads
        self.qkv_proj = QKVParallelLinear(hidden, dim, queries, keys, prefix=f"{prefix}.qkv_proj", **common)
        self.o_proj = RowParallelLinear(
            queries * dim, hidden, input_is_parallel=False, prefix=f"{prefix}.o_proj", **common
        )
        self.attn_sub_norm = RMSNorm(queries * dim, config.rms_norm_eps)
        self.rotary_emb = get_rope(dim, config.max_position_embeddings, rope_parameters=config.rope_parameters)
        self.heads = heads = Heads(self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads, dim, dim**-0.5)
        self.attn = Attention(
            heads.queries,
            padded_dim(dim),  # FlashAttention takes no other
            heads.scale,
            heads.keys,
            cache_config=vllm_config.cache_config,
            quant_config=quant,
            prefix=f"{prefix}.attn",
        )

    def forward(self, positions: Tensor, qkv: Tensor) -> Tensor:
        heads, dim = self.heads, self.heads.dim
        q, k, v = qkv.split([heads.queries * dim, heads.keys * dim, heads.keys * dim], -1)
        parts = *self.rotary_emb(positions, q, k), v
        if dim % 8:
            parts = tuple(pad(x.unflatten(1, (-1, dim)), (0, -dim % 8)).flatten(1) for x in parts)
        mixed = self.attn(*parts).unflatten(1, (heads.queries, -1))[..., :dim].flatten(1)
        return _normed_product(self.attn_sub_norm, self.o_proj, get_tp_group().all_gather(mixed))[0]


class BitNetMLP(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        hidden, inner, self.gate = config.hidden_size, config.intermediate_size, config.hidden_act
        common = {"bias": False, "quant_config": vllm_config.quant_config, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(hidden, [inner] * 2, prefix=f"{prefix}.gate_up_proj", **common)
        self.down_proj = RowParallelLinear(
            inner, hidden, input_is_parallel=False, prefix=f"{prefix}.down_proj", **common
        )
        self.ffn_sub_norm = RMSNorm(inner, config.rms_norm_eps)
        self.act_fn = ACT2FN[self.gate]  # plain torch, since half of a joined output is not contiguous

    def forward(self, joined: Tensor) -> Tensor:
        if get_tp_group().world_size == 1 and self.gate in pointwise.ACTIVATIONS and _fused(self.down_proj):
            return _normed_product(self.ffn_sub_norm, self.down_proj, joined, gate=self.gate)[0]
        gate, up = joined.chunk(2, -1)
        whole = get_tp_group().all_gather(self.act_fn(gate) * up)
        return _normed_product(self.ffn_sub_norm, self.down_proj, whole)[0]


class BitNetDecoderLayer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = BitNetAttention(vllm_config, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = BitNetMLP(vllm_config, f"{prefix}.mlp")

    def forward(self, positions: Tensor, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        qkv, residual = _normed_product(self.input_layernorm, self.self_attn.qkv_proj, x, residual)
        x = self.self_attn(positions, qkv)
        joined, residual = _normed_product(self.post_attention_layernorm, self.mlp.gate_up_proj, x, residual)
        return self.mlp(joined), residual


class BitNetForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=BitNetDecoderLayer)
