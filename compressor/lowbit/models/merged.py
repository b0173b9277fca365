"""A matrix with a low-rank update merged into it as it is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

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
        """In float64, so that the order in which a device sums does not show in the rounded result."""
        matrix = matrix.t() if self.transposed else matrix
        a, b = _factor(self.a, matrix.device), _factor(self.b, matrix.device)
        lengths = None if self.magnitude is None else _factor(self.magnitude, matrix.device).view(-1, 1)
        for rows, piece in copied_pieces(matrix, torch.float64):
            piece.addmm_(b[rows], a, alpha=self.scale)
            if lengths is not None:
                piece *= lengths[rows] / piece.norm(dim=1, keepdim=True).clamp_(min=1e-100)
            matrix[rows] = piece


def _factor(location: Location, device: torch.device) -> Tensor:
    factor = data.read(location, device)
    if not all_finite(factor):
        raise InputError(f"{location.path} holds NaN or Inf, so the adapter is damaged. Use an earlier checkpoint.")
    return factor.double()


@dataclass(frozen=True)
class Merged:
    """It is read like a `Matrix`, and holds what the merged model would if it were saved."""

    base: Callable[[torch.device], Tensor]
    spec: Spec
    lora: Lora | None = None
    rows: range | None = None

    def select(self, rows: slice) -> "Merged":
        chosen = (range(self.spec.shape[0]) if self.rows is None else self.rows)[rows]
        return replace(self, spec=Spec(self.spec.dtype, (len(chosen), self.spec.shape[1])), rows=chosen)

    def read(self, device: torch.device = data.CPU) -> Tensor:
        matrix, rows = self.base(device), self.rows
        if self.lora:
            self.lora.merge_(matrix)
        return (matrix if rows is None else matrix[rows.start : rows.stop : rows.step]).to(self.spec.dtype).contiguous()
