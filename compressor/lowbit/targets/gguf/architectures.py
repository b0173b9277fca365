"""The model families that lowbit writes as GGUF. Each is a record of its tensors' names and of its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lowbit.errors import InputError
from lowbit.targets.gguf import tensors
from lowbit.targets.gguf.rope import DeepSeekRope, Gemma4Rope, LocalRope, Mistral3Rope, Rope, SectionedRope
from lowbit.targets.gguf.settings import (
    BLOCKS,
    CONTEXT,
    EXPERTS,
    FEED_FORWARD,
    HEAD_SIZE,
    HEADS,
    SSM_GROUPS,
    SSM_HEADS,
    SSM_KERNEL,
    SSM_STATE,
    WIDTH,
    WINDOW,
    Assumed,
    Bidirectional,
    Constant,
    ConvolutionBlocks,
    DeltaNet,
    DraftBlock,
    ExpertGroups,
    Flag,
    Gemma4Blocks,
    GPT2Width,
    Heads,
    IgnoredWindow,
    Key,
    Keys,
    LatentAttention,
    MambaBlocks,
    Setting,
    Unused,
    Windows,
)
from lowbit.targets.gguf.tensors import Draft, Names, Naming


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


def _within(parent: str, names: Names) -> dict[str, Any]:
    return {f"{parent}.{name}": stored for name, stored in names.items()}


def _mlp(parent: str, suffix: str = "", leaves: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Names:
    sides = ("gate", "up", "down")[-len(leaves) :]
    return _within(parent, {leaf: f"ffn_{side}{suffix}" for leaf, side in zip(leaves, sides, strict=True)})


def _gemma_scalar(blocks_of_27b: int) -> Setting:
    """llama.cpp knows the 27B model by its depth, and scales only its attention by other than the head's size."""

    def scalar(keys: Keys) -> int:
        return int(
            keys.get(WIDTH) // max(keys.get(HEADS), 1) if keys.get(BLOCKS) == blocks_of_27b else keys.get(HEAD_SIZE)
        )

    return Assumed("query_pre_attn_scalar", scalar)


# Tensors.
_PROJECTIONS = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"}
_ATTENTION = _within("self_attn", _PROJECTIONS | {"o_proj": "attn_output"})
_QK_NORMS = _within("self_attn", {"q_norm": "attn_q_norm", "k_norm": "attn_k_norm"})
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_NORMS_BY_PLACE = _NORMS | {"post_attention_layernorm": "post_attention_norm"}
_POST_NORMS = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
_JOINED_MLP = {"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
_NUMBERED, _UNGATED = ("w1", "w3", "w2"), ("up_proj", "down_proj")
_MOE = {"mlp.gate": "ffn_gate_inp", **_mlp("mlp.experts.{}", "_exps")}
_LLAMA = {**_NORMS, **_ATTENTION, **_mlp("mlp")}
_GEMMA = _LLAMA | _POST_NORMS | {"pre_feedforward_layernorm": "ffn_norm"}
_DEEPSEEK_MOE = {
    **_mlp("mlp"),
    **_MOE,
    **_mlp("mlp.shared_experts", "_shexp"),
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
_QWEN_MOE = {**_MOE, **_mlp("mlp.shared_expert", "_shexp"), "mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
_STATE_SPACE = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "conv1d": "ssm_conv1d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_DELTA_NET = _NORMS_BY_PLACE | _ATTENTION | _QK_NORMS | _within("linear_attn", _STATE_SPACE)
_QWEN35 = _DELTA_NET | _within(
    "linear_attn",
    {"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"},
)
_QKV_BIASES, _ALL_BIASES = "attn_[qkv]", "attn_([qkv]|output)|ffn_(gate|up|down)"

# Settings.
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_SIZES = (
    Key("vocab_size", "vocab_size"),
    Key("max_position_embeddings", CONTEXT),
    Key("hidden_size", WIDTH),
    Key("num_hidden_layers", BLOCKS),
)
_MLP_WIDTH = Key("intermediate_size", FEED_FORWARD)
_RMS_NORM = Key("rms_norm_eps", _RMS_EPSILON, float)
_DECODER = (*_SIZES, _MLP_WIDTH, _RMS_NORM, Heads())
_EVEN_DECODER = (*_SIZES, _MLP_WIDTH, _RMS_NORM, Heads(any_size=False))
_BIASES = (Flag("attention_bias", "attn_q.bias"), Flag("mlp_bias", "ffn_up.bias"))
_SCALINGS = ("linear", "yarn", "llama3", "longrope")
_ANY_ROPE = (Rope(_SCALINGS), Bidirectional())
_WINDOWLESS = (Rope(), IgnoredWindow(), Bidirectional())
_TIED = Assumed("tie_word_embeddings", True)
_CHOSEN = Key("num_experts_per_tok", "expert_used_count")
_ROUTING = (Key("num_local_experts", EXPERTS), _CHOSEN)
_EXPERT_WIDTH = Key("moe_intermediate_size", "expert_feed_forward_length")
_QWEN_ROUTING = (Key("num_experts", EXPERTS), _CHOSEN, _EXPERT_WIDTH)
_QWEN_SHARED = Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
_SIGMOID = Constant("expert_gating_func", 2)
_SCALED_ROUTING = (
    Key("n_routed_experts", EXPERTS),
    _CHOSEN,
    _EXPERT_WIDTH,
    Key("n_shared_experts", "expert_shared_count"),
    Key("routed_scaling_factor", "expert_weights_scale", float, 0.0, absent=1.0),
    Key("norm_topk_prob", "expert_weights_norm", bool, False, absent=False),
    ExpertGroups(),
)
_DENSE_BLOCKS = Key("first_k_dense_replace", "leading_dense_block_count", int, 0, absent=0)
_GRANITE = (
    *_DECODER,
    *_BIASES,
    *_ANY_ROPE,
    Constant("rope.scaling.finetuned", True),  # Granite's switch for RoPE
    Key("attention_multiplier", "attention.scale", float),
    Key("embedding_multiplier", "embedding_scale", float, 0.0, absent=1.0),
    Key("residual_multiplier", "residual_scale", float, 0.0, absent=1.0),
    Key("logits_scaling", "logit_scale", float),
)
_FINAL_CAP = Key("final_logit_softcapping", "final_logit_softcapping", float, 0.0)

_llama = Architecture(
    "llama", Naming(_LLAMA, biased=_ALL_BIASES, transforms=(tensors.interleaved,)), (*_DECODER, *_BIASES, *_ANY_ROPE)
)
_olmo2 = Architecture(
    "olmo2",
    Naming({**_POST_NORMS, **_ATTENTION, **_QK_NORMS, **_mlp("mlp")}),
    (*_EVEN_DECODER, Rope()),
    needs_head=True,
)
_qwen35 = Naming(
    {**_QWEN35, **_mlp("mlp")},
    transforms=(tensors.norms_plus_one, tensors.recurrent, tensors.tiled_values, tensors.shared_gate_vector),
    reoriented=r".*\.linear_attn\.out_proj\.weight",
    draft=Draft(
        "mtp_num_hidden_layers",
        "mtp.layers.0.",
        _within(
            "mtp",
            {
                "fc": "eh_proj",
                "pre_fc_norm_embedding": "enorm",
                "pre_fc_norm_hidden": "hnorm",
                "norm": "shared_head_norm",
            },
        ),
    ),
)
_QWEN35_SETTINGS = (
    *_SIZES,
    _RMS_NORM,
    Heads(),
    DraftBlock("mtp_num_hidden_layers"),
    DeltaNet(),
    SectionedRope(partial=True),
)
_lfm2 = Architecture(
    "lfm2",
    Naming(
        {
            "operator_norm": "attn_norm",
            "ffn_norm": "ffn_norm",
            **_within("self_attn", _PROJECTIONS | {"out_proj": "attn_output"}),
            **_within("self_attn", {"q_layernorm": "attn_q_norm", "k_layernorm": "attn_k_norm"}),
            **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
            **_mlp("feed_forward", "", _NUMBERED),
            **_mlp("feed_forward.experts.{}", "_exps", _NUMBERED),
            **_within("feed_forward", {"gate": "ffn_gate_inp", "expert_bias": "exp_probs_b.bias"}),
        },
        outside={"embed_tokens": "token_embd", "embedding_norm": "token_embd_norm"},
        transforms=(tensors.recurrent,),
    ),
    (
        *(*_SIZES, _MLP_WIDTH, Key("norm_eps", _RMS_EPSILON, float), Heads(any_size=False), Rope()),
        *(Key("conv_L_cache", "shortconv.l_cache"), ConvolutionBlocks()),
    ),
)
_nemotron_h = Naming(
    {"norm": "attn_norm"}
    | _within(
        "mixer",
        {
            **_STATE_SPACE,
            **{"D": "ssm_d", "in_proj": "ssm_in", **_PROJECTIONS, "o_proj": "attn_output"},
            **{"up_proj": "ffn_up", "down_proj": "ffn_down"},
            **{"gate": "ffn_gate_inp", "gate.e_score_correction_bias": "exp_probs_b.bias"},
            **{"fc1_latent_proj": "ffn_latent_down", "fc2_latent_proj": "ffn_latent_up"},
            **_mlp("experts.{}", "_exps", _UNGATED),
            **_mlp("shared_experts", "_shexp", _UNGATED),
        },
    ),
    outside={"embeddings": "token_embd", "norm_f": "output_norm"},
    biased="ssm_conv1d|ffn_(up|down)",
    transforms=(tensors.recurrent, tensors.mamba_shapes),
    prefix="backbone.",
)
_NEMOTRON_H = (
    *(*_SIZES, _MLP_WIDTH, Key("layer_norm_epsilon", _RMS_EPSILON, float), Heads()),
    *(Key("conv_kernel", SSM_KERNEL), Key("ssm_state_size", SSM_STATE)),
    *(Key("n_groups", SSM_GROUPS), Key("mamba_num_heads", SSM_HEADS)),
    *(Flag("use_conv_bias", "ssm_conv1d.bias"), Flag("mlp_bias", "ffn_up.bias")),
    Unused(("expand", "chunk_size", "time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual")),
    Unused(("residual_in_fp32", "use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap")),
    Unused(("sliding_window", "num_logits_to_keep")),
)

# By `model_type`.
ARCHITECTURES = {
    "llama": _llama,
    "mistral": replace(_llama, settings=(*_DECODER, *_ANY_ROPE, IgnoredWindow())),
    "mixtral": Architecture(
        "llama",
        Naming(
            {
                **_NORMS,
                **_ATTENTION,
                "block_sparse_moe.gate": "ffn_gate_inp",
                **_mlp("block_sparse_moe.experts.{}", "_exps", _NUMBERED),
            },
            transforms=(tensors.interleaved,),
        ),
        (*_DECODER, *_ROUTING, *_ANY_ROPE, IgnoredWindow()),
        marker=EXPERTS,
    ),
    "ministral3": Architecture("mistral3", _llama.naming, (*_DECODER, Mistral3Rope(_SCALINGS), IgnoredWindow())),
    "smollm3": Architecture(
        "smollm3",
        Naming(_LLAMA, transforms=(tensors.interleaved,)),
        (*_DECODER, *_WINDOWLESS, Unused(("no_rope_layer_interval",))),
    ),
    "granite": Architecture("granite", _llama.naming, _GRANITE),
    "granitemoe": Architecture(
        "granitemoe",
        replace(
            _llama.naming,
            block={
                **_NORMS,
                **_ATTENTION,
                "block_sparse_moe.router.layer": "ffn_gate_inp",
                **_mlp("block_sparse_moe.experts.{}", "_exps"),
            },
        ),
        (*_GRANITE, *_ROUTING),
    ),
    "llama4_text": Architecture(
        "llama4",
        Naming(
            {
                **_NORMS,
                **_ATTENTION,
                **_mlp("feed_forward"),
                **_mlp("feed_forward.experts.{}", "_exps"),
                **_mlp("feed_forward.shared_expert", "_shexp"),
                "feed_forward.router": "ffn_gate_inp",
            }
        ),
        (
            *(*_SIZES, _RMS_NORM, Heads(), Rope(("linear", "yarn", "llama3")), *_ROUTING),
            Key("intermediate_size_mlp", FEED_FORWARD),
            Key("intermediate_size", "expert_feed_forward_length"),
            Key("interleave_moe_layer_step", "interleave_moe_layer_step"),
            Constant(WINDOW, 8192),
            Assumed("use_qk_norm", lambda keys: keys.get(EXPERTS) != 128),
            Unused(("no_rope_layer_interval",)),
        ),
    ),
    "olmo2": _olmo2,
    "olmo3": replace(_olmo2, settings=(*_EVEN_DECODER, LocalRope(has_own_base=False), Windows(4)), marker=WINDOW),
    "olmoe": Architecture(
        "olmoe",
        Naming(_NORMS | _ATTENTION | _QK_NORMS | _MOE),
        (*_EVEN_DECODER, Rope(), *_ROUTING, Assumed("num_key_value_heads", lambda keys: keys.get(HEADS))),
        needs_head=True,
    ),
    "qwen2": Architecture("qwen2", Naming(_LLAMA, biased=_QKV_BIASES), (*_EVEN_DECODER, *_WINDOWLESS)),
    "qwen3": Architecture("qwen3", Naming(_LLAMA | _QK_NORMS), (*_DECODER, *_WINDOWLESS)),
    "qwen3_moe": Architecture(
        "qwen3moe",
        Naming(_NORMS | _ATTENTION | _QK_NORMS | _MOE),
        (*_DECODER, *_WINDOWLESS, *_QWEN_ROUTING, Assumed("norm_topk_prob", True)),
    ),
    "qwen3_next": Architecture(
        "qwen3next",
        Naming(
            _DELTA_NET
            | _QWEN_MOE
            | _within("linear_attn", {"in_proj_qkvz": ("attn_qkv", "attn_gate"), "in_proj_ba": "ssm_ba"}),
            transforms=(tensors.norms_plus_one, tensors.recurrent, tensors.split_qkvz, tensors.shared_gate_vector),
        ),
        (*_DECODER, DeltaNet(), Rope(partial=True), *_QWEN_ROUTING, _QWEN_SHARED),
    ),
    "qwen3_5_text": Architecture("qwen35", _qwen35, (*_QWEN35_SETTINGS, _MLP_WIDTH)),
    "qwen3_5_moe_text": Architecture(
        "qwen35moe", replace(_qwen35, block=_QWEN35 | _QWEN_MOE), (*_QWEN35_SETTINGS, *_QWEN_ROUTING, _QWEN_SHARED)
    ),
    "gemma2": Architecture(
        "gemma2",
        Naming(_GEMMA, transforms=(tensors.norms_plus_one,)),
        (
            *(*_DECODER, Rope(()), Windows(2), _gemma_scalar(46), _TIED),
            Key("attn_logit_softcapping", "attn_logit_softcapping", float, 50.0),
            replace(_FINAL_CAP, default=30.0),
        ),
    ),
    "gemma3_text": Architecture(
        "gemma3",
        Naming(_GEMMA | _QK_NORMS, transforms=(tensors.norms_plus_one,)),
        (*_DECODER, LocalRope(("linear",)), Windows(6), _gemma_scalar(62), _FINAL_CAP),
    ),
    "gemma4_text": Architecture(
        "gemma4",
        Naming(
            {
                **_GEMMA,
                **_QK_NORMS,
                "layer_scalar": "layer_output_scale.weight",
                **{
                    "per_layer_input_gate": "inp_gate",
                    "per_layer_projection": "proj",
                    "post_per_layer_input_norm": "post_norm",
                },
                **_mlp("experts.{}", "_exps"),
                **_within(
                    "router",
                    {"proj": "ffn_gate_inp", "scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"},
                ),
                "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
                **{f"post_feedforward_layernorm_{i}": f"post_ffw_norm_{i}" for i in (1, 2)},
            },
            outside={
                **_llama.naming.outside,
                "embed_tokens_per_layer": "per_layer_token_embd",
                "per_layer_model_projection": "per_layer_model_proj",
                "per_layer_projection_norm": "per_layer_proj_norm",
            },
        ),
        (
            *(*_SIZES, _RMS_NORM, Gemma4Blocks(), Gemma4Rope(), Key("sliding_window", WINDOW), _FINAL_CAP),
            Key("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
            Flag("enable_moe_block", "ffn_gate_inp.weight"),
            *(Key("num_experts", EXPERTS, int, 0), Key("top_k_experts", "expert_used_count", int, 0)),
            replace(_EXPERT_WIDTH, default=0),
            Unused(("use_bidirectional_attention",)),  # "vision" concerns images, and "all" sets is_causal
        ),
    ),
    "phi3": Architecture(
        "phi3",
        Naming({**_NORMS, "self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output", **_JOINED_MLP}),
        (
            *(*_EVEN_DECODER, Rope(("longrope",), partial=True), IgnoredWindow()),
            Assumed(
                "original_max_position_embeddings",
                lambda keys: keys.get("rope.scaling.original_context_length", int, keys.get(CONTEXT)),
            ),
        ),
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        Naming(
            {
                **_NORMS_BY_PLACE,
                **_ATTENTION,
                "self_attn.sinks": "attn_sinks.weight",
                "mlp.router": "ffn_gate_inp",
                "mlp.experts.{}.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
                "mlp.experts.{}.down_proj": "ffn_down_exps",
                "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
                "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
            },
            biased="attn_([qkv]|output)|ffn_gate_inp",
            transforms=(tensors.split_gate_and_up,),
        ),
        (*_DECODER, Rope(), Windows(2), *_ROUTING, Key("intermediate_size", "expert_feed_forward_length")),
        needs_head=True,
    ),
    "glm4": Architecture(
        "glm4",
        Naming(
            _NORMS
            | _ATTENTION
            | _JOINED_MLP
            | {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"},
            biased=_QKV_BIASES,
        ),
        (*_DECODER, Rope(partial=True), _BIASES[0]),
    ),
    "glm4_moe": Architecture(
        "glm4moe",
        Naming(
            _NORMS_BY_PLACE | _ATTENTION | _QK_NORMS | _DEEPSEEK_MOE,
            biased=_QKV_BIASES,
            draft=Draft(
                "num_nextn_predict_layers",
                "model.layers.{blocks}.",
                {
                    f"model.layers.{{blocks}}.{name}": name.replace(".", "_")
                    for name in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head", "shared_head.norm")
                },
            ),
        ),
        (
            *(*_DECODER, Rope(partial=True), _BIASES[0], Flag("use_qk_norm", "attn_q_norm.weight")),
            *(*_SCALED_ROUTING, _DENSE_BLOCKS, _SIGMOID, DraftBlock("num_nextn_predict_layers")),
        ),
    ),
    "deepseek_v3": Architecture(
        "deepseek2",
        Naming(
            _NORMS
            | _DEEPSEEK_MOE
            | _within(
                "self_attn",
                {
                    **{
                        "q_proj": "attn_q",
                        "q_a_proj": "attn_q_a",
                        "q_a_layernorm": "attn_q_a_norm",
                        "q_b_proj": "attn_q_b",
                    },
                    **{"kv_a_proj_with_mqa": "attn_kv_a_mqa", "kv_a_layernorm": "attn_kv_a_norm"},
                    **{"kv_b_proj": ("attn_k_b", "attn_v_b"), "o_proj": "attn_output"},
                },
            ),
            transforms=(tensors.split_latent,),
        ),
        (
            *(*_SIZES, _MLP_WIDTH, _RMS_NORM, LatentAttention(), DeepSeekRope()),
            *(*_SCALED_ROUTING, _DENSE_BLOCKS, replace(_SIGMOID, is_default=False)),
        ),
    ),
    "lfm2": _lfm2,
    "lfm2_moe": replace(
        _lfm2,
        name="lfm2moe",
        settings=(*_lfm2.settings, *_QWEN_ROUTING, _SIGMOID, replace(_DENSE_BLOCKS, field="num_dense_layers")),
    ),
    "nemotron_h": Architecture(
        "nemotron_h",
        _nemotron_h,
        (
            *(*_NEMOTRON_H, MambaBlocks("mlp")),
            Unused(
                (
                    "n_routed_experts",
                    "num_experts_per_tok",
                    "n_shared_experts",
                    "n_group",
                    "topk_group",
                    "norm_topk_prob",
                )
            ),
            Unused(
                (
                    "moe_intermediate_size",
                    "moe_shared_expert_intermediate_size",
                    "moe_latent_size",
                    "routed_scaling_factor",
                )
            ),
        ),
    ),
    "nemotron_h, with experts": Architecture(
        "nemotron_h_moe",
        _nemotron_h,
        (
            *(*_NEMOTRON_H, MambaBlocks("moe"), *_SCALED_ROUTING, Unused(("intermediate_size",))),
            Key("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
            Key("moe_latent_size", "moe_latent_size", int, 0),
        ),
    ),
    "bitnet": Architecture(
        "bitnet",
        Naming(_LLAMA | {"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"}),
        (*_EVEN_DECODER, Rope(()), Assumed("hidden_act", "silu"), _TIED),
    ),
    "gpt2": Architecture(
        "gpt2",
        Naming(
            {
                **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
                **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
            },
            outside={"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"},
            biased="attn_.*|ffn_.*|output_norm",
            prefix="transformer.",
            blocks="h",
            reoriented=r".*\.c_\w+\.weight",
            unused=r"\.attn\.(masked_)?bias$",
        ),
        (
            *(*_SIZES, Key("n_head", HEADS), Key("layer_norm_epsilon", _EPSILON, float), GPT2Width()),
            Unused(("reorder_and_upcast_attn",)),
        ),
    ),
    "bert": Architecture(
        "bert",
        Naming(
            {
                **_within("attention.self", {"query": "attn_q", "key": "attn_k", "value": "attn_v"}),
                **_within("attention.output", {"dense": "attn_output", "LayerNorm": "attn_output_norm"}),
                **{"intermediate.dense": "ffn_up", "output.dense": "ffn_down", "output.LayerNorm": "layer_output_norm"},
            },
            outside=_within(
                "embeddings",
                {
                    **{"word_embeddings": "token_embd", "LayerNorm": "token_embd_norm"},
                    **{"position_embeddings": "position_embd", "token_type_embeddings": "token_types"},
                },
            ),
            biased="attn_.*|ffn_.*|.*_norm",
            prefix="",
            blocks="encoder.layer",
            unused=r"pooler\.|position_ids$",
        ),
        (
            *(*_SIZES, _MLP_WIDTH, Key("num_attention_heads", HEADS), Key("layer_norm_eps", _EPSILON, float)),
            *(Constant("attention.causal", False), Unused(("type_vocab_size",))),
        ),
        is_encoder=True,
    ),
}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    kind = str(config.get("model_type"))
    if kind not in ARCHITECTURES:
        raise InputError(
            f"lowbit's GGUF covers {', '.join(MODEL_TYPES)}, and this model is '{kind}'. Use another format."
        )
    has_experts = "moe" in (config.get("layers_block_type") or ()) or "E" in config.get("hybrid_override_pattern", "")
    return ARCHITECTURES.get(f"{kind}, with experts" if has_experts else kind, ARCHITECTURES[kind])


def model_type_of(keys: Keys) -> tuple[str, Architecture]:
    """transformers' type for a file."""
    named = [(kind.partition(",")[0], x) for kind, x in ARCHITECTURES.items() if x.name == keys.architecture]
    if not named:
        known = ", ".join(sorted({architecture.name for architecture in ARCHITECTURES.values()}))
        raise InputError(f"lowbit reads GGUFs of {known}, and this one is '{keys.architecture:.40}'.")
    return next((pair for pair in named if pair[1].marker and keys.values.get(pair[1].marker)), named[0])


MODEL_TYPES = sorted(kind for kind in ARCHITECTURES if "," not in kind)
