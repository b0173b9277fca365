"""What a budget counts: the folder's bytes, the memory in which the model runs, or the mean width of its codes."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection

from lowbit.errors import InputError
from lowbit.job.planning import PlannedOutput
from lowbit.models.families import text_config
from lowbit.models.stored import layer_specs
from lowbit.plan import Plan
from lowbit.quant.scheme import Layer
from lowbit.readers import needs
from lowbit.recipe.schema import Budget
from lowbit.reporting.reports import Fit
from lowbit.reporting.wording import size

USUAL_CONTEXT = 8192


class Limit(ABC):
    """`size_of`, `capacity`, `used` and `room` are all in the limit's own unit: bytes or bits."""

    uncounted: Collection[str] = ()  # layers whose width it does not choose

    @abstractmethod
    def size_of(self, layer: Layer) -> int: ...

    @abstractmethod
    def capacity(self, planned: PlannedOutput) -> int: ...

    @abstractmethod
    def used(self, planned: PlannedOutput) -> int: ...

    @abstractmethod
    def refusal(self, planned: PlannedOutput) -> str: ...

    def room(self, planned: PlannedOutput) -> int:
        return self.capacity(planned) - self.used(planned)


class Size(Limit):
    """Counts bytes, of every file in the folder."""

    option = "--size"  # of the command, which sets this limit

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def size_of(self, layer: Layer) -> int:
        return sum(spec.nbytes for spec in layer_specs(layer).values())

    def capacity(self, planned: PlannedOutput) -> int:
        return self.nbytes

    def used(self, planned: PlannedOutput) -> int:
        return planned.most_bytes()

    def refusal(self, planned: PlannedOutput) -> str:
        least = self.needed(planned)
        return f"The model cannot fit in {size(self.nbytes)}. The smallest that this recipe gives is {least}."

    def needed(self, planned: PlannedOutput) -> str:
        """The value of the option under which a plan just fits."""
        return f"{math.ceil(self.used(planned) / 10**4) / 100:.2f}MB"


class Memory(Size):
    """Counts the bytes of the weights, of one sequence's cache, and of what the reader needs for itself."""

    option = "--fit"

    def __init__(self, nbytes: int, context: int | None) -> None:
        self.nbytes, self.context = nbytes, context

    def size_of(self, layer: Layer) -> int:
        return math.ceil(super().size_of(layer) / needs.USABLE_SHARE)

    def used(self, planned: PlannedOutput) -> int:
        fit = self.fit(planned)
        return planned.output.shard_bytes + fit.cache_bytes + fit.reader_bytes

    def refusal(self, planned: PlannedOutput) -> str:
        return f"{super().refusal(planned)} That counts, {self.fit(planned)}. A shorter --context needs less."

    def fit(self, planned: PlannedOutput) -> Fit:
        source, programs = planned.source, planned.plan.target.programs
        if source.cache is None:
            raise InputError("This model is no decoder whose cache lowbit can count. Use --size in place of --fit.")
        program = source.settings.reader if source.settings.reader in programs else next(iter(programs))
        assert program is not None
        config, survey = text_config(source.model.config), source.survey
        longest = config.get("max_position_embeddings") or config.get("n_positions") or math.inf
        if (context := self.context or int(min(USUAL_CONTEXT, longest))) > longest:
            raise InputError(f"--context {context} is past the model's {longest} positions. Use a shorter one.")
        sides = {name: max(spec.shape, default=0) for name, spec in source.model.specs().items()}
        widest = max(sides[f"{name}.weight"] for name in survey.compressible)
        cache = needs.cache_bytes(program, source.cache, context)
        working = needs.working_bytes(program, config.get("vocab_size") or max(sides.values()), widest, context)
        held = planned.output.shard_bytes + cache
        return Fit(
            context=context, cache_bytes=cache, reader_bytes=math.ceil((held + working) / needs.USABLE_SHARE) - held
        )


class MeanBits(Limit):
    """Counts the bits of the codes, in the blocks' layers. Those whose shape allows no type so narrow are left out."""

    def __init__(self, budget: Budget, narrowest: Plan, names: Collection[str]) -> None:
        self.mean = budget.bits or 0
        too_wide = {name for name in names if narrowest.layers[name].grid.bits > max(self.mean, budget.widths[0])}
        self.uncounted = set() if len(too_wide) == len(names) else too_wide

    def size_of(self, layer: Layer) -> int:
        return round(layer.size * (layer.grid.nominal_bits or layer.grid.bits))

    def capacity(self, planned: PlannedOutput) -> int:
        return math.floor(self.mean * sum(layer.size for layer in self._layers(planned)))

    def used(self, planned: PlannedOutput) -> int:
        return sum(map(self.size_of, self._layers(planned)))

    def refusal(self, planned: PlannedOutput) -> str:
        least = math.ceil(100 * self.used(planned) / sum(layer.size for layer in self._layers(planned))) / 100
        return f"The mean width cannot be {self.mean:g} bits. The least that this recipe gives is {least:g}."

    def _layers(self, planned: PlannedOutput) -> list[Layer]:
        counted = (x for x in planned.plan.layers.values() if x.scheme.weights and x.name not in self.uncounted)
        return [x for x in counted if not planned.source.survey.module(x.name).section]


def limit_of(budget: Budget, narrowest: Plan, names: Collection[str]) -> Limit:
    """`names` are the layers that the budget may choose for."""
    if budget.memory:
        return Memory(budget.memory, budget.context)
    return MeanBits(budget, narrowest, names) if budget.bits else Size(budget.size or sys.maxsize)  # a KL has none
