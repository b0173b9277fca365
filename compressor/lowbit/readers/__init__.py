"""Readers are the outside programs that load an output. A verdict says whether one of them loads a checkpoint.

A module for each program gives its verdicts, and `evidence` marks those that a test confirms. `rehearsal` dry-runs
transformers' loader.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from lowbit.checkpoint.header import Spec
from lowbit.models.families import Family
from lowbit.models.roles import Role, Survey
from lowbit.quant.scheme import Layer


@dataclass(frozen=True)
class Contents:
    """What a reader sees of a checkpoint, whether that is only planned or on disk."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Spec]  # by their stored names
    layers: Sequence[Layer]
    survey: Survey
    files: Mapping[str, Path] = field(default_factory=dict)  # in the folder; for a planned output, in its source
    weight_files: Sequence[str] = ()  # by name
    program: str | None = None  # the one that a job's `--for` names

    @property
    def experts(self) -> list[Layer]:
        return experts_among(self.layers, self.survey)


@functools.cache
def registry(program: str) -> frozenset[str]:
    """The architectures that a program knows."""
    return frozenset(resources.files(__package__).joinpath(f"{program}_architectures.txt").read_text().split())


def experts_among(layers: Iterable[Layer], survey: Survey) -> list[Layer]:
    return [layer for layer in layers if survey.module(layer.name).role == Role.EXPERT]


def conv1d_among(layers: Iterable[Layer], family: Family) -> list[Layer]:
    return [layer for layer in layers if layer.name.rpartition(".")[2] in family.conv1d]
