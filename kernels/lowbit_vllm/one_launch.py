"""A model that vLLM has built, as the blocks of `lowbit_kernels.persistent`."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase

from lowbit_kernels import PackedLinear, persistent, pointwise
from lowbit_kernels.attention import Heads

# The kernel reads a shared key anew for each of its queries, so past this many tokens FlashAttention may be quicker.
LONGEST = 4096
BACKEND = "FLASH_ATTN"  # it holds a token's key and value side by side, as the kernel reads them

_ARCHITECTURES = [[f"{family}ForCausalLM"] for family in ("BitNet", "Llama", "Mistral", "Qwen2", "Qwen3")]
_OTHER_ARITHMETIC = ("auto_map", "llama_4_scaling", "ada_rms_norm_t_cond", "dual_chunk_attention_config")


@dataclass(frozen=True)
class Decoder:
    """It holds the model's own tensors, whose addresses a reload keeps."""

    model: Any
    blocks: list[persistent.Block]
    rotations: Tensor  # cosines and sines, [LONGEST, 2, dim]

    @classmethod
    def of(cls, model: Any, settings: ModelConfig) -> Self | None:
        """None unless the kernel computes what the model does."""
        config, dtype = settings.hf_config, settings.dtype
        if not _is_plain(settings):
            return None
        blocks = [_block(layer, config) for layer in model.model.layers]
        attentions = [layer.self_attn.attn for layer in model.model.layers]
        shares_cache = all(a.backend.name == BACKEND and a.kv_cache_torch_dtype == dtype for a in attentions)
        if not (shares_cache and persistent.takes(blocks, dtype)):
            return None
        like = model.model.norm.weight
        cos, sin = LlamaRotaryEmbedding(config)(like, torch.arange(LONGEST, device=like.device)[None])
        return cls(model, blocks, torch.stack([cos[0], sin[0]], 1))

    @property
    def caches(self) -> list[Tensor]:
        return [layer.self_attn.attn.kv_cache for layer in self.model.model.layers]

    def __call__(self, token: Tensor, position: Tensor, table: Tensor, place: Tensor) -> Tensor:
        """What the model's `forward` gives for one token. The other arguments are those of `persistent.Pages`."""
        cos, sin = self.rotations[position][0]
        pages = persistent.Pages(self.caches, table, position, None, place)
        x = persistent.decode(self.blocks, self.model.embed_input_ids(token), cos, sin, pages)
        return pointwise.rms_norm(x, _norm(self.model.model.norm)).values


def packed_layer(linear: Any) -> PackedLinear | None:
    """LoRA's wrapper would answer for the layer inside it, and its adapters would then be passed over."""
    return getattr(linear, "packed", None) if isinstance(linear, LinearBase) else None


def _is_plain(settings: ModelConfig) -> bool:
    config = settings.hf_config
    if config.architectures not in _ARCHITECTURES or any(getattr(config, key, None) for key in _OTHER_ARITHMETIC):
        return False
    rope = config.rope_parameters
    has_plain_rope = rope["rope_type"] in ("default", "llama3") and rope.get("partial_rotary_factor", 1) == 1
    return has_plain_rope and not settings.uses_mrope and settings.runner_type == "generate"


def _norm(module: Any) -> pointwise.Norm:
    return pointwise.Norm(module.weight.data, module.variance_epsilon)


def _product(norm: Any, parent: Any, name: str) -> persistent.Product:
    linear: Any = getattr(parent, name, None)  # the transformers backend merges only the layers that it recognises
    if (layer := packed_layer(linear)) and linear.bias is not None:
        layer = layer.with_buffers(layer.out_features, bias=linear.bias)
    return persistent.Product(norm and _norm(norm), layer)


def _block(layer: Any, config: Any) -> persistent.Block:
    attention, mlp, attn = layer.self_attn, layer.mlp, layer.self_attn.attn
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
    return persistent.Block(
        _product(layer.input_layernorm, attention, "qkv_proj"),
        _product(getattr(attention, "attn_sub_norm", None), attention, "o_proj"),
        _product(layer.post_attention_layernorm, mlp, "gate_up_proj"),
        _product(getattr(mlp, "ffn_sub_norm", None), mlp, "down_proj"),
        Heads(attn.num_heads, attn.num_kv_heads, dim, attn.impl.scale, attn.sliding_window, norms),
        config.hidden_act,
    )
