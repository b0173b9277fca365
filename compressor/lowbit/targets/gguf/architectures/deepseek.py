"""DeepSeek V3, and GLM, whose mixture has DeepSeek's router."""

from dataclasses import replace
from typing import Any

from lowbit.checkpoint.rewrite import LatentSplit, Rewrite
from lowbit.targets.gguf.architectures import parts
from lowbit.targets.gguf.architectures.parts import Architecture, mlp, within
from lowbit.targets.gguf.rope import DeepSeekRope, Rope
from lowbit.targets.gguf.settings import BLOCKS, HEAD_SIZE, HEADS, KV_HEADS, Config, DraftBlock, Flag, Keys, Setting
from lowbit.targets.gguf.tensors import Draft, Naming


class LatentAttention(Setting):
    """DeepSeek's multi-head latent attention (MLA). To llama.cpp, the latent vector is the one KV head."""

    def write(self, config: Any, keys: Keys) -> None:
        keys.values |= {
            HEADS: config.num_attention_heads,
            KV_HEADS: 1,
            HEAD_SIZE: config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
        }

    def read(self, keys: Keys, config: Config) -> None:
        # llama.cpp takes a model of these sizes for one that has no latent queries.
        is_lite = keys.get(BLOCKS) in (26, 27) or (keys.get(BLOCKS), config["vocab_size"]) == (48, 128256)
        rotated = keys.get("rope.dimension_count")
        config |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), keys.get(HEADS)) | {
            "head_dim": rotated,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": keys.get("attention.key_length_mla") - rotated,
            "v_head_dim": keys.get("attention.value_length_mla"),
            "q_lora_rank": None if is_lite else keys.get("attention.q_lora_rank") or None,
            "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        }


def split_latent(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    key = keys.get("attention.key_length_mla") - keys.get("rope.dimension_count")
    sizes = key, keys.get("attention.value_length_mla")
    return replace(rewrite, split=LatentSplit(sizes)) if name == "attn_k_b.weight" else rewrite


_MIXTURE = (
    mlp("mlp")
    | parts.MIXTURE
    | mlp("mlp.shared_experts", "_shexp")
    | {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
)
_LATENT_ATTENTION = within(
    "self_attn",
    {
        "q_proj": "attn_q",
        "q_a_proj": "attn_q_a",
        "q_a_layernorm": "attn_q_a_norm",
        "q_b_proj": "attn_q_b",
        "kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "kv_a_layernorm": "attn_kv_a_norm",
        "kv_b_proj": ("attn_k_b", "attn_v_b"),
        "o_proj": "attn_output",
    },
)
_BRANCH_NORMS = {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
_DRAFT_PARTS = ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head", "shared_head.norm")
_DRAFT = Draft(
    "num_nextn_predict_layers",
    "model.layers.{blocks}.",
    {f"model.layers.{{blocks}}.{name}": name.replace(".", "_") for name in _DRAFT_PARTS},
)

_GLM = (*parts.DECODER, Rope(partial=True), parts.ATTENTION_BIAS)
_ROUTING = (*parts.DEEPSEEK_ROUTING, parts.DENSE_BLOCKS)

RECORDS = {
    "deepseek_v3": Architecture(
        "deepseek2",
        Naming(parts.NORMS | _LATENT_ATTENTION | _MIXTURE, transforms=(split_latent,)),
        (
            *parts.SIZES,
            *_ROUTING,
            parts.MLP_WIDTH,
            parts.RMS_NORM,
            LatentAttention(),
            DeepSeekRope(("yarn",)),
            replace(parts.SIGMOID_ROUTER, is_default=False),  # without it, a file is of DeepSeek V2
        ),
    ),
    "glm4": Architecture(
        "glm4", Naming(parts.NORMS | _BRANCH_NORMS | parts.ATTENTION | parts.JOINED_MLP, biased=parts.QKV_BIASES), _GLM
    ),
    "glm4_moe": Architecture(
        "glm4moe",
        Naming(
            parts.NORMS_BY_PLACE | parts.ATTENTION | parts.QK_NORMS | _MIXTURE, biased=parts.QKV_BIASES, draft=_DRAFT
        ),
        (
            *_GLM,
            *_ROUTING,
            parts.SIGMOID_ROUTER,
            Flag("use_qk_norm", "attn_q_norm.weight"),
            DraftBlock(_DRAFT.count_field),
        ),
    ),
}
