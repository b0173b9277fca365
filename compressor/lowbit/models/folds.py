"""Apply a family's folds to one checkpoint, for `equalize`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.models.families import Fold, family_of, text_config
from lowbit.quant.scheme import Layer


def find_folds(config: Mapping[str, Any], layers: Iterable[Layer], specs: Mapping[str, Spec]) -> list[Fold]:
    """The folds that change no matrix but these layers. Layers that round their inputs take no part."""
    if "auto_map" in config:  # the checkpoint's own code may compute something else
        return []
    text = text_config(config)
    rules = [rule for rule in family_of(config).folds if all(text.get(key, v) == v for key, v in rule.requires)]
    eligible = {layer.name: layer for layer in layers if layer.scheme.is_weight_only}
    folds = []
    for name, layer in eligible.items():
        rule = next((rule for rule in rules if name.endswith(f".{rule.consumers[0]}")), None)
        if rule is None:
            continue
        fold = _under(name.removesuffix(rule.consumers[0]), rule)
        producer, columns = specs.get(f"{fold.producer}.weight"), layer.columns
        if fold.by_head:
            heads = text.get("num_attention_heads")
            if producer is None or not isinstance(heads, int) or heads < 1 or columns % heads:
                continue
            rows = producer.shape[0]
            values = (rows - columns) // 2 if rows > columns else rows  # a fused q/k/v ends in them
            fold = replace(fold, head=columns // heads, repeats=columns // values)
        is_norm = producer is not None and producer.shape == (columns,) and producer.dtype in FLOATS
        if eligible.keys() >= set(fold.consumers) and (is_norm or fold.producer in eligible):
            folds.append(fold)
    return folds


def _under(prefix: str, rule: Fold) -> Fold:
    gate, norm = (name and prefix + name for name in (rule.gate, rule.norm))
    consumers = tuple(prefix + name for name in rule.consumers)
    return replace(rule, producer=prefix + rule.producer, consumers=consumers, gate=gate, norm=norm)
