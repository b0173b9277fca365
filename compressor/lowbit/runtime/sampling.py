"""Choose the next token. The same seed draws the same numbers on every device and path."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowbit.errors import InputError
from lowbit_kernels.argmax import argmax


@dataclass(frozen=True)
class Sampling:
    """As in transformers: the temperature applies first, then top-k, then top-p. A temperature of 0 is greedy."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0  # 0 keeps all
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0:
            raise InputError(f"--top-k must be 0, which keeps every token, or more, not {self.top_k}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")

    def draws(self, slots: int, batch: int, device: torch.device) -> Tensor:
        """A uniform number for each slot of each sequence."""
        return torch.rand(slots, batch, generator=torch.Generator().manual_seed(self.seed)).to(device)

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Tokens [batch, 1], from logits [batch, vocabulary] and draws [batch]. It never waits for the host."""
        if self.temperature == 0:
            return argmax(logits)
        logits, tokens = logits.float().sort(dim=1, descending=True, stable=True)
        logits = logits[:, : self.top_k or None]
        chances = ((logits - logits[:, :1]) / max(self.temperature, 1e-30)).softmax(1)
        if self.top_p < 1:
            chances[:, 1:] *= chances.cumsum(1)[:, :-1] < self.top_p
        below = chances.cumsum(1)
        return tokens.gather(1, (below < draws[:, None] * below[:, -1:]).sum(1, keepdim=True))


GREEDY = Sampling()
