"""The memory in which a language model keeps a sequence: keys and values, latents, and recurrent states."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from lowbit.models.roles import Survey
from lowbit.reporting.reports import CacheSize

_DECODER = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")
_FULL, _SLIDING = "full_attention", "sliding_attention"
# By transformers' names for the types of layer.
_WHOLE_CONTEXT = (_FULL, "indexed_attention", "hybrid")
_WINDOWS = {_SLIDING: "sliding_window", "chunked_attention": "attention_chunk_size"}
_RECURRENT = ("linear_attention", "conv", "hybrid")
_STATELESS = ("mlp", "moe")


def cache_size(config: Mapping[str, Any], survey: Survey, value_bytes: int = 2) -> CacheSize | None:
    """None for a model that is no decoder, or has a type of layer whose state lowbit does not know."""
    if survey.guessed or config.get("is_encoder_decoder") or not _DECODER.search(str(config.get("architectures"))):
        return None
    text = _text_config(config, survey)
    whole = windowed = window = state = 0
    try:
        for index, kind in enumerate(_layer_types(text)):
            layer = text.per_layer_config[index] if getattr(text, "is_heterogeneous", False) else text
            if kind not in (*_WHOLE_CONTEXT, *_WINDOWS, *_RECURRENT, *_STATELESS):
                return None
            if kind in _WHOLE_CONTEXT:
                whole += value_bytes * _values_per_token(layer)
            if kind in _WINDOWS:
                windowed += value_bytes * _values_per_token(layer)
                window = max(window, getattr(layer, _WINDOWS[kind]))
            if kind in _RECURRENT:
                state += 4 * _state_values(layer, kind)
    except (AttributeError, TypeError):  # the family has other names for these sizes
        return None
    return CacheSize(bytes_per_token=whole, window_bytes_per_token=windowed, window=window, state_bytes=state)


def _text_config(config: Mapping[str, Any], survey: Survey) -> Any:
    """The language model's config, with defaults filled in. A plain Llama's is read without importing transformers."""
    if survey.llama_like and survey.family.llama_like and not config.get("use_sliding_window"):
        has_window = bool(survey.family.block and survey.family.block.one_window)
        own = {"head_dim": config.get("head_dim") or survey.family.llama_like.head_dim, "layer_types": None}
        own["sliding_window"] = config.get("sliding_window", 4096) if has_window else None
        sizes = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
        return SimpleNamespace(**own, **{key: config[key] for key in sizes})
    from lowbit.models.skeleton import checked_parse

    return checked_parse(config).get_text_config()


def _layer_types(text: Any) -> list[str]:
    """The type of each layer that has its own cache. Gemma's last layers share the caches of earlier ones."""
    usual = _SLIDING if getattr(text, "sliding_window", None) else _FULL
    kinds = getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers
    return kinds[: len(kinds) - getattr(text, "num_kv_shared_layers", 0)]


def _values_per_token(layer: Any) -> int:
    if rank := getattr(layer, "kv_lora_rank", None):  # latent attention: the latent, a rotary key, and any index key
        return int(rank + layer.qk_rope_head_dim + getattr(layer, "index_head_dim", 0))
    key = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return int(heads * (key + (getattr(layer, "v_head_dim", None) or key)))


def _state_values(layer: Any, kind: str) -> int:
    """The inputs that a causal convolution still needs, and the state of a delta net or of Mamba."""
    if kind == "conv":
        return int((layer.conv_L_cache - 1) * layer.hidden_size)
    values, state, groups, kernel = _recurrence(layer)
    return (kernel - 1) * (values + 2 * groups * state) + values * state


def _recurrence(x: Any) -> tuple[int, int, int, int]:
    """A recurrent layer's (channels, state size, groups of convolved keys and queries, convolution kernel size)."""
    if hasattr(x, "linear_num_value_heads"):  # Qwen's delta net
        values = x.linear_num_value_heads * x.linear_value_head_dim
        return values, x.linear_key_head_dim, x.linear_num_key_heads, x.linear_conv_kernel_dim
    if hasattr(x, "linear_num_heads"):  # Kimi's
        return x.linear_num_heads * x.linear_head_dim, x.linear_head_dim, x.linear_num_heads, x.linear_conv_kernel_dim
    if hasattr(x, "ssm_state_size"):  # Nemotron-H
        return x.mamba_num_heads * x.mamba_head_dim, x.ssm_state_size, x.n_groups, x.conv_kernel
    if hasattr(x, "mamba_n_heads"):  # Bamba, Granite and Falcon-H1
        return x.mamba_n_heads * x.mamba_d_head, x.mamba_d_state, x.mamba_n_groups, x.mamba_d_conv
    if x.model_type == "jamba":
        return x.mamba_expand * x.hidden_size, x.mamba_d_state, 0, x.mamba_d_conv
    return x.expand * x.hidden_size, x.state_size, getattr(x, "n_groups", 0), x.conv_kernel  # Mamba 1 and 2
