"""Distillation: train a whole compressed model (the student) on its KL divergence from the source (the teacher).

The teacher runs once, beforehand. Only its head's input is saved, which gives the whole distribution in little space.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lowbit.calibration.blocks import fast_products
from lowbit.calibration.sampling import DAMAGED_MODEL
from lowbit.checkpoint.journal import Journal, SavePacer
from lowbit.errors import InputError
from lowbit.methods import LayerMethods
from lowbit.models.stored import StoredModel
from lowbit.recipe.schema import Distill
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Distillation
from lowbit.runtime.graphs import ReplayedStep
from lowbit.runtime.lazy_model import LazyModel, in_fastest_dtype, recomputed, streamed
from lowbit.runtime.samples import Sample, batches
from lowbit.training.student import Student, fit_to_memory
from lowbit.workers import free_memory

PREDICTIONS = "predictions-{}.safetensors"
_TOKENS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 15}  # many, since a large model is read anew for each batch
_ROOM = {"cpu": 0.3, "cuda": 0.6}  # the share of the free memory that one pass may take
WARM_UP = 10  # steps
CHECKS = 16  # times that the held-out KL is measured
STATE = "training.safetensors"


@dataclass(frozen=True)
class DistillTask:
    """Everything that one training process needs. The journal holds the teacher's head inputs for `samples`."""

    written: StoredModel  # the compressed model, from which the student starts
    original: StoredModel  # the teacher
    source: StoredModel  # what the layers were rounded from, which may be equalized
    methods: Mapping[str, LayerMethods]
    settings: Distill
    samples: Sequence[Sample]
    held_out: int  # how many of the first samples are never trained on
    uses: Tensor  # the index of a sample for each place in the batches, in any order
    seed: int
    journal: Journal


def record_predictions(lazy: LazyModel, samples: Sequence[Sample], journal: Journal, progress: Progress) -> None:
    """Save the teacher's head inputs in the journal, a file for each batch, unless an earlier run left that file."""
    joined = enumerate(batches(samples, _TOKENS_AT_ONCE[lazy.device.type]))
    if not (waiting := {i: batch for i, (_, batch) in joined if not journal.get_tensors(PREDICTIONS.format(i))}):
        return
    progress.start("Running the source", sum(batch.tokens.numel() for batch in waiting.values()), "tokens")
    with streamed(lazy, gpu_share=0.3) as model, fast_products():
        for index, batch in waiting.items():
            hidden = _head_input(model, batch.inputs(model, lazy.device))
            journal.put_tensors(PREDICTIONS.format(index), {"hidden": hidden.bfloat16().contiguous()})
            progress.advance(batch.tokens.numel())


def _head_input(model: Any, inputs: Mapping[str, Any]) -> Tensor:
    seen: list[Tensor] = []
    if head := model.get_output_embeddings():
        with head.register_forward_pre_hook(partial(_keep_input, seen)):
            model(**inputs)
    if len(seen) != 1 or seen[0].ndim != 3:
        raise InputError(f"{type(model).__name__} has no single head that lowbit can reach. Remove 'distill'.")
    if not seen[0].isfinite().all():
        raise InputError(DAMAGED_MODEL)
    return seen[0]


def _keep_input(seen: list[Tensor], head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
    """A pre-hook that records the head's input, and passes on only one token, since no logits are needed."""
    seen.append(arguments[0])
    return arguments[0][:, :1]


class _KLDivergence(torch.autograd.Function):
    """The sum of the tokens' KL. It takes a window at a time, and keeps only the gradient, in the logits' own type."""

    @staticmethod
    def forward(context: Any, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        total, gradient = student_logits.new_zeros((), dtype=torch.float32), torch.empty_like(student_logits)
        for student, teacher, out in zip(student_logits, teacher_logits, gradient, strict=True):
            p = teacher.softmax(-1, dtype=torch.float32)
            log_q = student.log_softmax(-1, dtype=torch.float32).clamp_(min=-1e4)
            total -= torch.special.entr(p).sum() + (p * log_q).sum()
            out.copy_(log_q.exp_().sub_(p))
        context.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * scale, None


class Teacher:
    """The source's predictions, computed from the recorded head inputs. The source's blocks are never loaded."""

    def __init__(self, lazy: LazyModel, samples: Sequence[Sample], journal: Journal) -> None:
        lazy.load(lazy.outside)
        self.head, self.device, self.dtype = lazy.model.get_output_embeddings(), lazy.device, lazy.dtype
        self.samples, self.journal = samples, journal
        joined = enumerate(batches(samples, _TOKENS_AT_ONCE[lazy.device.type]))
        self.places = [(file, row) for file, (_, batch) in joined for row in range(len(batch.tokens))]

    def recorded(self, indexes: Sequence[int], most_tokens: int) -> Iterator[tuple[Sample, Tensor]]:
        """These samples in batches, with the windows first, and the source's head inputs for each batch."""
        indexes = sorted(indexes, key=lambda index: self.samples[index].scored is not None)
        for rows, batch in batches([self.samples[index] for index in indexes], most_tokens):
            yield batch, torch.stack([*map(self._hidden, indexes[rows])]).to(self.device, self.dtype)

    def divergence(self, student: Any, batch: Sample, hidden: Tensor) -> Tensor:
        """KL(source || student), averaged over a sample's scored tokens and summed over the samples."""

        def append_teacher_logits(head: Any, arguments: Any, logits: Tensor) -> Tensor:
            """Append the teacher's logits, so that both get the model's later steps, such as soft-capping."""
            return torch.cat([logits, self.head(hidden)])

        with student.get_output_embeddings().register_forward_hook(append_teacher_logits):
            student_logits, teacher_logits = student(**batch.inputs(student, self.device)).logits.chunk(2)
        if batch.scored is not None:
            student_logits, teacher_logits = (batch.predictions(x)[None] for x in (student_logits, teacher_logits))
        divergence: Tensor = _KLDivergence.apply(student_logits, teacher_logits.detach())  # type: ignore[no-untyped-call]
        return divergence.div(student_logits.shape[1])

    def _hidden(self, index: int) -> Tensor:
        number, row = self.places[index]
        with safe_open(self.journal.folder / PREDICTIONS.format(number), "pt") as file:
            hidden: Tensor = file.get_slice("hidden")[row]
            return hidden.clone()


class Trainer:
    """One of `ranks` data-parallel processes. Each takes a share of every batch, and all keep equal parameters."""

    def __init__(self, task: DistillTask, device: torch.device, rank: int = 0, ranks: int = 1) -> None:
        self.task, self.rank, self.ranks = task, rank, ranks
        self.group: Any = None  # the process group, once several ranks have met
        self.teacher = Teacher(in_fastest_dtype(task.original, device), task.samples, task.journal)
        self.student = Student(task.written, task.source, task.methods, task.settings.train == "all", device)
        self.values, self.gradients = _flatten(self.student.model)
        room = int(_ROOM[device.type] * (free_memory(device) - 2 * self.values.nbytes))  # less Adam's moments
        share = math.ceil(task.settings.batch / ranks)
        windows = [sample for sample in task.samples if sample.scored is None]
        length = max(sample.length for sample in windows or task.samples)
        per_pass, self.recomputes = fit_to_memory(self.student, length, share, room)
        self.tokens_per_pass = per_pass * length
        self.learn_windows = ReplayedStep(self._learn_windows) if device.type == "cuda" else self._learn_windows
        self.optimizer = torch.optim.Adam([self.values], betas=(0.9, 0.95), eps=1e-15, fused=True)
        self.best = self.values.to("cpu", copy=True)
        self.history: dict[int, float] = {}  # the held-out KL, by the number of steps taken
        if saved := task.journal.get_tensors(STATE):
            self._restore(saved[0])
        self.resumed_steps = max(self.history, default=0)

    def train(self, progress: Progress) -> Distillation:
        """Train, and leave the student in the state with the lowest held-out KL, which may be its initial state."""
        batches, pacer = self._batches(), SavePacer()
        if not self.history:
            self._validate(0)
        while (done := max(self.history)) < len(batches):
            progress.start(f"Distilling, held-out KL {self.history[done]:.4f}", len(batches) - done, "steps")
            end = min(done + math.ceil(len(batches) / CHECKS), len(batches))
            for step in range(done, end):
                self._step(batches[step], rate=min((step + 1) / WARM_UP, 1 - step / len(batches)))
                progress.advance(1)
            self._validate(end)
            if self.rank == 0 and pacer.is_due():
                self.task.journal.put_tensors(STATE, self._state())
                pacer.saved()
        self.values.copy_(self.best)
        best = min(self.history, key=self.history.__getitem__)
        return Distillation(
            train=self.task.settings.train,
            steps=len(batches),
            best_step=best,
            kl_before=float(f"{self.history[0]:.5g}"),
            kl_after=float(f"{self.history[best]:.5g}"),
        )

    def _batches(self) -> Tensor:
        """[steps, batch]: indexes of samples."""
        order = torch.randperm(len(self.task.uses), generator=torch.Generator().manual_seed(self.task.seed))
        return self.task.uses[order].view(self.task.settings.steps, -1)

    def _step(self, batch: Tensor, rate: float) -> None:
        self.gradients.zero_()
        for samples, hidden in self._passes(batch):
            if samples.scored is None:  # windows all have one shape, so a GPU replays their pass
                self.learn_windows(samples.tokens.to(hidden.device), hidden)
            else:
                self._add_gradients(samples, hidden)
        self._sum_over_ranks(self.gradients).nan_to_num_(0, 0, 0)
        self.optimizer.param_groups[0]["lr"] = rate * self.task.settings.rate
        self.optimizer.step()

    def _learn_windows(self, tokens: Tensor, hidden: Tensor) -> None:
        self._add_gradients(Sample(tokens), hidden)

    def _add_gradients(self, samples: Sample, hidden: Tensor) -> None:
        with torch.enable_grad(), fast_products(), recomputed(self.student) if self.recomputes else nullcontext():
            loss = self.teacher.divergence(self.student.model, samples, hidden) / self.task.settings.batch
        loss.backward()

    def _validate(self, steps: int) -> None:
        total = self.values.new_zeros(())
        with torch.no_grad(), fast_products():
            for samples, hidden in self._passes(torch.arange(self.task.held_out)):
                total += self.teacher.divergence(self.student.model, samples, hidden)
        kl = float(self._sum_over_ranks(total).nan_to_num(math.inf)) / self.task.held_out
        if kl < min(self.history.values(), default=math.inf):
            self.best.copy_(self.values)
        self.history[steps] = kl

    def _passes(self, indexes: Tensor) -> Iterator[tuple[Sample, Tensor]]:
        return self.teacher.recorded(indexes[self.rank :: self.ranks].tolist(), self.tokens_per_pass)

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks > 1:
            self.group.allreduce([tensor]).wait()
        return tensor

    def _state(self) -> dict[str, Tensor]:
        history = torch.tensor(list(self.history.items()), dtype=torch.float64)
        return {"values": self.values, "best": self.best, "history": history, **self.optimizer.state[self.values]}

    def _restore(self, state: dict[str, Tensor]) -> None:
        self.values.copy_(state.pop("values"))
        self.best.copy_(state.pop("best"))
        self.history = {int(steps): kl for steps, kl in state.pop("history").tolist()}
        self.optimizer.state[self.values] = {name: x.to(self.values.device, copy=True) for name, x in state.items()}


def _flatten(model: torch.nn.Module) -> tuple[Tensor, Tensor]:
    """Make the trained parameters views of one vector, and their gradients views of another."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    values = parameters_to_vector(parameters).detach()
    values.grad = gradients = torch.zeros_like(values)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, value, gradient in zip(parameters, values.split(sizes), gradients.split(sizes), strict=True):
        parameter.data, parameter.grad = value.view_as(parameter), gradient.view_as(parameter)
    return values, gradients
