"""How much an error in each weight changes the model's predictions: the diagonal of the Fisher information."""

import math
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.calibration.blocks import fast_products
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import text_inputs
from lowbit.runtime.lazy_model import LazyModel
from lowbit.training.student import checkpoint_if_large, windows_per_pass

_GROUP_SIZE = 32  # adjacent weights share one mean, which is enough since their rounding errors are alike


def in_groups(matrix: Tensor) -> Tensor:
    return matrix.view(len(matrix), -1, math.gcd(matrix.shape[1], _GROUP_SIZE))


def fisher_information(
    source: StoredModel, layers: Collection[str], tokens: Tensor, seed: int, device: torch.device, progress: Progress
) -> dict[str, Tensor]:
    """[rows, groups] for each layer: the squared gradient of the log-likelihood of tokens sampled from the model."""
    lazy = LazyModel(source, device)
    probes = {name: _Probe(lazy, name, tokens.shape[1]) for name in _linears(lazy, layers)}
    lazy.load(lazy.parameter_of.keys() - {f"{name}.weight" for name in probes})
    for name, probe in probes.items():
        probe.bias = lazy.module_of(f"{name}.weight").bias
        lazy.replace(f"{name}.weight", probe)
    checkpoint_if_large(lazy, tokens.shape[1])
    generator = torch.Generator(device).manual_seed(seed)
    progress.start("Measuring sensitivity", tokens.numel(), "tokens")
    for windows in tokens.to(device).split(windows_per_pass(lazy, tokens.shape[1])):
        with torch.enable_grad(), fast_products():
            logits = lazy.model(**text_inputs(lazy.model, windows)).logits.flatten(0, 1).float()
            if (probabilities := logits.detach().softmax(-1)).isnan().any():
                raise InputError("The model's outputs are NaN or Inf, so it is damaged. Fetch or export it again.")
            drawn = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
            loss = nn.functional.cross_entropy(logits, drawn, reduction="sum")
        loss.backward()
        progress.advance(windows.numel())
    return {name: probe.squares.grad for name, probe in probes.items() if probe.squares.grad is not None}


def _linears(lazy: LazyModel, layers: Collection[str]) -> Iterable[str]:
    return dict.fromkeys(name for block in range(len(lazy.blocks)) for name in lazy.linears(block, layers))


class _Probe(nn.Module):
    """A linear layer that reads its weight at each use. `squares.grad` sums the weight's squared gradients."""

    def __init__(self, lazy: LazyModel, name: str, window: int) -> None:
        super().__init__()
        self.read, self.window = partial(lazy.stored.matrix, name, lazy.device), window
        self.bias: Any = None
        shape = in_groups(torch.empty(lazy.specs[f"{name}.weight"].shape, device="meta")).shape[:2]
        self.squares = torch.zeros((), device=lazy.device).expand(shape).requires_grad_()

    @property
    def weight(self) -> Tensor:
        return self.read().float()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Product.apply(x, self.squares, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, squares: Tensor, probe: _Probe) -> Tensor:
        context.probe = probe
        context.save_for_backward(x)
        return nn.functional.linear(x, probe.weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        probe, (x,) = context.probe, context.saved_tensors
        squares = torch.zeros_like(probe.squares)
        windows = (tensor.flatten(0, -2).split(probe.window) for tensor in (gradient, x.to(gradient.dtype)))
        for outputs, inputs in zip(*windows, strict=True):
            squares += in_groups((outputs.t() @ inputs).float().square_()).mean(2)
        return gradient @ probe.weight.to(gradient.dtype), squares, None
