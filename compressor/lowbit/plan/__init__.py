"""Headers + config + recipe -> what happens to each tensor, and every error that can be foreseen."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lowbit.checkpoint.data import same_bytes
from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import RECIPE
from lowbit.checkpoint.tokenizer import standard_tokenizer
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.formats.dialects import DIALECTS
from lowbit.formats.dialects.base import Declared, Dialect
from lowbit.formats.stored import StoredModel, compression_of
from lowbit.methods import NEED_INPUTS
from lowbit.models import Role, Survey, survey
from lowbit.plan import pruning, ternary
from lowbit.plan.folds import Fold, find_folds, remark_on_skipped
from lowbit.plan.rules import broken_rules
from lowbit.plan.selection import Selection, select
from lowbit.quant.scheme import PRUNED
from lowbit.recipe import Calibration, Recipe, dump_recipe, matcher

UNTRAINED = (
    "EXPECT A RUINED MODEL. Nothing shows that this one was trained as ternary (BitNet), and rounding an "
    "ordinary model to three values destroys it. Use rtn4, unless you know that it was trained so."
)
CRUDE = "EXPECT A RUINED MODEL. This one is not 2:4, and pruning by magnitude alone is crude. Use the recipe sparse24."


@dataclass(frozen=True)
class Plan:
    source: StoredModel
    selection: Selection
    dialect: Dialect
    plain: dict[str, Spec]  # tensors that are written dense
    documents: dict[str, bytes]  # files that lowbit writes itself, by name
    calibration: Calibration | None  # None if no layer needs any
    folds: list[Fold]  # for `equalize`
    damaging: bool  # whether the model is likely to be much worse
    warnings: list[str]


def make_plan(source: StoredModel, recipe: Recipe) -> Plan:
    if any(layer.scheme.type not in ("ternary", "fp8") and layer.scheme != PRUNED for layer in source.layers.values()):
        raise InputError(
            f"{source.checkpoint.folder} is already compressed ({compression_of(source.checkpoint)}). Start from "
            "the original model, or from the output of 'lowbit decompress'."
        )
    specs = source.specs()
    structure = survey(source.config, {name: spec.shape for name, spec in specs.items()})
    structure = _with_targets(structure, recipe, specs)
    declared, duplicates, tie_warnings = _settle_ties(source, structure)
    selection = select(recipe, structure, specs, source.config, ternary.kept_dense(source, structure))
    untrained = ternary.settle(selection, source, structure)
    pruning.settle(selection, source)
    if problems := [*structure.problems, *selection.problems, *broken_rules(selection, structure)]:
        raise InputError(*problems)
    layers = list(selection.layers.values())
    dialect = DIALECTS[FORMATS[layers[0].format].dialect]
    documents = {name: json_bytes(d) for name, d in dialect.documents(declared, layers, structure).items()}
    calibration = _calibration(selection)
    resolved = selection.recipe.model_copy(
        update={"calibration": calibration and calibration.model_copy(update={"text": None})}
    )
    folds = find_folds(source.config, selection.layers, specs) if recipe.equalize else []
    selection.warnings += remark_on_skipped(folds, selection.layers) if recipe.equalize else []
    treatments = selection.treatments.values()
    crude = selection.removes_weights and all(t.prune == "magnitude" and not t.refine for t in treatments)
    compressed = {f"{layer.name}.weight" for layer in layers}
    return Plan(
        source=source,
        selection=selection,
        dialect=dialect,
        plain={name: spec for name, spec in specs.items() if name not in compressed and name not in duplicates},
        documents=documents | standard_tokenizer(source.checkpoint.files) | {RECIPE: dump_recipe(resolved)},
        calibration=calibration,
        folds=folds,
        damaging=untrained or crude,
        warnings=[*[UNTRAINED] * untrained, *[CRUDE] * crude, *structure.warnings, *tie_warnings, *selection.warnings],
    )


def _with_targets(structure: Survey, recipe: Recipe, specs: Mapping[str, Spec]) -> Survey:
    """Where roles were only guessed, the user's `targets` say what is a linear layer."""
    if not structure.guessed:
        return structure
    patterns, modules = [matcher(pattern) for pattern in recipe.targets], dict(structure.modules)
    for tensor, module in modules.items():
        is_matrix = tensor.endswith(".weight") and len(specs[tensor].shape) == 2
        if is_matrix and module.role != Role.EXPERT and any(pattern.match(module.name) for pattern in patterns):
            modules[tensor] = replace(module, role=Role.LINEAR)
    return replace(structure, modules=modules)


def _settle_ties(source: StoredModel, structure: Survey) -> tuple[Declared, set[str], list[str]]:
    """A tied weight is stored once. Copies that differ are not tied, whatever the config says."""
    ties = {copy: original for copy, original in structure.ties.items() if {copy, original} <= source.plain.keys()}
    differing = [copy for copy, original in ties.items() if not same_bytes(source.plain[copy], source.plain[original])]
    if not differing:
        return source.declared, set(ties), []
    warning = f"{differing[0]} differs from {ties[differing[0]]}, so tie_word_embeddings is now false."
    return replace(source.declared, config=source.config | {"tie_word_embeddings": False}), set(), [warning]


def _calibration(selection: Selection) -> Calibration | None:
    static = any(layer.scheme.activations == "tensor" for layer in selection.layers.values())
    if static or any({t.prune, t.quantize} & NEED_INPUTS or t.refine for t in selection.treatments.values()):
        return selection.recipe.calibration or Calibration()
    return None
