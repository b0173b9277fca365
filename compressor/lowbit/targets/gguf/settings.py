"""The settings of a model that GGUF keys carry. Each is written from a config, and read back as llama.cpp takes it.

A setting need not check its config. `hyperparameters.py` reads the keys back, and refuses a model that has changed.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowbit.errors import InputError

Config = dict[str, Any]  # as in config.json. A setting is written from transformers' parsed form, with every default

BLOCKS, WIDTH, CONTEXT = "block_count", "embedding_length", "context_length"
HEADS, KV_HEADS, HEAD_SIZE = "attention.head_count", "attention.head_count_kv", "attention.key_length"
FEED_FORWARD, EXPERTS, DRAFTS = "feed_forward_length", "expert_count", "nextn_predict_layers"
POOLING = "pooling_type"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SSM_KERNEL, SSM_STATE, SSM_WIDTH = "ssm.conv_kernel", "ssm.state_size", "ssm.inner_size"
SSM_GROUPS, SSM_HEADS = "ssm.group_count", "ssm.time_step_rank"
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # transformers' types of layer
_LIMITS = {BLOCKS: 512, EXPERTS: 512}  # llama.cpp's own
_LARGEST = 2**32 - 1


@dataclass
class Keys:
    """A GGUF's keys for its architecture, without the prefix that names it."""

    architecture: str
    values: dict[str, Any] = field(default_factory=dict)
    vectors: dict[str, Sequence[float]] = field(default_factory=dict)  # RoPE factors, which GGUF stores as tensors
    tensors: Collection[str] = ()  # the names of all the file's tensors, if it is being read
    warnings: list[str] = field(default_factory=list)  # from writing: where llama.cpp differs a little
    changed: dict[str, Any] = field(default_factory=dict)  # fields of the config that the keys give another value

    def get(self, key: str, kind: type = int, default: Any = None) -> Any:
        """A value, with its type and range checked. A per-block list gives its largest value."""
        value = self.values.get(key, default)
        if isinstance(value, list) and value:
            return max(self._checked(key, item, kind) for item in value)
        return self._checked(key, value, kind)

    def listed(self, key: str, kind: type = int, length: int | None = None) -> list[Any]:
        """A list, by default with a value for each block. One value stands for all."""
        value, length = self.values.get(key), length or self.get(BLOCKS)
        items = value if isinstance(value, list) and len(value) == length else [value] * length
        return [self._checked(key, item, kind) for item in items]

    def _checked(self, key: str, value: Any, kind: type) -> Any:
        most = _LIMITS.get(key, _LARGEST if kind is int else math.inf)
        if type(value) is not kind or (isinstance(value, int | float) and not 0 <= value <= most):
            raise BadKey(f"{self.architecture}.{key} as {value!r:.40}")
        return float(f"{value:.7g}") if isinstance(value, float) else value  # float32 has no more digits


class BadKey(Exception):
    """A key is absent, or has a value that lowbit does not take."""


def unsupported(keys: Keys, assumed: str, found: object) -> InputError:
    return InputError(
        f"llama.cpp runs '{keys.architecture}' with {assumed:.300}, and this model has {found!s:.300}, so its GGUF "
        "would be wrong. Use another format."
    )


def periodic_types(period: int, blocks: int, others: str) -> list[str]:
    """`layer_types` with full attention in every `period`th block, or in none if `period` is 0."""
    return [others if not period or i % period else FULL for i in range(1, blocks + 1)]


def period_of(layer_types: Sequence[str]) -> int:
    return layer_types.index(FULL) + 1 if FULL in layer_types else len(layer_types) + 1


def require_both(keys: Keys, config: Any, other: str) -> None:
    """llama.cpp keeps a cache for each of an architecture's two types of layer, and aborts if one has no blocks."""
    if not {FULL, other} <= set(config.layer_types):
        raise unsupported(keys, f"both {FULL} and {other} among its layer_types", sorted(set(config.layer_types)))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


class Setting:
    def write(self, config: Any, keys: Keys) -> None:
        """Add to `keys`, or replace what an earlier setting wrote."""

    def read(self, keys: Keys, config: Config) -> None:
        """Add to `config`, or replace what an earlier setting read."""

    def exempt_fields(self) -> Collection[str]:
        """Fields of the config that may differ when read back, since another form computes the same."""
        return ()


@dataclass(frozen=True)
class Key(Setting):
    """A field that is one key. `default` is llama.cpp's, and a default of 0 stands for `absent` in the config."""

    field: str
    key: str
    kind: type = int
    default: Any = None
    absent: Any = None

    def write(self, config: Any, keys: Keys) -> None:
        if (value := getattr(config, self.field, None)) is not None:
            keys.values[self.key] = self.kind(value)

    def read(self, keys: Keys, config: Config) -> None:
        value = keys.get(self.key, self.kind, self.default)
        config[self.field] = value if value or self.default != 0 else self.absent


@dataclass(frozen=True)
class Constant(Setting):
    """A key that has one value in this family. With any other, llama.cpp computes another model."""

    key: str
    value: int
    is_default: bool = True

    def write(self, config: Any, keys: Keys) -> None:
        keys.values[self.key] = self.value

    def read(self, keys: Keys, config: Config) -> None:
        if (found := keys.get(self.key, type(self.value), self.value if self.is_default else None)) != self.value:
            raise BadKey(f"{keys.architecture}.{self.key} as {found}")


@dataclass(frozen=True)
class Assumed(Setting):
    """A field that llama.cpp has built in, where transformers has another default. It may follow from the keys."""

    field: str
    value: Any | Callable[[Keys], Any]

    def read(self, keys: Keys, config: Config) -> None:
        config[self.field] = self.value(keys) if callable(self.value) else self.value


@dataclass(frozen=True)
class Flag(Setting):
    """A boolean field that is true if some GGUF tensor's name ends with `ending`."""

    field: str
    ending: str

    def read(self, keys: Keys, config: Config) -> None:
        config[self.field] = any(name.endswith(self.ending) for name in keys.tensors)

    def exempt_fields(self) -> Collection[str]:
        return [self.field]


@dataclass(frozen=True)
class Unused(Setting):
    """Fields that change nothing in this family."""

    fields: tuple[str, ...]

    def exempt_fields(self) -> Collection[str]:
        return self.fields


@dataclass(frozen=True)
class Heads(Setting):
    any_size: bool = True  # if false, llama.cpp divides the hidden size among the heads

    def write(self, config: Any, keys: Keys) -> None:
        keys.values |= {HEADS: config.num_attention_heads, KV_HEADS: config.num_key_value_heads}
        keys.values |= dict.fromkeys((HEAD_SIZE, "attention.value_length"), head_size(config))

    def read(self, keys: Keys, config: Config) -> None:
        heads = keys.get(HEADS)
        even = keys.get(WIDTH) // max(heads, 1)
        config |= {"num_attention_heads": heads, "num_key_value_heads": keys.get(KV_HEADS, int, heads)}
        config["head_dim"] = keys.get(HEAD_SIZE, int, even) if self.any_size else even


class Bidirectional(Setting):
    """`is_causal: false`, with which a decoder serves as an embedder."""

    def write(self, config: Any, keys: Keys) -> None:
        if not getattr(config, "is_causal", True):
            keys.values["attention.causal"] = False

    def read(self, keys: Keys, config: Config) -> None:
        if not keys.get("attention.causal", bool, True):
            config["is_causal"] = False


class IgnoredWindow(Setting):
    """llama.cpp ignores the sliding window. Up to its size, full attention is the same, so the context ends there."""

    def write(self, config: Any, keys: Keys) -> None:
        slides = SLIDING in (getattr(config, "layer_types", None) or [SLIDING])
        if slides and (window := config.sliding_window) and window < config.max_position_embeddings:
            keys.values[CONTEXT] = window
            keys.warnings.append(
                f"llama.cpp ignores this model's sliding window, so the GGUF states a context of {window:,} tokens, "
                f"and not {config.max_position_embeddings:,}."
            )

    def read(self, keys: Keys, config: Config) -> None:
        config["sliding_window"] = None

    def exempt_fields(self) -> Collection[str]:
        return "sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "max_position_embeddings"


@dataclass(frozen=True)
class Windows(Setting):
    """A sliding window in all blocks but every Nth."""

    period: int  # llama.cpp's default

    def write(self, config: Any, keys: Keys) -> None:
        require_both(keys, config, SLIDING)
        keys.values[WINDOW] = config.sliding_window
        if config.layer_types != periodic_types(self.period, config.num_hidden_layers, SLIDING):
            keys.values[PATTERN] = period_of(config.layer_types)

    def read(self, keys: Keys, config: Config) -> None:
        is_ignored = isinstance(keys.values.get(PATTERN), list)
        window, period = keys.get(WINDOW, int, 0), self.period if is_ignored else keys.get(PATTERN, int, self.period)
        config["sliding_window"] = window or None
        config["layer_types"] = periodic_types(period if window else 1, keys.get(BLOCKS), SLIDING)


@dataclass(frozen=True)
class DraftBlock(Setting):
    """A block for multi-token prediction, which GGUF counts as the last block. `field` says whether there is one."""

    field: str

    def write(self, config: Any, keys: Keys) -> None:
        if drafts := getattr(config, self.field, 0):
            keys.values |= {BLOCKS: config.num_hidden_layers + drafts, DRAFTS: drafts}

    def read(self, keys: Keys, config: Config) -> None:
        drafts = keys.get(DRAFTS, int, 0)
        config |= {self.field: drafts, "num_hidden_layers": keys.get(BLOCKS) - drafts}
