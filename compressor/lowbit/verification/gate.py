"""The quality gate: a job that can ruin a model measures it, and a ruined model is not published.

A model is judged by the measure of its kind. Layers that no sample scores are judged by their errors.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from lowbit.errors import InputError
from lowbit.models.roles import Survey
from lowbit.models.stored import StoredModel
from lowbit.plan import Plan
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import GIVEN_TEXT, RANDOM_TOKENS, Quality
from lowbit.reporting.wording import condensed, count, some

if TYPE_CHECKING:  # these bring in transformers, which plain rounding does not wait for
    from lowbit.data.text import Text
    from lowbit.runtime.readouts import Readout
    from lowbit.runtime.samples import Sample
    from lowbit.verification.quality import Evaluation

MAX_KL = 2.0
MAX_ERROR = 0.3  # plain rounding to 3 bits gives about 0.2; 2 bits, or pruning by magnitude, 0.35 and more
# By the field of `Quality`. Plain rounding of a small model to 3 bits passes these, and to 2 bits does not.
LEAST = {"cosine": 0.7, "kept_neighbours": 0.5, "rank_correlation": 0.75}


@dataclass(frozen=True)
class Gate:
    max_kl: float  # infinity accepts any model
    evaluation: "Evaluation | None" = None  # None if the model is not measured
    unscored: tuple[str, ...] = ()  # layers at risk that the measure does not vouch for
    # Samples on which the unscored layers' outputs are compared, since calibration moves their weights on purpose.
    probe: "Sequence[Sample]" = ()
    is_ternary: bool = False

    def identity(self) -> list[object]:
        return [sample.identity for sample in self.evaluation.samples] if self.evaluation else []

    def layer_errors(
        self, written: StoredModel, source: StoredModel, device: torch.device, progress: Progress
    ) -> dict[str, float]:
        """The errors in the layers' outputs, which take the place of their weight errors."""
        from lowbit.verification.quality import output_errors

        return output_errors(written, source, self.probe, device, progress)

    def objections(self, quality: Quality | None, errors: Mapping[str, float]) -> Iterator[str]:
        """Why the model may not be published. `errors` are the layers' relative errors."""
        if self.max_kl == math.inf:
            return
        if quality and not (self.is_ternary and _works_only_rounded(quality)):
            yield from shortfalls(quality, self.max_kl)
        if (mean := sum(errors.get(name, 0) for name in self.unscored) / max(len(self.unscored), 1)) > MAX_ERROR:
            yield (
                f"The mean error is {mean:.0%}, past the limit of {MAX_ERROR:.0%}, in "
                f"{count(len(self.unscored), 'layer')} that no text scores ({some(condensed(self.unscored), 2)})."
            )

    def finds_ruin(self, quality: Quality | None, errors: Mapping[str, float]) -> bool:
        """Whether the default limits would refuse the model."""
        return any(replace(self, max_kl=usual_limit(self.evaluation)).objections(quality, errors))


def shortfalls(quality: Quality, max_kl: float) -> Iterator[str]:
    """Each figure that is past its limit."""
    if quality.kl is not None and quality.kl > max_kl:
        problem = f"KL is {quality.kl:.4g} on {quality.text}, past the limit of {max_kl:.3g}"
        if quality.perplexity:
            problem += f", and perplexity goes from {quality.source_perplexity:,.1f} to {quality.perplexity:,.1f}"
        yield f"{problem}."
    for name, least in LEAST.items():
        if (figure := getattr(quality, name)) is not None and figure < least:
            yield f"The figure for {name.replace('_', ' ')} is {figure:.3g} on {quality.text}, under {least:g}."


def usual_limit(evaluation: "Evaluation | None") -> float:
    """A classifier that knows nothing has a KL of about ln(classes), so it may have a quarter of that."""
    return min(MAX_KL, math.log(classes) / 4) if evaluation and (classes := evaluation.classes) else MAX_KL


def check_has_kl(readout: "Readout", option: str) -> None:
    if not readout.has_kl:
        raise InputError(f"This {readout.kind} gives no probabilities, and so has no KL. Leave out {option}.")


def plan_gate(
    plan: Plan,
    survey: Survey,
    source: StoredModel,
    max_kl: float | None,
    data: "Text | None",
    calibration: "Text | None",
    device: torch.device,
    progress: Progress,
    is_searching: bool = False,
) -> Gate:
    """`max_kl` and `data` are the user's, and either asks for a measurement even where no layer is at risk.

    A search for a KL does too. Without `data` it takes the source's own text, since the bundled one is too short.
    """
    risky, has_limit = layers_at_risk(plan), max_kl is not None and max_kl < math.inf
    if not (risky or has_limit or data or is_searching):
        return Gate(MAX_KL if max_kl is None else max_kl)
    from lowbit.data.records import media_of
    from lowbit.runtime.language import reads_text
    from lowbit.runtime.lazy_model import LazyModel
    from lowbit.verification.quality import scorable
    from lowbit.verification.samples import bundled_evaluation, bundled_samples, plan_evaluation

    towers = tuple(name for name in risky if survey.module(name).section == "towers")
    try:
        lazy, readout = scorable(source, device)
        if calibration and (towers or not reads_text(lazy.model)) and any(map(media_of, calibration.start(1, 512))):
            data = data or calibration  # lowbit has no images or audio of its own
        evaluation = None if data or is_searching else bundled_evaluation(lazy, readout, progress)
    except InputError as obstacle:
        if has_limit or data:
            option = "--eval-data" if data else "--max-kl"
            raise InputError(f"Leave out {option}: lowbit cannot score this model.", *obstacle.problems) from None
        probe = bundled_samples(LazyModel(source, device))[0] if plan.calibrates_layers else ()
        return Gate(MAX_KL if max_kl is None else max_kl, unscored=tuple(risky), probe=probe)
    if evaluation is None:
        evaluation = plan_evaluation(lazy, readout, data, progress)
        evaluation.name = GIVEN_TEXT if data else evaluation.name
    if has_limit:
        check_has_kl(readout, "--max-kl")
    limit, has_media = usual_limit(evaluation) if max_kl is None else max_kl, any(x.media for x in evaluation.samples)
    if evaluation.classes and not data:  # text that is not its work may all fall in one class, ruined or not
        return Gate(limit, evaluation, tuple(risky), evaluation.samples if plan.calibrates_layers else ())
    is_ternary = any(plan.methods[name].quantize == "ternary" for name in risky)
    return Gate(limit, evaluation, () if has_media else towers, is_ternary=is_ternary)


def layers_at_risk(plan: Plan) -> list[str]:
    """Those that are pruned, rounded to under 4 bits, or made ternary without having been trained for it."""

    def is_at_risk(name: str) -> bool:
        methods, grid = plan.methods[name], plan.layers[name].scheme.weights
        if methods.quantize == "ternary":
            return plan.damaging
        return bool(methods.prune and plan.removes_weights) or bool(methods.quantize and grid and grid.bits < 4)

    return [*filter(is_at_risk, plan.layers)]


def gentler_recipe(plan: Plan, gate: Gate) -> str:
    """Advice on what comes nearest to a plan that was refused."""
    safe, risky = plan.target.safe_recipe, layers_at_risk(plan)
    if not risky:
        return "Use more bits, or a recipe that calibrates."
    if gate.evaluation and gate.unscored and not gate.evaluation.classes:
        return f"Give the towers 4 bits or more, or use --recipe {safe}."
    methods, untrained = plan.methods[risky[0]], "This model was not trained for ternary weights. " * gate.is_ternary
    is_nearest = plan.calibrates_layers and (methods.prune or min(plan.layers[name].grid.bits for name in risky) == 3)
    nearest = "sparse24" if methods.prune else plan.target.three_bit_recipe
    if gate.evaluation is None or nearest is None or is_nearest:
        return f"{untrained}Use --recipe {safe}, which has 4 bits."
    return f"{untrained}The nearest recipe that usually passes is {nearest}, which calibrates. {safe} is safer."


def _works_only_rounded(quality: Quality) -> bool:
    """BitNet's master weights may declare nothing. They predict text well once they are ternary, and badly before."""
    if quality.text == RANDOM_TOKENS or not (quality.perplexity and quality.source_perplexity):
        return False
    return quality.perplexity < min(quality.source_perplexity / 2, 50)
