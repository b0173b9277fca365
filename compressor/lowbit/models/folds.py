"""The folds of one checkpoint, for `equalize`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.models.families import text_config
from lowbit.models.fold_rules import UNTRACED, folds_by_rules
from lowbit.models.roles import Survey
from lowbit.quant.fold import Fold
from lowbit.quant.scheme import Layer


@dataclass(frozen=True)
class FoundFolds:
    folds: tuple[Fold, ...] = ()
    warnings: tuple[str, ...] = ()


def find_folds(config: Mapping[str, Any], survey: Survey, specs: Mapping[str, Spec]) -> FoundFolds:
    """Every fold that keeps the model's function, whichever layers are compressed. It reads no weights."""
    if rules := UNTRACED.get(str(text_config(config).get("model_type"))):
        # With code of its own, a model that calls itself a Llama may compute something else.
        return FoundFolds(() if "auto_map" in config else tuple(folds_by_rules(rules, config, specs)))
    if survey.guessed or survey.problems or survey.family.trained_ternary:
        return FoundFolds()
    from lowbit.models.traced_folds import Untraceable, traced_folds

    try:
        folds = tuple(traced_folds(config, specs))
    except Untraceable as reason:
        return FoundFolds(warnings=(f"'equalize' does nothing, since this model cannot be traced: {reason}.",))
    if folds and "auto_map" in config:
        warning = (
            "The folds of 'equalize' are proven on transformers' code for this model, not on the checkpoint's own, "
            "which lowbit never runs. If that computes something else, leave out 'equalize'."
        )
        return FoundFolds(folds, (warning,))
    return FoundFolds(folds)


def usable_folds(
    folds: Iterable[Fold], layers: Iterable[Layer], specs: Mapping[str, Spec], calibrated: bool = False
) -> list[Fold]:
    """The folds that change no matrix but these layers."""
    eligible = {layer.name for layer in layers if layer.scheme.takes_folds(calibrated)}

    def is_norm(module: str) -> bool:
        spec = specs[f"{module}.weight"]
        return len(spec.shape) == 1 and spec.dtype in FLOATS

    return [
        fold
        for fold in folds
        if eligible.issuperset(fold.consumers) and fits(fold, specs)
        if fold.producer in eligible or is_norm(fold.producer)
    ]


def fits(fold: Fold, specs: Mapping[str, Spec], input_levels: bytes | None = None) -> bool:
    """Whether the tensors that a fold names exist, in shapes that it can be applied to."""

    def shape(module: str) -> tuple[int, ...]:
        spec = specs.get(f"{module}.weight")
        return spec.shape if spec else ()

    widths = {shape(name)[1:] for name in fold.consumers}
    if len(widths) != 1 or len(width := widths.pop()) != 1:
        return False
    if min(fold.head, fold.repeats, fold.power) < 1 or fold.first < 0 or fold.stride < fold.head:
        return False
    heads, remainder = divmod(width[0], fold.head * fold.repeats)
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
