"""GPT-2 and BERT, which learn a table of positions and have biases throughout, and gpt-oss."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from lowbit.checkpoint.rewrite import Rewrite, Split
from lowbit.targets.gguf.architectures import parts
from lowbit.targets.gguf.architectures.parts import Architecture, mlp, within
from lowbit.targets.gguf.rope import GptOssRope
from lowbit.targets.gguf.settings import FEED_FORWARD, HEADS, Config, Constant, Key, Keys, Setting, Unused, Windows
from lowbit.targets.gguf.tensors import Naming


class GPT2Width(Setting):
    """With no `n_inner`, the MLP has four times the hidden size."""

    def write(self, config: Any, keys: Keys) -> None:
        keys.values[FEED_FORWARD] = config.n_inner or 4 * config.n_embd

    def read(self, keys: Keys, config: Config) -> None:
        config["n_inner"] = keys.get(FEED_FORWARD)

    def exempt_fields(self) -> Collection[str]:
        return ["n_inner"]


def split_gate_and_up(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """They alternate in gpt-oss: by row in an expert's matrix, and by column in the biases of all experts."""
    axis = {"ffn_gate_exps.weight": 0, "ffn_gate_exps.bias": 1}.get(name)
    return rewrite if axis is None else replace(rewrite, split=Split((1, 1), axis))


_EPSILON = "attention.layer_norm_epsilon"
_EVERY_BIAS = "attn_.*|ffn_.*|.*_norm"

_GPT2 = Naming(
    within("attn", {"c_attn": "attn_qkv", "c_proj": "attn_output"})
    | mlp("mlp", "", ("c_fc", "c_proj"))
    | {"ln_1": "attn_norm", "ln_2": "ffn_norm"},
    outside={"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"},
    biased=_EVERY_BIAS,
    prefix="transformer.",
    blocks="h",
    reoriented=r".*\.c_\w+\.weight",
    unused=r"\.attn\.(masked_)?bias$",
)
_BERT = Naming(
    within("attention.self", {"query": "attn_q", "key": "attn_k", "value": "attn_v"})
    | within("attention.output", {"dense": "attn_output", "LayerNorm": "attn_output_norm"})
    | {"intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm"},
    outside={
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
    },
    biased=_EVERY_BIAS,
    prefix="",
    blocks="encoder.layer",
    unused=r"pooler\.|position_ids$",
)
_GPT_OSS = Naming(
    parts.NORMS_BY_PLACE
    | parts.ATTENTION
    | {"self_attn.sinks": "attn_sinks.weight", "mlp.router": "ffn_gate_inp"}
    | within(
        "mlp.experts",
        {
            "{}.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
            "{}.down_proj": "ffn_down_exps",
            "gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
            "down_proj_bias": "ffn_down_exps.bias",
        },
    ),
    biased="attn_([qkv]|output)|ffn_gate_inp",
    transforms=(split_gate_and_up,),
)

RECORDS = {
    "gpt2": Architecture(
        "gpt2",
        _GPT2,
        (
            *parts.SIZES,
            GPT2Width(),
            Key("n_head", HEADS),
            Key("layer_norm_epsilon", _EPSILON, float),
            Unused(("reorder_and_upcast_attn",)),
        ),
    ),
    "bert": Architecture(
        "bert",
        _BERT,
        (
            *parts.SIZES,
            parts.MLP_WIDTH,
            Key("num_attention_heads", HEADS),
            Key("layer_norm_eps", _EPSILON, float),
            Constant("attention.causal", False),
            Unused(("type_vocab_size",)),  # it is among the tokenizer's keys
        ),
        is_encoder=True,
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        _GPT_OSS,
        (*parts.DECODER, GptOssRope(), Windows(2), *parts.ROUTING, Key("intermediate_size", parts.EXPERT_WIDTH.key)),
        needs_head=True,
    ),
}
