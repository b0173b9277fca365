"""A tiny model of each family that GGUF has, with every setting and tensor away from its neutral value."""

import torch
import transformers

import llama_cpp
import tiny


def rope(kind, original=32, **keys):
    scaled = {} if kind == "linear" else {"original_max_position_embeddings": original}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 128 / original} | scaled | keys}


CLOSE = 0.06  # at 8 bits, with llama.cpp's own rounding of activations
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
BITNET = {"hidden_act": "silu", "tie_word_embeddings": True}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = rope("longrope", long_factor=[1.0 + i for i in range(8)], short_factor=[1 + i / 4 for i in range(8)])
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)
QWEN_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 32, **tiny.EXPERTS}
GROUPED_EXPERTS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, **tiny.EXPERTS}
DELTA_NET = {
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "layer_types": ["linear_attention", "full_attention"],
}
QWEN35 = DELTA_NET | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]}}
GEMMA4 = WINDOWED | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
DEEPSEEK = (
    GROUPED_EXPERTS | tiny.LATENT | {"qk_nope_head_dim": 32, "num_key_value_heads": 4, "first_k_dense_replace": 1}
)
LFM2 = {"layer_types": ["conv", "full_attention"]}
MAMBA = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "head_dim": 32,
}

# The first case of each family has its name.
MODELS = {
    "llama": ("llama", {}),
    "llama, tied and biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, float16 and wide heads": ("llama", {"dtype": torch.float16, "head_dim": 32}),
    "llama, llama3 rope": ("llama", LLAMA3),
    "llama, linear rope": ("llama", rope("linear")),
    "llama, longrope": ("llama", LONGROPE),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "ministral3": (
        "ministral3",
        {"head_dim": 32}
        | rope("yarn", 16, beta_fast=2.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 4}),
    "llama4_text": (
        "llama4_text",
        {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 96, "head_dim": 16}
        | {"num_hidden_layers": 4, "initializer_range": 0.08, **LLAMA3},
    ),
    "olmo2": ("olmo2", {"tie_word_embeddings": True}),
    "olmo3": ("olmo3", WINDOWED | {"rope_scaling": rope("yarn")["rope_parameters"] | {"rope_theta": 5e5}}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", {}),
    "qwen2, yarn": ("qwen2", rope("yarn", attention_factor=1.4)),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, not causal": ("qwen3", {"head_dim": 32, "is_causal": False}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "norm_topk_prob": True, **tiny.EXPERTS}),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS),
    "qwen3_5_text": ("qwen3_5_text", QWEN35),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", GEMMA | WINDOWED),
    "gemma4_text": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2}
        | {
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": llama_cpp.ROWS,
        },
    ),
    "gemma4_text, experts": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "phi3, longrope": ("phi3", LONGROPE | {"original_max_position_embeddings": 32}),
    "gpt_oss": (
        "gpt_oss",
        WINDOWED | rope("yarn") | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    ),
    "glm4": ("glm4", {"head_dim": 32}),
    "glm4_moe": ("glm4_moe", GROUPED_EXPERTS | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | rope("yarn", mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v3, lite": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "norm_topk_prob": False}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", LFM2 | tiny.EXPERTS | {"num_dense_layers": 1, "num_experts": 4}),
    "nemotron_h": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h, experts": (
        "nemotron_h",
        MAMBA
        | GROUPED_EXPERTS
        | {"hybrid_override_pattern": "M*E", "moe_latent_size": 32, "moe_shared_expert_intermediate_size": 96},
    ),
    "bitnet": ("bitnet", BITNET),
    "gpt2": ("gpt2", {}),
}


def build(kind, **settings):
    """Buffers and stacked biases start as constants too, as do the rates at which a recurrent state decays."""
    model = tiny.build(kind, **llama_cpp.SIZES | settings)
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            tensor.normal_(-1, 1)
        elif name.endswith(("_bias", "layer_scalar", "sinks", "scale")):
            tensor += torch.randn_like(tensor) * 0.2
    return soften(model)


def soften(model):
    """Gemma 4 has no factor on its attention but the queries' norm. At a gain of 1, rounding would move it far."""
    for module in model.modules():
        if type(module).__name__ == "Gemma4TextAttention":
            module.q_norm.weight.data /= 4
    return model


def save(folder, name, **changes):
    kind, settings = MODELS[name]
    build(kind, **settings | changes).save_pretrained(folder)
    return llama_cpp.add_tokenizer(folder)


def as_theirs(out, path):
    """An output's file with llama.cpp's keys alone, as another tool would have made it."""
    path.write_bytes(llama_cpp.gguf_in(out).read_bytes().replace(b"lowbit.config", b"nobody.config"))
    return path


def load(folder, auto=transformers.AutoModelForCausalLM):
    return tiny.load(folder, auto, dtype=torch.float32)
