"""A shortcut for the commonest layout, since importing transformers takes longer than small jobs do.

It answers only if the checkpoint has exactly the tensors that the config implies. A test holds its
answers equal to transformers'.
"""

from collections.abc import Mapping
from typing import Any

from lowbit.models.roles import Module, Role, Survey, role_of_linear

CLASSES = {
    "llama": "LlamaForCausalLM",
    "bitnet": "BitNetForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def survey_llama_like(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> Survey | None:
    try:
        if config["architectures"] != [CLASSES[config["model_type"]]] or config["num_hidden_layers"] > len(shapes):
            return None
        if config.get("attention_bias") or config.get("mlp_bias") or _implied_shapes(config) != shapes:
            return None
    except (KeyError, TypeError, ZeroDivisionError):
        return None
    modules = {}
    for tensor in (name for name, shape in shapes.items() if len(shape) == 2):
        name = tensor.removesuffix(".weight")
        modules[tensor] = Module(name, Role.EMBEDDING if "embed" in name else role_of_linear(name), name)
    return Survey(modules, unstored=[] if "lm_head.weight" in shapes else ["lm_head"])


def _implied_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or (128 if family == "qwen3" else width // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (q, width),
        "self_attn.k_proj.weight": (kv, width),
        "self_attn.v_proj.weight": (kv, width),
        "self_attn.o_proj.weight": (width, q),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    if family == "qwen2":
        block |= {"self_attn.q_proj.bias": (q,), "self_attn.k_proj.bias": (kv,), "self_attn.v_proj.bias": (kv,)}
    if family == "bitnet":
        block |= {"self_attn.attn_sub_norm.weight": (width,), "mlp.ffn_sub_norm.weight": (inner,)}
    if family == "qwen3":
        block |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    shapes = {f"model.layers.{i}.{name}": block[name] for i in range(config["num_hidden_layers"]) for name in block}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes
