"""The folds that tracing proves, under a checkpoint's own names and with each expert on its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lowbit.models.experts import ExpertLayout, spelling_of
from lowbit.models.families import Family
from lowbit.models.fold_proofs import prove_folds
from lowbit.models.skeleton import Skeleton, quietly
from lowbit.models.tracing import Untraceable
from lowbit.quant.fold import Fold

__all__ = ["Untraceable", "traced_folds"]


def traced_folds(config: Mapping[str, Any], tensors: Iterable[str]) -> Iterator[Fold]:
    skeleton = Skeleton(config)
    if "auto_map" in config and type(skeleton.model).__name__ not in (config.get("architectures") or ()):
        raise Untraceable("it has code of its own, which lowbit never runs")
    stored = _stored_modules(skeleton, tensors)
    with quietly():
        proven = prove_folds(skeleton.model)
    single = {parameter: modules[0] for parameter, modules in stored.items() if len(modules) == 1}
    for fold in proven:
        if not stored.keys() >= {fold.producer, *fold.consumers}:
            continue
        consumers = tuple(module for parameter in fold.consumers for module in stored[parameter])
        named = replace(fold, consumers=consumers, norm=single.get(fold.norm or ""))
        path = fold.producer.rpartition(".")[0]
        if fold.producer in single and path not in skeleton.experts:
            yield replace(named, producer=single[fold.producer], gate=single.get(fold.gate or ""))
        elif path in skeleton.experts and fold.consumers == (f"{path}.down_proj",):
            yield from _in_each_expert(named, skeleton.experts[path], skeleton.family)


def _stored_modules(skeleton: Skeleton, tensors: Iterable[str]) -> dict[str, list[str]]:
    """The checkpoint's modules that fill each parameter. One that is rearranged as it loads is left out."""
    stored = defaultdict(list)
    for tensor in tensors:
        if not tensor.endswith(".weight"):
            continue
        module = tensor.removesuffix(".weight")
        leaf = module.rpartition(".")[2]
        if (path := skeleton.experts_of(tensor)) and (names := spelling_of(leaf, skeleton.family)):
            stack = next(stack for stack, leaves in skeleton.experts[path].leaves(names).items() if leaf in leaves)
            stored[f"{path}.{stack}"].append(module)
            continue
        parameter, converted = skeleton.destination(tensor)
        if parameter and not converted:
            stored[parameter].append(module)
    return dict(stored)


def _in_each_expert(fold: Fold, layout: ExpertLayout, family: Family) -> Iterator[Fold]:
    """A fold between two stacks, if it scales just the rows of the up projections."""
    first, stride = (0, 1) if not layout.gated else (1, 2) if layout.interleaved else (layout.inner, 1)
    if (fold.first, fold.head, fold.stride, fold.repeats) != (first, 1, stride, 1):
        return
    for down in fold.consumers:
        expert, _, leaf = down.rpartition(".")
        if (names := spelling_of(leaf, family)) and names.gate != names.up:
            gate = f"{expert}.{names.gate}" if layout.gated else None
            yield replace(fold, producer=f"{expert}.{names.up}", consumers=(down,), first=0, stride=1, gate=gate)
