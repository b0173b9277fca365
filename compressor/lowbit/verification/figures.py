"""The figures that compare a model's outputs with its source's, for each kind of model."""

import math

import torch
from torch import Tensor

from lowbit.runtime.readouts import Kind

NEIGHBOURS = 5
_ROWS = 64  # of logits that are compared at once

Figures = dict[str, float | None]  # by the fields of `Quality`


def compared(kind: Kind, source: Tensor, model: Tensor, targets: Tensor | None) -> Tensor:
    """[outputs, ...] on the CPU: what the figures need of both models' outputs, which for logits is four numbers."""
    if kind in (Kind.EMBEDDER, Kind.RERANKER):
        return torch.stack([source, model], 1).cpu().double()
    targets = source.argmax(1) if targets is None else targets.clamp(min=0).to(source.device)
    return torch.cat([*map(_of_logits, source.split(_ROWS), model.split(_ROWS), targets.split(_ROWS))]).cpu().double()


def _of_logits(source_logits: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """[tokens, 4]: each model's negative log-likelihood of the target, their KL, and their top-1 agreement."""
    p, q = source_logits.float().log_softmax(-1), logits.float().log_softmax(-1)
    losses = (-x.gather(1, targets[:, None])[:, 0] for x in (p, q))
    kl = torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(1)
    return torch.stack([*losses, kl, p.argmax(1) == q.argmax(1)], 1)


def divergence(rows: Tensor, samples: Tensor) -> Figures:
    """`samples` is each row's sample index. The standard error is over samples, whose tokens are correlated."""
    kl, counts = rows[:, 2], samples.bincount()
    residuals = (samples.bincount(kl) - counts * kl.mean())[counts > 0]
    number = len(residuals)
    return {
        "kl": max(float(kl.mean()), 0),
        "kl_error": float(residuals.norm()) * math.sqrt(number / (number - 1)) / len(kl) if number > 1 else None,
        "kl_99": max(float(kl.quantile(0.99)), 0),
        "top1_agreement": float(rows[:, 3].mean()),
    }


def perplexities(rows: Tensor) -> Figures:
    source, model = rows[:, :2].mean(0).clamp(max=700).exp().tolist()
    return {"source_perplexity": source, "perplexity": model}


def same_continuations(rows: Tensor, samples: Tensor) -> float:
    """The share of the source's greedy answers that the model would repeat: it agrees on every token of those."""
    misses = samples.bincount(1 - rows[:, 3])[samples.unique()]
    return float((misses == 0).double().mean())


def similarity(vectors: Tensor) -> Figures:
    """From unit vectors [samples, 2, width]. A neighbour is kept if it is still one of a sample's nearest."""
    source, model = vectors.unbind(1)
    figures: Figures = {"cosine": min(float((source * model).sum(1).mean()), 1)}
    if count := min(NEIGHBOURS, len(source) // 4):
        theirs, ours = ((x @ x.t()).fill_diagonal_(-2).topk(count).indices for x in (source, model))
        figures["kept_neighbours"] = float((theirs[:, :, None] == ours[:, None]).any(2).double().mean())
    return figures


def rank_correlation(scores: Tensor, candidates: int) -> Figures:
    """Spearman's correlation, averaged over the queries. `scores` are [queries x candidates, 2, 1]."""
    by_query = scores.view(-1, candidates, 2)
    ranks = (by_query[:, :, None] - by_query[:, None]).sign().sum(2)  # centred, and with ties sharing a rank
    is_ordered = ranks[..., 0].any(1)  # the source may score a query's candidates all alike
    correlations = torch.cosine_similarity(ranks[is_ordered, :, 0], ranks[is_ordered, :, 1])
    return {"rank_correlation": float(correlations.mean()) if len(correlations) else 1}
