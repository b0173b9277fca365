"""Where a layer's column factors can be folded into the module before it, with the function unchanged.

Only the families listed here are folded. A test holds the logits of each equal before and after.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.quant.scheme import Layer
from lowbit.reporting.wording import condensed, count, some


@dataclass(frozen=True)
class Fold:
    """The outputs of `producer` are multiplied by factors, and the columns of all its `consumers` divided.

    A producer with more outputs than that, such as a fused q/k/v, has them in its last rows.
    """

    producer: str
    consumers: tuple[str, ...]
    gate: str | None = None  # a layer whose first rows multiply the producer's outputs
    norm: str | None = None  # the norm before the producer
    by_head: bool = False
    offset: int = 0  # the norms' gain is offset + weight
    head: int = 1
    repeats: int = 1  # heads of the consumer that read one head of the producer

    def under(self, prefix: str) -> "Fold":
        gate, norm = (name and prefix + name for name in (self.gate, self.norm))
        consumers = tuple(prefix + name for name in self.consumers)
        return replace(self, producer=prefix + self.producer, consumers=consumers, gate=gate, norm=norm)


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_ATTENTION = (
    Fold("input_layernorm", _QKV),
    Fold("self_attn.v_proj", ("self_attn.o_proj",), norm="input_layernorm", by_head=True),
)
# The norm before the experts is left alone, since the router reads it too, and stays as it is.
_EXPERTS = (Fold("up_proj", ("down_proj",), gate="gate_proj"), Fold("w3", ("w2",), gate="w1"))


def _mlp(norm: str, gate: str = "mlp.gate_proj", up: str = "mlp.up_proj") -> tuple[Fold, ...]:
    return Fold(norm, tuple(dict.fromkeys((gate, up)))), Fold(up, ("mlp.down_proj",), gate=gate, norm=norm)


_LLAMA = (*_ATTENTION, *_mlp("post_attention_layernorm"))
_GEMMA = tuple(replace(fold, offset=1) for fold in (*_ATTENTION, *_mlp("pre_feedforward_layernorm")))
_OPT_VALUES = Fold("self_attn.v_proj", ("self_attn.out_proj",))
FAMILIES: dict[str, tuple[Fold, ...]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("mixtral", "qwen3_moe"), (*_LLAMA, *_EXPERTS)),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    "phi3": (
        Fold("input_layernorm", ("self_attn.qkv_proj",)),
        Fold("self_attn.qkv_proj", ("self_attn.o_proj",), norm="input_layernorm", by_head=True),
        *_mlp("post_attention_layernorm", "mlp.gate_up_proj", "mlp.gate_up_proj"),
    ),
    "deepseek_v3": (
        Fold("input_layernorm", ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")),
        Fold("input_layernorm", ("self_attn.q_proj", "self_attn.kv_a_proj_with_mqa")),
        Fold("self_attn.q_a_layernorm", ("self_attn.q_b_proj",)),
        Fold("self_attn.kv_a_layernorm", ("self_attn.kv_b_proj",)),
        *_mlp("post_attention_layernorm"),
        *_EXPERTS,
    ),
    "opt": (Fold("self_attn_layer_norm", _QKV), Fold("final_layer_norm", ("fc1",)), _OPT_VALUES, Fold("fc1", ("fc2",))),
    "bert": (Fold("attention.self.value", ("attention.output.dense",)),),  # its norms feed the residual stream too
}


def find_folds(config: Mapping[str, Any], layers: Mapping[str, Layer], specs: Mapping[str, Spec]) -> list[Fold]:
    """The folds that change no matrix but these layers. Those that round their inputs take no part."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    rules = () if "auto_map" in config else _rules(text)
    eligible = {name for name, x in layers.items() if x.scheme.type != "float" and x.scheme.activations == "none"}
    folds = []
    for name in filter(eligible.__contains__, layers):
        rule = next((rule for rule in rules if name.endswith(f".{rule.consumers[0]}")), None)
        if rule is None:
            continue
        fold = rule.under(name.removesuffix(rule.consumers[0]))
        producer, columns = specs.get(f"{fold.producer}.weight"), layers[name].columns
        if fold.by_head:
            heads = text.get("num_attention_heads")
            if producer is None or not isinstance(heads, int) or heads < 1 or columns % heads:
                continue
            rows = producer.shape[0]
            values = (rows - columns) // 2 if rows > columns else rows  # a fused q/k/v ends in them
            fold = replace(fold, head=columns // heads, repeats=columns // values)
        is_norm = producer is not None and producer.shape == (columns,) and producer.dtype in FLOATS
        if eligible.issuperset(fold.consumers) and (is_norm or fold.producer in eligible):
            folds.append(fold)
    return folds


def remark_on_skipped(folds: list[Fold], layers: Mapping[str, Layer]) -> list[str]:
    balanced = {name for fold in folds for name in fold.consumers}
    skipped = [name for name in layers if name not in balanced]
    return [
        f"Not equalized: {count(len(skipped), 'layer')}, {some(condensed(skipped), 2)}. For these no fold is proven "
        "to keep the model's function, or it would change a dense matrix or rounded activations."
    ] * bool(skipped)


def _rules(config: Mapping[str, Any]) -> tuple[Fold, ...]:
    family = str(config.get("model_type"))
    usual = config.get("do_layer_norm_before", True) and config.get("activation_function", "relu") == "relu"
    return (_OPT_VALUES,) if family == "opt" and not usual else FAMILIES.get(family, ())
