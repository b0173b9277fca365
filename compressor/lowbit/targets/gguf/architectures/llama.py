"""Llama, and the families that differ little from it."""

from dataclasses import replace
from typing import Any

from lowbit.targets.gguf.architectures import parts
from lowbit.targets.gguf.architectures.parts import Architecture, mlp, within
from lowbit.targets.gguf.rope import LocalRope, Mistral3Rope, Rope, original_context
from lowbit.targets.gguf.settings import (
    EXPERTS,
    FEED_FORWARD,
    HEADS,
    WINDOW,
    Assumed,
    BadKey,
    Bidirectional,
    Config,
    Constant,
    Heads,
    IgnoredWindow,
    Key,
    Keys,
    Setting,
    Unused,
    Windows,
    require_both,
)
from lowbit.targets.gguf.tensors import Naming, interleaved


class Chunks(Setting):
    """Llama 4 attends within chunks of a fixed size, in all blocks but every fourth."""

    def write(self, config: Any, keys: Keys) -> None:
        require_both(keys, config, "chunked_attention")

    def read(self, keys: Keys, config: Config) -> None:
        if not keys.get(WINDOW, int, 1):  # which stands for no chunks
            raise BadKey(f"{keys.architecture}.{WINDOW} as 0")


_LLAMA = Naming(parts.LLAMA, biased="attn_([qkv]|output)|ffn_(gate|up|down)", transforms=(interleaved,))
_ATTENTION = parts.NORMS | parts.ATTENTION
_MIXTRAL = mlp("block_sparse_moe.experts.{}", "_exps", parts.NUMBERED) | {"block_sparse_moe.gate": "ffn_gate_inp"}
_GRANITE = mlp("block_sparse_moe.experts.{}", "_exps") | {"block_sparse_moe.router.layer": "ffn_gate_inp"}
_LLAMA4 = mlp("feed_forward") | within(
    "feed_forward", mlp("experts.{}", "_exps") | mlp("shared_expert", "_shexp") | {"router": "ffn_gate_inp"}
)
_OLMO = Naming(parts.POST_NORMS | parts.ATTENTION | parts.QK_NORMS | mlp("mlp"))

_SCALINGS = ("linear", "yarn", "llama3", "longrope")
_DECODER = (*parts.DECODER, Rope(_SCALINGS), Bidirectional())
_BIASED_DECODER = (*_DECODER, parts.ATTENTION_BIAS, parts.MLP_BIAS)
_MULTIPLIERS = (
    Key("attention_multiplier", "attention.scale", float),
    Key("embedding_multiplier", "embedding_scale", float, 0.0, absent=1.0),
    Key("residual_multiplier", "residual_scale", float, 0.0, absent=1.0),
    Key("logits_scaling", "logit_scale", float),
    Constant("rope.scaling.finetuned", True),  # Granite's switch for RoPE
)
_NO_ROPE_INTERVAL = Unused(("no_rope_layer_interval",))  # the list that it gives is compared

RECORDS = {
    "llama": Architecture("llama", _LLAMA, _BIASED_DECODER),
    "mistral": Architecture("llama", _LLAMA, (*_DECODER, IgnoredWindow())),
    "mixtral": Architecture(
        "llama",
        replace(_LLAMA, block=_ATTENTION | _MIXTRAL),
        (*_DECODER, *parts.ROUTING, IgnoredWindow()),
        marker=EXPERTS,
    ),
    "ministral3": Architecture("mistral3", _LLAMA, (*parts.DECODER, Mistral3Rope(_SCALINGS), IgnoredWindow())),
    "smollm3": Architecture(
        "smollm3",
        replace(_LLAMA, biased=""),
        (*parts.DECODER, Rope(), IgnoredWindow(), Bidirectional(), _NO_ROPE_INTERVAL),
    ),
    "granite": Architecture("granite", _LLAMA, (*_BIASED_DECODER, *_MULTIPLIERS)),
    "granitemoe": Architecture(
        "granitemoe", replace(_LLAMA, block=_ATTENTION | _GRANITE), (*_BIASED_DECODER, *_MULTIPLIERS, *parts.ROUTING)
    ),
    "llama4_text": Architecture(
        "llama4",
        Naming(_ATTENTION | _LLAMA4),
        (
            *parts.SIZES,
            *parts.ROUTING,
            parts.RMS_NORM,
            Heads(),
            Chunks(),
            Rope(("linear", "yarn", "llama3")),
            _NO_ROPE_INTERVAL,
            Key("intermediate_size_mlp", FEED_FORWARD),
            Key("intermediate_size", parts.EXPERT_WIDTH.key),
            Key("interleave_moe_layer_step", "interleave_moe_layer_step"),
            Assumed("use_qk_norm", lambda keys: keys.get(EXPERTS) != 128),  # which is how it knows Maverick
        ),
    ),
    "olmo2": Architecture("olmo2", _OLMO, (*parts.EVEN_DECODER, Rope()), needs_head=True),
    "olmo3": Architecture(
        "olmo2", _OLMO, (*parts.EVEN_DECODER, LocalRope(has_own_base=False), Windows(4)), marker=WINDOW, needs_head=True
    ),
    "olmoe": Architecture(
        "olmoe",
        Naming(_ATTENTION | parts.QK_NORMS | parts.MIXTURE),
        (*parts.EVEN_DECODER, Rope(), *parts.ROUTING, Assumed("num_key_value_heads", lambda keys: keys.get(HEADS))),
        needs_head=True,
    ),
    "phi3": Architecture(
        "phi3",
        Naming(parts.NORMS | parts.JOINED_MLP | within("self_attn", {"qkv_proj": "attn_qkv", "o_proj": "attn_output"})),
        (
            *parts.EVEN_DECODER,
            Rope(("longrope",), partial=True),
            IgnoredWindow(),
            Assumed("original_max_position_embeddings", original_context),
        ),
    ),
    "bitnet": Architecture(
        "bitnet",
        Naming(parts.LLAMA | {"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"}),
        (*parts.EVEN_DECODER, Rope(()), Assumed("hidden_act", "silu"), Assumed("tie_word_embeddings", True)),
    ),
}
