"""Read a PEFT adapter's folder: its tensors, its side files such as a tokenizer, and its `adapter_config.json`."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from lowbit.checkpoint.config import LARGEST_CONFIG
from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint, Origin, list_files, stamps_of
from lowbit.checkpoint.header import read_header, read_pickle_header
from lowbit.checkpoint.manifest import AdapterRecord
from lowbit.checkpoint.names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    MANIFEST,
    VOCABULARIES,
    is_tokenizer,
    is_weights,
)
from lowbit.errors import InputError
from lowbit.recipe.patterns import MOST_CONFIG_PATTERNS, Expression

_LEGAL = re.compile(r"(?i)(LICEN[CS]E|NOTICE)([^/]*)|[^/]*(?:LICEN[CS]E|NOTICE|COPYING|USE.POLICY)[^/]*")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
_PROCESSOR = "processor_config.json"
MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and compress the result."
# Keys that turn on a variant of LoRA. Any variant is refused, unless it is known to merge as plain LoRA or DoRA does.
_VARIANT = re.compile(r"use_.*|.*_config|layer_replication|alora_invocation_tokens")
_MERGEABLE_KEYS = ("use_rslora", "use_dora", "runtime_config", "eva_config", "velora_config", "megatron_config")
# Other values of `init_lora_weights`, such as PiSSA and LoftQ, change the base too. A converted adapter says `true`.
_MERGEABLE_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica")
_INIT_KEYS = ("loftq_config", "corda_config", "astra_config", "lora_ga_config")


def open_adapter(folder: Path) -> Checkpoint:
    files = list_files(folder) if (folder / ADAPTER_CONFIG).is_file() else {}
    weights = next((name for name in ADAPTER_WEIGHTS if name in files), None)
    if not files:
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}. Give the folder in which PEFT saved the adapter.")
    if weights is None:
        raise InputError(
            f"{folder} holds an adapter's {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}. Add that file. If the "
            f"adapter is merged into weights beside it, remove {ADAPTER_CONFIG}."
        )
    stamps, config = stamps_of(files), read_json(files[ADAPTER_CONFIG], LARGEST_CONFIG)
    tensors = (read_pickle_header if weights.endswith(".bin") else read_header)(files[weights])
    return Checkpoint(folder, files, config, [weights], tensors, stamps)


def with_adapter(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """The files that were saved with an adapter take the place of the base's. Licences and notices of both stay."""
    files = {name: path for name, path in base.files.items() if name not in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)}
    brought = {name: path for name, path in adapter.files.items() if _is_side_file(name) and path != files.get(name)}
    if not brought.keys().isdisjoint(VOCABULARIES):  # training may have added tokens
        files = {name: path for name, path in files.items() if not is_tokenizer(name) or _TEMPLATE.fullmatch(name)}
    if any(map(_TEMPLATE.fullmatch, brought)) or _sets_any(brought, "tokenizer_config.json", "chat_template"):
        files = {name: path for name, path in files.items() if not _TEMPLATE.fullmatch(name)}
    if "preprocessor_config.json" in brought and _sets_any(files, _PROCESSOR, "image_processor", "feature_extractor"):
        del files[_PROCESSOR]  # which transformers would prefer
    for name in sorted(brought.keys() & files.keys()):
        if (legal := _LEGAL.fullmatch(name)) and sha256(files[name]) != sha256(brought[name]):
            start, end = (legal[1].upper(), legal[2]) if legal[1] else ("LICENSE", f"-{name}")
            spare = (start + "-base" * n + end for n in itertools.count(1))
            files[next(kept for kept in spare if kept not in files and kept not in brought)] = files[name]
    return replace(base, files=dict(sorted((files | brought).items())), adapter=adapter)


def _is_side_file(name: str) -> bool:
    return not (is_weights(name) or name.lower() in (CONFIG, MANIFEST, CARD.lower()))


def _sets_any(files: Mapping[str, Path], name: str, *keys: str) -> bool:
    return name in files and any(map(read_json(files[name]).get, keys))


def record_of(origin: Origin, adapter: Checkpoint) -> AdapterRecord:
    return AdapterRecord(id=origin.hub_id, revision=origin.revision, sha256=sha256(adapter.files[adapter.shards[0]]))


class LoraConfig(BaseModel):
    """The settings that affect a merge. Ranks are left out, since each layer's tensors show its rank."""

    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    fan_in_fan_out: bool | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def scale(self, module: str, rank: int) -> float:
        alpha = next((alpha for pattern, alpha in self.alphas if pattern.match(module)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @cached_property
    def alphas(self) -> list[tuple[Expression, float]]:
        return [(Expression(rf"(.*\.)?({key})$"), alpha) for key, alpha in (self.alpha_pattern or {}).items()]

    def targets(self, parameter: str) -> bool:
        return f".{parameter}".endswith(tuple(f".{key}" for key in self.target_parameters or ()))

    def tokens(self, module: str) -> list[int]:
        """The indices of a module's trained rows."""
        stated = self.trainable_token_indices or []
        if isinstance(stated, list):
            return stated
        return next((indices for key, indices in stated.items() if module.endswith(key)), [])

    def trains_a_copy(self, module: str) -> bool:
        """Whether a module of `modules_to_save` was trained as a copy, untied from any that shared its weight."""
        return not self.ensure_weight_tying and module.endswith(tuple(self.modules_to_save or ()))


def read_lora_config(adapter: Checkpoint) -> LoraConfig:
    path = adapter.files[ADAPTER_CONFIG]
    if obstacles := list(_obstacles(adapter.config)):
        raise InputError(
            *(f"{path} has {obstacle}, which lowbit cannot merge. {MERGE_WITH_PEFT}" for obstacle in obstacles)
        )
    try:
        config = LoraConfig.model_validate(adapter.config)
        if len(config.alpha_pattern or ()) > MOST_CONFIG_PATTERNS:
            raise InputError(f"{path} has more patterns than the limit of {MOST_CONFIG_PATTERNS:,}. Use wider ones.")
        _ = config.alphas
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. Correct it.") from None
    except re.error as error:
        raise InputError(f"{path}: a key of alpha_pattern is no regular expression ({error}). Correct it.") from None
    return config


def _obstacles(config: Mapping[str, Any]) -> Iterator[str]:
    if str(kind := config.get("peft_type")).upper() != "LORA":
        yield f"peft_type {kind!s:.40}"
        return
    if str(init := config.get("init_lora_weights")).lower() not in _MERGEABLE_INITS:
        yield f"init_lora_weights {init!s:.40}"
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and key not in (*_MERGEABLE_KEYS, *_INIT_KEYS):
            yield key
