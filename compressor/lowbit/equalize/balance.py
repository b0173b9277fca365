"""Choose each fold's factors from weights and inputs, and apply them as tensors are read (`EqualizedModel`).

A level is the log2 of a channel's size. Sums are float64 and factors are rounded coarsely, so all machines agree.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial

import torch
from torch import Tensor

from lowbit.checkpoint.header import Location
from lowbit.models.stored import StoredModel, loaded_dtype
from lowbit.quant.pieces import copied_pieces, in_float32, largest_magnitudes, require_finite
from lowbit.quant.scheme import Fold
from lowbit.quant.weights import Weights
from lowbit.reporting.progress import Progress
from lowbit.workers import Task, run_tasks

ROUNDS = 4  # of Sinkhorn's alternating normalisation of rows and columns
# Training gives small weights to large inputs, so the columns are corrected a little beyond equal size.
STRENGTH = 1.2
FEEDER_WEIGHT = 0.4  # how much the size of the rows that feed a column counts in its factor
_UNEVEN_GAINS = 0.5  # octaves from a norm's median gain to its largest, past which the gains tell of its outputs' sizes
_MOST_CONSUMERS = 32  # of a mixture's many, these show the columns' sizes
# Where inputs are measured, a column and its inputs are brought toward one size, as in AWQ and SmoothQuant.
MEASURED_STRENGTH, INPUT_WEIGHT = 0.8, 0.35
STEPS_PER_OCTAVE = 16  # a factor's log2 is rounded to 1/16
_INPUT_STEPS_PER_OCTAVE = 8
OCTAVES = 5  # factors lie from 2^-5 to 2^5


@dataclass(frozen=True)
class EqualizedModel(StoredModel):
    """`original` with its channels rescaled, which computes the same function. `balance` fills in the factors."""

    original: StoredModel
    folds: dict[str, Fold]  # by producer
    dense: Collection[str] = ()  # tensors that are not compressed, such as a router's, and so keep their own type
    input_levels: dict[str, bytes] = field(default_factory=dict)  # by producer, where calibration measured them
    rows: dict[str, Tensor] = field(default_factory=dict)  # module -> what its rows are multiplied by
    columns: dict[str, Tensor] = field(default_factory=dict)  # module -> what its columns are divided by
    vectors: dict[str, Tensor] = field(default_factory=dict)  # the norms' weights and the biases that change

    @classmethod
    def of(cls, source: StoredModel, folds: list[Fold], dense: Collection[str] = ()) -> "EqualizedModel":
        return cls(
            **{f.name: getattr(source, f.name) for f in fields(StoredModel) if f.init},
            original=source,
            folds={fold.producer: fold for fold in folds},
            dense=dense,
        )

    def balance(self, device: torch.device, progress: Progress) -> None:
        specs = self.specs()
        sizes = {
            p: sum(specs[f"{name}.weight"].nbytes for name in _sampled(fold.consumers))
            for p, fold in self.folds.items()
        }
        tasks = [Task(partial(self._fold, self.folds[p], device), size, 2 * size) for p, size in sizes.items()]
        progress.start("Balancing", sum(sizes.values()))
        run_tasks(tasks, device, progress)

    def is_verbatim(self, name: str) -> bool:
        module = name.rpartition(".")[0]
        is_changed = module in self.folds or (name.endswith(".weight") and module in self._consumers)
        return not is_changed and super().is_verbatim(name)

    @cached_property
    def _consumers(self) -> set[str]:
        return {name for fold in self.folds.values() for name in fold.consumers}

    def _is_rescaled(self, module: str) -> bool:
        return module in self.rows or module in self.columns

    def weights(self, name: str, device: torch.device) -> Weights:
        return Weights(self.matrix(name, device)) if self._is_rescaled(name) else self.original.weights(name, device)

    def matrix(self, name: str, device: torch.device) -> Tensor:
        matrix = self.original.matrix(name, device)
        return self._rescale_(name, in_float32(matrix)) if self._is_rescaled(name) else matrix

    def _magnitude(self, name: str, device: torch.device) -> float:
        """It is found a piece at a time, since a whole float32 copy takes longer to make than to search."""
        found = []
        for rows, piece in copied_pieces(self.original.matrix(name, device)):
            found.append(largest_magnitudes(self._rescale_(name, piece, rows), 1)[0])
        return max(found)

    def _rescale_(self, name: str, piece: Tensor, rows: slice = slice(None)) -> Tensor:
        if name in self.columns:
            piece.div_(self.columns[name].to(piece.device))
        if name in self.rows:
            piece.mul_(self.rows[name][rows, None].to(piece.device))
        return piece

    def matrix_location(self, name: str) -> Location | None:
        return None if self._is_rescaled(name) else self.original.matrix_location(name)

    def tensor(self, name: str, device: torch.device) -> Tensor:
        if name in self.vectors:
            return self.vectors[name].to(device, copy=True)
        module = name.removesuffix(".weight")
        if not self._is_rescaled(module):
            return self.original.tensor(name, device)
        matrix = self.matrix(module, device)
        return matrix.to(self.matrices[module].spec.dtype) if name in self.dense else matrix

    def _fold(self, fold: Fold, device: torch.device) -> None:
        def read(module: str) -> Tensor:
            name = f"{module}.weight"
            tensor = self.original.tensor(name, device) if name in self.plain else self.original.matrix(module, device)
            require_finite(name, tensor)
            return tensor

        levels = column_levels([*map(read, _sampled(fold.consumers))], fold.head, fold.repeats)
        producer, rows, feeders = read(fold.producer), fold.rows(len(levels)), []
        inputs = self.input_levels.get(fold.producer)
        if producer.ndim == 2 and inputs is None:
            gain = read(fold.norm).double() + fold.offset if fold.norm else None
            feeders = [fold.power * row_levels(_take(producer, rows), gain)]
            if fold.gate == fold.producer:
                others = torch.ones(len(producer), dtype=torch.bool).index_fill_(0, rows, False)
                feeders.append(row_levels(producer[others], gain))
            elif fold.gate:
                feeders.append(row_levels(read(fold.gate), gain))
        if producer.ndim == 1 and fold.heeds_gains and inputs is None:
            levels, feeders = _by_gains(levels, producer.double() + fold.offset)
        half = torch.float16 in (producer.dtype, loaded_dtype(self.config, producer.dtype))
        factors = balancing_factors(levels, feeders, narrow_range=half, inputs=inputs).cpu()

        if producer.ndim == 2:
            roots = factors.double().pow(1 / fold.power).float()
            self.rows[fold.producer] = scales = torch.ones(len(producer)).index_copy_(0, rows, roots)
        else:
            weight, factors = fold_into_gain(producer.cpu(), factors, fold.offset)
            self.vectors[f"{fold.producer}.weight"], scales = weight, factors
        if (name := f"{fold.producer}.bias") in self.plain:
            bias = self.original.tensor(name, scales.device)
            self.vectors[name] = (bias.float() * scales).to(bias.dtype)
        self.columns.update(dict.fromkeys(fold.consumers, fold.spread(factors)))


def _sampled(consumers: Sequence[str]) -> Sequence[str]:
    return consumers[:: -(-len(consumers) // _MOST_CONSUMERS) | 1]  # an odd step meets both gates and up projections


def _by_gains(columns: Tensor, gains: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Levels that raise small columns and those with large gains, and shrink none, where a norm's gains are uneven.

    After such a norm a large column often has large inputs too, as in Granite, and shrinking it would cost much.
    """
    levels = _without_zeros(gains.square()).log2() / 2
    if (excess := (levels - levels.median()).clamp(min=0)).max() < _UNEVEN_GAINS:
        return columns, []
    return (columns - columns.median()).clamp(max=0), [excess]


def _take(matrix: Tensor, rows: Tensor) -> Tensor:
    return matrix if len(rows) == len(matrix) else matrix[rows]


def column_levels(matrices: Sequence[Tensor], head: int, repeats: int) -> Tensor:
    """log2 of each column's size, once the rows of all `matrices` are normalised (as in SINQ, arXiv 2509.22944).

    Each `repeats` adjacent heads of `head` columns share their levels, as under grouped-query attention.
    """
    energy = matrices[0].new_ones(matrices[0].shape[1], dtype=torch.float64)
    for _ in range(ROUNDS):
        inverse, energy = energy.reciprocal(), torch.zeros_like(energy)
        for matrix in matrices:
            for _, squares in copied_pieces(matrix, torch.float64):
                rows = squares.square_() @ inverse
                energy += torch.where(rows > 0, rows.reciprocal(), 0) @ squares
        shared = _without_zeros(energy.view(-1, repeats, head).mean(1, keepdim=True))
        energy = shared.expand(-1, repeats, -1).flatten()
    return shared.flatten().log2() / 2


def row_levels(matrix: Tensor, gain: Tensor | None) -> Tensor:
    """log2 of each output's size, for inputs of the sizes `gain`."""
    inputs = matrix.new_ones(matrix.shape[1], dtype=torch.float64) if gain is None else gain.double().square()
    energy = torch.cat([squares.square_() @ inputs for _, squares in copied_pieces(matrix, torch.float64)])
    return _without_zeros(energy).log2() / 2


def input_levels(squares: Tensor, head: int, repeats: int) -> bytes:
    """log2 of each channel's size relative to the median, as int8 eighths, from its columns' sums of squares."""
    energy = squares.double().nan_to_num(0, 0).view(-1, repeats, head).mean(1).flatten()
    levels = _without_zeros(energy).log2() / 2
    rounded = ((levels - levels.median()) * _INPUT_STEPS_PER_OCTAVE).round().clamp(-127, 127)
    return rounded.to("cpu", torch.int8).numpy().tobytes()


def balancing_factors(
    columns: Tensor, feeders: Sequence[Tensor], narrow_range: bool, inputs: bytes | None = None
) -> Tensor:
    """Each channel's factor, from the levels of its `columns` and of its measured `inputs`, or else of `feeders`.

    `feeders` are the levels of the rows that produce the inputs. With `narrow_range` (fp16), no factor is above 1.
    """
    if inputs is None:
        levels = STRENGTH * columns - FEEDER_WEIGHT * sum(feeders, torch.zeros_like(columns))
    else:
        measured = torch.frombuffer(bytearray(inputs), dtype=torch.int8).to(columns)
        levels = MEASURED_STRENGTH * columns - INPUT_WEIGHT / _INPUT_STEPS_PER_OCTAVE * measured
    levels = (levels - levels.mean()).clamp(-OCTAVES, OCTAVES)
    if narrow_range:
        levels = levels.clamp(-3, 2) - 2
    return ((levels * STEPS_PER_OCTAVE).round() / STEPS_PER_OCTAVE).exp2().float()


def fold_into_gain(weight: Tensor, wanted: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """Multiply a norm's gain (offset + weight) by `wanted`. Returns the rounded weight, and the factors it gives."""
    gain = weight.double() + offset
    folded = (gain * wanted - offset).float().to(weight.dtype)
    actual = (folded.double() + offset) / gain
    usable = (actual / wanted - 1).abs() < 0.25  # not if the gain is zero, or leaves its type's range
    return torch.where(usable, folded, weight), torch.where(usable, actual, 1).float()


def _without_zeros(energy: Tensor) -> Tensor:
    """Replace the zero energy of a dead row or column with the median."""
    alive = energy[energy > 0]
    return torch.where(energy > 0, energy, alive.median() if len(alive) else 1)
