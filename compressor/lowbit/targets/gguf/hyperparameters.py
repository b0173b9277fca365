"""Convert between transformers' config and GGUF's keys.

A config is written, and read back as llama.cpp would take it. If any field has changed, the model is refused. So a
setting that a GGUF cannot carry is caught even if lowbit has never heard of it.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lowbit.errors import InputError
from lowbit.targets.gguf.architectures import architecture_of, model_type_of
from lowbit.targets.gguf.architectures.parts import Architecture
from lowbit.targets.gguf.rope import rotation
from lowbit.targets.gguf.settings import FULL, POOLING, BadKey, Config, Keys, head_size, unsupported

# Fields for training, for generation or for another head. The view deals with draft blocks.
_IRRELEVANT = re.compile(
    r".*(dropout(_prob)?|pdrop|token_id)|initializer_range|use_cache|pretraining_tp|summary_.*"
    r"|output_router_logits|router_aux_loss_coef|router_jitter_noise|.*(mtp|nextn)_.*"
)
# llama.cpp has GELU's tanh form alone, which is within 0.0005 of the exact one.
_SAME_ACTIVATIONS = {"swish": "silu", **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu")}


def from_config(config: Mapping[str, Any]) -> Keys:
    """Raises InputError if llama.cpp would compute something else from the keys."""
    from lowbit.models.skeleton import checked_parse  # only transformers knows the defaults

    architecture, parsed = architecture_of(config), checked_parse(config)
    keys = Keys(architecture.name)
    if config.get("per_layer_config") and "per_layer_config" not in _exempt_fields(architecture):
        raise unsupported(keys, "one config for all blocks", "per_layer_config")
    try:
        for setting in architecture.settings:
            setting.write(parsed, keys)
        kept = {"model_type": config["model_type"], "tie_word_embeddings": parsed.tie_word_embeddings}
        assumed = checked_parse(_read(architecture, keys, kept))
        difference = next(_differences(architecture, assumed, parsed), None)
    except BadKey as error:
        raise InputError(f"config.json gives {error}, which llama.cpp cannot take. Use another format.") from None
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:  # transformers checks few values
        raise InputError(
            f"config.json has a value that the model cannot run with ({error!r:.80}). Correct it."
        ) from None
    if difference:
        raise unsupported(keys, *difference)
    return keys


def to_config(keys: Keys) -> Config:
    """The config under which transformers computes what llama.cpp does with a file. Raises BadKey."""
    from lowbit.models.skeleton import class_name

    kind, architecture = model_type_of(keys)
    has_head = "output.weight" in keys.tensors
    is_embedder = architecture.is_encoder or (keys.get(POOLING, int, 0) and not has_head)
    start = {"model_type": kind, "architectures": [class_name(kind, not is_embedder)], "pad_token_id": None}
    return _read(architecture, keys, start | {"tie_word_embeddings": not has_head})


def _read(architecture: Architecture, keys: Keys, config: Config) -> Config:
    for setting in architecture.settings:
        setting.read(keys, config)
    return config


def _exempt_fields(architecture: Architecture) -> set[str]:
    return {name for setting in architecture.settings for name in setting.exempt_fields()}


def _differences(architecture: Architecture, assumed: Any, found: Any) -> Iterator[tuple[str, object]]:
    """Each field in which two parsed configs differ: its name and assumed value, and the value found."""
    import transformers

    exempt = _exempt_fields(architecture) | {f.name for f in dataclasses.fields(transformers.PreTrainedConfig)}
    names = [f.name for f in dataclasses.fields(found) if f.name not in exempt and not _IRRELEVANT.fullmatch(f.name)]
    for ours, theirs in zip(_by_block(assumed), _by_block(found), strict=False):
        for name in (*names, "head_dim", "is_causal"):
            if not is_same(expected := _value(ours, name), value := _value(theirs, name)):
                yield f"{name}: {expected}", value
    if "rope_parameters" in exempt:
        for layer_type in set(getattr(found, "layer_types", None) or [FULL]):
            if not is_same(rotation(assumed, layer_type), rotation(found, layer_type), 1e-3):
                yield f"rope_parameters: {assumed.rope_parameters}", found.rope_parameters


def _by_block(config: Any) -> list[Any]:
    """A config for each block, if it may give them different values."""
    is_varied = getattr(config, "is_heterogeneous", False)
    return list(config.per_layer_config) if is_varied else [config]


def _value(config: Any, name: str) -> Any:
    value = head_size(config) if name == "head_dim" else getattr(config, name, name == "is_causal")
    return _SAME_ACTIVATIONS.get(value, value) if isinstance(value, str) else value


def is_same(a: Any, b: Any, tolerance: float = 1e-5) -> bool:
    """Whether two values differ by no more than float32's rounding. None, 0 and an empty list all stand for none."""
    if isinstance(a, bool) or not (a and b):
        return bool(a) == bool(b)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(is_same(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=tolerance)
    return bool(a == b)
