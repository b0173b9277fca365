"""The statistics of a mixture's experts, one expert at a time, from the tokens that its router sends each way."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.calibration.blocks import Mixture, fast_products
from lowbit.methods.gptq import Statistics
from lowbit.workers import return_free_memory

TOKENS_PER_COLUMN = 2  # an expert that is chosen less often than this sees other tokens too
BORROWED_WEIGHT = 0.25  # of such a token, beside one that chose the expert
_AT_ONCE = 4096  # tokens


class Routing(NamedTuple):
    """The arguments of a mixture's experts."""

    hidden: Tensor  # [tokens, width]
    top_k_index: Tensor  # [tokens, k]
    top_k_weights: Tensor  # [tokens, k]


@dataclass(frozen=True)
class ExpertInputs:
    mixture: Mixture
    routing: Routing
    dense: Tensor | None  # the same tokens' inputs in the dense model
    importance: Tensor | None  # of each token, at the mixture's output

    def in_turn(self, with_hessians: Mapping[str, bool]) -> Iterator[tuple[str, Statistics]]:
        """Yield each layer that `with_hessians` names. A down projection reads the layers as they are by then."""
        experts = self.mixture.module
        for index, (inputs, output) in enumerate(self.mixture.layers):
            return_free_memory()
            tokens, weights = self._tokens_of(index)
            parts = [*zip(tokens.split(_AT_ONCE), weights.split(_AT_ONCE), strict=True)]
            dense = [None if self.dense is None else self.dense[part] for part, _ in parts]
            with fast_products():
                dense_inner = [None if x is None else experts.inner(index, x.float()).bfloat16() for x in dense]
            if wanted := [name for name in inputs if name in with_hessians]:
                seen = Statistics.empty(experts.layout.hidden, tokens.device, any(map(with_hessians.get, wanted)))
                with fast_products():
                    for (part, part_weights), exact in zip(parts, dense, strict=True):
                        seen.add(self.routing.hidden[part], exact, part_weights)
                yield from ((name, seen) for name in wanted)
            if output in with_hessians:
                seen = Statistics.empty(experts.layout.intermediate, tokens.device, with_hessians[output])
                with fast_products():
                    for (part, part_weights), exact in zip(parts, dense_inner, strict=True):
                        seen.add(experts.inner(index, self.routing.hidden[part].float()), exact, part_weights)
                yield output, seen

    def _tokens_of(self, index: int) -> tuple[Tensor, Tensor]:
        """The tokens that calibrate an expert, and the weight of each. An error is scaled by the router's weight."""
        hidden, choices, gains = self.routing
        is_chosen = choices == index
        tokens = is_chosen.any(1).nonzero().flatten()
        weights = (gains.float() * is_chosen).sum(1)[tokens].abs()
        others = (~is_chosen.any(1)).nonzero().flatten()
        if (lacking := min(TOKENS_PER_COLUMN * hidden.shape[1] - len(tokens), len(others))) > 0:
            borrowed = others[torch.arange(lacking, device=others.device) * len(others) // lacking]
            typical = weights.mean() if len(tokens) else gains.float().abs().mean()
            tokens, weights = (
                torch.cat([tokens, borrowed]),
                torch.cat([weights, (BORROWED_WEIGHT * typical).expand(lacking)]),
            )
        return tokens, weights if self.importance is None else weights * self.importance[tokens]
