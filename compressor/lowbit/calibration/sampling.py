"""Windows of tokens to run a model on: from a data set, or else written by the model itself."""

import inspect
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, DynamicLayer

from lowbit.data.text import Text, start_tokens, windows
from lowbit.data.varied import chat_openings, document_openings
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import first_line
from lowbit.runtime.language import has_tokenizer, load_tokenizer, plain_generation
from lowbit.runtime.lazy_model import LazyModel, in_fastest_dtype, resident_bytes, streamed
from lowbit.workers import free_memory

CACHE_BYTES = {"cpu": 512 << 20, "cuda": 32 << 30}  # the most that a batch of windows takes while it is written
_BYTES_PER_LOGIT = 32
_WRITER_SHARE = 0.7  # of a GPU's free memory, for the weights
# Not cuDNN's, which makes a plan for each new length of the cache.
_ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FREE = -1  # in place of a token that the model chooses
GENERATION_ERRORS = (AttributeError, IndexError, KeyError, NotImplementedError, TypeError, ValueError)
DAMAGED_MODEL = "The model's outputs are NaN or Inf, so it is damaged. Fetch or export it again."


class CannotWrite(InputError):
    """transformers' generation fails on this model."""


def vocabulary_size(lazy: LazyModel) -> int:
    return int(lazy.model.config.get_text_config().vocab_size)


def hidden_size(lazy: LazyModel) -> int:
    """The config's `hidden_size`, or else the smaller dimension of the largest tensor, which is the embedding."""
    stated = getattr(lazy.model.config.get_text_config(), "hidden_size", None)
    return stated or min(max(lazy.specs.values(), key=lambda spec: spec.size).shape)


def check_own_code(lazy: LazyModel) -> list[str]:
    """Refuse a model whose `auto_map` names another class than transformers runs. Warn if the names are the same."""

    def plain(name: object) -> str:
        return str(name).rpartition(".")[2].replace("_", "").lower()

    stated, running = lazy.stored.config.get("auto_map"), type(lazy.model)
    own = [str(code) for key, code in stated.items() if key.startswith("AutoModel")] if isinstance(stated, dict) else []
    names = set(map(plain, own))
    runs = f"lowbit never runs a checkpoint's code, so text goes through transformers' {running.__name__}"
    if plain(running.__name__) not in names and names - set(map(plain, vars(inspect.getmodule(running)))):
        raise InputError(
            f"config.json's auto_map names {own[0]:.80}. {runs}, which is another model. If the two compute "
            "the same, remove auto_map from config.json. Else only recipes that run no text work, such as rtn4."
        )
    return [f"{runs}, and not the class that auto_map names. That is right if they compute the same."] if own else []


def sample_windows(
    lazy: LazyModel, text: Text | None, number: int, length: int, seed: int, progress: Progress
) -> Tensor:
    """Token ids [windows, length] on the CPU, from `text` or else sampled from the model. Short text gives fewer."""
    if text is not None:
        return windows(text, load_tokenizer(lazy.stored.checkpoint), number, length, vocabulary_size(lazy))
    generator = torch.Generator().manual_seed(seed)
    return _write(lazy, _random_openings(lazy, number, generator), length, generator, progress)


def write_varied(lazy: LazyModel, number: int, length: int, seed: int, progress: Progress) -> Tensor:
    """The model continues bundled documents, answers bundled prompts, and writes freely, each in turn."""
    if not number:
        return torch.empty(0, length, dtype=torch.long)
    generator, kinds = torch.Generator().manual_seed(seed), []
    if has_tokenizer(lazy.stored.checkpoint):
        tokenizer = load_tokenizer(lazy.stored.checkpoint)
        for rows in (document_openings(tokenizer), chat_openings(tokenizer)):
            fitting = [row for row in rows if 2 * len(row) <= length and max(row) < vocabulary_size(lazy)]
            kinds.append([fitting[i] for i in torch.randperm(len(fitting), generator=generator)])
    kinds.append(_random_openings(lazy, number, generator))
    turns = itertools.cycle([itertools.cycle(kind) for kind in kinds if kind])
    openings = [next(kind) for kind in itertools.islice(turns, number)]
    return _write(in_fastest_dtype(lazy.stored, lazy.device), openings, length, generator, progress)


def writes_quickly(lazy: LazyModel) -> bool:
    """Whether the model stays loaded. One that does not is read anew for each token."""
    weights = sum(lazy.specs[name].size for name in lazy.parameter_of)
    return weights * (4 if lazy.device.type == "cpu" else 2) <= resident_bytes(lazy.device, _WRITER_SHARE)


def _random_openings(lazy: LazyModel, number: int, generator: torch.Generator) -> list[list[int]]:
    """Each is a random token, so that the windows are about different things."""
    checkpoint, vocabulary = lazy.stored.checkpoint, vocabulary_size(lazy)
    tokenizer = load_tokenizer(checkpoint) if has_tokenizer(checkpoint) else None
    drawn = torch.randint(min(vocabulary, len(tokenizer or range(vocabulary))), (number, 1), generator=generator)
    start = start_tokens(tokenizer) if tokenizer else []
    return [start + token for token in drawn.tolist()]


def _write(
    lazy: LazyModel, openings: list[list[int]], length: int, generator: torch.Generator, progress: Progress
) -> Tensor:
    forced = torch.tensor([opening + [_FREE] * (length - len(opening)) for opening in openings])
    draws = torch.rand(len(forced), length - min(map(len, openings)), generator=generator, dtype=torch.float64)
    progress.start("Writing text", draws.numel(), "tokens")
    with streamed(lazy, _WRITER_SHARE) as model:
        room = min(CACHE_BYTES[lazy.device.type], free_memory(lazy.device) // 2)
        most = max(1, room // (_cache_bytes_per_token(lazy) * length + _BYTES_PER_LOGIT * vocabulary_size(lazy)))
        batches = math.ceil(len(forced) / most)
        parts = zip(
            forced.to(lazy.device).tensor_split(batches), draws.to(lazy.device).tensor_split(batches), strict=True
        )
        return torch.cat([_continue(model, *part, progress) for part in parts]).cpu()


def _continue(model: Any, forced: Tensor, draws: Tensor, progress: Progress) -> Tensor:
    """Fill the free places of `forced` by sampling at temperature 1, with one uniform draw for each token."""
    prompts = forced[:, : -draws.shape[1]]
    remaining = zip(draws.t().contiguous(), forced[:, prompts.shape[1] :].t(), strict=True)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        (draw, given), cumulative = next(remaining), logits.softmax(-1).cumsum(-1, dtype=torch.float64)
        if not cumulative[:, -1].isfinite().all():
            raise InputError(DAMAGED_MODEL)
        sampled = torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
        progress.advance(len(logits))
        return torch.zeros_like(logits).scatter_(1, sampled.where(given[:, None] == _FREE, given[:, None]), 1)

    model.generation_config = plain_generation(model)
    try:
        with quietly(), sdpa_kernel(_ATTENTIONS):
            tokens: Tensor = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=draws.shape[1],
                logits_processor=[choose],
                **_preallocated_cache(model, draws.shape[1]),
            )
    except GENERATION_ERRORS as error:
        raise CannotWrite(
            f"{type(model).__name__} fails to write its own text in transformers ({first_line(error)}). "
            "Give a file of text, with --calibration or --text."
        ) from error
    return tokens


class _PreallocatedLayer(DynamicLayer):
    """A KV-cache layer that is allocated once. transformers' `DynamicLayer` copies the whole cache for each token."""

    def __init__(self, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.length = length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        used, new = self.get_seq_length(), (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*new)
            # The prompt may be longer than its tokens, since some models put states of their own before it.
            self.buffers = [x.new_empty(*x.shape[:2], x.shape[2] + self.length, x.shape[3]) for x in new]
        end = used + key_states.shape[2]
        for buffer, x in zip(self.buffers, new, strict=True):
            buffer[:, :, used:end] = x
        self.keys, self.values = (buffer[:, :, :end] for buffer in self.buffers)
        return self.keys, self.values


def _preallocated_cache(model: Any, length: int) -> dict[str, Any]:
    if model.config.is_encoder_decoder or not model._supports_default_dynamic_cache():
        return {}
    cache = DynamicCache(config=model.config)
    cache.layers = [_PreallocatedLayer(length) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return {"past_key_values": cache}


def _cache_bytes_per_token(lazy: LazyModel) -> int:
    config = lazy.model.config.get_text_config()
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config  # Gemma 4
    heads = getattr(config, "num_attention_heads", 1)
    kv_size = hidden_size(lazy) * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return int(2 * kv_size * len(lazy.blocks) * lazy.dtype.itemsize)
