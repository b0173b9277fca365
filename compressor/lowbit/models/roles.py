"""The role of each matrix in a model (`Survey`), and the rules that guess a role from a module's name."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from lowbit.models.families import Family
from lowbit.models.matrix import Stack

Section = Literal["embeddings", "head", "towers"]

_TOWER = re.compile(r"(^|[._])(vision|visual|audio|image|speech|projector|connector|resampler)([._]|$)")
_ROUTER = re.compile(r"\.(gate|shared_expert_gate)(\.\w+)?$|\.router(\.|$)")
_HEAD = re.compile(r"(^|[._])heads?([._]|$)")
_IN_LIST = re.compile(r"\.\d+\.")
_EXPERT = re.compile(r"\.experts\.\d+\.")


class Role(StrEnum):
    """What a matrix is in its model. The value is the reason that reports give when such a matrix stays dense."""

    LINEAR = "linear layer"
    EXPERT = "expert"
    EMBEDDING = "embedding"
    HEAD = "head, or other layer outside the blocks"
    ROUTER = "expert router"
    TOWER = "vision or audio tower"
    TRANSPOSED = "stored transposed (Conv1D), which transformers cannot load compressed"
    STACKED = "experts stacked in a way that no reader takes packed"
    SHARED = "tied to another layer, which transformers cannot load packed"
    FLOAT32 = "the model keeps it in float32"
    CONVERTED = "transformers converts it while loading"
    UNKNOWN = "unknown to the model's class"
    OTHER = "not a plain linear layer"

    @property
    def compressible(self) -> bool:
        return self in (Role.LINEAR, Role.EXPERT)

    @property
    def is_linear_in_block(self) -> bool:
        """Whether a server may treat such a matrix as a linear layer of the language model's blocks."""
        return self.compressible or self in (Role.ROUTER, Role.SHARED, Role.FLOAT32, Role.CONVERTED)


@dataclass(frozen=True)
class Module:
    """A module with a matrix. `name` is its name in the checkpoint, and `loaded_as` its name in transformers."""

    name: str
    role: Role
    loaded_as: str
    converted: bool = False  # transformers merges, splits or reorders it while loading
    section: Section | None = None  # the recipe key that opts it in, where its role leaves it dense by default

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, self.loaded_as)))


@dataclass(frozen=True)
class Survey:
    """What each matrix of a checkpoint is in its model."""

    family: Family
    modules: dict[str, Module]  # by the name of the tensor, for each with two or more dimensions
    ties: dict[str, str] = field(default_factory=dict)  # a stored tensor -> the stored one that the config ties it to
    guessed: bool = False  # from names and shapes alone
    unbuildable: bool = False  # transformers knows the model type, and refuses the config
    unstored: list[str] = field(default_factory=list)  # linear modules with no tensor, such as a tied head
    tied_head: str | None = None  # the tensor that the head would be, if it were not tied to the embedding
    problems: list[str] = field(default_factory=list)  # where the tensors disagree with the config
    misfits: list[str] = field(default_factory=list)  # the tensors there, which are absent or of another shape
    warnings: list[str] = field(default_factory=list)
    stacks: dict[str, Stack] = field(default_factory=dict)  # of experts that transformers loads only stacked
    llama_like: bool = field(default=False, compare=False)  # a layout and config that our tests cover

    def module(self, name: str) -> Module:
        return self.modules[f"{name}.weight"]

    def names(self, *roles: Role) -> list[str]:
        return [module.name for module in self.modules.values() if module.role in roles]

    @property
    def compressible(self) -> list[str]:
        return self.names(Role.LINEAR, Role.EXPERT)


def role_of_linear(name: str) -> Role:
    """The role of a module that is known, or taken, to be a linear layer."""
    if _TOWER.search(name):
        return Role.TOWER
    if _HEAD.search(name) or not _IN_LIST.search(name):
        return Role.HEAD
    if _EXPERT.search(name):
        return Role.EXPERT
    return Role.ROUTER if _ROUTER.search(name) else Role.LINEAR


def role_of_other(name: str, shape: tuple[int, ...]) -> Role:
    """The role of a tensor that is no linear layer's weight."""
    if (by_name := role_of_linear(name)) in (Role.TOWER, Role.ROUTER):
        return by_name
    return Role.STACKED if len(shape) == 3 and re.search("expert|moe", name) else Role.OTHER
