"""Apply a recipe to a model's modules: which are compressed, and how."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lowbit.checkpoint.header import FLOATS, Spec
from lowbit.methods import LayerMethods
from lowbit.models.roles import Module, Role, Survey
from lowbit.models.stored import StoredModel, loaded_dtype
from lowbit.quant.scheme import PRUNED, Layer, Scheme
from lowbit.recipe.llm_compressor import TranslatedRecipe
from lowbit.recipe.patterns import is_plain_name, matcher
from lowbit.recipe.schema import Override, Quantize, Recipe
from lowbit.reporting.reports import Match
from lowbit.reporting.wording import condensed, count, some, suggestion
from lowbit.targets import WRITABLE
from lowbit.targets.base import Target

AUTO_GROUPS = (128, 64, 32)
_MOST_ADVICE = 20  # it is slow to find
IGNORED = "ignored by the recipe"
UNTARGETED = "not among the recipe's targets"
UNMATCHED = "matched by no override"
INDIVISIBLE = "no group of 128, 64 or 32 divides its width"


@dataclass
class Selection:
    """What `select` has found. It is filled in step by step, so that every problem is reported at once."""

    target: Target
    recipe: Recipe  # with every default filled in; it selects the same layers again
    layers: dict[str, Layer] = field(default_factory=dict)
    methods: dict[str, LayerMethods] = field(default_factory=dict)  # by layer
    dense: dict[str, str] = field(default_factory=dict)  # tensor -> why it is not compressed
    matches: list[Match] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def with_targeted_layers(survey: Survey, specs: Mapping[str, Spec], recipe: Recipe) -> Survey:
    """Where a survey's roles are only guessed, the recipe's `targets` say what is a linear layer."""
    if not survey.guessed:
        return survey
    patterns, modules = [matcher(pattern) for pattern in recipe.targets], dict(survey.modules)
    for tensor, module in modules.items():
        is_matrix = tensor.endswith(".weight") and len(specs[tensor].shape) == 2
        if is_matrix and module.role != Role.EXPERT and any(matches(module.name) for matches in patterns):
            modules[tensor] = replace(module, role=Role.LINEAR)
    return replace(survey, modules=modules)


def without_idle_patterns(recipe: Recipe, survey: Survey) -> tuple[Recipe, list[str]]:
    """llm-compressor allows patterns that match nothing, so its recipes lose them, with a warning."""
    if not isinstance(recipe, TranslatedRecipe):
        return recipe, []
    modules = survey.modules.values()
    every = [*survey.unstored, *(name for module in modules for name in module.names)]
    layers = [name for module in modules if module.role.compressible for name in module.names]

    def matching(patterns: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
        return tuple(pattern for pattern in patterns if any(map(matcher(pattern), names)))

    overrides = [o.model_copy(update={"match": matching(o.match, layers)}) for o in recipe.overrides]
    update = {"ignore": matching(recipe.ignore, every), "overrides": tuple(o for o in overrides if o.match)}
    stated = (*recipe.ignore, *(pattern for override in recipe.overrides for pattern in override.match))
    unmatched = [f"'{pattern}'" for pattern in stated if not matching([pattern], every)]
    notes = [*recipe.notes, *([f"No module matches {some(unmatched)} of the recipe."] if unmatched else [])]
    return recipe.model_copy(update=update), notes


def select(target: Target, recipe: Recipe, source: StoredModel, survey: Survey, kept: Mapping[str, str]) -> Selection:
    """`kept` has modules that must stay dense whatever the recipe says, and why."""
    selection, specs = Selection(target, recipe), source.specs()
    wanted = _apply_patterns(selection, survey, kept)
    by_section: dict[str | None, dict[str, Quantize | None]] = {None: {}}
    for tensor, settings in wanted.items():
        by_section.setdefault(survey.modules[tensor].section, {})[tensor] = settings
    groups = {section: _choose_auto_group(selection, part, specs) for section, part in by_section.items()}
    for tensor, settings in wanted.items():
        module, spec = survey.modules[tensor], specs[tensor]
        if spec.dtype not in FLOATS or spec.size == 0:
            selection.problems.append(f"{tensor} is {spec}, not a bf16, fp16 or fp32 matrix. Use the original model.")
        elif tensor not in selection.dense:
            spec = replace(spec, dtype=loaded_dtype(source.config, spec.dtype)) if settings else spec
            _add_layer(selection, module, spec, settings and settings.with_group(groups[module.section]), survey)
    by_layer = {survey.modules[tensor].name: settings for tensor, settings in wanted.items() if settings}
    selection.warnings += target.warnings(selection.layers, by_layer)
    selection.recipe = _resolved(selection, groups)
    selection.problems = list(dict.fromkeys(selection.problems))
    _report_dense(selection)
    return selection


def _add_layer(selection: Selection, module: Module, spec: Spec, settings: Quantize | None, survey: Survey) -> None:
    recipe = selection.recipe
    prune = None if module.section else recipe.prune
    scheme, wanted = PRUNED, "auto" if module.section else recipe.format
    if settings:
        # Readers take no zero points on experts or embeddings, and vLLM misreads those of some families.
        symmetric = module.role in (Role.EXPERT, Role.EMBEDDING) or bool(survey.family.misread_zero_points)
        scheme = replace(selection.target.scheme_for(settings, spec, symmetric), sparse=bool(prune))
    format = _format(selection, wanted, scheme)
    if settings:  # a format may store the zeros of pruned weights
        scheme = replace(scheme, sparse=WRITABLE[format].sparse)
    selection.layers[module.name] = Layer(module.name, spec.shape[0], spec.shape[1], spec.dtype, scheme, format)
    pruner, refine = (prune.method, prune.refine) if prune else (None, 0)
    method, clip = (settings.method, settings.clips) if settings else (None, False)
    is_head = module.section == "head" or (module.section == "embeddings" and bool(survey.tied_head))
    selection.methods[module.name] = LayerMethods(pruner, refine, method, clip, is_head)


def _apply_patterns(selection: Selection, survey: Survey, kept: Mapping[str, str]) -> dict[str, Quantize | None]:
    """The settings of each tensor to compress. `ignore` comes first, and then the last override to match."""
    recipe = selection.recipe
    modules = [*survey.modules.values(), *(Module(name, Role.HEAD, name) for name in survey.unstored)]
    ignored = {module.name for module in _match(selection, "ignore", recipe.ignore, modules)}
    targets = {module.name for module in _match(selection, "targets", recipe.targets, modules)}
    overridden: dict[str, Quantize] = {}
    if recipe.shared and survey.names(Role.EXPERT):
        overridden = dict.fromkeys(survey.names(Role.LINEAR), recipe.shared.over(recipe.quantize).resolved())
    for i, override in enumerate(recipe.overrides):
        matched = _match(selection, f"overrides[{i}].match", override.match, modules)
        if matched and not any(module.role.compressible for module in matched):
            selection.problems.append(
                f"overrides[{i}] matches only modules that stay dense, such as {matched[0].name} "
                f"({matched[0].role}). Remove it."
            )
        overridden |= dict.fromkeys((m.name for m in matched), override.quantize.over(recipe.quantize).resolved())
    _check_sections(selection, survey)
    default = recipe.quantize and recipe.quantize.resolved()
    wanted: dict[str, Quantize | None] = {}
    for tensor, module in survey.modules.items():
        if module.section in recipe.sections and module.name not in ignored and module.name not in kept:
            wanted[tensor] = recipe.sections[module.section].resolved()
        elif not module.role.compressible:
            selection.dense[tensor] = kept.get(module.name, module.role.value)
        elif recipe.targets and module.name not in targets:
            selection.dense[tensor] = UNTARGETED
        elif module.name in ignored or module.name in kept:
            selection.dense[tensor] = kept.get(module.name, IGNORED)
        elif (settings := overridden.get(module.name, default)) or recipe.prune:
            wanted[tensor] = settings
        else:
            selection.dense[tensor] = UNMATCHED
    return wanted


def _check_sections(selection: Selection, survey: Survey) -> None:
    recipe, by_name = selection.recipe, {module.name: module for module in survey.modules.values()}
    for key in recipe.sections.keys() - {module.section for module in by_name.values()}:
        selection.problems.append(f"'{key}' finds nothing in this model that a reader loads packed. Remove it.")
    for match in selection.matches:
        modules = [by_name.get(name) or Module(name, Role.HEAD, name, section="head") for name in match.names]
        if match.key == "targets" and modules and not any(m.role.compressible for m in modules):
            section = modules[0].section
            advice = f" To compress it, add a section such as '{section}: {{bits: 8}}'." if section else ""
            if section not in recipe.sections:
                note = f"The target '{match.pattern}' matches only what stays dense ({modules[0].role}).{advice}"
                (selection.warnings if len(recipe.targets) > 1 else selection.problems).append(note)


def _match(selection: Selection, key: str, patterns: Sequence[str], modules: Sequence[Module]) -> list[Module]:
    by_name: dict[str, list[Module]] = {}
    for module in modules:
        for name in {module.name, module.loaded_as}:
            by_name.setdefault(name, []).append(module)
    everything = []
    for pattern in patterns:
        if is_plain_name(pattern):
            found = by_name.get(pattern, [])
        else:
            matches = matcher(pattern)
            found = [module for module in modules if matches(module.name) or matches(module.loaded_as)]
        selection.matches.append(Match(key=key, pattern=pattern, names=[module.name for module in found]))
        if not found:
            is_early = len(selection.problems) < _MOST_ADVICE
            advice = _advice_on_pattern(pattern, [module.name for module in modules]) if is_early else ""
            selection.problems.append(f"The pattern '{pattern}' under {key} matches no module.{advice}")
        everything += found
    return everything


def _advice_on_pattern(pattern: str, names: Sequence[str]) -> str:
    bare = pattern.removesuffix(".weight")
    for wider in (bare, f"*.{bare}", f"{bare}.*", f"*.{bare}.*"):
        if any(map(matcher(wider), names)):
            return f" Did you mean '{wider}'?"
    leaves = sorted({f"*.{name.rpartition('.')[2]}" for name in names})
    return suggestion(pattern, [*leaves, *names[:1000]]) or f" Names look like {some(names[len(names) // 2 :][:1])}."


def _choose_auto_group(selection: Selection, wanted: Mapping[str, Quantize | None], specs: Mapping[str, Spec]) -> int:
    columns = {tensor: specs[tensor].shape[1] for tensor, q in wanted.items() if q and q.group_size == "auto"}
    selection.dense |= {tensor: INDIVISIBLE for tensor, n in columns.items() if n % AUTO_GROUPS[-1]}
    divisible = {n for n in columns.values() if n % AUTO_GROUPS[-1] == 0}
    return next(group for group in AUTO_GROUPS if all(n % group == 0 for n in divisible))


def _format(selection: Selection, wanted: str, scheme: Scheme) -> str:
    """The target's own formats come first. Another's is taken only so that the problem can name it."""
    problems = selection.problems
    able = [format.name for format in (*selection.target.formats, *WRITABLE.values()) if format.holds(scheme)]
    if wanted in able:
        return wanted
    if wanted == "dense" and scheme.sparse:  # quantized, with its zeros stored
        return next(name for name in able if not WRITABLE[name].sparse)
    if wanted in WRITABLE:
        problems.append(f"The format {wanted} cannot hold {scheme}. Use format: {able[0]}, or auto.")
    elif wanted != "auto":
        problems.append(f"Unknown format '{wanted}'.{suggestion(wanted, WRITABLE)} Use auto, {', '.join(WRITABLE)}.")
    return able[0]


def _resolved(selection: Selection, auto_groups: Mapping[str | None, int]) -> Recipe:
    def resolve(settings: Quantize, section: str | None = None) -> Quantize:
        return settings.resolved().with_group(auto_groups.get(section, AUTO_GROUPS[0]))

    recipe = selection.recipe
    skipped = [tensor.removesuffix(".weight") for tensor, why in selection.dense.items() if why == INDIVISIBLE]
    formats = {layer.format for layer in selection.layers.values()}
    overrides = [Override(match=o.match, quantize=resolve(o.quantize.over(recipe.quantize))) for o in recipe.overrides]
    return recipe.model_copy(
        update={
            "quantize": recipe.quantize and resolve(recipe.quantize),
            "shared": recipe.shared and resolve(recipe.shared.over(recipe.quantize)),
            "format": formats.pop() if len(formats) == 1 else recipe.format,
            "ignore": (*recipe.ignore, *map(glob.escape, skipped)),
            "overrides": tuple(overrides),
            **{key: resolve(settings, key) for key, settings in recipe.sections.items()},
        }
    )


def _report_dense(selection: Selection) -> None:
    """Say so when what stays dense is not what the user would expect."""
    by_reason: dict[str, list[str]] = {}
    for tensor, reason in selection.dense.items():
        by_reason.setdefault(reason, []).append(tensor.removesuffix(".weight"))
    if not selection.layers and not selection.problems:
        reasons = "; ".join(f"{len(names)}: {reason}" for reason, names in by_reason.items()) or "it has none"
        remedy = "No recipe compresses a model of this kind."
        remedy = "Widen the recipe's patterns." if by_reason.keys() & {UNTARGETED, UNMATCHED} else remedy
        remedy = "Narrow 'ignore'." if IGNORED in by_reason else remedy
        remedy = "Set group_size: channel." if INDIVISIBLE in by_reason else remedy
        selection.problems.append(f"The recipe compresses nothing, as every matrix stays dense ({reasons}). {remedy}")
    for reason in (INDIVISIBLE, Role.STACKED, Role.TRANSPOSED, Role.SHARED, Role.CONVERTED):
        if names := by_reason.get(reason):
            selection.warnings.append(left_dense(names, reason))


def left_dense(names: Sequence[str], reason: str) -> str:
    return f"Left dense ({reason}): {count(len(names), 'tensor')}, {some(condensed(names))}."
