"""A linear layer's weight as [outputs, inputs], however it is stored: plain, in a stack of experts, or with a LoRA.

`Matrix` and `Merged` are views that read nothing until asked. Stacks are split into one linear layer per projection.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from lowbit.checkpoint import data
from lowbit.checkpoint.header import Location, Spec
from lowbit.errors import InputError
from lowbit.models.families import ExpertNames, Family
from lowbit.quant.pieces import all_finite, copied_pieces

# The name of one projection of one expert, as in `mlp.experts.3.up_proj`.
EXPERT_NAME = re.compile(r"(?P<prefix>.*\.experts)\.(?P<index>\d+)\.(?P<leaf>\w+)(\.weight)?$")


@dataclass(frozen=True)
class Matrix:
    """A view of the 2-D tensor `stored`, which may be transposed and then limited to some `rows`."""

    stored: Location
    transposed: bool = False
    rows: range | None = None
    repeats: int = 1  # times that each stored row repeats, as a block's scales do; `rows` indexes the repeated rows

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
        """Where the matrix lies in its file, or None unless it is one contiguous range of bytes."""
        rows, spec = self.rows or range(0), self.spec
        if self.transposed or rows.step != 1 or self.repeats > 1 or self.stored.rewrite:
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
    """The rows of projection `index` in a matrix that joins `parts` projections of `rows` rows each."""
    return slice(index, None, parts) if interleaved else slice(index * rows, (index + 1) * rows)


@dataclass(frozen=True)
class Stack:
    """A 3-D tensor that holds one projection of every expert, or their gate and up projections joined."""

    spec: Spec
    experts: tuple[tuple[str, ...], ...]  # for each expert, the names of its linear layers in this stack
    transposed: bool = False  # an expert is inputs x outputs
    interleaved: bool = False  # the gate has the even rows, rather than the first half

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


@dataclass(frozen=True)
class ExpertLayout:
    """How a transformers module stacks `count` experts, each from the `hidden` size to the `intermediate` one."""

    count: int
    hidden: int
    intermediate: int
    gated: bool
    transposed: bool
    interleaved: bool

    @classmethod
    def of(cls, module: Any) -> Self | None:
        """The layout, or None unless the module is a stack of experts with a known forward pass."""
        if not (hasattr(module, "is_transposed") or takes_equal_batches(module)):
            return None
        if getattr(getattr(module, "down_proj", None), "ndim", 0) != 3:
            return None
        transposed = getattr(module, "is_transposed", True)
        count, hidden, intermediate = (module.down_proj.mT if transposed else module.down_proj).shape
        interleaved = not getattr(module, "is_concatenated", True)
        return cls(count, hidden, intermediate, hasattr(module, "gate_up_proj"), transposed, interleaved)

    def shape(self, is_down: bool) -> tuple[int, int]:
        """The outputs and inputs of the down projection, or of a gate or an up projection."""
        return (self.hidden, self.intermediate) if is_down else (self.intermediate, self.hidden)

    def leaves(self, names: ExpertNames) -> dict[str, tuple[str, ...]]:
        """Each stacked parameter, and the separate layers that it holds."""
        if not self.gated:
            return {"up_proj": (names.up,), "down_proj": (names.down,)}
        return {"gate_up_proj": tuple(dict.fromkeys((names.gate, names.up))), "down_proj": (names.down,)}

    def stack(self, parameter: str, prefix: str, names: ExpertNames, spec: Spec, transposed: bool) -> Stack:
        leaves = self.leaves(names)[parameter]
        experts = tuple(tuple(f"{prefix}.{i}.{leaf}" for leaf in leaves) for i in range(self.count))
        return Stack(spec, experts, transposed, self.interleaved)


def takes_equal_batches(module: Any) -> bool:
    """Whether the experts take no routing, and each get an equal share of the input's rows, as Llama 4's do."""
    return type(module).__name__ == "Llama4TextExperts"


def spelling_of(leaf: str, family: Family) -> ExpertNames | None:
    return next((names for names in family.expert_names if leaf in (names.gate, names.up, names.down)), None)


@dataclass(frozen=True)
class Unstacked:
    """A checkpoint's tensors, with its stacks of experts split into matrices."""

    rest: dict[str, Location]
    matrices: dict[str, Matrix]  # each expert's, by module name
    stacks: dict[str, Stack]  # the stacks that transformers would not build again from separate layers
    scaled: list[tuple[Stack, Location]] = field(default_factory=list)  # each stack in FP8, with its scales


def read_trained(location: Location, device: torch.device = data.CPU) -> Tensor:
    tensor = data.read(location, device)
    if not all_finite(tensor):
        raise InputError(f"{location.path} holds NaN or Inf, so the adapter is damaged. Use an earlier checkpoint.")
    return tensor


@dataclass(frozen=True)
class Lora:
    """The update W + `scale` x B A. With a `magnitude` (DoRA), each output's weights are then scaled to that norm."""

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
    """PEFT's A and B for a whole stack of experts. An expert has `rank` adjacent rows of A, strided columns of B."""

    a: Location  # [experts x rank, inputs]
    b: Location  # [outputs, rank x experts]
    scale: float
    experts: int
    transposed: bool  # B A is inputs x outputs


@dataclass(frozen=True)
class ExpertLora:
    """The part of a `StackLora` that updates one projection (`rows`) of one expert (`index`)."""

    stack: StackLora
    index: int
    rows: slice

    def merge_(self, matrix: Tensor) -> None:
        a, b = (factor[self.index].to(matrix.device) for factor in _by_expert(self.stack))
        a, b = (b.t(), a.t()) if self.stack.transposed else (a, b)
        _add_product_(matrix, b[self.rows], a, self.stack.scale)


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
    """A matrix with an adapter's `updates` merged in as it is read. It equals what a saved merge would hold."""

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


@lru_cache(maxsize=4)  # a block's experts are read one after another
def _by_expert(stack: StackLora) -> tuple[Tensor, Tensor]:
    a, b = read_trained(stack.a), read_trained(stack.b)
    return a.view(stack.experts, -1, a.shape[1]), b.view(len(b), -1, stack.experts).permute(2, 0, 1)


def _add_product_(matrix: Tensor, b: Tensor, a: Tensor, scale: float, lengths: Tensor | None = None) -> None:
    """matrix += scale x b a, in float64, so that a device's order of summation does not change the rounded result."""
    a, b = a.double(), b.double()
    for rows, piece in copied_pieces(matrix, torch.float64):
        piece.addmm_(b[rows], a, alpha=scale)
        if lengths is not None:
            piece *= lengths[rows] / piece.norm(dim=1, keepdim=True).clamp_(min=1e-100)
        matrix[rows] = piece
