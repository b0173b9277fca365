"""Feed text to any kind of language model: what it reads, its generation settings, and its tokenizer."""

import contextlib
import inspect
import re
from typing import Any

from transformers import GenerationConfig

from lowbit.checkpoint import tokenizer
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import VOCABULARIES
from lowbit.models.skeleton import quietly

_MEDIA_ARGUMENTS = {"image": re.compile(r"\w*pixel_values|image"), "audio": re.compile("input_(features|values)|audio")}


def reads_text(model: Any) -> bool:
    """Whether tokens are all that the model needs."""
    parameters = inspect.signature(model.forward).parameters
    required = {n for n, p in parameters.items() if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD}
    return "input_ids" in parameters and required <= {"input_ids"}


def longest_context(model: Any) -> int | None:
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return stated if stated and stated > 0 else None  # XLNet's -1 means no limit


def reads_media(model: Any, kind: str) -> bool:
    return any(map(_MEDIA_ARGUMENTS[kind].match, inspect.signature(model.forward).parameters))


def writes_text(model: Any) -> bool:
    return reads_text(model) and bool(model.can_generate()) and "MaskedLM" not in type(model).__name__


def predicts_text(model: Any) -> bool:
    """Whether it writes text, or else transcribes, as Whisper does."""
    transcribes = model.can_generate() and model.config.is_encoder_decoder and not reads_text(model)
    return writes_text(model) or (transcribes and any(reads_media(model, kind) for kind in _MEDIA_ARGUMENTS))


def plain_generation(model: Any) -> GenerationConfig:
    """A generation config with no sampling, penalties or end token."""
    return GenerationConfig(decoder_start_token_id=decoder_start(model) if model.config.is_encoder_decoder else None)


def stored_generation(model: Any, checkpoint: Checkpoint) -> GenerationConfig:
    """The checkpoint's own settings, or else those that its config implies."""
    if path := checkpoint.files.get("generation_config.json"):
        with quietly(), contextlib.suppress(ValueError):  # settings that contradict each other
            return GenerationConfig.from_dict(read_json(path))
    implied: GenerationConfig = model.generation_config
    return implied


def end_tokens(generation: GenerationConfig, tokenizer: Any) -> set[int]:
    stated = generation.eos_token_id
    return {tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])} - {None}


def decoder_start(model: Any) -> int:
    configs = model.config, model.config.get_text_config(decoder=True)
    keys = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    stated = (getattr(config, key, None) for key in keys for config in configs)
    return next((token for token in stated if isinstance(token, int)), 0)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(name in checkpoint.files for name in VOCABULARIES)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with quietly():
        return tokenizer.load_tokenizer(checkpoint.files, str(checkpoint.folder))


def load_processor(checkpoint: Checkpoint) -> Any:
    with quietly():
        return tokenizer.load_processor(checkpoint.files, str(checkpoint.folder))
