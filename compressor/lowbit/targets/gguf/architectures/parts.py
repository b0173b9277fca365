"""A family's record, and the names and settings from which many families are made."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lowbit.targets.gguf.settings import (
    BLOCKS,
    CONTEXT,
    EXPERTS,
    FEED_FORWARD,
    WIDTH,
    Config,
    Constant,
    Flag,
    Heads,
    Key,
    Keys,
    Setting,
)
from lowbit.targets.gguf.tensors import Names, Naming


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's architectures, for one of transformers' types of model.

    A field of the config that no setting reads must have transformers' default.
    """

    name: str  # the value of general.architecture
    naming: Naming
    settings: tuple[Setting, ...]
    marker: str | None = None  # a key that tells this type from the first one with the same `name`
    needs_head: bool = False  # llama.cpp does not take the embedding for it
    is_encoder: bool = False  # it has no head


def within(parent: str, names: Names) -> Names:
    return {f"{parent}.{name}": stored for name, stored in names.items()}


def mlp(parent: str, suffix: str = "", leaves: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Names:
    """The `suffix` is `_exps` for routed experts, and `_shexp` for shared ones. With two `leaves`, it has no gate."""
    sides = ("gate", "up", "down")[-len(leaves) :]
    return within(parent, {leaf: f"ffn_{side}{suffix}" for leaf, side in zip(leaves, sides, strict=True)})


class ExpertGroups(Setting):
    """DeepSeek's router first chooses among groups of experts. To choose them all is to have no groups."""

    def write(self, config: Any, keys: Keys) -> None:
        if config.topk_group < config.n_group:
            keys.values |= {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}

    def read(self, keys: Keys, config: Config) -> None:
        config["n_group"] = keys.get("expert_group_count", int, 0) or 1
        config["topk_group"] = keys.get("expert_group_used_count", int, 0) or 1

    def exempt_fields(self) -> Collection[str]:
        return "n_group", "topk_group"


# Names within a block.
QKV: Names = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"}
ATTENTION = within("self_attn", QKV | {"o_proj": "attn_output"})
QK_NORMS = within("self_attn", {"q_norm": "attn_q_norm", "k_norm": "attn_k_norm"})
NORMS: Names = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
NORMS_BY_PLACE = NORMS | {"post_attention_layernorm": "post_attention_norm"}  # the same two, as newer code names them
POST_NORMS: Names = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
LLAMA = NORMS | ATTENTION | mlp("mlp")
JOINED_MLP: Names = {"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
MIXTURE = mlp("mlp.experts.{}", "_exps") | {"mlp.gate": "ffn_gate_inp"}
STATE_SPACE: Names = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "conv1d": "ssm_conv1d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
NUMBERED = ("w1", "w3", "w2")  # gate, up and down
QKV_BIASES = "attn_[qkv]"

# Settings.
SIZES = (
    Key("vocab_size", "vocab_size"),
    Key("max_position_embeddings", CONTEXT),
    Key("hidden_size", WIDTH),
    Key("num_hidden_layers", BLOCKS),
)
MLP_WIDTH = Key("intermediate_size", FEED_FORWARD)
RMS_NORM = Key("rms_norm_eps", "attention.layer_norm_rms_epsilon", float)
DECODER = (*SIZES, MLP_WIDTH, RMS_NORM, Heads())
EVEN_DECODER = (*SIZES, MLP_WIDTH, RMS_NORM, Heads(any_size=False))
ATTENTION_BIAS, MLP_BIAS = Flag("attention_bias", "attn_q.bias"), Flag("mlp_bias", "ffn_up.bias")
CHOSEN_EXPERTS = Key("num_experts_per_tok", "expert_used_count")
EXPERT_WIDTH = Key("moe_intermediate_size", "expert_feed_forward_length")
ROUTING = (Key("num_local_experts", EXPERTS), CHOSEN_EXPERTS)
NARROW_ROUTING = (Key("num_experts", EXPERTS), CHOSEN_EXPERTS, EXPERT_WIDTH)
DEEPSEEK_ROUTING = (
    Key("n_routed_experts", EXPERTS),
    CHOSEN_EXPERTS,
    EXPERT_WIDTH,
    Key("n_shared_experts", "expert_shared_count"),
    Key("routed_scaling_factor", "expert_weights_scale", float, 0.0, absent=1.0),
    Key("norm_topk_prob", "expert_weights_norm", bool, False, absent=False),
    ExpertGroups(),
)
DENSE_BLOCKS = Key("first_k_dense_replace", "leading_dense_block_count", int, 0, absent=0)
SIGMOID_ROUTER = Constant("expert_gating_func", 2)
