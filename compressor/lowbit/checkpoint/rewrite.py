"""Reversible changes between a model's tensor and the form in which a container stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Swap:
    """Reorders rows. Those from `start` on are seen as an array of four `sides`, whose middle two change places."""

    sides: tuple[int, int, int, int]  # one may be -1
    start: int = 0

    def apply(self, tensor: Tensor) -> Tensor:
        moved = torch.unflatten(tensor[self.start :], 0, self.sides).transpose(1, 2).flatten(0, 3)
        return torch.cat([tensor[: self.start], moved]) if self.start else moved

    def undo(self, tensor: Tensor) -> Tensor:
        a, b, c, d = self.sides
        return replace(self, sides=(a, c, b, d)).apply(tensor)


@dataclass(frozen=True)
class Split:
    """Makes two tensors of one that alternates runs of these `sizes` along `axis`.

    With sizes for q, k, v and z, the first has every q, then every k and every v, and the second has every z.
    """

    sizes: tuple[int, ...]
    axis: int = 0

    def apply(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        rounds = torch.unflatten(tensor, self.axis, (-1, sum(self.sizes)))
        *first, second = (runs.flatten(self.axis, self.axis + 1) for runs in rounds.split(self.sizes, self.axis + 1))
        return torch.cat(first, self.axis), second

    def undo(self, first: Tensor, second: Tensor) -> Tensor:
        rounds = second.shape[self.axis] // self.sizes[-1]
        kinds = *first.split([rounds * size for size in self.sizes[:-1]], self.axis), second
        runs = [torch.unflatten(kind, self.axis, (rounds, -1)) for kind in kinds]
        return torch.cat(runs, self.axis + 1).flatten(self.axis, self.axis + 1)


class LatentSplit(Split):
    """Latent attention's keys as [heads, latent, key], which is transposed, and values as [heads, value, latent]."""

    def apply(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = torch.unflatten(tensor, 0, (-1, sum(self.sizes))).split(self.sizes, 1)
        return keys.mT, values

    def undo(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first.mT, second], 1).flatten(0, 1)


@dataclass(frozen=True)
class Rewrite:
    """The steps from a model's tensor to the stored ones, in order. Those may also have a wider dtype."""

    offset: int = 0  # added to each value: 1 for Gemma's norms
    negative_exp: bool = False  # x becomes -exp(x)
    swap: Swap | None = None
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # the model's and the stored one, each with a -1
    split: Split | None = None

    @property
    def keeps_rows(self) -> bool:
        """Whether each row stays as it is, so that the rows may be packed ones."""
        return not (self.offset or self.negative_exp or self.shapes or isinstance(self.split, LatentSplit))

    def apply(self, tensor: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        if self.negative_exp:  # alike on every device
            tensor = -tensor.cpu().double().exp().to(tensor.device)
        return self.arranged(tensor.to(dtype) + self.offset if self.offset else tensor.to(dtype))

    def undo(self, stored: Sequence[Tensor]) -> Tensor:
        tensor = self.gathered(stored).contiguous()
        if self.negative_exp:
            tensor = tensor.cpu().double().neg().log().to(tensor)
        return tensor - self.offset if self.offset else tensor

    def arranged(self, tensor: Tensor) -> Sequence[Tensor]:
        """The steps that only move values. On a meta tensor, they give the stored shapes."""
        tensor = self.swap.apply(tensor) if self.swap else tensor
        tensor = tensor.reshape(self.shapes[1]) if self.shapes else tensor
        return self.split.apply(tensor) if self.split else [tensor]

    def gathered(self, stored: Sequence[Tensor]) -> Tensor:
        """The inverse of `arranged`."""
        tensor = self.split.undo(*stored) if self.split else stored[0]
        tensor = tensor.reshape(self.shapes[0]) if self.shapes else tensor
        return self.swap.undo(tensor) if self.swap else tensor
