"""What the user asks of a job, besides the model and the recipe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lowbit.checkpoint.names import PathLike
from lowbit.errors import InputError
from lowbit.job.choice import target_of_program
from lowbit.job.output import Executor
from lowbit.recipe.schema import Recipe
from lowbit.reporting.reports import RecipeChoice
from lowbit.verification.kernels import Backend

if TYPE_CHECKING:
    from lowbit.data.text import Text

Parts = Mapping[str, str | None]  # subset, split and column


@dataclass(frozen=True)
class DataSet:
    """A file, a folder or a hub data set, which is read when it is first needed."""

    location: PathLike
    parts: Parts
    prefix: str = ""  # of the options that choose its parts, as in --eval-column
    is_held_out: bool | None = None  # whether it is the quarter that is measured on, or the rest; None for all

    @cached_property
    def text(self) -> "Text":
        from lowbit.data.text import read_documents

        text = read_documents(self.location, *map(self.parts.get, ("subset", "split", "column")), prefix=self.prefix)
        return text if self.is_held_out is None else text.divided(self.is_held_out)

    @property
    def files(self) -> list[Path]:
        from lowbit.data.rows import data_files

        return data_files(self.location)


def data_set(location: PathLike | None, parts: Parts, option: str, prefix: str = "") -> DataSet | None:
    """`option` is the one that names the data set."""
    given = {name: part for name, part in parts.items() if part}
    if given and not location:
        raise InputError(f"--{prefix}{next(iter(given))} chooses a part of a data set. Name one with {option}.")
    return DataSet(location, given, prefix) if location else None


def calibration_data(recipe: Recipe, location: PathLike | None, parts: Parts, prefix: str = "") -> DataSet | None:
    """The command's data set, or else the recipe's."""
    if not location and recipe.calibration and recipe.calibration.text:
        stated = recipe.calibration.model_dump(include={"subset", "split", "column"})
        location, parts = recipe.calibration.text, stated | {name: part for name, part in parts.items() if part}
    return data_set(location, parts, "--calibration", prefix)


def kl_limit(max_kl: float | str | None) -> float | None:
    """`none` is infinity."""
    if max_kl is None:
        return None
    try:
        limit = math.inf if str(max_kl).strip().lower() == "none" else float(max_kl)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InputError(f"--max-kl must be a number from 0 up, such as 0.1, or none, not {max_kl}.")
    return limit


@dataclass(frozen=True)
class Settings:
    destination: Path
    overwrite: bool
    shard_size: int
    device: torch.device  # for calibration and quality
    devices: list[torch.device]  # for distillation
    executor: Executor
    backend: Backend | None  # None: no verification
    calibration: DataSet | None = None
    evaluation: DataSet | None = None
    other_data: Sequence[Path] = ()  # files of text that the caller uses, which are as private as those
    max_kl: float | None = None  # None: the default limit, where the job can ruin the model
    choice: RecipeChoice | None = None  # if the user named no recipe
    reader: str | None = None  # where the output will run
    include: Sequence[str] = ()
    on_cluster: bool = False
    require_gpu: bool = False
    is_scratch: bool = False  # the output is scored and removed, so no reader meets it
    keeps_receipt: bool = False  # an upload or a comparison goes on after publishing, and a rerun reuses the output
    source_options: str = ""  # that name the source to `lowbit eval`

    def __post_init__(self) -> None:
        if self.reader:
            target_of_program(self.reader)

    @property
    def text(self) -> "Text | None":
        """The calibration text, if the user gave any."""
        return self.calibration.text if self.calibration else None

    def holding_out(self) -> "Settings":
        """With a part of the calibration data to measure on, if there is no other."""
        if self.evaluation or not self.calibration:
            return self
        rest, held_out = (replace(self.calibration, is_held_out=is_held_out) for is_held_out in (False, True))
        return replace(self, calibration=rest, evaluation=held_out)

    @cached_property
    def data_files(self) -> list[Path]:
        return [
            *self.other_data,
            *(path for data in (self.calibration, self.evaluation) if data for path in data.files),
        ]
