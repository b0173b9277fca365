"""A source seen with its columns balanced. Only the factors are held, and are applied as tensors are read."""

from dataclasses import dataclass, field, fields
from functools import partial

import torch
from torch import Tensor

from lowbit.checkpoint.header import Location
from lowbit.methods import equalize
from lowbit.quant.fold import Fold
from lowbit.quant.pieces import in_float32
from lowbit.quant.weights import Weights
from lowbit.reporting.progress import Progress
from lowbit.run.pool import Task, run_tasks
from lowbit.run.steps import require_finite
from lowbit.sources.model import StoredModel
from lowbit.targets.base import loaded_dtype


@dataclass(frozen=True)
class EqualizedModel(StoredModel):
    """It computes the same function as `original`. Its tensors are the same too, until `balance` is called."""

    original: StoredModel
    folds: dict[str, Fold]  # by producer
    input_levels: dict[str, bytes] = field(default_factory=dict)  # by producer, for the folds that text has reached
    rows: dict[str, Tensor] = field(default_factory=dict)  # module -> what its rows are multiplied by
    columns: dict[str, Tensor] = field(default_factory=dict)  # module -> what its columns are divided by
    vectors: dict[str, Tensor] = field(default_factory=dict)  # the norms' weights and the biases that change

    @classmethod
    def of(cls, source: StoredModel, folds: list[Fold]) -> "EqualizedModel":
        return cls(
            **{f.name: getattr(source, f.name) for f in fields(StoredModel) if f.init},
            original=source,
            folds={fold.producer: fold for fold in folds},
        )

    def balance(self, device: torch.device, progress: Progress) -> None:
        specs = self.specs()
        sizes = {p: sum(specs[f"{name}.weight"].nbytes for name in fold.consumers) for p, fold in self.folds.items()}
        tasks = [Task(partial(self._fold, self.folds[p], device), size, 2 * size) for p, size in sizes.items()]
        progress.start("Balancing", sum(sizes.values()))
        run_tasks(tasks, device, progress)

    def is_verbatim(self, name: str) -> bool:
        return name.rpartition(".")[0] not in self.folds and super().is_verbatim(name)

    def weights(self, name: str, device: torch.device) -> Weights:
        is_changed = name in self.rows or name in self.columns
        return Weights(self.matrix(name, device)) if is_changed else self.original.weights(name, device)

    def matrix(self, name: str, device: torch.device) -> Tensor:
        matrix = self.original.matrix(name, device)
        if name in self.columns:
            matrix = in_float32(matrix).div_(self.columns[name].to(device))
        if name in self.rows:
            matrix = in_float32(matrix).mul_(self.rows[name].to(device)[:, None])
        return matrix

    def matrix_location(self, name: str) -> Location | None:
        return None if name in self.rows or name in self.columns else self.original.matrix_location(name)

    def tensor(self, name: str, device: torch.device) -> Tensor:
        if name in self.vectors:
            return self.vectors[name].to(device, copy=True)
        module = name.removesuffix(".weight")
        changed = module in self.rows or module in self.columns
        return self.matrix(module, device) if changed else self.original.tensor(name, device)

    def _fold(self, fold: Fold, device: torch.device) -> None:
        def read(module: str) -> Tensor:
            name = f"{module}.weight"
            tensor = self.original.tensor(name, device) if name in self.plain else self.original.matrix(module, device)
            require_finite(name, tensor)
            return tensor

        levels = equalize.column_levels([*map(read, fold.consumers)], fold.head, fold.repeats)
        producer, rows, feeders = read(fold.producer), fold.rows(len(levels)), []
        inputs = self.input_levels.get(fold.producer)
        if producer.ndim == 2 and inputs is None:
            gain = read(fold.norm).double() + fold.offset if fold.norm else None
            feeders = [fold.power * equalize.row_levels(_take(producer, rows), gain)]
            if fold.gate == fold.producer:
                others = torch.ones(len(producer), dtype=torch.bool).index_fill_(0, rows, False)
                feeders.append(equalize.row_levels(producer[others], gain))
            elif fold.gate:
                feeders.append(equalize.row_levels(read(fold.gate), gain))
        half = torch.float16 in (producer.dtype, loaded_dtype(self.config, producer.dtype))
        factors = equalize.factors(levels, feeders, narrow_range=half, inputs=inputs).cpu()

        if producer.ndim == 2:
            roots = factors.double().pow(1 / fold.power).float()
            self.rows[fold.producer] = scales = torch.ones(len(producer)).index_copy_(0, rows, roots)
        else:
            weight, factors = equalize.fold_into_gain(producer.cpu(), factors, fold.offset)
            self.vectors[f"{fold.producer}.weight"], scales = weight, factors
        if (name := f"{fold.producer}.bias") in self.plain:
            bias = self.original.tensor(name, scales.device)
            self.vectors[name] = (bias.float() * scales).to(bias.dtype)
        self.columns.update(dict.fromkeys(fold.consumers, fold.spread(factors)))


def _take(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix if len(rows) == len(matrix) else matrix[rows]
