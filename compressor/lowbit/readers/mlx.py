"""What mlx-lm 0.32 makes of a config: the families that it computes as transformers does, and the keys it ignores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lowbit.errors import InputError
from lowbit.readers import Contents
from lowbit.readers.evidence import with_evidence
from lowbit.reporting.reports import Reader

NAME = "mlx-lm"
COMMAND = "mlx_lm.server --model MODEL"
_FULL, _SLIDING = "full_attention", "sliding_attention"
_COMMON_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# The other keys that it may be given, for each type of scaled RoPE.
_ROPE_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "beta_fast", "beta_slow", "original_max_position_embeddings", "truncate"),
    "longrope": ("short_factor", "long_factor", "original_max_position_embeddings"),
}
_SCALED = ("linear", "llama3", "yarn")
_ALWAYS_IGNORED = ("hidden_act", "hidden_activation", "use_bidirectional_attention")
# Keys that only mlx-lm reads. One that a source has by chance would change the model, or name code to run.
_OWN_KEYS = ("rope_scaling", "rope_traditional", "layer_types", "model_file", "quantize_activations")


@dataclass(frozen=True)
class Model:
    """How one of mlx-lm's models differs from transformers'."""

    ignores: tuple[str, ...] = ()  # keys of the config, which must therefore have their default
    ropes: tuple[str, ...] = ()  # the types of scaled RoPE that it computes
    partial_rope: bool = False  # it reads `partial_rotary_factor`
    slides: bool = False  # it has sliding windows, in the layers that `layer_types` names
    period_key: str | None = None  # it reads this in place of `layer_types`: every nth layer has full attention


_TIES, _BIAS = "tie_word_embeddings", "attention_bias"
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_QWEN3_5 = Model(ropes=("yarn",), partial_rope=True, period_key="full_attention_interval")
MODELS = {
    **dict.fromkeys(("llama", "mistral", "olmo2", "seed_oss"), Model(ropes=_SCALED)),
    **dict.fromkeys(("qwen2", "granite", "granitemoe"), Model(("head_dim",), _SCALED)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN3_5),
    "cohere": Model(("head_dim", _TIES, "use_qk_norm")),
    "ernie4_5": Model(),
    "gemma2": Model((_TIES, _BIAS, *_CAPS)),
    "gemma3_text": Model((_BIAS, *_CAPS), _SCALED, slides=True, period_key="sliding_window_pattern"),
    "glm4": Model((_TIES,), partial_rope=True),
    "gpt_oss": Model((_TIES, _BIAS, "swiglu_alpha", "swiglu_limit"), ("yarn",), slides=True),
    "helium": Model(("head_dim",)),
    "mixtral": Model(("head_dim",)),
    "olmoe": Model(("clip_qkv",), _SCALED),
    "phi3": Model(("head_dim",), ("longrope",), partial_rope=True),
    "qwen2_moe": Model(("head_dim", _TIES, "qkv_bias", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")),
    "qwen3": Model((_BIAS,), _SCALED),
    "qwen3_moe": Model((_BIAS,)),
    "smollm3": Model(ropes=_SCALED, slides=True),
}


def verdict(contents: Contents) -> Reader:
    """mlx-lm's verdict. `contents.config` must be the language model's."""
    if reason := next(misreadings(contents.config), None):
        return Reader(name=NAME, loads=False, silently_wrong=True, note=reason)
    if "rope_theta" not in contents.config:
        return Reader(name=NAME, loads=True, note="config.json has no rope_theta, so it may take one of its own")
    return with_evidence(contents, [Reader(name=NAME, loads=True, command=COMMAND)])[0]


def model_of(config: Mapping[str, Any]) -> Model:
    if (kind := str(config.get("model_type"))) not in MODELS:
        raise InputError(
            f"lowbit does not know how mlx-lm computes a '{kind:.40}' model. Use the original model, and another "
            f"format, such as the recipe rtn4-hq. It knows {', '.join(sorted(MODELS))}."
        )
    return MODELS[kind]


def spelled_out(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with every default stated, since mlx-lm has others, and with the older keys that it reads.

    YaRN's ramp is rounded, as mlx-lm has it, so that what lowbit trains and scores is what mlx-lm runs.
    """
    model, parsed = model_of(config), _parsed(config)
    stated = {key: value for key, value in config.items() if key not in _OWN_KEYS}
    stated |= {key: getattr(parsed, key) for key in (*type(parsed).__annotations__, *parsed.attribute_map)}
    rope, local = _ropes(parsed)
    if not rope.get("truncate", True):
        stated["rope_parameters"] = rope = rope | {"truncate": True}
    stated |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    stated["head_dim"] = stated.get("head_dim") or parsed.hidden_size // parsed.num_attention_heads
    if rope["rope_type"] != "default":
        stated["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if local:
        stated["rope_local_base_freq"] = local["rope_theta"]
    if model.period_key:
        stated[model.period_key] = parsed.layer_types.index(_FULL) + 1
    return stated


def misreadings(config: Mapping[str, Any]) -> Iterator[str]:
    """Each way in which mlx-lm would compute another model than transformers does, even from `spelled_out`."""
    model, parsed = model_of(config), _parsed(config)
    assumed = vars(_parsed({"model_type": config["model_type"]}))
    if getattr(parsed, "head_dim", None):
        assumed["head_dim"] = parsed.hidden_size // parsed.num_attention_heads
    for key in (*_ALWAYS_IGNORED, *model.ignores):
        if key in assumed and ((value := getattr(parsed, key, None)) or None) != (assumed[key] or None):
            yield f"it takes {key} as {assumed[key]}, and config.json has {value!s:.40}"
    yield from _misread_attention(parsed, model)
    yield from _misread_rope(parsed, model)


def approximations(config: Mapping[str, Any]) -> list[str]:
    """A warning for gpt-oss's `truncate: false`, which mlx-lm ignores. Every gpt-oss has it, so it is not refused."""
    if _ropes(_parsed(config))[0].get("truncate", True):
        return []
    return [
        "The output rounds the ends of YaRN's ramp despite 'truncate: false', as mlx-lm does for every gpt-oss. "
        "That costs more the longer a text is, and 'lowbit eval' counts it."
    ]


def _misread_attention(parsed: Any, model: Model) -> Iterator[str]:
    declared = type(parsed).__annotations__
    window = parsed.sliding_window if "sliding_window" in declared else None
    kinds = parsed.layer_types if "layer_types" in declared else [_SLIDING if window else _FULL]
    if not model.slides and _SLIDING in kinds and window and window < parsed.max_position_embeddings:
        yield (
            f"it ignores the sliding window, and so is right only up to {window:,} tokens (to accept that, set "
            f"max_position_embeddings to {window} in config.json)"
        )
    elif (model.slides or model.period_key) and _FULL not in kinds:
        yield "it needs a layer with full attention"
    elif model.period_key:
        period = kinds.index(_FULL) + 1
        if any((kind == _FULL) != (number % period == 0) for number, kind in enumerate(kinds, 1)):
            yield "it takes full attention only at even intervals"


def _misread_rope(parsed: Any, model: Model) -> Iterator[str]:
    rope, local = _ropes(parsed)
    if local and local["rope_type"] != "default":
        yield "it does not scale RoPE in sliding windows"
    if rope.get("partial_rotary_factor", 1) != 1 and not model.partial_rope:
        yield "it ignores partial_rotary_factor"
    if (kind := rope["rope_type"]) not in ("default", *model.ropes):
        yield f"it has no '{kind:.40}' RoPE in this family"
        return
    if kind != "default" and (unread := sorted(rope.keys() - {*_COMMON_ROPE_KEYS, *_ROPE_KEYS[kind]})):
        yield f"it ignores RoPE's {unread[0]:.40}"
    if not rope.get("truncate", True) and parsed.model_type != "gpt_oss":
        yield "it ignores RoPE's truncate"
    if rope.get("short_factor") != rope.get("long_factor"):
        yield (
            "it applies LongRoPE's long_factor to short texts too (to accept that, give short_factor the same "
            "values in config.json)"
        )


def _ropes(parsed: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """RoPE's parameters for full attention, and for sliding windows if those have their own."""
    full = parsed.rope_parameters.get(_FULL, parsed.rope_parameters)
    return {key: value for key, value in full.items() if value is not None}, parsed.rope_parameters.get(_SLIDING)


def _parsed(config: Mapping[str, Any]) -> Any:
    from lowbit.models.skeleton import checked_parse

    return checked_parse(config)
