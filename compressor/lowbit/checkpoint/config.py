"""Read `config.json`, and mend the slips of hand editing that transformers would refuse, such as quoted numbers."""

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
MOST_SLIPS = 1000
# transformers builds an object for each of these, before anything compares the config with the weights.
_COUNTS = {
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
    """The config from `path`, mended, and without the local path that transformers 4 recorded in it."""
    # The compression block may name every expert, and is not given to transformers, which is slow to copy values.
    if _count_values(config | {"quantization_config": None}) > MOST_VALUES:
        raise InputError(f"{path} has more values than the limit of {MOST_VALUES:,}. Check that it is the right file.")
    suspects = list(itertools.islice(_suspects(config, {"": config}), MOST_SLIPS + 1))
    if len(suspects) > MOST_SLIPS:
        raise InputError(f"{path} has more quoted numbers than the limit of {MOST_SLIPS:,}. Remove the quotes.")
    for sections, key, meant in suspects:
        section = [*sections.values()][-1]
        section[key] = _mended(sections, key, section[key], meant)
    for section in _sections(config):
        _check_counts(section, path)
        if _is_local_path(section.get("_name_or_path")):
            del section["_name_or_path"]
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
    for (key, value), (keys, most) in itertools.product(section.items(), _COUNTS.items()):
        numbers = value if isinstance(value, list) else [value]
        if keys.fullmatch(key) and any(isinstance(number, int) and number > most for number in numbers):
            raise InputError(f"{path}: {key} is {value!s:.40}, past the limit of {most:,}. Use the model's own config.")


def _is_local_path(name: Any) -> bool:
    """Anything but a hub id. A short relative path looks like one, and tells nothing of the machine."""
    return isinstance(name, str) and bool(name) and not is_hub_id(name)


def _suspects(section: dict[str, Any], sections: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Values that look like slips: the sections that lead to each, its key, and what was probably meant."""
    for key, value in section.items():
        if isinstance(value, dict) and key not in sections:
            yield from _suspects(value, sections | {key: value})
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


def _mended(sections: dict[str, Any], key: str, value: Any, meant: Any) -> Any:
    """`meant` if transformers refuses `value` in this place. It is slow to import, so only suspects get here."""
    import torch
    import transformers
    from huggingface_hub.dataclasses import type_validator

    kind: Any = transformers.LlamaConfig  # stands in for a model with code of its own, which uses the usual keys
    for name, section in sections.items():
        if name in _UNTYPED_SECTIONS:
            return meant if isinstance(value, str) else value
        if known := str(section.get("model_type")) in transformers.CONFIG_MAPPING:
            kind = transformers.CONFIG_MAPPING[section["model_type"]]
        elif name in kind.sub_configs:
            usual = transformers.SiglipVisionConfig if "vision" in name else transformers.LlamaConfig
            kind, known = kind.sub_configs[name] if dataclasses.is_dataclass(kind.sub_configs[name]) else usual, True
        elif name and "model_type" not in section:
            return value  # free-form data, such as id2label or task_specific_params
    if key == "hidden_act":
        return meant if known and meant in transformers.activations.ACT2CLS else value
    if key in _NAME_KEYS:
        return meant if meant == "auto" or isinstance(getattr(torch, meant, None), torch.dtype) else value
    types = {field.name: field.type for each in (transformers.LlamaConfig, kind) for field in dataclasses.fields(each)}
    try:
        type_validator(key, value, (_UNTYPED_KEYS | types).get(kind.attribute_map.get(key, key), Any))
    except TypeError:
        return meant
    return value
