"""The quality gate: a job that can ruin a model measures it, and a ruined model is not published.

A model that predicts text is judged by its KL from the source. Layers that no text scores are judged by their errors.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowbit.checkpoint.data import CPU
from lowbit.errors import InputError
from lowbit.models.roles import Survey
from lowbit.models.stored import StoredModel
from lowbit.plan import Plan
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import BUNDLED_TEXT, GIVEN_TEXT, RANDOM_TOKENS, Quality
from lowbit.reporting.wording import condensed, count, some

if TYPE_CHECKING:  # these bring in transformers, which plain rounding does not wait for
    from lowbit.data.text import Text
    from lowbit.runtime.lazy_model import LazyModel

MAX_KL = 2.0
MAX_ERROR = 0.3  # plain rounding to 3 bits gives about 0.2; 2 bits, or pruning by magnitude, 0.35 and more
_PASSAGE_TOKENS = 64
_FEWEST_DISTINCT = 16  # fewer tokens than this in all the passages: the tokenizer is not made for such text


@dataclass(frozen=True)
class Gate:
    max_kl: float  # infinity accepts any model
    tokens: Tensor | None = None  # [windows, length]; None if the model is not scored on text
    text: str = ""  # what the tokens are, in words that may be published
    unscored: tuple[str, ...] = ()  # layers at risk that no text scores
    # Tokens on which the unscored layers' outputs are compared, since calibration moves their weights on purpose.
    probe: Tensor | None = None
    is_ternary: bool = False

    def score(self, written: StoredModel, source: StoredModel, device: torch.device, progress: Progress) -> Quality:
        from lowbit.verification.quality import compare_models

        assert self.tokens is not None
        return compare_models(written, source, self.tokens, self.text, device, progress)

    def layer_errors(
        self, written: StoredModel, source: StoredModel, device: torch.device, progress: Progress
    ) -> dict[str, float]:
        """The errors in the layers' outputs, which take the place of their weight errors."""
        from lowbit.verification.quality import output_errors

        assert self.probe is not None
        return output_errors(written, source, self.probe, device, progress)

    def objections(self, quality: Quality | None, errors: Mapping[str, float]) -> Iterator[str]:
        """Why the model may not be published. `errors` are the layers' relative errors."""
        if quality and quality.kl > self.max_kl and not (self.is_ternary and _works_only_rounded(quality)):
            yield (
                f"KL is {quality.kl:.4g} on {quality.text}, past the limit of {self.max_kl:g}, and perplexity goes "
                f"from {quality.source_perplexity:,.1f} to {quality.perplexity:,.1f}."
            )
        mean = sum(errors.get(name, 0) for name in self.unscored) / max(len(self.unscored), 1)
        if mean > MAX_ERROR and self.max_kl < math.inf:
            yield (
                f"The mean error is {mean:.0%}, past the limit of {MAX_ERROR:.0%}, in "
                f"{count(len(self.unscored), 'layer')} that no text scores ({some(condensed(self.unscored), 2)})."
            )

    def finds_ruin(self, quality: Quality | None, errors: Mapping[str, float]) -> bool:
        """Whether the default limits would refuse the model."""
        return any(replace(self, max_kl=MAX_KL).objections(quality, errors))


def plan_gate(
    plan: Plan, survey: Survey, source: StoredModel, max_kl: float | None, text: "Text | None", progress: Progress
) -> Gate:
    """`max_kl` and `text` are the user's, and either asks for a measurement even where no layer is at risk."""
    limit, risky = MAX_KL if max_kl is None else max_kl, layers_at_risk(plan)
    is_asked = text is not None or (max_kl is not None and max_kl < math.inf)
    if not (risky or is_asked):
        return Gate(limit)
    from lowbit.runtime.lazy_model import LazyModel
    from lowbit.verification.quality import sample_text, scorable

    try:
        lazy = scorable(source, CPU)
    except InputError as obstacle:
        if is_asked:
            option = "--eval-data" if text else "--max-kl"
            raise InputError(f"Leave out {option}: lowbit cannot score this model.", *obstacle.problems) from None
        probe = _own_tokens(LazyModel(source, CPU))[0] if plan.calibrates_layers else None
        return Gate(limit, unscored=tuple(risky), probe=probe)
    tokens, name = (sample_text(lazy, text, None, None, progress), GIVEN_TEXT) if text else _own_tokens(lazy)
    towers = tuple(name for name in risky if survey.module(name).section == "towers")
    is_ternary = any(plan.methods[name].quantize == "ternary" for name in risky)
    return Gate(limit, tokens, name, towers, is_ternary=is_ternary)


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
    if gate.tokens is not None and gate.unscored:
        return f"Give the towers 4 bits or more, or use --recipe {safe}."
    methods, untrained = plan.methods[risky[0]], "This model was not trained for ternary weights. " * gate.is_ternary
    is_nearest = plan.calibrates_layers and (methods.prune or min(plan.layers[name].grid.bits for name in risky) == 3)
    nearest = "sparse24" if methods.prune else plan.target.three_bit_recipe
    if gate.tokens is None or nearest is None or is_nearest:
        return f"{untrained}Use --recipe {safe}, which has 4 bits."
    return f"{untrained}The nearest recipe that usually passes is {nearest}, which calibrates. {safe} is safer."


def _works_only_rounded(quality: Quality) -> bool:
    """BitNet's master weights may declare nothing. They predict text well once they are ternary, and badly before."""
    return quality.text != RANDOM_TOKENS and quality.perplexity < min(quality.source_perplexity / 2, 50)


def _own_tokens(lazy: "LazyModel") -> tuple[Tensor, str]:
    """The start of each bundled passage, or else seeded random tokens, for a model that cannot read them."""
    from lowbit.calibration.sampling import longest_context
    from lowbit.data.text import start_tokens
    from lowbit.models.skeleton import quietly
    from lowbit.runtime.language import load_tokenizer

    passages = resources.files(__package__).joinpath("passages.txt").read_text("utf-8").split("\n%\n")
    length = min(_PASSAGE_TOKENS, longest_context(lazy) or _PASSAGE_TOKENS)
    vocabulary = lazy.model.config.get_text_config().vocab_size
    with contextlib.suppress(InputError), quietly():
        tokenizer = load_tokenizer(lazy.stored.checkpoint)
        rows = [start_tokens(tokenizer) + tokenizer(text, add_special_tokens=False).input_ids for text in passages]
        tokens = torch.tensor([row[: min(length, *map(len, rows))] for row in rows])
        if len(tokens.unique()) >= _FEWEST_DISTINCT and tokens.max() < vocabulary:
            return tokens, BUNDLED_TEXT
    return torch.randint(vocabulary, (len(passages), length), generator=torch.Generator().manual_seed(0)), RANDOM_TOKENS
