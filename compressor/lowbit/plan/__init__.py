"""The plan: what happens to each tensor. It is decided before any is written, from the recipe and the headers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import CONFIG, RECIPE
from lowbit.checkpoint.tokenizer import standard_tokenizer
from lowbit.equalize.folds import usable_folds
from lowbit.errors import InputError
from lowbit.methods import LayerMethods
from lowbit.models.matrix import Stack
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import Declared, StoredModel, loaded_dtype
from lowbit.plan.selection import Selection, left_dense, select
from lowbit.plan.source import (
    Measurements,
    is_untrained,
    kept_dense,
    repackable,
    requantization_warnings,
    ternary_problems,
    with_stored_scales,
)
from lowbit.quant.scheme import Fold, Layer
from lowbit.readers.transformers import is_for_sentence_transformers
from lowbit.recipe.load import dump_recipe
from lowbit.recipe.schema import Calibration, Distill, Recipe
from lowbit.reporting.reports import Match
from lowbit.reporting.wording import condensed, count, natural, some
from lowbit.targets.base import Target
from lowbit.targets.rules import broken_rules, fused_sets, unloadable, with_fused

UNTRAINED = (
    "EXPECT A RUINED MODEL. Nothing shows that this one was trained as ternary (BitNet), and rounding an "
    "ordinary model to three values destroys it. Use rtn4, unless you know that it was trained so."
)
CRUDE = "EXPECT A RUINED MODEL. This one is not 2:4, and pruning by magnitude alone is crude. Use the recipe sparse24."
WORSE = "Expect a much worse model. This recipe ruins one like this, and distillation brings back only a part."


@dataclass(frozen=True)
class Plan:
    """What happens to each tensor. It is plain data, which can be printed, compared and sent to a worker."""

    target: Target
    layers: dict[str, Layer]
    methods: dict[str, LayerMethods]  # by layer
    plain: dict[str, Spec]  # tensors that are written dense
    dense: dict[str, str]  # those of them that are matrices, and why each stays dense
    narrowed: dict[str, torch.dtype]  # those that are float32 in the source, and are written in 16 bits
    cache_scales: dict[str, Spec]  # new tensors, which calibration fills
    stacks: dict[str, Stack]  # where dense experts among them go
    folds: list[Fold]  # for `equalize`
    calibration: Calibration | None  # None if nothing runs text through the model
    calibrates_layers: bool  # whether a method needs that text, as well as `distill`
    distill: Distill | None
    documents: dict[str, bytes]  # files that lowbit writes itself, by name
    matches: list[Match]
    one_scheme: bool  # whether a reader takes only one scheme for all layers
    removes_weights: bool  # pruning does, unless the source is 2:4 already
    damaging: bool  # whether the model is likely to be much worse
    warnings: list[str]

    @property
    def measured_folds(self) -> list[Fold]:
        """Those whose inputs calibration measures. An expert alone sees too few tokens."""
        return [fold for fold in self.folds if self.calibrates_layers and fold.shared_consumer]


def make_plan(target: Target, source: StoredModel, survey: Survey, recipe: Recipe, measured: Measurements) -> Plan:
    """Reads no weights. Raises one InputError with every problem that it finds."""
    specs = source.specs()
    declared = replace(source.declared, for_sentence_transformers=is_for_sentence_transformers(source.checkpoint.files))
    selection = _select_loadable(target, source, declared, survey, recipe)
    problems = [
        *survey.problems,
        *selection.problems,
        *ternary_problems(target, selection.layers, source, survey),
        *_pruning_problems(selection),
        *broken_rules(target, selection.layers, survey),
    ]
    if problems:
        raise InputError(*problems)

    layers = with_stored_scales(target, selection.layers, source, measured)
    already_sparse = measured.sparse & layers.keys() if recipe.prune else set()  # magnitude pruning keeps these exactly
    methods = {
        name: replace(chosen, prune="magnitude", refine=0) if name in already_sparse else chosen
        for name, chosen in selection.methods.items()
    }
    for names in fused_sets(survey, with_experts=True) if _has_global_scales(layers) else ():
        methods |= {name: replace(methods[name], fused=tuple(names)) for name in names if name in layers}
    removes_weights = bool(recipe.prune) and len(already_sparse) < len(layers)
    repacked = repackable(layers, methods, source, measured.global_scales)
    layers, methods = layers | repacked, methods | dict.fromkeys(repacked, LayerMethods(repack=True))
    rounded = {name: layer for name, layer in layers.items() if name not in repacked}
    calibrates_layers = _calibrates_layers(recipe, layers, methods)
    calibration = recipe.calibration or Calibration() if calibrates_layers or recipe.distill else None
    usable = usable_folds(measured.found.folds, rounded.values(), specs, calibrates_layers, survey.names(Role.ROUTER))
    folds = [replace(fold, heeds_gains=True) for fold in usable]
    if calibrates_layers:  # the embedding, the head and the towers have methods of their own
        clipped = (name for name in rounded if methods[name].clip and not survey.module(name).section)
        methods |= {name: replace(methods[name], weighted=True) for name in clipped}

    warnings = []
    if is_untrained(methods, source, survey, measured):
        warnings.append(UNTRAINED)
    if removes_weights and all(one.prune == "magnitude" and not one.refine for one in methods.values()):
        warnings.append(CRUDE)
    if warnings and recipe.distill:
        warnings = [WORSE]
    damaging = bool(warnings)
    warnings += survey.warnings
    duplicates = source.stored_ties(survey)  # a tied weight is stored once
    if measured.untied:
        copy = measured.untied[0]
        warnings.append(f"{copy} differs from {duplicates[copy]}, so tie_word_embeddings is now false.")
        declared, duplicates = replace(declared, config=source.config | {"tie_word_embeddings": False}), {}
    warnings += [*selection.warnings, *requantization_warnings(target, layers, repacked, source)]
    if source.plain.keys() - source.declared.tensors.keys() and (recipe.head or recipe.embeddings):
        warnings.append("The head was tied to the embedding, and is now stored beside it, as readers need.")
    if already_sparse:
        warnings.append(f"Already 2:4, and so not pruned further: {count(len(already_sparse), 'layer')}.")
    if recipe.equalize:
        in_blocks = [name for name in rounded if not survey.module(name).section]
        warnings += [*measured.found.warnings, *_not_equalized(folds, in_blocks)]

    left_out = {f"{name}.weight" for name in layers} | duplicates.keys()
    plain = {name: spec for name, spec in specs.items() if name not in left_out}
    narrowed = _narrowed(target, recipe, source, survey, layers, plain)
    if narrowed and not (declared.config.get("dtype") or declared.config.get("torch_dtype")):
        declared = replace(declared, config=declared.config | {"dtype": "float32"})  # or a loader goes by the tensors

    declarations = target.documents(declared, list(layers.values()), survey)
    if recipe.kv_cache:
        target.declare_cache_scales(declarations[CONFIG])
    documents = {name: json_bytes(document) for name, document in declarations.items()}
    documents |= standard_tokenizer(source.checkpoint.files)
    private = dict.fromkeys(("text", "subset", "split", "column"))  # the text's path, and what goes with it
    public = calibration and calibration.model_copy(update=private)
    documents[RECIPE] = dump_recipe(selection.recipe.model_copy(update={"calibration": public}))
    return Plan(
        target=target,
        layers=layers,
        methods=methods,
        plain=plain | {name: Spec(dtype, plain[name].shape) for name, dtype in narrowed.items()},
        dense=selection.dense,
        narrowed=narrowed,
        cache_scales=_cache_scales(survey, layers) if recipe.kv_cache else {},
        stacks=_dense_stacks(layers, survey),
        folds=folds,
        calibration=calibration,
        calibrates_layers=calibrates_layers,
        distill=recipe.distill,
        documents=documents,
        matches=selection.matches,
        one_scheme=declared.for_sentence_transformers and target.joins_layers,
        removes_weights=removes_weights,
        damaging=damaging,
        warnings=warnings,
    )


def _select_loadable(
    target: Target, source: StoredModel, declared: Declared, survey: Survey, recipe: Recipe
) -> Selection:
    """What the recipe selects, less the layers that would stop a reader."""
    kept = kept_dense(source, survey)
    selection = select(target, recipe, source, survey, kept)
    layers = list(selection.layers.values())
    obstacles = target.obstacles(layers, declared, survey) | unloadable(layers, survey)
    if not obstacles:
        return selection
    obstacles = with_fused(obstacles, survey)
    selection = select(target, recipe, source, survey, obstacles | kept)
    for reason in dict.fromkeys(obstacles.values()):
        names = sorted((name for name in obstacles if obstacles[name] == reason), key=natural)
        selection.warnings.append(left_dense(names, reason))
    return selection


def _narrowed(
    target: Target,
    recipe: Recipe,
    source: StoredModel,
    survey: Survey,
    layers: Mapping[str, Layer],
    plain: Mapping[str, Spec],
) -> dict[str, torch.dtype]:
    """The float32 matrices that can be stored in 16 bits. Loaders widen them again, so the model computes as before.

    Routers, and whatever is no plain layer or table, may need every digit. transformers 5.17 does not widen a tensor
    that it renames. A target that packs its tables has rules of its own for the little that is left.
    """
    wanted, specs = recipe.dtype or "auto", source.specs()
    if target.packs_tables and wanted != "auto":
        raise InputError(f"The {target.name} format decides the type of what stays dense. Remove 'dtype'.")
    is_quantized = all(x.scheme.weights and specs[f"{x.name}.weight"].dtype == torch.float32 for x in layers.values())
    if target.packs_tables or wanted == "float32" or (wanted == "auto" and (survey.guessed or not is_quantized)):
        return {}
    dtype = loaded_dtype(source.config, torch.bfloat16) if wanted == "auto" else getattr(torch, wanted)
    return {
        name: dtype
        for name, module in survey.modules.items()
        if module.role in (Role.EMBEDDING, Role.HEAD, Role.TOWER, Role.LINEAR) and module.loaded_as == module.name
        if name in plain and plain[name].dtype == torch.float32 and module.name in source.matrices
        if name != module.name and not module.converted
    }


def _has_global_scales(layers: Mapping[str, Layer]) -> bool:
    return any(layer.scheme.weights and layer.grid.has_global_scale for layer in layers.values())


def _cache_scales(survey: Survey, layers: Mapping[str, Layer]) -> dict[str, Spec]:
    keys = (name.rpartition(".") for name in survey.names(Role.LINEAR) if name.endswith((".k_proj", ".qkv_proj")))
    spec = Spec(next(iter(layers.values())).dtype, (1,))
    if not (scales := {f"{attention}.{side}_scale": spec for attention, _, _ in keys for side in "kv"}):
        raise InputError("'kv_cache' needs attention layers with a k_proj or qkv_proj, and none has one. Remove it.")
    return scales


def _dense_stacks(layers: Mapping[str, Layer], survey: Survey) -> dict[str, Stack]:
    """Experts that stay dense are written stacked, where that is the only way in which transformers takes them."""
    if survey.family.splits_experts and any(layer.scheme.weights for layer in layers.values()):
        return {}
    return {name: stack for name, stack in survey.stacks.items() if layers.keys().isdisjoint(stack.modules)}


def _pruning_problems(selection: Selection) -> list[str]:
    misfits = [layer for layer in selection.layers.values() if layer.columns % 4]
    if not (selection.recipe.prune and misfits):
        return []
    return [
        f"2:4 pruning needs a width that is a multiple of 4, and {some(condensed(x.name for x in misfits), 2)} "
        f"has {misfits[0].columns}. Add those layers to 'ignore'."
    ]


def _calibrates_layers(recipe: Recipe, layers: Mapping[str, Layer], methods: Mapping[str, LayerMethods]) -> bool:
    if recipe.kv_cache or any(layer.scheme.has_input_scale for layer in layers.values()):
        return True
    return any(one.needs or one.refine for one in methods.values())


def _not_equalized(folds: list[Fold], layers: list[str]) -> list[str]:
    balanced = {name for fold in folds for name in fold.consumers}
    if not (skipped := [name for name in layers if name not in balanced]):
        return []
    return [
        f"Not equalized: {count(len(skipped), 'layer')}, {some(condensed(skipped), 2)}. For these no fold is proven "
        "to keep the model's function, or it would change a dense matrix or rounded activations."
    ]
