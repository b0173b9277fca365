"""Find each matrix's role: from Llama's layout if it fits, else by asking transformers, else by names and shapes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from types import NoneType
from typing import Any

from lowbit.checkpoint.header import Spec
from lowbit.models.families import LlamaLike, family_of
from lowbit.models.roles import Module, Role, Section, Survey, role_of_linear, role_of_other

Shapes = Mapping[str, tuple[int, ...]]
_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe|shared|relative_attention_bias)(\.|$)")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), (int,)),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), (int,)),
    **dict.fromkeys(("num_key_value_heads", "head_dim", "sliding_window"), (int, NoneType)),
    **dict.fromkeys(("bos_token_id", "pad_token_id"), (int, NoneType)),
    **dict.fromkeys(("tie_word_embeddings", "use_cache", "attention_bias", "mlp_bias"), (bool,)),
    **dict.fromkeys(("rope_theta", "attention_dropout"), (int, float)),
    **dict.fromkeys(("rms_norm_eps", "initializer_range"), (float,)),
    "eos_token_id": (int, list, NoneType),
}
_SECTIONS: dict[str, Section] = {"model.embed_tokens": "embeddings", "lm_head": "head"}
_ROPE_KEYS = {
    "default": (),
    **dict.fromkeys(("linear", "dynamic", "yarn"), ("factor",)),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def survey(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> Survey:
    shapes = {name: spec.shape for name, spec in specs.items()}
    if known := survey_llama_like(config, shapes):
        return known
    from lowbit.models.by_class import survey_skeleton
    from lowbit.models.skeleton import Skeleton, Unbuildable, UnknownModel

    try:
        return survey_skeleton(Skeleton(config), config, specs)
    except UnknownModel as reason:
        guess = _survey_by_name(config, shapes, f"{reason}, so layers were told apart by their names and shapes.")
        return replace(guess, unbuildable=isinstance(reason, Unbuildable))


def survey_llama_like(config: Mapping[str, Any], shapes: Shapes) -> Survey | None:
    """Survey without transformers, whose import takes longer than a small job does.

    Returns None unless the config is an ordinary one, and the checkpoint has exactly the tensors that it implies.
    """
    family = family_of(config)
    if family.llama_like is None or config.get("architectures") != [family.llama_like.causal_class]:
        return None
    if not _is_ordinary(config):
        return None
    try:
        if config["num_hidden_layers"] > len(shapes) or config.get("attention_bias") or config.get("mlp_bias"):
            return None
        if _implied_shapes(config, family.llama_like) != shapes:
            return None
    except (KeyError, TypeError, ZeroDivisionError):  # the config leaves a size to transformers' defaults
        return None
    modules = {}
    for tensor in (name for name, shape in shapes.items() if len(shape) == 2):
        name = tensor.removesuffix(".weight")
        modules[tensor] = Module(
            name, Role.EMBEDDING if "embed" in name else role_of_linear(name), name, section=_SECTIONS.get(name)
        )
    tied_head = None if "lm_head.weight" in shapes else "lm_head.weight"
    return Survey(family, modules, unstored=_unstored_head(shapes), tied_head=tied_head, llama_like=True)


def _is_ordinary(config: Mapping[str, Any]) -> bool:
    """Whether each key that the model's code reads has a value that transformers is known to take."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        return False
    needed = _ROPE_KEYS.get(str(rope.get("rope_type", rope.get("type", "default"))))
    return (
        needed is not None
        and all(type(rope.get(key)) in (int, float) for key in needed)
        and all(type(value) in _TYPES[key] for key, value in (*config.items(), *rope.items()) if key in _TYPES)
        and config.get("hidden_act", "silu") in ("silu", "relu2", "gelu", "gelu_pytorch_tanh")
    )


def _unstored_head(shapes: Shapes) -> list[str]:
    return [] if "lm_head.weight" in shapes else ["lm_head"]


def _implied_shapes(config: Mapping[str, Any], variant: LlamaLike) -> dict[str, tuple[int, ...]]:
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or variant.head_dim or hidden // config["num_attention_heads"]
    q, kv = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (q, hidden),
        "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.v_proj.weight": (kv, hidden),
        "self_attn.o_proj.weight": (hidden, q),
        "mlp.gate_proj.weight": (intermediate, hidden),
        "mlp.up_proj.weight": (intermediate, hidden),
        "mlp.down_proj.weight": (hidden, intermediate),
    }
    if variant.qkv_bias:
        block |= {"self_attn.q_proj.bias": (q,), "self_attn.k_proj.bias": (kv,), "self_attn.v_proj.bias": (kv,)}
    if variant.sub_norms:
        block |= {"self_attn.attn_sub_norm.weight": (hidden,), "mlp.ffn_sub_norm.weight": (intermediate,)}
    if variant.qk_norm:
        block |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}
    shapes = {f"model.layers.{i}.{name}": block[name] for i in range(config["num_hidden_layers"]) for name in block}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _survey_by_name(config: Mapping[str, Any], shapes: Shapes, warning: str) -> Survey:
    modules = {}
    for tensor, shape in shapes.items():
        if len(shape) < 2:
            continue
        name = tensor.removesuffix(".weight")
        if len(shape) > 2 or name == tensor or "norm" in name:
            role = role_of_other(name, shape)
        elif _EMBEDDING.search(name):
            role = Role.EMBEDDING
        else:
            role = role_of_linear(name)
        modules[tensor] = Module(name, role, name)
    # GPT-2's descendants keep Conv1D, which shows in a fused q/k/v that is wider than it is tall.
    if any(name.endswith(".c_attn.weight") and shape[0] < shape[-1] for name, shape in shapes.items()):
        modules |= {t: Module(m.name, Role.TRANSPOSED, m.name) for t, m in modules.items() if m.role.compressible}
    return Survey(family_of(config), modules, unstored=_unstored_head(shapes), warnings=[warning], guessed=True)
