"""Gemma 2, 3 and 4."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from lowbit.targets.gguf.architectures import parts
from lowbit.targets.gguf.architectures.parts import Architecture, mlp
from lowbit.targets.gguf.rope import Gemma4Rope, LocalRope, Rope
from lowbit.targets.gguf.settings import (
    BLOCKS,
    EXPERTS,
    FEED_FORWARD,
    FULL,
    HEAD_SIZE,
    HEADS,
    KV_HEADS,
    PATTERN,
    SLIDING,
    WIDTH,
    WINDOW,
    Assumed,
    Config,
    Flag,
    Key,
    Keys,
    Setting,
    Unused,
    Windows,
    require_both,
    unsupported,
)
from lowbit.targets.gguf.tensors import Naming, norms_plus_one


class Gemma4Blocks(Setting):
    """Blocks with a sliding window have heads of their own, and those that reuse keys may have a wider MLP."""

    _SHARED = "attention.shared_kv_layers"

    def write(self, config: Any, keys: Keys) -> None:
        require_both(keys, config, SLIDING)
        blocks, sliding = list(config.per_layer_config), [kind == SLIDING for kind in config.layer_types]
        own = len(blocks) - config.num_kv_shared_layers
        if config.hidden_size_per_layer_input and (rows := config.vocab_size_per_layer_input) != config.vocab_size:
            raise unsupported(keys, f"vocab_size_per_layer_input: {config.vocab_size}", rows)
        widths = [
            config.intermediate_size * (1 + (config.use_double_wide_mlp and i >= own)) for i in range(len(blocks))
        ]
        keys.values |= {HEADS: config.num_attention_heads, KV_HEADS: [block.num_key_value_heads for block in blocks]}
        keys.values |= {FEED_FORWARD: widths, PATTERN: sliding, self._SHARED: config.num_kv_shared_layers}
        for suffix, block in (("", blocks[-1]), ("_swa", blocks[0])):
            names = (HEAD_SIZE, "attention.value_length", "rope.dimension_count")
            keys.values |= {name + suffix: block.head_dim for name in names}

    def read(self, keys: Keys, config: Config) -> None:
        sliding, kv_heads, widths = keys.listed(PATTERN, bool), keys.listed(KV_HEADS), keys.listed(FEED_FORWARD)
        first_full = next((i for i, slides in enumerate(sliding) if not slides), 0)
        full = {"head_dim": keys.get(HEAD_SIZE), "num_key_value_heads": kv_heads[-1]}
        config |= {
            "layer_types": [SLIDING if slides else FULL for slides in sliding],
            "num_attention_heads": keys.get(HEADS),
            "num_key_value_heads": kv_heads[0],
            "head_dim": keys.get(f"{HEAD_SIZE}_swa"),
            "per_layer_config": {str(i): full for i, slides in enumerate(sliding) if not slides},
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.tensors,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": keys.get(self._SHARED, int, 0),
            "vocab_size_per_layer_input": config["vocab_size"],
        }

    def exempt_fields(self) -> Collection[str]:
        return "attention_k_eq_v", "use_double_wide_mlp", "vocab_size_per_layer_input", "per_layer_config"


def _attention_scalar(blocks_of_27b: int) -> Setting:
    """llama.cpp knows the 27B model by its depth, and scales only its attention by other than the head's size."""

    def scalar(keys: Keys) -> int:
        is_27b = keys.get(BLOCKS) == blocks_of_27b
        return int(keys.get(WIDTH) // max(keys.get(HEADS), 1) if is_27b else keys.get(HEAD_SIZE))

    return Assumed("query_pre_attn_scalar", scalar)


_BLOCK = parts.LLAMA | parts.POST_NORMS | {"pre_feedforward_layernorm": "ffn_norm"}
# Gemma 4's small models add an embedding of their own in each block, and its mixture runs beside the MLP.
_BLOCK_INPUTS = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_MIXTURE = mlp("experts.{}", "_exps") | {
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_FINAL_CAP = Key("final_logit_softcapping", "final_logit_softcapping", float, 0.0)

RECORDS = {
    "gemma2": Architecture(
        "gemma2",
        Naming(_BLOCK, transforms=(norms_plus_one,)),
        (
            *parts.DECODER,
            Rope(()),
            Windows(2),
            _attention_scalar(46),
            Assumed("tie_word_embeddings", True),
            Key("attn_logit_softcapping", "attn_logit_softcapping", float, 50.0),
            replace(_FINAL_CAP, default=30.0),
        ),
    ),
    "gemma3_text": Architecture(
        "gemma3",
        Naming(_BLOCK | parts.QK_NORMS, transforms=(norms_plus_one,)),
        (*parts.DECODER, LocalRope(("linear",)), Windows(6), _attention_scalar(62), _FINAL_CAP),
    ),
    "gemma4_text": Architecture(
        "gemma4",
        Naming(
            _BLOCK | parts.QK_NORMS | _BLOCK_INPUTS | _MIXTURE | {"layer_scalar": "layer_output_scale.weight"},
            outside={
                "embed_tokens": "token_embd",
                "norm": "output_norm",
                "embed_tokens_per_layer": "per_layer_token_embd",
                "per_layer_model_projection": "per_layer_model_proj",
                "per_layer_projection_norm": "per_layer_proj_norm",
            },
        ),
        (
            *parts.SIZES,
            parts.RMS_NORM,
            Gemma4Blocks(),
            Gemma4Rope(),
            _FINAL_CAP,
            Key("sliding_window", WINDOW),
            Key("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
            Flag("enable_moe_block", "ffn_gate_inp.weight"),
            Key("num_experts", EXPERTS, int, 0),
            Key("top_k_experts", "expert_used_count", int, 0),
            replace(parts.EXPERT_WIDTH, default=0),
            Unused(("use_bidirectional_attention",)),  # "vision" concerns images, and "all" sets is_causal
        ),
    ),
}
