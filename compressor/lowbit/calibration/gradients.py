"""The gradient of a model's predictions at the outputs of its layers.

The model runs backward a block at a time. Only the blocks' inputs are kept, and each block is computed again.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.calibration.blocks import fast_products, repeatable_attention
from lowbit.calibration.sampling import DAMAGED_MODEL, hidden_size, vocabulary_size
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line
from lowbit.runtime.language import predicts_text
from lowbit.runtime.lazy_model import LazyModel, in_fastest_dtype, recomputed, streamed, wrapping
from lowbit.runtime.readouts import readout_of
from lowbit.runtime.samples import Sample, batches
from lowbit.workers import free_memory

_MOST_TOKENS = {"cpu": 512, "cuda": 16384}  # in one pass
_BYTES_PER_CHANNEL = 200  # that one block's backward pass takes for each token and channel of the residual stream
_ROWS = 128  # of logits that are worked on at once

# The places of a batch's samples, a module's name, its input, and the gradient at its output.
Observer = Callable[[slice, str, Tensor, Tensor], None]
Modules = Callable[[int], Mapping[str, nn.Module]]  # those of a loaded block that are observed, by name


class NoGradients(InputError):
    """The model's code cannot run backward, as where it changes a tensor in place."""


def differentiable(stored: StoredModel, device: torch.device, walks_towers: bool = False) -> LazyModel:
    """The model for `backpropagate`. No gradient would pass through rounded activations."""
    lazy = in_fastest_dtype(stored, device)
    lazy.rounds_activations, lazy.walks_towers = False, walks_towers
    return lazy


def backpropagate(
    lazy: LazyModel,
    samples: Sequence[Sample],
    seed: int,
    modules: Modules,
    outer: Mapping[str, nn.Module],
    observe: Observer,
    progress: Progress,
) -> None:
    """Call `observe` for each batch of samples, on the blocks' `modules` and on the `outer` ones, such as the head.

    The gradients are random, and their expected square is the Fisher information. For an embedder or a reranker, that
    is the information of a Gaussian around its output.
    """
    readout, rows = readout_of(lazy), slice(0)
    if readout is None:
        raise NoGradients(f"lowbit does not know what the outputs of {type(lazy.model).__name__} mean.")
    longest = max(sample.length for sample in samples)
    anchor = torch.zeros((), device=lazy.device, requires_grad=True)

    @contextlib.contextmanager
    def tapping(tapped: Mapping[str, nn.Module]) -> Iterator[None]:
        def tap(name: str, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Any:
            return _Tap.apply(output, arguments[0], anchor, partial(observe, rows, name))  # type: ignore[no-untyped-call]

        with contextlib.ExitStack() as hooks:
            for name, module in tapped.items():
                hooks.enter_context(module.register_forward_hook(partial(tap, name)))
            yield

    def run_block(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tapping(modules(index)):
            return forward(*args, **kwargs)

    def run_batch(batch: Sample) -> None:
        with torch.enable_grad(), fast_products(), repeatable_attention(lazy.device):
            logits = readout.outputs(lazy, batch)
            probes, count = torch.empty_like(logits), len(batch.tokens)
            for i, (probe, own) in enumerate(zip(probes.chunk(count), logits.detach().chunk(count), strict=True)):
                generator = torch.Generator(lazy.device).manual_seed(seed + rows.start + i)
                (_fill_probe_ if readout.has_kl else _fill_signs_)(probe, own, generator)
            if batch.scored is not None:  # a short answer counts as much as a whole window
                probes *= math.sqrt(longest / len(probes))
            if not probes.sum().isfinite():
                raise InputError(DAMAGED_MODEL)
            if logits.requires_grad:
                with torch.autograd.set_multithreading_enabled(False):  # blocks are loaded on the way
                    torch.autograd.grad(logits, anchor, probes)
        progress.advance(len(batch.tokens))

    with contextlib.ExitStack() as stack:
        for index, block in enumerate(lazy.blocks):
            stack.enter_context(wrapping(block, partial(run_block, index)))
        stack.enter_context(streamed(lazy, gpu_share=0.3, host_bytes=0))
        stack.enter_context(recomputed(lazy))
        stack.enter_context(_as_no_gradients())
        stack.enter_context(tapping(outer))
        for rows, batch in batches(samples, _tokens_per_pass(lazy)):  # noqa: B007 - `tapping` reads it
            run_batch(batch)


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


def _fill_signs_(probe: Tensor, outputs: Tensor, generator: torch.Generator) -> None:
    probe.uniform_(-1, 1, generator=generator).sign_().add_(0 * outputs)  # which passes a NaN on


def _tokens_per_pass(lazy: LazyModel) -> int:
    """Many where there is room, since a large model is read twice for each pass."""
    vocabulary = vocabulary_size(lazy) if predicts_text(lazy.model) else 0
    per_token = 12 * vocabulary + (4 * len(lazy.blocks) + _BYTES_PER_CHANNEL) * hidden_size(lazy)
    most = _MOST_TOKENS[lazy.device.type] * max(1, hidden_size(lazy) // 1024)
    return min(most, free_memory(lazy.device) // 2 // per_token)
