"""The settings of a model that GGUF keys carry. Each is written from a config, and read back as llama.cpp takes it.

A setting need not check its config. `hyperparameters.py` reads the keys back, and refuses a model that has changed.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowbit.errors import InputError

Config = dict[str, Any]  # as in config.json. A setting is written from transformers' parsed form, with every default

BLOCKS, WIDTH, CONTEXT = "block_count", "embedding_length", "context_length"
HEADS, KV_HEADS, HEAD_SIZE = "attention.head_count", "attention.head_count_kv", "attention.key_length"
FEED_FORWARD, EXPERTS, DRAFTS = "feed_forward_length", "expert_count", "nextn_predict_layers"
POOLING = "pooling_type"
WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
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

    def get(self, key: str, kind: type = int, default: Any = None) -> Any:
        """A value, with its type and range checked. Of a list by block, it is the largest."""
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
        if type(value) is not kind or (kind is not str and not 0 <= value <= most):
            raise BadKey(f"{self.architecture}.{key} as {value!r:.40}")
        return float(f"{value:.7g}") if kind is float else value  # float32 has no more digits


class BadKey(Exception):
    """A key is absent, or has a value that lowbit does not take."""


def unsupported(keys: Keys, assumed: str, found: object) -> InputError:
    return InputError(
        f"llama.cpp runs '{keys.architecture}' with {assumed:.300}, and this model has {found!s:.300}, so its GGUF "
        "would be wrong. Use another format."
    )


def every(period: int, blocks: int, others: str) -> list[str]:
    """Types of layer in which each block at a multiple of `period` has full attention. With 0, none has."""
    return [others if not period or i % period else FULL for i in range(1, blocks + 1)]


def period_of(layer_types: Sequence[str]) -> int:
    return layer_types.index(FULL) + 1 if FULL in layer_types else len(layer_types) + 1


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


class Setting:
    def write(self, config: Any, keys: Keys) -> None:
        """Add to `keys`, or replace what an earlier setting wrote."""

    def read(self, keys: Keys, config: Config) -> None:
        """Add to `config`, or replace what an earlier setting read."""

    def spared(self) -> Collection[str]:
        """Fields of the config that need not come back the same, since another form computes the same."""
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
    """A field that says only whether the model has tensors whose GGUF names end so."""

    field: str
    ending: str

    def read(self, keys: Keys, config: Config) -> None:
        config[self.field] = any(name.endswith(self.ending) for name in keys.tensors)

    def spared(self) -> Collection[str]:
        return [self.field]


@dataclass(frozen=True)
class Unused(Setting):
    """Fields that change nothing in this family."""

    fields: tuple[str, ...]

    def spared(self) -> Collection[str]:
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

    def spared(self) -> Collection[str]:
        return "sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "max_position_embeddings"


@dataclass(frozen=True)
class Windows(Setting):
    """A sliding window in all blocks but every Nth."""

    period: int  # llama.cpp's default

    def write(self, config: Any, keys: Keys) -> None:
        keys.values[WINDOW] = config.sliding_window or 0
        if config.layer_types != every(self.period, config.num_hidden_layers, SLIDING):
            keys.values[_PATTERN] = period_of(config.layer_types)

    def read(self, keys: Keys, config: Config) -> None:
        is_ignored = isinstance(keys.values.get(_PATTERN), list)
        window, period = keys.get(WINDOW, int, 0), self.period if is_ignored else keys.get(_PATTERN, int, self.period)
        config["sliding_window"] = window or None
        config["layer_types"] = every(period if window else 1, keys.get(BLOCKS), SLIDING)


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


class ExpertGroups(Setting):
    """DeepSeek's router first chooses among groups of experts. To choose them all is to have no groups."""

    def write(self, config: Any, keys: Keys) -> None:
        if config.topk_group < config.n_group:
            keys.values |= {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}

    def read(self, keys: Keys, config: Config) -> None:
        config["n_group"] = keys.get("expert_group_count", int, 0) or 1
        config["topk_group"] = keys.get("expert_group_used_count", int, 0) or 1

    def spared(self) -> Collection[str]:
        return "n_group", "topk_group"


class DeltaNet(Setting):
    """Qwen's gated linear attention, in all blocks but every Nth. Its keys and values have heads of one size."""

    _KEYS: Mapping[str, str] = {
        "linear_conv_kernel_dim": SSM_KERNEL,
        "linear_key_head_dim": SSM_STATE,
        "linear_num_key_heads": SSM_GROUPS,
        "linear_num_value_heads": SSM_HEADS,
    }

    def write(self, config: Any, keys: Keys) -> None:
        keys.values |= {key: getattr(config, name) for name, key in self._KEYS.items()}
        keys.values[SSM_WIDTH] = config.linear_num_value_heads * config.linear_value_head_dim
        keys.values["full_attention_interval"] = period_of(config.layer_types)

    def read(self, keys: Keys, config: Config) -> None:
        config |= {name: keys.get(key) for name, key in self._KEYS.items()}
        config["linear_value_head_dim"] = keys.get(SSM_STATE)
        config["layer_types"] = every(keys.get("full_attention_interval", int, 4), config["num_hidden_layers"], LINEAR)


class LatentAttention(Setting):
    """DeepSeek's. To llama.cpp it is attention with one head of keys and values, which is the latent vector."""

    def write(self, config: Any, keys: Keys) -> None:
        keys.values |= {
            HEADS: config.num_attention_heads,
            KV_HEADS: 1,
            HEAD_SIZE: config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
        }

    def read(self, keys: Keys, config: Config) -> None:
        # llama.cpp takes a model of these sizes for one that has no latent queries.
        is_lite = keys.get(BLOCKS) in (26, 27) or (keys.get(BLOCKS), config["vocab_size"]) == (48, 128256)
        rotated = keys.get("rope.dimension_count")
        config |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), keys.get(HEADS)) | {
            "head_dim": rotated,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": keys.get("attention.key_length_mla") - rotated,
            "v_head_dim": keys.get("attention.value_length_mla"),
            "q_lora_rank": None if is_lite else keys.get("attention.q_lora_rank") or None,
            "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        }


class Gemma4Blocks(Setting):
    """Blocks with a sliding window have heads of their own, and those that reuse keys may have a wider MLP."""

    _SHARED = "attention.shared_kv_layers"

    def write(self, config: Any, keys: Keys) -> None:
        blocks, sliding = list(config.per_layer_config), [kind == SLIDING for kind in config.layer_types]
        own = len(blocks) - config.num_kv_shared_layers
        if config.hidden_size_per_layer_input and (rows := config.vocab_size_per_layer_input) != config.vocab_size:
            raise unsupported(keys, f"vocab_size_per_layer_input: {config.vocab_size}", rows)
        widths = [
            config.intermediate_size * (1 + (config.use_double_wide_mlp and i >= own)) for i in range(len(blocks))
        ]
        keys.values |= {HEADS: config.num_attention_heads, KV_HEADS: [block.num_key_value_heads for block in blocks]}
        keys.values |= {FEED_FORWARD: widths, _PATTERN: sliding, self._SHARED: config.num_kv_shared_layers}
        for suffix, block in (("", blocks[-1]), ("_swa", blocks[0])):
            names = (HEAD_SIZE, "attention.value_length", "rope.dimension_count")
            keys.values |= {name + suffix: block.head_dim for name in names}

    def read(self, keys: Keys, config: Config) -> None:
        sliding, kv_heads, widths = keys.listed(_PATTERN, bool), keys.listed(KV_HEADS), keys.listed(FEED_FORWARD)
        first_full = next((i for i, slides in enumerate(sliding) if not slides), 0)
        full = {"head_dim": keys.get(HEAD_SIZE), "num_key_value_heads": kv_heads[-1]}
        config |= {
            "layer_types": [SLIDING if slides else FULL for slides in sliding],
            "num_attention_heads": keys.get(HEADS),
            "num_key_value_heads": kv_heads[0],
            "head_dim": keys.get(f"{HEAD_SIZE}_swa"),
            "per_layer_config": {str(i): full for i, slides in enumerate(sliding) if not slides},
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in keys.tensors,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": keys.get(self._SHARED, int, 0),
            "vocab_size_per_layer_input": config["vocab_size"],
        }

    def spared(self) -> Collection[str]:
        return "attention_k_eq_v", "use_double_wide_mlp", "vocab_size_per_layer_input"


class ConvolutionBlocks(Setting):
    """LFM2's. A block with a short convolution states no heads for keys and values."""

    def write(self, config: Any, keys: Keys) -> None:
        keys.values[KV_HEADS] = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
        if getattr(config, "block_auto_adjust_ff_dim", False):
            width, multiple = 2 * config.intermediate_size // 3, config.block_multiple_of
            if config.block_ffn_dim_multiplier is not None:
                width = math.ceil(int(config.block_ffn_dim_multiplier * width) / multiple) * multiple
            keys.values[FEED_FORWARD] = width

    def read(self, keys: Keys, config: Config) -> None:
        config["layer_types"] = [FULL if heads else "conv" for heads in keys.listed(KV_HEADS)]
        config["block_auto_adjust_ff_dim"] = False

    def spared(self) -> Collection[str]:
        widths = "intermediate_size", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"
        return *widths, "full_attn_idxs"


@dataclass(frozen=True)
class MambaBlocks(Setting):
    """Nemotron-H's. A block has attention or an MLP, and states its size, or else it is a Mamba-2 block."""

    mlp: str  # transformers' name for the type of its MLPs

    def write(self, config: Any, keys: Keys) -> None:
        width = config.moe_intermediate_size if self.mlp == "moe" else config.intermediate_size
        keys.values[KV_HEADS] = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
        keys.values[FEED_FORWARD] = [width * (kind not in (FULL, LINEAR)) for kind in config.layer_types]
        keys.values[SSM_WIDTH] = config.mamba_num_heads * config.mamba_head_dim

    def read(self, keys: Keys, config: Config) -> None:
        sizes = zip(keys.listed(KV_HEADS), keys.listed(FEED_FORWARD), strict=True)
        config["layers_block_type"] = [self.mlp if width else FULL if heads else LINEAR for heads, width in sizes]
        config["mamba_head_dim"] = keys.get(SSM_WIDTH) // max(keys.get(SSM_HEADS), 1)


class GPT2Width(Setting):
    def write(self, config: Any, keys: Keys) -> None:
        keys.values[FEED_FORWARD] = config.n_inner or 4 * config.n_embd

    def read(self, keys: Keys, config: Config) -> None:
        config["n_inner"] = keys.get(FEED_FORWARD)

    def spared(self) -> Collection[str]:
        return ["n_inner"]
