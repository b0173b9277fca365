"""Convert between transformers' config and GGUF metadata. A model that llama.cpp would run wrongly is refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowbit.errors import InputError
from lowbit.targets.gguf.architectures import ARCHITECTURES, FAMILY_NAMES, Architecture, architecture_of

# Config key -> GGUF key, without its prefix (`llama.` and so on).
_INTEGERS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}
_EXPERTS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
_FREQUENCIES = "rope_freqs.weight"
ROPE_TENSORS = (_FREQUENCIES, *_FACTORS.values())


@dataclass
class Hyperparameters:
    keys: dict[str, Any] = field(default_factory=dict)
    vectors: dict[str, Sequence[float]] = field(default_factory=dict)  # RoPE factors, which GGUF stores as tensors
    warnings: list[str] = field(default_factory=list)


def from_config(config: Mapping[str, Any]) -> Hyperparameters:
    from lowbit.models.skeleton import UnknownModel, parse_config  # only transformers knows the defaults

    architecture = architecture_of(config)
    try:
        parsed = parse_config(config)
    except UnknownModel as reason:
        raise InputError(f"{reason}. Correct config.json.") from None
    for key, wanted in architecture.fixed.items():
        if ((found := getattr(parsed, key, None)) or None) != (wanted or None):
            raise _unsupported(architecture, f"{key}: {wanted}", found)
    hidden_per_head = parsed.hidden_size // parsed.num_attention_heads
    head = getattr(parsed, "head_dim", None) or hidden_per_head
    if head != hidden_per_head and not architecture.any_head_size:
        raise _unsupported(architecture, f"head_dim: {hidden_per_head}", head)
    scalar = hidden_per_head if parsed.num_hidden_layers == architecture.blocks_of_27b else head
    if architecture.blocks_of_27b and parsed.query_pre_attn_scalar != scalar:
        raise _unsupported(architecture, f"query_pre_attn_scalar: {scalar}", parsed.query_pre_attn_scalar)

    result = Hyperparameters({key: getattr(parsed, name) for name, key in _INTEGERS.items()})
    result.keys |= {_EPSILON: float(parsed.rms_norm_eps), "attention.key_length": head, "attention.value_length": head}
    if "ffn_gate_inp" in architecture.block.values():
        result.keys |= {key: getattr(parsed, name) for name, key in _EXPERTS.items() if hasattr(parsed, name)}
    if architecture.name.startswith("granite"):
        result.keys |= {key: float(getattr(parsed, name)) for name, key in _MULTIPLIERS.items()}
    if architecture.name == "smollm3" and any(bool(x) != bool(i % 4) for i, x in enumerate(parsed.no_rope_layers, 1)):
        raise _unsupported(architecture, "no RoPE in every fourth block", parsed.no_rope_layers)
    if architecture.window_period:
        _add_gemma(result, parsed, architecture)
    else:
        _limit_context(result, parsed)
    _add_rope(result, parsed, architecture, head)
    if bad := [key for key, value in result.keys.items() if type(value) is int and not 0 <= value < 2**32]:
        raise InputError(f"config.json gives {bad[0]} as {result.keys[bad[0]]}, which GGUF cannot hold. Correct it.")
    return result


def _unsupported(architecture: Architecture, assumed: str, found: object) -> InputError:
    return InputError(
        f"llama.cpp runs '{architecture.name}' with {assumed}, and this model has {found!s:.80}, so its GGUF would be "
        "wrong. Use another format."
    )


def _layer_types(blocks: int, period: int) -> list[str]:
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(blocks)]


def _add_gemma(result: Hyperparameters, parsed: Any, architecture: Architecture) -> None:
    kinds = list(parsed.layer_types)
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds) + 1
    if kinds != _layer_types(len(kinds), period):
        raise _unsupported(architecture, "full attention at even intervals", kinds)
    result.keys["attention.sliding_window"] = parsed.sliding_window
    if kinds != _layer_types(len(kinds), architecture.window_period):
        result.keys["attention.sliding_window_pattern"] = period
    caps = {key: float(getattr(parsed, key)) for key in _CAPS if getattr(parsed, key)}
    if architecture.name == "gemma2" and len(caps) < len(_CAPS):
        raise _unsupported(architecture, " and ".join(_CAPS), "not both")
    result.keys |= caps


def _limit_context(result: Hyperparameters, parsed: Any) -> None:
    """Cap the context at the sliding window, which llama.cpp ignores here. Up to it, full attention is the same."""
    slides = "sliding_attention" in (getattr(parsed, "layer_types", None) or ["sliding_attention"])
    window = getattr(parsed, "sliding_window", None) if slides and parsed.model_type != "llama" else None
    if window and window < parsed.max_position_embeddings:
        result.keys["context_length"] = window
        result.warnings.append(
            f"llama.cpp ignores this model's sliding window, so the GGUF states a context of {window:,} tokens, "
            f"and not {parsed.max_position_embeddings:,}."
        )


def _add_rope(result: Hyperparameters, parsed: Any, architecture: Architecture, head: int) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = parsed.rope_parameters.get("full_attention", parsed.rope_parameters)
    if local := parsed.rope_parameters.get("sliding_attention"):
        if local["rope_type"] != "default":
            raise _unsupported(architecture, "unscaled RoPE in its sliding windows", local["rope_type"])
        result.keys["rope.freq_base_swa"] = float(local["rope_theta"])
    if (kind := rope["rope_type"]) not in architecture.ropes:
        raise _unsupported(architecture, f"a rope_type among {', '.join(architecture.ropes)}", kind)
    rotary_fraction, base = rope.get("partial_rotary_factor") or 1, float(rope["rope_theta"])
    if rotary_fraction != 1 and architecture.name != "phi3":
        raise _unsupported(architecture, "partial_rotary_factor: 1", rotary_fraction)
    result.keys |= {"rope.dimension_count": (rotated := int(head * rotary_fraction)), "rope.freq_base": base}
    if kind == "linear":
        result.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    elif kind == "llama3":
        frequencies = ROPE_INIT_FUNCTIONS[kind](parsed)[0].tolist()
        # Rounded, so that every machine writes the same bytes.
        result.vectors[_FREQUENCIES] = [round(base ** (-2 * i / rotated) / f, 4) for i, f in enumerate(frequencies)]
    elif kind == "longrope":
        result.vectors |= {tensor: rope[key] for key, tensor in _FACTORS.items()}
        result.keys["rope.scaling.original_context_length"] = rope[_ORIGINAL_CONTEXT]
        result.keys["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](parsed)[1])
    elif kind == "yarn":
        factor = float(rope.get("factor") or parsed.max_position_embeddings / rope[_ORIGINAL_CONTEXT])
        ramp = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)
        if ramp != (32, 1, True) or not math.isclose(ROPE_INIT_FUNCTIONS[kind](parsed)[1], 1 + math.log(factor) / 10):
            raise _unsupported(architecture, "YaRN's usual ramp and attention factor", rope)
        result.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        result.keys["rope.scaling.original_context_length"] = rope[_ORIGINAL_CONTEXT]


class _Keys:
    """A file's keys for its architecture, with their types checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata, self.architecture = metadata, str(metadata.get("general.architecture"))

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        is_in_range = not isinstance(value, int | float) or 0 <= value < math.inf
        if type(value) is not kind or not is_in_range:
            raise InputError(f"The GGUF has {self.architecture}.{key} as {value!r:.40}. Convert the model again.")
        return value


def to_config(
    metadata: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], vectors: Mapping[str, list[float]]
) -> dict[str, Any]:
    """The config under which transformers computes what llama.cpp does with a file."""
    keys = _Keys(metadata)
    kinds = [kind for kind, architecture in ARCHITECTURES.items() if architecture.name == keys.architecture]
    if not kinds:
        raise InputError(f"lowbit reads GGUFs of {FAMILY_NAMES}, and this one is '{keys.architecture:.40}'.")
    kind = kinds[-1] if keys.get("expert_count", int, 0) else kinds[0]
    architecture, heads = ARCHITECTURES[kind], keys.get("attention.head_count", int)
    defaults = {"vocab_size": shapes.get("token_embd.weight", [None])[0], "num_key_value_heads": heads}
    config: dict[str, Any] = {"model_type": kind, "architectures": [architecture.causal_class], "dtype": "bfloat16"}
    config |= {name: keys.get(key, int, defaults.get(name)) for name, key in _INTEGERS.items()}
    config |= {name: count for name, key in _EXPERTS.items() if (count := keys.get(key, int, 0))}
    hidden_per_head = keys.get("embedding_length", int) // max(heads, 1)
    head = keys.get("attention.key_length", int, hidden_per_head)
    config |= {
        "head_dim": head,
        "rms_norm_eps": keys.get(_EPSILON, float),
        "tie_word_embeddings": "output.weight" not in shapes,
        "rope_parameters": _rope_of(keys, vectors, head),
        "pad_token_id": None,
        **{f"{end}_token_id": metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")},
        **architecture.fixed,
    }
    if kind == "llama":
        config |= {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    if kind.startswith("granite"):
        config |= {name: keys.get(key, float) for name, key in _MULTIPLIERS.items()}
    if kind == "phi3":
        config[_ORIGINAL_CONTEXT] = keys.get(
            "rope.scaling.original_context_length", int, config["max_position_embeddings"]
        )
    if architecture.window_period:
        blocks, window = min(keys.get("block_count", int), len(shapes)), keys.get("attention.sliding_window", int, 0)
        period = keys.get("attention.sliding_window_pattern", int, architecture.window_period) if window else 1
        config |= {key: keys.get(key, float, 0.0) or None for key in _CAPS}
        config |= {"sliding_window": window or None, "layer_types": _layer_types(blocks, period or blocks + 1)}
        config["query_pre_attn_scalar"] = hidden_per_head if blocks == architecture.blocks_of_27b else head
    if kind == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 10000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return config


def _rope_of(keys: _Keys, vectors: Mapping[str, list[float]], head: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 10000.0)}
    if (rotated := keys.get("rope.dimension_count", int, head)) < head:
        rope["partial_rotary_factor"] = rotated / head
    original = keys.get("rope.scaling.original_context_length", int, keys.get("context_length", int))
    if vectors:  # longrope can express any frequencies
        rope |= {key: vectors.get(_FREQUENCIES) or vectors.get(tensor) for key, tensor in _FACTORS.items()}
        rope |= {"rope_type": "longrope", "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0)}
        return rope | {_ORIGINAL_CONTEXT: original, "factor": keys.get("context_length", int) / max(original, 1)}
    kind, factor = keys.get("rope.scaling.type", str, "linear"), keys.get("rope.scaling.factor", float, 0.0)
    if kind == "none" or not factor:
        return rope
    return rope | {"rope_type": kind, "factor": factor} | ({_ORIGINAL_CONTEXT: original} if kind == "yarn" else {})
