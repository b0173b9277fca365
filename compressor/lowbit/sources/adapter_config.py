"""`adapter_config.json`: the settings that decide a merge, and those under which no merge is right."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import ADAPTER_CONFIG
from lowbit.errors import InputError
from lowbit.recipe.patterns import MOST_CONFIG_PATTERNS, Expression

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and compress the result."
_UNMERGED = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_VARIANT = re.compile(r"use_.*|.*_config")  # how PEFT names the keys of each new variant
_HARMLESS = ("use_rslora", "use_dora", "runtime_config", "eva_config", "velora_config", "megatron_config")
# The others, such as PiSSA and LoftQ, change the base's weights too. Once converted, an adapter says `true`.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica")
_OF_OTHER_STARTS = ("loftq_config", "corda_config", "astra_config", "lora_ga_config")


class LoraConfig(BaseModel):
    """Ranks are not among these, since each layer's tensors show its own."""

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
        return (
            next((x for key, x in stated.items() if module.endswith(key)), []) if isinstance(stated, dict) else stated
        )

    def trains_a_copy(self, module: str) -> bool:
        """Whether a saved module was cut loose from any that shared its weight."""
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
    if str(start := config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        yield f"init_lora_weights {start!s:.40}"
    for key, value in config.items():
        if value and (key in _UNMERGED or (_VARIANT.fullmatch(key) and key not in (*_HARMLESS, *_OF_OTHER_STARTS))):
            yield key
