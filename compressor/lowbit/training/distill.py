"""Distillation: train a compressed model, whole, toward the source's distribution over the next token."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lowbit.calibration.blocks import fast_products
from lowbit.checkpoint.journal import Journal
from lowbit.methods import Treatment
from lowbit.recipe.schema import Distill
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Distillation
from lowbit.sources.model import StoredModel
from lowbit.training.memory import checkpoint_if_large, windows_per_pass
from lowbit.training.replay import ReplayedStep
from lowbit.training.student import Student
from lowbit.training.teacher import Teacher, lazy_teacher

WARM_UP = 10  # steps
CHECKS = 16  # times that the held-out KL is measured
STATE = "training.safetensors"
_WORK_PER_SAVE = 20  # the state is saved again after this many times as long as the last saving took


@dataclass(frozen=True)
class Lesson:
    """All that a process needs in order to take part. The journal has the source's predictions for `tokens`."""

    written: StoredModel
    original: StoredModel  # the teacher
    source: StoredModel  # what the layers were rounded from, which may be equalized
    treatments: Mapping[str, Treatment]
    settings: Distill
    tokens: Tensor
    held_out: int  # the first windows, which are never trained on
    seed: int
    journal: Journal


class Trainer:
    """One of `ranks` processes. Each takes its share of every batch, and all keep the same parameters."""

    def __init__(self, lesson: Lesson, device: torch.device, rank: int = 0, ranks: int = 1) -> None:
        self.lesson, self.rank, self.ranks = lesson, rank, ranks
        self.group: Any = None  # the process group, once several ranks have met
        self.teacher = Teacher(lazy_teacher(lesson.original, device), lesson.tokens, lesson.journal)
        self.student = Student(lesson.written, lesson.source, lesson.treatments, lesson.settings.train == "all", device)
        is_large = checkpoint_if_large(self.student, lesson.tokens.shape[1])
        replays = device.type == "cuda" and not is_large
        self.add_gradients = ReplayedStep(self._add_gradients) if replays else self._add_gradients
        self.values, self.gradients = _flatten(self.student.model)
        self.optimizer = torch.optim.Adam([self.values], betas=(0.9, 0.95), eps=1e-15, fused=True)
        self.best = self.values.to("cpu", copy=True)
        self.history: dict[int, float] = {}  # the held-out KL, by the number of steps taken
        if saved := lesson.journal.get_tensors(STATE):
            self._restore(saved[0])
        self.resumed_steps = max(self.history, default=0)

    def train(self, progress: Progress) -> Distillation:
        """Leaves the student in the state that had the lowest held-out KL, which may be the one it began in."""
        batches, due = self._batches(), 0.0
        if not self.history:
            self._check(0)
        while (done := max(self.history)) < len(batches):
            progress.start(f"Distilling, held-out KL {self.history[done]:.4f}", len(batches) - done, "steps")
            end = min(done + math.ceil(len(batches) / CHECKS), len(batches))
            for step in range(done, end):
                self._step(batches[step], rate=min((step + 1) / WARM_UP, 1 - step / len(batches)))
                progress.advance(1)
            self._check(end)
            if self.rank == 0 and (now := time.monotonic()) >= due:
                self.lesson.journal.put_tensors(STATE, self._state())
                due = now + _WORK_PER_SAVE * (time.monotonic() - now) - 1
        self.values.copy_(self.best)
        best = min(self.history, key=self.history.__getitem__)
        return Distillation(
            train=self.lesson.settings.train,
            steps=len(batches),
            best_step=best,
            kl_before=float(f"{self.history[0]:.5g}"),
            kl_after=float(f"{self.history[best]:.5g}"),
        )

    def _batches(self) -> Tensor:
        """[steps, batch]: indexes of windows, in a new order for each pass over them."""
        lesson, generator = self.lesson, torch.Generator().manual_seed(self.lesson.seed)
        windows, needed = len(lesson.tokens) - lesson.held_out, lesson.settings.steps * lesson.settings.batch
        order = torch.cat([torch.randperm(windows, generator=generator) for _ in range(math.ceil(needed / windows))])
        return lesson.held_out + order[:needed].view(lesson.settings.steps, -1)

    def _step(self, batch: Tensor, rate: float) -> None:
        self.gradients.zero_()
        for windows in self._passes(batch):
            self.add_gradients(*self.teacher.recorded(windows))
        self._sum_over_ranks(self.gradients).nan_to_num_(0, 0, 0)
        self.optimizer.param_groups[0]["lr"] = rate * self.lesson.settings.rate
        self.optimizer.step()

    def _add_gradients(self, tokens: Tensor, hidden: Tensor) -> None:
        with torch.enable_grad(), fast_products():
            loss = self.teacher.divergence(self.student.model, tokens, hidden) / self.lesson.settings.batch
        loss.backward()

    def _check(self, steps: int) -> None:
        total = self.values.new_zeros(())
        with torch.no_grad(), fast_products():
            for windows in self._passes(torch.arange(self.lesson.held_out)):
                total += self.teacher.divergence(self.student.model, *self.teacher.recorded(windows))
        kl = float(self._sum_over_ranks(total).nan_to_num(math.inf)) / self.lesson.held_out
        if kl < min(self.history.values(), default=math.inf):
            self.best.copy_(self.values)
        self.history[steps] = kl

    def _passes(self, windows: Tensor) -> list[Tensor]:
        share = windows[self.rank :: self.ranks]
        return [part for part in share.split(windows_per_pass(self.student, self.lesson.tokens.shape[1])) if len(part)]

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
