"""Find a checkpoint's folds: by name for Llama-like families, and by tracing (`proofs`) for all others.

The last section has the rules for outputs of lowbit 0.1.0, which do not record their folds.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.models.families import text_config
from lowbit.models.roles import Survey
from lowbit.quant.scheme import Fold, Layer


@dataclass(frozen=True)
class Rule:
    """A fold given by the suffixes of its modules' names. The folded channels are the producer's last outputs."""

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
# These families are compressed without importing transformers. Any other needs no entry, since it is traced.
UNTRACED = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA)


@dataclass(frozen=True)
class FoundFolds:
    folds: tuple[Fold, ...] = ()
    warnings: tuple[str, ...] = ()


def find_folds(config: Mapping[str, Any], survey: Survey, specs: Mapping[str, Spec]) -> FoundFolds:
    """Every fold that keeps the model's function, whichever layers are compressed. No weights are read."""
    if "auto_map" in config:
        warning = (
            "'equalize' does nothing, since this model has code of its own, which lowbit never runs. If transformers' "
            "own class computes the same, remove auto_map from config.json."
        )
        return FoundFolds(warnings=(warning,))
    if rules := UNTRACED.get(str(text_config(config).get("model_type"))):
        return FoundFolds(tuple(folds_by_rules(rules, config, specs)))
    if survey.guessed or survey.problems or survey.family.trained_ternary:
        return FoundFolds()
    from lowbit.equalize.proofs import traced_folds
    from lowbit.equalize.tracing import Untraceable

    try:
        return FoundFolds(tuple(traced_folds(config, specs)))
    except Untraceable as reason:
        return FoundFolds(warnings=(f"'equalize' does nothing, since this model cannot be traced: {reason}.",))


def usable_folds(
    folds: Iterable[Fold],
    layers: Iterable[Layer],
    specs: Mapping[str, Spec],
    calibrated: bool = False,
    routers: Iterable[str] = (),
) -> list[Fold]:
    """The folds whose matrices all belong to `layers` and have schemes that allow equalizing.

    Dense `routers` are rescaled too, for the sake of the layers that read the same input.
    """
    eligible = {layer.name for layer in layers if layer.scheme.takes_folds(calibrated)}
    scalable = eligible | {name for name in routers if (spec := specs.get(f"{name}.weight")) and spec.dtype in FLOATS}

    def is_norm(module: str) -> bool:
        spec = specs[f"{module}.weight"]
        return len(spec.shape) == 1 and spec.dtype in FLOATS

    return [
        fold
        for fold in folds
        if scalable.issuperset(fold.consumers) and not eligible.isdisjoint(fold.consumers) and fits(fold, specs)
        if fold.producer in eligible or is_norm(fold.producer)
    ]


def fits(fold: Fold, specs: Mapping[str, Spec], input_levels: bytes | None = None) -> bool:
    """Whether the tensors that a fold names exist, in shapes that it can be applied to."""

    def shape(module: str) -> tuple[int, ...]:
        spec = specs.get(f"{module}.weight")
        return spec.shape if spec else ()

    column_counts = {shape(name)[1:] for name in fold.consumers}
    if len(column_counts) != 1 or len(columns := column_counts.pop()) != 1:
        return False
    if min(fold.head, fold.repeats, fold.power) < 1 or fold.first < 0 or fold.stride < fold.head:
        return False
    heads, remainder = divmod(columns[0], fold.head * fold.repeats)
    channels, end = heads * fold.head, fold.first + (heads - 1) * fold.stride + fold.head
    match shape(fold.producer):
        case _ if remainder or not heads or (input_levels is not None and len(input_levels) != channels):
            return False
        case (rows,):
            return rows == channels == end and fold.power == 1
        case (rows, inputs):
            gate = (2 * channels if fold.gate == fold.producer else channels, inputs)
            gate_fits = fold.gate is None or shape(fold.gate) == gate
            return end <= rows and gate_fits and (fold.norm is None or shape(fold.norm) == (inputs,))
    return False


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


# Outputs of lowbit 0.1.0 say that they were equalized, but not where. Comparing one with its source needs the folds
# that 0.1.0 chose, so these rules, and the Llama rules that they include, must not change.
_EXPERTS = (Rule("up_proj", ("down_proj",), gate="gate_proj"), Rule("w3", ("w2",), gate="w1"))
_GEMMA = tuple(replace(rule, offset=1) for rule in (*_ATTENTION, *_mlp("pre_feedforward_layernorm")))
_OPT_VALUES = Rule("self_attn.v_proj", ("self_attn.out_proj",))
_UNRECORDED = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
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
    """The folds that lowbit 0.1.0 chose from for this model, for an output whose manifest lists none."""
    text = text_config(config)
    kind = str(text.get("model_type"))
    pre_norm_relu = text.get("do_layer_norm_before", True) and text.get("activation_function", "relu") == "relu"
    rules = (_OPT_VALUES,) if kind == "opt" and not pre_norm_relu else _UNRECORDED.get(kind, ())
    return folds_by_rules(rules, config, specs)
