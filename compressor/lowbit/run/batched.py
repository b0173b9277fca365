"""Round many small experts in one step. The bytes are those that a step for each would write."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from lowbit.checkpoint.manifest import LayerRecord
from lowbit.methods import Treatment, with_global_scales
from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.grid import NVFP4Grid
from lowbit.quant.pieces import all_finite
from lowbit.run.steps import Compress, Places, Step
from lowbit.sources.batches import Batch, in_batches
from lowbit.sources.model import StoredModel


def group_steps(steps: Sequence[Step], device: torch.device) -> list["Steps"]:
    """In the order of each group's first step."""
    rounded: dict[bool, dict[str, Compress]] = {False: {}, True: {}}  # by `clip`
    for step in steps:
        if isinstance(step, Compress) and replace(step.treatment, clip=False, fused=()) == Treatment(quantize="rtn"):
            rounded[step.treatment.clip][step.name] = step
    groups = {step.name: Steps([step]) for step in steps}
    for alike in rounded.values():
        for batch in in_batches((step.layer for step in alike.values()), device):
            if len(batch.layers) > 1:
                first, *others = batch.names
                groups[first] = _Rounding([alike[name] for name in batch.names])
                for name in others:
                    del groups[name]
    return list(groups.values())


@dataclass(frozen=True)
class Steps:
    """What one thread takes at a time."""

    steps: Sequence[Step]

    @property
    def size(self) -> int:
        return sum(step.dense_spec().nbytes for step in self.steps)

    @property
    def memory(self) -> int:
        return sum(step.memory() for step in self.steps)

    def run(self, source: StoredModel, places: Places, device: torch.device) -> dict[str, LayerRecord]:
        return {step.name: record for step in self.steps if (record := step.run(source, places, device))}


@dataclass(frozen=True)
class _Rounding(Steps):
    steps: Sequence[Compress]

    def run(self, source: StoredModel, places: Places, device: torch.device) -> dict[str, LayerRecord]:
        """Where a number is not finite, the steps run one by one, and so name the layer."""
        batch = Batch([step.layer for step in self.steps])
        matrix, tall, count = batch.matrix(source, device), batch.tall, len(self.steps)
        if not all_finite(matrix):
            return super().run(source, places, device)
        quantize = partial(round_to_nearest, grid=tall.grid, clip=self.steps[0].treatment.clip)
        if isinstance(tall.grid, NVFP4Grid):
            source.note_largest(batch.names, matrix)
            fused = [step.treatment.fused or [step.name] for step in self.steps]
            largest = [max(source.largest(name, device) for name in names) for names in fused]
            weights = with_global_scales(matrix, tall.grid, largest, quantize)
        else:
            weights = quantize(matrix)
        if not weights.is_finite():
            return super().run(source, places, device)
        batch.write(weights, places)
        found = zip(batch.names, weights.errors(matrix, count), weights.fingerprints(count), strict=True)
        return {
            name: LayerRecord(format=tall.format, scheme=str(tall.scheme), error=error, fingerprint=fingerprint)
            for name, error, fingerprint in found
        }
