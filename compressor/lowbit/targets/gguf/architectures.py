"""The model families that lowbit writes as GGUF: their tensors' names there, and what llama.cpp assumes of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lowbit.checkpoint.header import Rewrite
from lowbit.errors import InputError

_OUTSIDE_BLOCKS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_COMMON = ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj")
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_LLAMA = _COMMON + _QKV + _MLP
_GEMMA = (*_LLAMA, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_PHI3 = (*_COMMON, "self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj")
# BitNet's norms, which the `gguf` package does not know under transformers' names.
_ROUTER = {"block_sparse_moe.router.layer": "ffn_gate_inp"}
_GRANITE_EXPERTS = {f"block_sparse_moe.experts.{{}}.{side}_proj": f"ffn_{side}_exps" for side in ("gate", "up", "down")}
_SUB_NORMS = {"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"}
_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.*?)(?:(?<=experts\.)(\d+)(\..*))?")
_STORED_IN_BLOCK = re.compile(r"blk\.(\d{1,6})\.(\w+)")


def _experts(parent: str, *leaves: str) -> tuple[str, ...]:
    return f"{parent}.gate", *(f"{parent}.experts.{{}}.{leaf}" for leaf in leaves)


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's architectures, with what its code assumes and no GGUF key can change."""

    name: str  # the value of general.architecture
    causal_class: str  # transformers' model class
    modules: tuple[str, ...]  # of a decoder block, by transformers' names. {} is an expert's index
    biased: tuple[str, ...] = ()  # the modules whose biases llama.cpp reads
    fixed: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})  # hard-coded config values
    ropes: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")  # the supported values of rope_type
    interleaves: bool = False  # RoPE rotates adjacent pairs, and not a head's halves, so q and k are permuted
    any_head_size: bool = True  # if false, head_dim must be hidden_size / heads
    norm_offset: int = 0  # a norm's gain is this + its weight, and the file holds the gain
    window_period: int = 0  # every Nth block uses full attention, the rest a sliding window; 0 for no windows
    blocks_of_27b: int = 0  # at Gemma 27B's depth, attention is scaled by hidden_size / heads, not head_dim

    @cached_property
    def block(self) -> dict[str, str]:
        """llama.cpp's name for each of `modules`, without the `blk.N.` before it."""
        import gguf

        names = gguf.get_tensor_name_map(next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name), 1)
        return {
            module: (_SUB_NORMS | _ROUTER | _GRANITE_EXPERTS).get(module)
            or names[f"model.layers.0.{module.replace('{}.', '')}"].split(".")[-1]
            for module in self.modules
        }

    def stored_as(self, name: str) -> tuple[str, int] | None:
        """The GGUF name of a module or tensor, and its expert's index or 0. None if llama.cpp has no such tensor."""
        module, suffix = name.rsplit(".", 1) if name.endswith((".weight", ".bias", ".blocks")) else (name, "")
        if module in _OUTSIDE_BLOCKS:
            return None if suffix == "bias" else (f"{_OUTSIDE_BLOCKS[module]}.weight", 0)
        if not (found := _IN_BLOCK.fullmatch(module)):
            return None
        block, inner, expert, leaf = found.groups()
        inner = f"{inner}{{}}{leaf}" if expert else inner
        if inner not in (self.biased if suffix == "bias" else self.block):
            return None
        return f"blk.{block}.{self.block[inner]}.{'bias' if suffix == 'bias' else 'weight'}", int(expert or 0)

    def module_of(self, stored: str) -> str | None:
        """transformers' module for a GGUF name without `.weight` or `.bias`; the inverse of `stored_as`."""
        if found := _STORED_IN_BLOCK.fullmatch(stored):
            return next((f"model.layers.{found[1]}.{m}" for m, name in self.block.items() if name == found[2]), None)
        return next((module for module, name in _OUTSIDE_BLOCKS.items() if name == stored), None)

    def rewrite(self, stored: str, heads: int, kv_heads: int) -> Rewrite:
        module = stored.split(".")[-2]
        rotated = {"attn_q": heads, "attn_k": kv_heads} if self.interleaves else {}
        return Rewrite(self.norm_offset if module.endswith("norm") else 0, rotated.get(module, 0))


_llama = Architecture(
    "llama",
    "LlamaForCausalLM",
    _LLAMA,
    biased=tuple(module for module in _LLAMA if module.endswith("_proj")),
    ropes=(*Architecture.ropes, "llama3", "longrope"),
    interleaves=True,
)
_GELU = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}

# By `model_type`.
ARCHITECTURES = {
    "llama": _llama,
    "mistral": replace(_llama, causal_class="MistralForCausalLM"),
    "mixtral": replace(
        _llama,
        causal_class="MixtralForCausalLM",
        modules=_COMMON + _QKV + _experts("block_sparse_moe", "w1", "w3", "w2"),
        biased=(),
    ),
    "smollm3": Architecture("smollm3", "SmolLM3ForCausalLM", _LLAMA, interleaves=True),
    "granite": replace(_llama, name="granite", causal_class="GraniteForCausalLM"),
    "granitemoe": replace(
        _llama,
        name="granitemoe",
        causal_class="GraniteMoeForCausalLM",
        modules=(*_COMMON, *_QKV, *_ROUTER, *_GRANITE_EXPERTS),
    ),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", _LLAMA, biased=_QKV, any_head_size=False),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _LLAMA + _QK_NORMS),
    "qwen3_moe": Architecture(
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        _COMMON + _QKV + _QK_NORMS + _experts("mlp", "gate_proj", "up_proj", "down_proj"),
        fixed={"hidden_act": "silu", "norm_topk_prob": True},
    ),
    "gemma2": Architecture(
        "gemma2",
        "Gemma2ForCausalLM",
        _GEMMA,
        fixed=_GELU | {"tie_word_embeddings": True},
        ropes=("default",),
        norm_offset=1,
        window_period=2,
        blocks_of_27b=46,
    ),
    "gemma3_text": Architecture(
        "gemma3",
        "Gemma3ForCausalLM",
        _GEMMA + _QK_NORMS,
        fixed=_GELU | {"attn_logit_softcapping": None},
        ropes=("default", "linear"),
        norm_offset=1,
        window_period=6,
        blocks_of_27b=62,
    ),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", _PHI3, ropes=("default", "longrope"), any_head_size=False),
    "bitnet": Architecture(
        "bitnet",
        "BitNetForCausalLM",
        (*_LLAMA, *_SUB_NORMS),
        fixed={"hidden_act": "silu", "tie_word_embeddings": True},
        ropes=("default",),
        any_head_size=False,
    ),
}
FAMILY_NAMES = "Llama, Mistral, Mixtral, SmolLM3, Granite, Qwen2, Qwen3, Qwen3-MoE, Gemma 2 and 3, Phi-3 and BitNet"


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    if (kind := str(config.get("model_type"))) not in ARCHITECTURES:
        raise InputError(f"lowbit's GGUF covers {FAMILY_NAMES}, and this model is '{kind}'. Use another format.")
    return ARCHITECTURES[kind]
