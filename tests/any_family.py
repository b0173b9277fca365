"""A tiny random model of any type that transformers knows, made by shrinking that type's default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

# A type that has several classes gets its fullest.
CLASSES = {
    **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
BLOCKS, VOCABULARY, MOST_PARAMETERS = 4, 512, 60_000_000
IDS = torch.arange(5, 29)[None]

DEPTH_KEYS = r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)?layers?|depth|num_blocks"
# The first pattern that matches a key gives the most that it may be.
CEILINGS = [
    (VOCABULARY, r".*vocab_size.*"),
    (128, r".*(moe|expert|shared).*(intermediate|hidden|ffn|latent).*|.*lora_rank|.*qk_head_dim|.*per_layer_input"),
    (256, r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|[nd]_inner|mlp_dim|mamba_d_ssm"),
    (128, r"(.*_)?(hidden_size|embed_dim|hidden_dim)|d_model|n_embd|emb_dim|embedding_(size|dim)|lru_width"),
    (128, r".*proj.*_dim"),
    (4, r"mamba_(n|num)_heads|(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num"),
    (2, r".*(key_value|kv|attention)_heads|(.*_)?(n|num)_heads?|linear_num_\w+_heads"),
    (2, r".*experts_per_tok.*|moe_(top_?)?k"),
    (64, r".*head_dim|d_kv|kv_channels|attention_head_size|rotary_dim"),
    (1, r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|attn_layer_offset"),
    (32, r"(mamba_|ssm_)?(d_state|state_size|chunk_size)|(mamba_dt|time_step)_rank|mamba_headdim"),
]
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# Keys that depend on the shrunken ones, by a pattern of the (sub-)config's type.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2|dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_head": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4.*text": {"global_head_dim": 128, "num_kv_shared_layers": 2},
    "glm4v_moe_text": {"rope_parameters": PLAIN_ROPE | {"mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_(dense|moe)|ministral": {"head_dim": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": [1, 3]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash|nemotron": {"num_key_value_heads": 1, "head_dim": 96},
    "mistral4": {"head_dim": 128},
    "(qwen2_vl|qwen2_5_vl|paddleocr_vl)_text": {"rope_parameters": PLAIN_ROPE | {"mrope_section": [8, 12, 12]}},
    "zamba2?": {"attention_hidden_size": 256, "attention_head_dim": 128, "hybrid_layer_ids": [1, 3]},
}
# Further cases: a name -> its type, and keys for the language model.
VARIANTS = {
    "gemma4_moe": (
        "gemma4",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
    ),
}
CASES = sorted([*CLASSES, *VARIANTS])


def model_class(case):
    return getattr(transformers, CLASSES[VARIANTS.get(case, (case,))[0]])


def save(folder, case, **text_keys):
    """Returns the folder. Raises what transformers raises if the shrunken config does not work."""
    kind, keys = VARIANTS.get(case, (case, {}))
    config_class = transformers.CONFIG_MAPPING[kind]
    small = shrink(config_class(), keys | text_keys)

    def build():
        return model_class(case)._from_config(config_class.from_dict(copy.deepcopy(small)))

    with torch.device("meta"):
        if build().num_parameters() > MOST_PARAMETERS:
            raise MemoryError("the model is still too large")
    torch.manual_seed(0)
    model = build()
    for weight in filter(is_matrix, model.parameters()):  # large enough for every layer to move the logits
        weight.data.normal_(0, 0.05)
    model.bfloat16().save_pretrained(folder)
    return folder


def is_matrix(weight):
    return weight.ndim in (2, 3) and min(weight.shape[-2:]) >= 32


def shrink(config, text_keys):
    blocks = getattr(config, "num_hidden_layers", None)
    keys = {key: _shrunk(key, value, blocks) for key, value in config.to_dict().items() if key != "per_layer_config"}
    parts = {key: part for key, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)}
    for key, part in parts.items():
        keys[key] = shrink(part, text_keys if key == "text_config" else {})
    for pattern, settings in SETTINGS.items():
        if re.fullmatch(pattern, config.model_type):
            keys |= settings
    return keys if "text_config" in parts else keys | text_keys


def _shrunk(key, value, blocks):
    if isinstance(value, list) and len(value) == blocks:  # one for each block: keep every kind
        kinds = [kind for i, kind in enumerate(value) if value.index(kind) == i]
        return [_shrunk(key, kinds[i % len(kinds)], None) for i in range(BLOCKS)]
    if type(value) is not int:
        return value
    if re.fullmatch(DEPTH_KEYS, key):
        return BLOCKS
    if key.endswith(("token_id", "token_index")) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 256
    return min(value, next((most for most, pattern in CEILINGS if re.fullmatch(pattern, key)), value))


def stock(case, folder, loader=None, **options):
    """The model as transformers loads it. Raises if it leaves any weight random."""
    loader = loader or model_class(case)
    model, info = loader.from_pretrained(folder, output_loading_info=True, use_kernels=False, **options)
    assert not info["missing_keys"], sorted(info["missing_keys"])[:3]
    return model


@torch.no_grad()
def logits(model, use_cache=False):
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, use_cache=use_cache, **more).logits.float().flatten(0, -2)


def drift(found, expected):
    """The median over tokens, since rounding may send a few of them to another expert."""
    assert found.isfinite().all()
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


def rounding_error(scheme):
    """The relative error that a grid leaves in normally distributed weights, from its name alone."""
    kind = scheme.partition(",")[0]
    if "2:4" in kind or "ternary" in kind:
        return 0.5
    if kind.startswith("trellis"):  # the greedy search that stands in for Viterbi's loses one weight of each tile
        return 0.1
    return 0.027 if "fp8" in kind else 1.7 / 2 ** int(re.search(r"\d", kind)[0])


def assert_follows_source(found, case, source, schemes):
    """Families differ tenfold in how they amplify errors, so the measure is the source with noise in its weights."""
    model, error = stock(case, source), max(rounding_error(use.scheme) for use in schemes)
    expected, generator = logits(model), torch.Generator().manual_seed(0)
    for weight in filter(is_matrix, model.parameters()):
        weight.data += error * weight.data.std() * torch.randn(weight.shape, generator=generator)
    assert drift(found, expected) < max(0.15, 1.75 * drift(logits(model), expected))  # the floor allows for rerouting
    assert torch.cosine_similarity(found, expected).median() > 0.4  # at 3 bits, that limit would pass any logits


def assert_weights_resemble(model, source):
    """Holds even after pruning, which leaves little of a random model's logits."""
    weights, originals = (dict(x.named_parameters(remove_duplicate=False)) for x in (model, source))
    for name, original in originals.items():
        if is_matrix(original):
            found, expected = weights[name].detach().double().flatten(), original.detach().double().flatten()
            assert torch.cosine_similarity(found, expected, dim=0) > 0.6, name
