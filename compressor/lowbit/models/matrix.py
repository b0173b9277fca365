"""A linear layer's weights as outputs x inputs, however a checkpoint stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowbit.checkpoint import data
from lowbit.checkpoint.header import Location, Spec


@dataclass(frozen=True)
class Matrix:
    """A view of the 2-D tensor `stored`: the tensor or its transpose, and of that all the rows or some."""

    stored: Location
    transposed: bool = False
    rows: range | None = None
    repeats: int = 1  # each stored row stands for so many, as a block's scale does; `rows` counts these

    @classmethod
    def of_expert(cls, stack: Location, index: int, transposed: bool = False) -> "Matrix":
        """One expert of a 3-D stack."""
        spec = Spec(stack.spec.dtype, stack.spec.shape[1:])
        return cls(stack.part(spec, index * spec.nbytes), transposed)

    @property
    def spec(self) -> Spec:
        rows, columns = reversed(self.stored.spec.shape) if self.transposed else self.stored.spec.shape
        return Spec(self.stored.spec.dtype, (rows if self.rows is None else len(self.rows), columns))

    def select(self, rows: slice) -> "Matrix":
        own = range(self.spec.shape[0]) if self.rows is None else self.rows
        return replace(self, rows=own[rows])

    @property
    def location(self) -> Location | None:
        """None unless it is a run of the file's bytes."""
        rows, spec = self.rows or range(0), self.spec
        if self.transposed or rows.step != 1 or self.repeats > 1:
            return None
        return self.stored.part(spec, rows.start * spec.shape[1] * spec.dtype.itemsize)

    def read(self, device: torch.device = data.CPU) -> Tensor:
        if location := self.location:
            return data.read(location, device)
        rows, whole = self.rows, data.read(self.stored, device)
        whole = whole.t() if self.transposed else whole
        whole = whole[:, None].expand(-1, self.repeats, -1).flatten(0, 1)
        return (whole if rows is None else whole[rows.start : rows.stop : rows.step]).contiguous()


def rows_of_part(index: int, parts: int, rows: int, interleaved: bool) -> slice:
    """Where one of several projections, of `rows` rows each, lies in the matrix that joins them."""
    return slice(index, None, parts) if interleaved else slice(index * rows, (index + 1) * rows)


@dataclass(frozen=True)
class Stack:
    """A 3-D tensor that holds one projection of each expert, or the gate's rows together with the up projection's."""

    spec: Spec
    experts: tuple[tuple[str, ...], ...]  # each expert's modules in it
    transposed: bool = False  # an expert is inputs x outputs
    interleaved: bool = False  # the gate is the even rows, and not the first half

    @property
    def modules(self) -> list[str]:
        return [name for names in self.experts for name in names]

    def split(self, stored: Location) -> dict[str, Matrix]:
        matrices = {}
        for index, names in enumerate(self.experts):
            whole = Matrix.of_expert(stored, index, self.transposed)
            rows = whole.spec.shape[0] // len(names)
            for i, name in enumerate(names):
                matrices[name] = whole.select(rows_of_part(i, len(names), rows, self.interleaved))
        return matrices

    def join(self, matrices: Sequence[Tensor]) -> Tensor:
        """One expert's slice of the stack, from its modules' matrices."""
        whole = torch.stack(list(matrices), 1 if self.interleaved else 0).flatten(0, 1)
        return whole.t() if self.transposed else whole
