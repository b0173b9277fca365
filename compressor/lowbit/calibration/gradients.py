"""The gradient of a model's predictions at the outputs of its layers.

The model runs backward a block at a time. Only the blocks' inputs are kept, and each block is computed again.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.calibration.blocks import fast_products, repeatable_attention
from lowbit.calibration.sampling import hidden_size, vocabulary_size
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line
from lowbit.runtime.language import text_inputs
from lowbit.runtime.lazy_model import LazyModel, quickest, recomputed, streamed, wrapping
from lowbit.workers import free_memory

_MOST_TOKENS = {"cpu": 512, "cuda": 16384}  # in one pass
_BYTES_PER_CHANNEL = 200  # that one block's backward pass takes for each token and channel of the residual stream
_ROWS = 128  # of logits that are worked on at once

Observer = Callable[[str, Tensor, Tensor], None]  # a module's name, its input, and the gradient at its output
Modules = Callable[[int], Mapping[str, nn.Module]]  # those of a loaded block that are observed, by name


class NoGradients(InputError):
    """The model's code cannot run backward, as where it changes a tensor in place."""


def differentiable(stored: StoredModel, device: torch.device) -> LazyModel:
    """The model for `backpropagate`. No gradient would pass through rounded activations."""
    lazy = quickest(stored, device)
    lazy.rounds_activations = False
    return lazy


def backpropagate(
    lazy: LazyModel,
    tokens: Tensor,
    seed: int,
    modules: Modules,
    outer: Mapping[str, nn.Module],
    observe: Observer,
    progress: Progress,
) -> None:
    """Call `observe` for each batch of windows, on the blocks' `modules` and on the `outer` ones, such as the head.

    The gradients are random, and their expected square is the Fisher information.
    """
    anchor = torch.zeros((), device=lazy.device, requires_grad=True)

    @contextlib.contextmanager
    def tapping(tapped: Mapping[str, nn.Module]) -> Iterator[None]:
        def tap(name: str, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Any:
            return _Tap.apply(output, arguments[0], anchor, partial(observe, name))  # type: ignore[no-untyped-call]

        with contextlib.ExitStack() as hooks:
            for name, module in tapped.items():
                hooks.enter_context(module.register_forward_hook(partial(tap, name)))
            yield

    def run_block(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tapping(modules(index)):
            return forward(*args, **kwargs)

    def run_batch(first: int, windows: Tensor) -> None:
        with torch.enable_grad(), fast_products(), repeatable_attention(lazy.device):
            logits = lazy.model(**text_inputs(lazy.model, windows)).logits
            probes = torch.empty_like(logits)
            for i, (probe, window) in enumerate(zip(probes, logits.detach(), strict=True)):
                _fill_probe_(probe, window, torch.Generator(lazy.device).manual_seed(seed + first + i))
            if not probes.sum().isfinite():
                raise InputError("The model's outputs are NaN or Inf, so it is damaged. Fetch or export it again.")
            if logits.requires_grad:
                with torch.autograd.set_multithreading_enabled(False):  # blocks are loaded on the way
                    torch.autograd.grad(logits, anchor, probes)
        progress.advance(windows.numel())

    with contextlib.ExitStack() as stack:
        for index, block in enumerate(lazy.blocks):
            stack.enter_context(wrapping(block, partial(run_block, index)))
        stack.enter_context(streamed(lazy, gpu_share=0.3, host_bytes=0))
        stack.enter_context(recomputed(lazy))
        stack.enter_context(_as_no_gradients())
        stack.enter_context(tapping(outer))
        batch = _windows_per_pass(lazy, tokens.shape[1])
        for first in range(0, len(tokens), batch):
            run_batch(first, tokens[first : first + batch].to(lazy.device))


@contextlib.contextmanager
def _as_no_gradients() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        if "memory" in str(error):
            raise
        raise NoGradients(f"The model's code in transformers gives no gradients ({first_line(error)}).") from error


class _Tap(torch.autograd.Function):
    """Passes a module's output on, and reports its gradient. The input is saved so that it can be computed again."""

    @staticmethod
    def forward(context: Any, output: Tensor, x: Tensor, anchor: Tensor, observe: Any) -> Tensor:
        context.observe = observe
        context.save_for_backward(x)
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        context.observe(*context.saved_tensors, gradient)
        return gradient, None, gradient.new_zeros((), dtype=torch.float32), None


def _fill_probe_(probe: Tensor, logits: Tensor, generator: torch.Generator) -> None:
    """A random gradient at the logits, with the covariance diag(p) - p p^T.

    That of a sampled label has the same. It is far noisier, since a confident token's is nearly always zero.
    """
    step = _ROWS if logits.is_cpu else 8 * _ROWS
    for rows, out in zip(logits.split(step), probe.split(step), strict=True):
        p = rows.softmax(-1, dtype=torch.float32)
        signed = torch.empty_like(p).uniform_(-1, 1, generator=generator).sign_().mul_(p.sqrt())
        out.copy_(signed.addcmul_(p, signed.sum(-1, keepdim=True), value=-1))


def _windows_per_pass(lazy: LazyModel, length: int) -> int:
    """Many where there is room, since a large model is read twice for each pass."""
    per_token = 12 * vocabulary_size(lazy) + (4 * len(lazy.blocks) + _BYTES_PER_CHANNEL) * hidden_size(lazy)
    most = _MOST_TOKENS[lazy.device.type] * max(1, hidden_size(lazy) // 1024)
    return max(1, min(most, free_memory(lazy.device) // 2 // per_token) // length)
