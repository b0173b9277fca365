"""Quality: the KL divergence and perplexity of a model beside its source, on the same text."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from lowbit.calibration.sampling import check_own_code, longest_context, sample_windows
from lowbit.calibration.walks import dense_inputs
from lowbit.checkpoint.data import CPU, read
from lowbit.data.text import Text
from lowbit.data.text import windows as first_window
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import Quality
from lowbit.runtime.language import load_tokenizer, predicted_tokens, require_language_model, text_inputs
from lowbit.runtime.layers import round_cache
from lowbit.runtime.lazy_model import LazyModel, streamed

# (windows, tokens in each). The model writes one token at a time, so its own text has more and shorter windows.
FILE_DEFAULT, OWN_DEFAULT = (8, 1024), (16, 128)
SEED = 2**31  # past every calibration seed, so that the text was never trained on; torch keeps only 32 bits
_TOKENS_AT_ONCE = 1024
_ROWS = 64  # of logits that are compared at once
_SHOWN_TOKENS = 64


def scorable(source: StoredModel, device: torch.device) -> LazyModel:
    """The source as a model that predicts text. Raises InputError if it is none, or lowbit cannot run it."""
    lazy = LazyModel(source, device)
    require_language_model(lazy.model, "So it has no KL. 'lowbit verify DIR --source MODEL' gives each layer's error.")
    lazy.check_blocks()
    check_own_code(lazy)
    return lazy


def compare_models(
    model: StoredModel, source: StoredModel, tokens: torch.Tensor, text: str, device: torch.device, progress: Progress
) -> Quality:
    """Both run in float32, and activations and caches are rounded where the format says so."""
    source_logits = predictions(LazyModel(source, device), tokens, gpu_share=0.35)
    waiting = map(_on_disk, source_logits) if device == CPU else source_logits
    return score(LazyModel(model, device), tokens, waiting, text, progress)


def _on_disk(logits: torch.Tensor) -> torch.Tensor:
    """Mapped from a temporary file, so that they take no memory while the other model runs."""
    with tempfile.TemporaryFile() as file:
        file.write(logits.float().contiguous().numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "c", shape=tuple(logits.shape)))


def predictions(lazy: LazyModel, tokens: torch.Tensor, gpu_share: float = 0.5) -> Iterator[torch.Tensor]:
    """[predicted tokens, vocabulary]: the logits for each batch of windows.

    A CPU holds one block at a time, and nothing between batches. A GPU keeps what fits, if there are several.
    """
    batches = _batches(tokens.to(lazy.device))
    if lazy.device != CPU and len(batches) > 1:
        with streamed(lazy, gpu_share) as model:
            yield from (_logits(model, batch) for batch in batches)
        return
    yield from map(partial(_logits_by_block, lazy), batches)


def _logits_by_block(lazy: LazyModel, batch: torch.Tensor) -> torch.Tensor:
    with streamed(lazy, gpu_share=0, host_bytes=0) as model:
        return _logits(model, batch)


def _logits(model: Any, batch: torch.Tensor) -> torch.Tensor:
    inputs = text_inputs(model, batch)
    logits: torch.Tensor = model(**inputs).logits[:, -1 - predicted_tokens(inputs).shape[1] : -1]
    return logits.flatten(0, 1)


def score(
    lazy: LazyModel, tokens: torch.Tensor, source_logits: Iterable[torch.Tensor], text: str, progress: Progress
) -> Quality:
    """KL, perplexity and agreement on `tokens`. `text` describes them in the report."""
    _round_caches(lazy)
    progress.start("Scoring", tokens.numel(), "tokens")

    def batch_sums(p: torch.Tensor, q: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        targets = predicted_tokens(text_inputs(lazy.model, batch)).flatten().to(lazy.device)
        sums = [*map(_sums, p.split(_ROWS), q.split(_ROWS), targets.split(_ROWS))]
        progress.advance(batch.numel())
        return torch.stack(sums).cpu()

    # Unlike a loop, `map` lets go of one batch's logits before it asks for the next.
    totals = torch.cat([*map(batch_sums, source_logits, predictions(lazy, tokens), _batches(tokens))]).sum(0)
    predicted = predicted_tokens(text_inputs(lazy.model, tokens)).numel()
    source_loss, loss, kl, agreement = (totals / predicted).tolist()
    if not totals.isfinite().all():
        raise InputError(f"The {'model' if math.isfinite(source_loss) else 'source'} gives NaN or Inf. Verify it.")
    return Quality(
        perplexity=_rounded(math.exp(min(loss, 700))),
        source_perplexity=_rounded(math.exp(min(source_loss, 700))),
        kl=_rounded(max(kl, 0)),
        top1_agreement=_rounded(agreement),
        text=text,
        windows=len(tokens),
        context=tokens.shape[1],
    )


def _batches(tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(tokens.split(max(1, _TOKENS_AT_ONCE // tokens.shape[1])))


def _round_caches(lazy: LazyModel) -> None:
    by_attention: dict[str, dict[str, torch.Tensor]] = {}
    for name, location in lazy.stored.declared.cache_scales.items():
        attention, _, leaf = name.rpartition(".")
        by_attention.setdefault(attention, {})[leaf] = read(location, lazy.device)
    for attention, scales in by_attention.items():
        if len(scales) == 2 and f"{attention}.o_proj.weight" in lazy.parameter_of:
            round_cache(lazy.attention(attention), scales)


def sample_text(
    original: LazyModel, text: Text | None, windows: int | None, context: int | None, progress: Progress
) -> torch.Tensor:
    default_windows, default_context = FILE_DEFAULT if text else OWN_DEFAULT
    longest = longest_context(original) or math.inf
    if context and context > longest:
        raise InputError(f"--context {context} is past the model's {longest} positions. Use a shorter one.")
    length = context or int(min(default_context, longest))
    return sample_windows(original, text, windows or default_windows, length, SEED, progress)


def show_first_sample(purpose: str, text: Text, source: StoredModel, progress: Progress) -> None:
    tokenizer = load_tokenizer(source.checkpoint)
    (tokens,) = first_window(text, tokenizer, 1, _SHOWN_TOKENS, len(tokenizer))
    progress.sample(purpose, tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def output_errors(
    model: StoredModel, source: StoredModel, tokens: torch.Tensor, device: torch.device, progress: Progress
) -> dict[str, float]:
    """Each layer's |change in output| / |output|, on the source's own inputs. An expert may be reached by none."""
    original, errors = LazyModel(source, device), {}
    tokens = tokens[: max(1, 2 * _TOKENS_AT_ONCE // tokens.shape[1])]
    for name, inputs in dense_inputs(original, tokens, model.layers, progress, with_hessians=True):
        exact = source.matrix(name, device).float()
        lost, total = (inputs.output_energy(x) for x in (model.matrix(name, device) - exact, exact))
        errors[name] = _rounded(math.sqrt(lost / total if total else 0))
    return errors


def _rounded(number: float) -> float:
    return float(f"{number:.5g}")


def _sums(source_logits: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    p, q = source_logits.float().log_softmax(-1), logits.float().log_softmax(-1)
    by_token = [
        -p.gather(1, targets[:, None]),
        -q.gather(1, targets[:, None]),
        torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(1),
        p.argmax(1) == q.argmax(1),
    ]
    return torch.stack([values.double().sum() for values in by_token])
