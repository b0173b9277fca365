"""Read `config.json` within size limits, and repair hand edits that transformers refuses, such as quoted numbers."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.names import is_hub_id
from lowbit.errors import InputError

LARGEST_CONFIG = 16_000_000
MOST_VALUES = 300_000  # a classifier lists its labels twice
MOST_REPAIRS = 1000
# transformers builds an object for each of these, before anything compares the config with the weights.
_COUNT_LIMITS = {
    re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?"): 2048,
    re.compile(r"(num|n)_(\w+_)?experts"): 65_536,
    re.compile(r"num_labels"): 100_000,
}
_INTEGER_KEYS = re.compile(r"num_.*|.*_(size|layers|heads|dim|rank|experts|embeddings|token_id|tp|window)")
_FLOAT_KEYS = re.compile(r"factor|.*_(eps|theta|range|dropout|factor)")
_LABEL_MAPS = ("id2label", "label2id")
_NAME_KEYS = ("dtype", "torch_dtype", "hidden_act")
# Sections and keys that transformers reads without declaring their types.
_UNTYPED_SECTIONS = ("rope_parameters", "rope_scaling", "quantization_config")
_UNTYPED_KEYS = {"rope_theta": float, "partial_rotary_factor": float, "num_labels": int}


def read_config(path: Path) -> dict[str, Any]:
    return checked_config(read_json(path, LARGEST_CONFIG), path)


def checked_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """`config` with its typos repaired, and without the local path that transformers 4 recorded in it."""
    # transformers is slow to copy a large config. quantization_config may name every expert, but is not passed to it.
    if _count_values(config | {"quantization_config": None}) > MOST_VALUES:
        raise InputError(f"{path} has more values than the limit of {MOST_VALUES:,}. Check that it is the right file.")
    typos = list(itertools.islice(_likely_typos(config, {"": config}), MOST_REPAIRS + 1))
    if len(typos) > MOST_REPAIRS:
        raise InputError(f"{path} has more quoted numbers than the limit of {MOST_REPAIRS:,}. Remove the quotes.")
    for sections, key, intended in typos:
        section = [*sections.values()][-1]
        section[key] = _repaired(sections, key, section[key], intended)
    for section in _sections(config):
        _check_counts(section, path)
        if (name := section.get("_name_or_path")) and isinstance(name, str) and not is_hub_id(name):
            del section["_name_or_path"]  # a short relative path passes for a hub id, but reveals nothing private
    return config


def _count_values(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count_values, children))


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key not in _LABEL_MAPS:
            yield from _sections(value)


def _check_counts(section: dict[str, Any], path: Path) -> None:
    for (key, value), (keys, most) in itertools.product(section.items(), _COUNT_LIMITS.items()):
        numbers = value if isinstance(value, list) else [value]
        if keys.fullmatch(key) and any(isinstance(number, int) and number > most for number in numbers):
            raise InputError(f"{path}: {key} is {value!s:.40}, past the limit of {most:,}. Use the model's own config.")


def _likely_typos(section: dict[str, Any], sections: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Quoted or miscased values, as (the enclosing sections, the key, the value that was probably intended)."""
    for key, value in section.items():
        if isinstance(value, dict) and key not in sections:
            yield from _likely_typos(value, sections | {key: value})
        elif isinstance(value, str | float):
            word = str(value).strip().lower()
            if _INTEGER_KEYS.fullmatch(key) and re.fullmatch(r"-?[0-9]{1,18}(\.0*)?", word):
                yield sections, key, int(word.partition(".")[0])
            elif isinstance(value, float):
                continue
            elif _FLOAT_KEYS.fullmatch(key) and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?(e[-+]?[0-9]{1,2})?", word):
                yield sections, key, float(word)
            elif key.startswith(("tie_", "use_")) and word in ("true", "false"):
                yield sections, key, word == "true"
            elif key in _NAME_KEYS and word != value:
                yield sections, key, word


def _repaired(sections: dict[str, Any], key: str, value: Any, intended: Any) -> Any:
    """`intended` if transformers refuses `value` under this key, or else `value`. Only a typo costs these imports."""
    import torch
    import transformers
    from huggingface_hub.dataclasses import type_validator

    kind: Any = transformers.LlamaConfig  # for a model with remote code, which mostly has Llama's keys
    for name, section in sections.items():
        if name in _UNTYPED_SECTIONS:
            return intended if isinstance(value, str) else value
        if known := str(section.get("model_type")) in transformers.CONFIG_MAPPING:
            kind = transformers.CONFIG_MAPPING[section["model_type"]]
        elif name in kind.sub_configs:
            usual = transformers.SiglipVisionConfig if "vision" in name else transformers.LlamaConfig
            kind, known = kind.sub_configs[name] if dataclasses.is_dataclass(kind.sub_configs[name]) else usual, True
        elif name and "model_type" not in section:
            return value  # free-form data, such as id2label or task_specific_params
    if key == "hidden_act":
        return intended if known and intended in transformers.activations.ACT2CLS else value
    if key in _NAME_KEYS:
        return intended if intended == "auto" or isinstance(getattr(torch, intended, None), torch.dtype) else value
    types = {field.name: field.type for each in (transformers.LlamaConfig, kind) for field in dataclasses.fields(each)}
    try:
        type_validator(key, value, (_UNTYPED_KEYS | types).get(kind.attribute_map.get(key, key), Any))
    except TypeError:
        return intended
    return value
