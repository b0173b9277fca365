"""Train a pruned block's kept weights toward the dense block's output."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowbit.calibration.blocks import Call, fast_products

RATE = 5e-3  # the first learning rate, as a share of each matrix's root mean square, in which models differ tenfold
_VALIDATION_SAMPLES = 4


@fast_products()
def refine_(
    masked: Sequence[tuple[Tensor, Tensor]],
    samples: Sequence[tuple[Call, Tensor, Tensor]],
    epochs: int,
    generator: torch.Generator,
) -> None:
    """`masked` has (weight, mask) pairs, and `samples` (call, input, target). A worse result is undone."""
    weights = [weight for weight, _ in masked]
    originals, before = [weight.clone() for weight in weights], _validation_loss(samples)
    rates = [RATE * float(weight.square().mean().mul(2).sqrt()) for weight in weights]
    optimizer = torch.optim.Adam([{"params": [weight]} for weight in weights], eps=1e-12, fused=True)
    order = torch.cat([torch.randperm(len(samples), generator=generator) for _ in range(epochs)]).tolist()
    # A GPU's fused attention adds its gradients in no fixed order.
    backends = [SDPBackend.MATH] if weights[0].is_cuda else [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    for weight in weights:
        weight.requires_grad_(True)
    for step, index in enumerate(order):
        with torch.enable_grad(), sdpa_kernel(backends):
            loss = _loss(*samples[index])
        if loss.requires_grad:  # not if the sample reaches none of these experts
            loss.backward()
        for (weight, mask), group, rate in zip(masked, optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - step / len(order))
            if weight.grad is not None:
                weight.grad *= mask
        optimizer.step()
        optimizer.zero_grad()
    for weight in weights:
        weight.requires_grad_(False)
    if not _validation_loss(samples) < before:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)


def _loss(call: Call, hidden: Tensor, target: Tensor) -> Tensor:
    """Each token's error over its own size, or the few tokens with huge activations would decide it all."""
    return ((call(hidden) - target).square().mean(-1) / target.square().mean(-1).clamp(min=1e-12)).mean()


def _validation_loss(samples: Sequence[tuple[Call, Tensor, Tensor]]) -> float:
    return sum(float(_loss(*sample)) for sample in samples[:_VALIDATION_SAMPLES])
