"""Find a model's folds by tracing it, and prove each by trial. Only `traced_folds` uses a checkpoint's own names.

A trial multiplies a producer's outputs by random powers of two, which floating point does exactly. The fold is proven
if the inputs of its consumers change by those factors, column by column, and nothing else in the model changes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowbit.equalize.tracing import Flow, Part, Scaling, TracedModel, Untraceable
from lowbit.models.families import Family
from lowbit.models.matrix import ExpertLayout, spelling_of
from lowbit.models.skeleton import Skeleton, quietly
from lowbit.quant.scheme import Fold

LARGE = 1024.0  # activations of this size meet the clamps that ordinary ones miss
_FACTORS = torch.tensor([1 / 8, 1 / 4, 1 / 2, 2, 4, 8])
_BLOCK = re.compile(r".*?\.\d+\.")

Inputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Trial:
    part: Part
    factors: Tensor  # for the part's rows
    guesses: list[Fold]  # candidates that differ only in how the channels reach the consumers' columns

    @property
    def fold(self) -> Fold:
        return self.guesses[0]

    @property
    def scaling(self) -> Scaling:
        factors = torch.ones(len(self.part.mask)).index_copy_(0, self.part.rows, self.factors)
        return Scaling(factors, self.fold.offset)

    def confirms(self, fold: Fold, before: Inputs, after: Inputs) -> bool:
        columns = fold.spread(self.factors) ** fold.power
        return all(
            before[name].isfinite().all() and before[name].any() and _same(after[name], before[name] * columns)
            for name in fold.consumers
        )


def traced_folds(config: Mapping[str, Any], tensors: Iterable[str]) -> Iterator[Fold]:
    """The proven folds, under the names of the checkpoint's modules, and with one fold for each expert."""
    skeleton = Skeleton(config)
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


def prove_folds(model: Any) -> list[Fold]:
    """The folds of a model on the meta device, under its parameters' names. The model is unusable afterwards."""
    traced, flow = TracedModel(model), Flow()
    ordinary = traced.run(1, {}, flow)
    proven = _choose(traced, list(_trials(traced, flow)), ordinary)

    large = traced.run(LARGE, {})
    while proven:
        after = traced.run(LARGE, {trial.fold.producer: trial.scaling for trial in proven})
        if len(held := [trial for trial in proven if trial.confirms(trial.fold, large, after)]) == len(proven):
            consumers = {name for trial in proven for name in trial.fold.consumers}
            if not all(_same(after[name], large[name]) for name in large.keys() - consumers):
                raise Untraceable("its values take a way that cannot be followed")
            break
        proven = held
    norms = {name: t.fold for t in proven if t.fold.producer in traced.vectors for name in t.fold.consumers}
    return [_with_feeders(trial, norms, flow) for trial in proven]


def _trials(traced: TracedModel, flow: Flow) -> Iterator[Trial]:
    """A trial for each part that feeds only matrices in blocks. Later parts come first, so up precedes gate."""
    reached: dict[Part, list[str]] = defaultdict(list)
    parts: dict[str, list[Part]] = defaultdict(list)  # by parameter
    unused: dict[str | None, set[int]] = defaultdict(set)  # by block, the sizes of matrices that the run left out
    for matrix, feeders in flow.feeders.items():
        for part in feeders - flow.fixed:
            reached[part].append(matrix)
    for part in flow.parts:
        parts[part.parameter].append(part)
    for name, shape in traced.matrices.values():
        if name not in flow.columns and name not in flow.opaque:
            unused[_block(name)].update(shape[-2:])
    ties = traced.model.all_tied_weights_keys
    barred = flow.opaque | ties.keys() | set(ties.values())
    generator = torch.Generator().manual_seed(0)

    for part in filter(reached.__contains__, reversed(flow.parts)):
        producer, consumers, rows = part.parameter, tuple(reached[part]), part.rows
        columns, *other_columns = {flow.columns[name] for name in consumers}
        if other_columns or any(name in barred or not _block(name) for name in (producer, *consumers)):
            continue
        if columns in unused[_block(producer)]:  # a matrix that only images reach, say, may read the part too
            continue
        if any(torch.isin(rows, other.rows).any() for other in parts[producer] if other != part):
            continue
        is_norm = producer in traced.vectors
        if is_norm and not all(part.mask):
            continue
        factors = _FACTORS[torch.randint(len(_FACTORS), rows.shape, generator=generator)]
        layouts = _layouts(Fold(producer, consumers), rows, columns)
        if layouts and is_norm:
            yield from (Trial(part, factors, [replace(f, offset=offset) for f in layouts]) for offset in (0, 1))
        elif layouts:
            yield Trial(part, factors, [replace(fold, power=power) for power in (1, 2) for fold in layouts])


def _layouts(fold: Fold, rows: Tensor, columns: int) -> list[Fold]:
    """Each way to split the producer's `rows` into heads that fill the consumers' `columns`."""
    channels, first = len(rows), int(rows[0])
    repeats, remainder = divmod(columns, channels)
    if remainder:
        return []
    if gaps := (rows.diff() > 1).nonzero().flatten().tolist():
        head = gaps[0] + 1
        fold = replace(fold, first=first, head=head, stride=int(rows[head]) - first, repeats=repeats)
        return [fold] if channels % head == 0 and fold.rows(channels).equal(rows) else []
    heads = [head for head in range(1, channels + 1) if channels % head == 0] if repeats > 1 else [1]
    return [replace(fold, first=first, head=head, stride=head, repeats=repeats) for head in heads]


def _choose(traced: TracedModel, waiting: list[Trial], before: Inputs) -> list[Trial]:
    """The trials that succeed, at most one for each producer and consumer. Independent trials share a run."""
    proven: list[Trial] = []
    while waiting:
        batch, waiting = _independent(waiting)
        after = traced.run(1, {trial.fold.producer: trial.scaling for trial in batch})
        for trial in batch:
            if fold := next((fold for fold in trial.guesses if trial.confirms(fold, before, after)), None):
                proven.append(replace(trial, guesses=[fold]))
        taken = {end for trial in proven for end in _scaled_axes(trial.fold)}
        waiting = [trial for trial in waiting if taken.isdisjoint(_scaled_axes(trial.fold))]
    return proven


def _independent(trials: list[Trial]) -> tuple[list[Trial], list[Trial]]:
    """Trials that cannot disturb each other, and the rest."""
    batch: list[Trial] = []
    rest: list[Trial] = []
    taken: set[tuple[str, str]] = set()
    for trial in trials:
        if taken.isdisjoint(ends := _scaled_axes(trial.fold)):
            taken |= ends
            batch.append(trial)
        else:
            rest.append(trial)
    return batch, rest


def _scaled_axes(fold: Fold) -> set[tuple[str, str]]:
    return {(fold.producer, "rows"), *((name, "columns") for name in fold.consumers)}


def _with_feeders(trial: Trial, norms: Mapping[str, Fold], flow: Flow) -> Fold:
    """Add the norm and the gate that set the channels' size. They only guide the factors, and need no proof."""
    fold, channels = trial.fold, len(trial.factors)
    if fold.producer not in flow.columns:
        return fold
    if (norm := norms.get(fold.producer)) and norm.repeats == 1:
        fold = replace(fold, norm=norm.producer, offset=norm.offset)
    match list(flow.feeders[fold.consumers[0]] - {trial.part}):
        case [gate] if flow.columns.get(gate.parameter) == flow.columns[fold.producer] and len(gate.rows) == channels:
            if len(gate.mask) == (2 * channels if gate.parameter == fold.producer else channels):
                return replace(fold, gate=gate.parameter)
    return fold


def _block(name: str) -> str | None:
    found = _BLOCK.match(name)
    return found[0] if found else None


def _same(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-6, atol=1e-30, equal_nan=True)


def _stored_modules(skeleton: Skeleton, tensors: Iterable[str]) -> dict[str, list[str]]:
    """The checkpoint's modules that fill each parameter, except modules that are rearranged while loading."""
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
    """Split a fold between two stacks into one for each expert, if it scales only the up projections' rows."""
    first, stride = (0, 1) if not layout.gated else (1, 2) if layout.interleaved else (layout.intermediate, 1)
    if (fold.first, fold.head, fold.stride, fold.repeats) != (first, 1, stride, 1):
        return
    for down in fold.consumers:
        expert, _, leaf = down.rpartition(".")
        if (names := spelling_of(leaf, family)) and names.gate != names.up:
            gate = f"{expert}.{names.gate}" if layout.gated else None
            yield replace(fold, producer=f"{expert}.{names.up}", consumers=(down,), first=0, stride=1, gate=gate)
