"""Feed text to any kind of language model: its inputs, its generation settings, and its tokenizer."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from lowbit.checkpoint import tokenizer
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import VOCABULARIES
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly


def reads_text(model: Any) -> bool:
    """Whether tokens are all that the model needs."""
    parameters = inspect.signature(model.forward).parameters
    required = {n for n, p in parameters.items() if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD}
    return "input_ids" in parameters and required <= {"input_ids"}


def writes_text(model: Any) -> bool:
    return reads_text(model) and bool(model.can_generate()) and "MaskedLM" not in type(model).__name__


def require_language_model(model: Any, remedy: str = "") -> None:
    if not writes_text(model):
        raise InputError(f"{type(model).__name__} does not predict text from text alone. {remedy}".strip())


def text_inputs(model: Any, tokens: Tensor) -> dict[str, Any]:
    """An encoder-decoder reads the first half of each window, and predicts the second."""
    if not model.config.is_encoder_decoder:
        return {"input_ids": tokens, "use_cache": False}
    read, predicted = tokens.chunk(2, 1)
    start = torch.full_like(predicted[:, :1], _decoder_start(model))
    return {"input_ids": read, "decoder_input_ids": torch.cat([start, predicted], 1), "use_cache": False}


def predicted_tokens(inputs: dict[str, Any]) -> Tensor:
    """The tokens that the logits at all positions but the last predict."""
    tokens: Tensor = inputs.get("decoder_input_ids", inputs["input_ids"])
    return tokens[:, 1:]


def plain_generation(model: Any) -> GenerationConfig:
    """A generation config with no sampling, penalties or end token."""
    return GenerationConfig(decoder_start_token_id=_decoder_start(model) if model.config.is_encoder_decoder else None)


def _decoder_start(model: Any) -> int:
    configs = model.config, model.config.get_text_config(decoder=True)
    keys = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    stated = (getattr(config, key, None) for key in keys for config in configs)
    return next((token for token in stated if isinstance(token, int)), 0)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(name in checkpoint.files for name in VOCABULARIES)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with quietly():
        return tokenizer.load_tokenizer(checkpoint.files, str(checkpoint.folder))
