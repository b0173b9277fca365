"""Run a model and its source on the same samples, and compare them. `eval`, `compare` and the gate all measure here."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowbit.calibration.answers import write_answers
from lowbit.calibration.sampling import CannotWrite, check_own_code
from lowbit.calibration.walks import dense_inputs
from lowbit.checkpoint import data
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.header import Location, Spec
from lowbit.data.samples import CANDIDATES
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Quality
from lowbit.runtime.layers import round_cache
from lowbit.runtime.lazy_model import LazyModel, streamed
from lowbit.runtime.readouts import Kind, Readout, readout_of
from lowbit.runtime.samples import MASK, UNSCORED, Sample, batches
from lowbit.verification import figures

CONTINUATION_TOKENS = 32
_TOKENS_AT_ONCE = 1024


def scorable(source: StoredModel, device: torch.device) -> tuple[LazyModel, Readout]:
    """Raises InputError if lowbit has no measure for this kind of model, or cannot run it."""
    lazy = LazyModel(source, device)
    if (readout := readout_of(lazy)) is None:
        raise InputError(
            f"{type(lazy.model).__name__} is no language model, embedder, reranker or classifier, so lowbit has no "
            "measure for it. 'lowbit verify DIR --source MODEL' gives each layer's error."
        )
    lazy.check_blocks()
    check_own_code(lazy)
    return lazy, readout


class Evaluation:
    """A source, and the samples on which models are compared with it. Building one does not run the source.

    Both run in float32, and activations and caches are rounded where the format says so.
    """

    def __init__(
        self, source: LazyModel, readout: Readout, samples: Sequence[Sample], name: str, progress: Progress
    ) -> None:
        self.source, self.readout, self.samples, self.name, self.progress = source, readout, samples, name, progress
        self._kept: list[Location] = []

    @property
    def unit(self) -> str:
        """What the report calls the samples."""
        if self.readout.kind == Kind.LANGUAGE_MODEL and self.samples[0].scored is None:
            return "windows"
        return "pairs" if self.readout.kind == Kind.RERANKER else "samples"

    @property
    def classes(self) -> int:
        """The number of classes, or 0 if the model is no classifier."""
        model = self.source.model
        if self.readout.kind != Kind.CLASSIFIER:
            return 0
        return int(model.config.num_labels if "Classification" in type(model).__name__ else model.config.vocab_size)

    def keep_source_outputs(self, folder: Path) -> None:
        """Save the source's outputs in `folder`, so that it runs only once for several models."""
        joined = self._batches
        self.progress.start("Running the source")
        for index, outputs in enumerate(self._outputs(self.source, joined)):
            self._kept.append(Location(Spec(outputs.dtype, tuple(outputs.shape)), folder / f"outputs-{index}", 0))
            self._kept[-1].path.touch()
            data.write(self._kept[-1], outputs)

    def score(self, model: StoredModel, progress: Progress | None = None) -> Quality:
        lazy, progress, joined = LazyModel(model, self.source.device), progress or self.progress, self._batches
        round_caches(lazy)
        progress.start("Scoring", joined[-1][0].stop, "samples")

        def compare(theirs: Tensor, ours: Tensor, batch: tuple[slice, Sample]) -> tuple[Tensor, Tensor]:
            """A row for each output that counts, and the index of its sample."""
            targets, rows = self._targets(batch[1], len(ours))
            found = figures.compared(self.readout.kind, theirs, ours, targets)
            if not (finite := found.isfinite()).all():
                culprit = "model" if finite[:, 0].all() else "source"
                raise InputError(f"The {culprit} gives NaN or Inf. Verify it.")
            progress.advance(len(batch[1].tokens))
            counts = slice(None) if targets is None else targets != UNSCORED
            return found[counts], batch[0].start + rows[counts]

        # Unlike a loop, `map` lets go of one batch's outputs before it asks for the next.
        parts = map(compare, self._source_outputs(), self._outputs(lazy, joined), joined)
        rows, owners = map(torch.cat, zip(*parts, strict=True))
        found = {key: value and _rounded(value) for key, value in self._figures(rows, owners).items()}
        longest = max(sample.length for sample in self.answered)
        return Quality(**found, text=self.name, windows=len(self.samples), context=longest, unit=self.unit)

    @cached_property
    def _continuations(self) -> dict[Sample, Sample]:
        """For each chat, or each file to transcribe: its last prompt, with the source's greedy answer."""
        asked = [sample for sample in self.samples if not sample.is_all_scored]
        prompts = [sample.part(0, sample.answer_start) for sample in asked]
        try:
            answers = write_answers(self.source, prompts, CONTINUATION_TOKENS, self.progress)
        except CannotWrite:
            if any(sample.needs_answer for sample in asked):
                raise
            return {}
        return {x: prompt.answered(*answer) for x, prompt, answer in zip(asked, prompts, answers, strict=True)}

    @property
    def answered(self) -> list[Sample]:
        """The samples, with the source's answer where the data has none."""
        return [self._continuations[sample] if sample.needs_answer else sample for sample in self.samples]

    @cached_property
    def _run(self) -> list[Sample]:
        return [*dict.fromkeys([*self.answered, *self._continuations.values()])]

    @cached_property
    def _batches(self) -> list[tuple[slice, Sample]]:
        pad = getattr(self.source.model.config.get_text_config(), "pad_token_id", None)
        needs_pad = self.readout.kind in (Kind.CLASSIFIER, Kind.RERANKER)  # a decoder finds its last token by it
        if needs_pad and pad is None:
            return [*batches(self._run, 0)]
        return [*batches(self._run, _TOKENS_AT_ONCE, max(pad, 0) if isinstance(pad, int) else 0)]

    def _targets(self, batch: Sample, outputs: int) -> tuple[Tensor | None, Tensor]:
        """Each output's next token, if the model predicts text, and its row of the batch."""
        if self.readout.kind == Kind.LANGUAGE_MODEL:
            return batch.targets(self.source.model)
        rows = torch.arange(len(batch.tokens))
        is_by_token = MASK in batch.per_token and outputs > len(rows)
        return None, rows.repeat_interleave(batch.per_token[MASK].sum(1) if is_by_token else outputs // len(rows))

    def _figures(self, rows: Tensor, owners: Tensor) -> figures.Figures:
        if self.readout.kind == Kind.EMBEDDER:
            return figures.similarity(rows)
        if self.readout.kind == Kind.RERANKER:
            return figures.rank_correlation(rows, CANDIDATES)
        is_given = owners < len(self.samples)
        found = figures.divergence(rows[is_given], owners[is_given])
        if self.readout.kind == Kind.LANGUAGE_MODEL:
            found |= figures.perplexities(rows[is_given])
        if written := {*self._continuations.values()}:
            is_written = torch.tensor([sample in written for sample in self._run])[owners]
            found["same_continuations"] = figures.same_continuations(rows[is_written], owners[is_written])
        return found

    def _source_outputs(self) -> Iterable[Tensor]:
        device = self.source.device
        if self._kept:
            return (data.read(location, device) for location in self._kept)
        outputs = self._outputs(self.source, self._batches, gpu_share=0.35)
        return map(_on_disk, outputs) if device == CPU else outputs

    def _outputs(
        self, lazy: LazyModel, joined: Sequence[tuple[slice, Sample]], gpu_share: float = 0.5
    ) -> Iterator[Tensor]:
        """The outputs for each batch. A CPU loads one block at a time, and holds nothing between batches.

        Across several batches a GPU keeps the blocks that fit. So does a CPU for media, which make many small batches.
        """
        if len(joined) > 1 and (lazy.device != CPU or any(batch.media for _, batch in joined)):
            with streamed(lazy, gpu_share):
                yield from (self.readout.outputs(lazy, batch) for _, batch in joined)
            return
        yield from map(partial(self._outputs_by_block, lazy), (batch for _, batch in joined))

    def _outputs_by_block(self, lazy: LazyModel, batch: Sample) -> Tensor:
        with streamed(lazy, gpu_share=0, host_bytes=0):
            return self.readout.outputs(lazy, batch)


def _on_disk(logits: Tensor) -> Tensor:
    """Mapped from a temporary file, so that they take no memory while the other model runs."""
    with tempfile.TemporaryFile() as file:
        file.write(logits.float().contiguous().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "c", shape=tuple(logits.shape)))


def round_caches(lazy: LazyModel) -> None:
    by_attention: dict[str, dict[str, Tensor]] = {}
    for name, location in lazy.stored.declared.cache_scales.items():
        attention, _, leaf = name.rpartition(".")
        by_attention.setdefault(attention, {})[leaf] = data.read(location, lazy.device)
    for attention, scales in by_attention.items():
        if len(scales) == 2 and f"{attention}.o_proj.weight" in lazy.parameter_of:
            round_cache(lazy.attention(attention), scales)


def output_errors(
    model: StoredModel, source: StoredModel, samples: Sequence[Sample], device: torch.device, progress: Progress
) -> dict[str, float]:
    """Each layer's |change in output| / |output|, on the source's own inputs. An expert may be reached by none."""
    original, errors = LazyModel(source, device), {}
    original.walks_towers = any(sample.media for sample in samples)
    totals = itertools.accumulate(_TOKENS_AT_ONCE if sample.media else sample.length for sample in samples)
    few = samples[: max(1, sum(total <= 2 * _TOKENS_AT_ONCE for total in totals))]
    for name, inputs in dense_inputs(original, few, model.layers, progress, with_hessians=True):
        exact = source.matrix(name, device).float()
        lost, total = (inputs.output_energy(x) for x in (model.matrix(name, device) - exact, exact))
        errors[name] = _rounded(math.sqrt(lost / total if total else 0))
    return errors


def _rounded(number: float) -> float:
    return float(f"{number:.5g}")
