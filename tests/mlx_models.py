"""A tiny model of each family that lowbit writes for mlx-lm, with settings that mlx-lm would not assume."""

import transformers

import tiny

LINEAR = {"rope_type": "linear", "factor": 3.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "beta_slow": 0.5}
FACTORS = [1.0, 1.5, 2.0, 3.0]
LONGROPE = {"rope_type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS, "partial_rotary_factor": 0.5}
SHORT = {"original_max_position_embeddings": 32}
ROPES = {"linear": LINEAR, "llama3": LLAMA3 | SHORT, "yarn": YARN | SHORT, "longrope": LONGROPE | SHORT}

WIDE_HEADS, TIED, BIASED = {"head_dim": 32}, {"tie_word_embeddings": True}, {"attention_bias": True}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
SHARED = {"num_experts": 4, "shared_expert_intermediate_size": 96} | tiny.EXPERTS
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SETTINGS = {
    "llama": WIDE_HEADS | BIASED | {"mlp_bias": True},
    "mistral": WIDE_HEADS,
    "mixtral": {"num_local_experts": 4},
    "qwen2": TIED,
    "qwen2_moe": SHARED,
    "qwen3": WIDE_HEADS | TIED,
    "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True} | tiny.EXPERTS,
    "qwen3_5_text": DELTA_NET | TIED,
    "qwen3_5_moe_text": DELTA_NET | SHARED,
    "gemma2": WIDE_HEADS | {"query_pre_attn_scalar": 20},
    "gemma3_text": tiny.WINDOWED | {"query_pre_attn_scalar": 20},
    "phi3": TIED | SHORT,
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True} | tiny.WINDOWED,
    "granite": GRANITE | BIASED,
    "granitemoe": GRANITE | TIED | {"num_local_experts": 4},
    "gpt_oss": tiny.WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo2": BIASED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "helium": {"head_dim": 16},
    "glm4": WIDE_HEADS,
    "seed_oss": WIDE_HEADS,
    "ernie4_5": WIDE_HEADS,
}


# Every type and width.
MIXED = {
    "format": "mlx",
    "equalize": True,
    "quantize": {"bits": 4},
    "overrides": [
        {"match": r"re:.*layers\.0\..*\.(o|out)_proj", "quantize": {"bits": 2}},
        {"match": r"re:.*layers\.0\..*\.(down_proj|w2)", "quantize": {"bits": 3, "group_size": 32}},
        {"match": r"re:.*layers\.1\..*\.(q|qkv)_proj", "quantize": {"bits": 5}},
        {"match": r"re:.*layers\.1\..*\.(down_proj|w2)", "quantize": {"bits": 8}},
        {"match": "*.layers.1.*.o_proj", "quantize": {"type": "mxfp4"}},
    ],
    "embeddings": {"bits": 6},
}


def save(folder, kind, rope=None, **changes):
    rope = {"rope_type": "default", "rope_theta": 700.0} | (rope or {})
    if kind == "gemma3_text":
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 90.0}}
    settings = {"rope_parameters": rope, "initializer_range": 0.1} | SETTINGS.get(kind, {}) | changes
    model = tiny.build(kind, **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # of gpt-oss's experts, which start as zeros
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


def save_with_tower(folder, kind, **changes):
    """The multimodal model around the language model `kind`."""
    vision = {"gemma3_text": tiny.VISION | {"image_size": 28, "patch_size": 14}}.get(
        kind, {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    )
    text = tiny.SIZES | SETTINGS[kind] | {"initializer_range": 0.1}
    options = {"auto": transformers.AutoModelForImageTextToText, "text_config": text, "vision_config": vision}
    return tiny.save(folder, kind.removesuffix("_text"), **options, **changes)
