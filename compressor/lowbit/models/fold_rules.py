"""Folds that are known by name.

Llama's serve the families that are compressed without transformers. The others are only for reading: lowbit 0.1.0
folded by them and kept no record, so they must not change. A new family needs no entry, since it is traced.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lowbit.checkpoint.header import Spec
from lowbit.models.families import text_config
from lowbit.quant.fold import Fold


@dataclass(frozen=True)
class Rule:
    """A fold by the ends of its names. The folded outputs are the producer's last."""

    producer: str
    consumers: tuple[str, ...]
    gate: str | None = None
    norm: str | None = None
    by_head: bool = False
    offset: int = 0


def _mlp(norm: str, gate: str = "mlp.gate_proj", up: str = "mlp.up_proj") -> tuple[Rule, ...]:
    return Rule(norm, tuple(dict.fromkeys((gate, up)))), Rule(up, ("mlp.down_proj",), gate=gate, norm=norm)


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_ATTENTION = (
    Rule("input_layernorm", _QKV),
    Rule("self_attn.v_proj", ("self_attn.o_proj",), norm="input_layernorm", by_head=True),
)
_LLAMA = (*_ATTENTION, *_mlp("post_attention_layernorm"))
UNTRACED = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA)

_EXPERTS = (Rule("up_proj", ("down_proj",), gate="gate_proj"), Rule("w3", ("w2",), gate="w1"))
_GEMMA = tuple(replace(rule, offset=1) for rule in (*_ATTENTION, *_mlp("pre_feedforward_layernorm")))
_OPT_VALUES = Rule("self_attn.v_proj", ("self_attn.out_proj",))
_UNRECORDED = {
    **UNTRACED,
    **dict.fromkeys(("mixtral", "qwen3_moe"), (*_LLAMA, *_EXPERTS)),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    "phi3": (
        Rule("input_layernorm", ("self_attn.qkv_proj",)),
        Rule("self_attn.qkv_proj", ("self_attn.o_proj",), norm="input_layernorm", by_head=True),
        *_mlp("post_attention_layernorm", "mlp.gate_up_proj", "mlp.gate_up_proj"),
    ),
    "deepseek_v3": (
        Rule("input_layernorm", ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")),
        Rule("input_layernorm", ("self_attn.q_proj", "self_attn.kv_a_proj_with_mqa")),
        Rule("self_attn.q_a_layernorm", ("self_attn.q_b_proj",)),
        Rule("self_attn.kv_a_layernorm", ("self_attn.kv_b_proj",)),
        *_mlp("post_attention_layernorm"),
        *_EXPERTS,
    ),
    "opt": (Rule("self_attn_layer_norm", _QKV), Rule("final_layer_norm", ("fc1",)), _OPT_VALUES, Rule("fc1", ("fc2",))),
    "bert": (Rule("attention.self.value", ("attention.output.dense",)),),
}


def unrecorded_folds(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> list[Fold]:
    """What lowbit 0.1.0 took to be this model's folds."""
    text = text_config(config)
    kind = str(text.get("model_type"))
    pre_norm_relu = text.get("do_layer_norm_before", True) and text.get("activation_function", "relu") == "relu"
    rules = (_OPT_VALUES,) if kind == "opt" and not pre_norm_relu else _UNRECORDED.get(kind, ())
    return folds_by_rules(rules, config, specs)


def folds_by_rules(rules: tuple[Rule, ...], config: Mapping[str, Any], specs: Mapping[str, Spec]) -> list[Fold]:
    heads, folds = text_config(config).get("num_attention_heads"), []
    for tensor, spec in specs.items():
        rule = next((rule for rule in rules if tensor.endswith(f".{rule.consumers[0]}.weight")), None)
        if rule is None or len(spec.shape) != 2:
            continue
        prefix, columns = tensor.removesuffix(f"{rule.consumers[0]}.weight"), spec.shape[1]
        if (producer := specs.get(f"{prefix}{rule.producer}.weight")) is None or not producer.shape:
            continue
        rows, channels, head = producer.shape[0], columns, 1
        if rule.by_head:
            if not isinstance(heads, int) or heads < 1 or columns % heads:
                continue
            channels = (rows - columns) // 2 if rows > columns else rows  # a fused q/k/v ends in the values
            head = columns // heads
        if channels:
            fold = Fold(
                producer=prefix + rule.producer,
                consumers=tuple(prefix + name for name in rule.consumers),
                first=rows - channels,
                head=head,
                stride=head,
                repeats=columns // channels,
                gate=rule.gate and prefix + rule.gate,
                norm=rule.norm and prefix + rule.norm,
                offset=rule.offset,
            )
            folds.append(fold)
    return folds
