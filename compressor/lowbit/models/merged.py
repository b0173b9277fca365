"""A matrix with an adapter's update merged into it as it is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from lowbit.checkpoint import data
from lowbit.checkpoint.header import Location, Spec
from lowbit.errors import InputError
from lowbit.quant.pieces import all_finite, copied_pieces


@dataclass(frozen=True)
class Lora:
    """Adds `scale` x B A. With a `magnitude` (DoRA), each output's weights are then scaled to that length."""

    a: Location  # [rank, inputs]
    b: Location  # [outputs, rank]
    scale: float
    magnitude: Location | None = None
    transposed: bool = False  # the matrix is inputs x outputs, as an embedding's and a Conv1D's are

    def merge_(self, matrix: Tensor) -> None:
        a, b = (read_trained(factor, matrix.device) for factor in (self.a, self.b))
        lengths = None if self.magnitude is None else read_trained(self.magnitude, matrix.device).double().view(-1, 1)
        _add_product_(matrix.t() if self.transposed else matrix, b, a, self.scale, lengths)


@dataclass(frozen=True, eq=False)
class StackLora:
    """PEFT's two factors for a whole stack of experts. Each expert has a run of A's rows, and every nth column of B."""

    a: Location  # [experts x rank, inputs]
    b: Location  # [outputs, rank x experts]
    scale: float
    experts: int
    transposed: bool  # B A is inputs x outputs


@dataclass(frozen=True)
class ExpertLora:
    """One expert's share of a `StackLora`, and of that the rows of one projection."""

    stack: StackLora
    index: int
    rows: slice

    def merge_(self, matrix: Tensor) -> None:
        a, b = (factor[self.index].to(matrix.device) for factor in _by_expert(self.stack))
        a, b = (b.t(), a.t()) if self.stack.transposed else (a, b)
        _add_product_(matrix, b[self.rows], a, self.stack.scale)


@lru_cache(maxsize=4)  # a block's experts are read one after another
def _by_expert(stack: StackLora) -> tuple[Tensor, Tensor]:
    a, b = read_trained(stack.a), read_trained(stack.b)
    return a.view(stack.experts, -1, a.shape[1]), b.view(len(b), -1, stack.experts).permute(2, 0, 1)


def _add_product_(matrix: Tensor, b: Tensor, a: Tensor, scale: float, lengths: Tensor | None = None) -> None:
    """In float64, so that the order in which a device sums does not show in the rounded result."""
    a, b = a.double(), b.double()
    for rows, piece in copied_pieces(matrix, torch.float64):
        piece.addmm_(b[rows], a, alpha=scale)
        if lengths is not None:
            piece *= lengths[rows] / piece.norm(dim=1, keepdim=True).clamp_(min=1e-100)
        matrix[rows] = piece


def read_trained(location: Location, device: torch.device = data.CPU) -> Tensor:
    tensor = data.read(location, device)
    if not all_finite(tensor):
        raise InputError(f"{location.path} holds NaN or Inf, so the adapter is damaged. Use an earlier checkpoint.")
    return tensor


@dataclass(frozen=True)
class TrainedTokens:
    """The rows of an embedding or a head that were trained, and replace the base's."""

    indices: tuple[int, ...]
    values: Location

    def merge_(self, matrix: Tensor) -> None:
        matrix[list(self.indices)] = read_trained(self.values, matrix.device).to(matrix.dtype)


Update = Lora | ExpertLora | TrainedTokens


@dataclass(frozen=True)
class Merged:
    """It is read like a `Matrix`, and holds what the merged model would if it were saved."""

    base: Callable[[torch.device], Tensor]
    spec: Spec
    updates: tuple[Update, ...] = ()
    rows: range | None = None

    def select(self, rows: slice) -> "Merged":
        chosen = (range(self.spec.shape[0]) if self.rows is None else self.rows)[rows]
        return replace(self, spec=Spec(self.spec.dtype, (len(chosen), self.spec.shape[1])), rows=chosen)

    def read(self, device: torch.device = data.CPU) -> Tensor:
        matrix, rows = self.base(device), self.rows
        for update in self.updates:
            update.merge_(matrix)
        return (matrix if rows is None else matrix[rows.start : rows.stop : rows.step]).to(self.spec.dtype).contiguous()
