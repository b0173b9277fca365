"""A place where channels can be scaled with the model's function unchanged."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fold:
    """The outputs of `producer` are multiplied by factors, and the columns of all its `consumers` divided.

    There is one factor for each channel. The channels come in heads of `head`, which begin at the producer's rows
    `first`, `first + stride` and so on. The consumers read each head `repeats` times running.
    """

    producer: str  # a norm or a layer
    consumers: tuple[str, ...]
    first: int = 0
    head: int = 1
    stride: int = 1
    repeats: int = 1
    power: int = 1  # the consumers read the outputs to this power: 2 after a squared ReLU
    gate: str | None = None  # the layer whose outputs multiply the producer's; if it is the producer, its other rows
    norm: str | None = None  # the norm before the producer
    offset: int = 0  # a norm's gain is offset + weight

    def rows(self, channels: int) -> Tensor:
        """The producer's row for each channel."""
        index = torch.arange(channels)
        return self.first + index // self.head * self.stride + index % self.head

    def spread(self, factors: Tensor) -> Tensor:
        """The factor of each of the consumers' columns, from that of each channel."""
        return factors.view(-1, 1, self.head).expand(-1, self.repeats, -1).flatten()
