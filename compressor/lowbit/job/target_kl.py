"""The smallest output within a KL. Sensitivity predicts each plan's KL, and carrying out a few plans corrects it."""

import math

from lowbit.checkpoint.data import CPU
from lowbit.job.budget import Search
from lowbit.job.planning import PlannedOutput, Source
from lowbit.plan import Plan
from lowbit.recipe.schema import Budget
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Quality
from lowbit.verification.gate import check_has_kl
from lowbit.verification.quality import scorable

AIM, NEAR = 0.95, 0.85  # of the target. One bit less gives four times the KL, so 15% of it is about 0.1 bit
LEAST_SAVING = 0.005  # of the size, for which another plan is worth trying
MOST_CHECKS = 4  # after which the smallest plan that was within the target is taken


class KLSearch(Search):
    """Its checks are kept in the journal with the sensitivity, so that a rerun goes on with the plan in hand."""

    def __init__(self, budget: Budget, source: Source, progress: Progress) -> None:
        assert budget.kl is not None
        check_has_kl(scorable(source.model, CPU)[1], "--target-kl")
        super().__init__(budget, source, progress)
        self.target, self.predicted = budget.kl, 0.0  # the latter is the KL predicted for the plan in hand

    def plan(self) -> PlannedOutput:
        self.predicted, planned = self._next()
        return planned

    def revised(self, quality: Quality | None) -> PlannedOutput | None:
        assert quality is not None and quality.kl is not None
        self._checks[repr(tried := self.predicted)] = quality.kl
        planned = self.plan()
        return None if self.predicted == tried else planned

    def advice(self, plan: Plan) -> str:
        return f"Even the widest choice is past --target-kl {self.target:g}. Raise it, or compress fewer layers."

    @property
    def _checks(self) -> dict[str, float]:
        """The measured KL of each plan that was tried, by its predicted one. They hold for one set of samples."""
        data = self.spaces[0].source.settings.evaluation
        checks: dict[str, float] = self.sensitivity.setdefault(f"checks on {data}", {})
        return checks

    def _next(self) -> tuple[float, PlannedOutput]:
        measured = {float(predicted): max(kl, 1e-12) for predicted, kl in self._checks.items()}
        if not measured:
            return self.cheapest(AIM * self.target)
        passed = max((predicted for predicted, kl in measured.items() if kl <= self.target), default=None)
        failed = sorted(predicted for predicted, kl in measured.items() if kl > self.target)
        nearest = min(measured, key=lambda predicted: abs(math.log(measured[predicted] / self.target)))
        aim = nearest * AIM * self.target / measured[nearest]
        if failed:  # what no width changes, such as an override's loss, may hold the KL up: so take ever larger steps
            aim = min(aim, AIM * failed[0] / 2 ** max(len(failed) - 2, 0))
        if passed is None:
            return self.cheapest(aim)
        safe = self.cheapest(passed * (1 + 1e-9))
        if measured[passed] >= NEAR * self.target or len(measured) >= MOST_CHECKS or aim <= passed:
            return safe
        bolder = self.cheapest(aim)
        return bolder if bolder[1].output.nbytes < (1 - LEAST_SAVING) * safe[1].output.nbytes else safe
