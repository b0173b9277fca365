"""Qwen2 to Qwen3.5. From Qwen3-Next on, most blocks have gated linear attention (DeltaNet)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lowbit.checkpoint.rewrite import Rewrite, Split, Swap
from lowbit.targets.gguf.architectures import parts
from lowbit.targets.gguf.architectures.parts import Architecture, mlp, within
from lowbit.targets.gguf.rope import Rope, SectionedRope
from lowbit.targets.gguf.settings import (
    LINEAR,
    SSM_GROUPS,
    SSM_HEADS,
    SSM_KERNEL,
    SSM_STATE,
    SSM_WIDTH,
    Assumed,
    Bidirectional,
    Config,
    DraftBlock,
    Heads,
    IgnoredWindow,
    Key,
    Keys,
    Setting,
    period_of,
    periodic_types,
    require_both,
)
from lowbit.targets.gguf.tensors import Draft, Naming, norms_plus_one, recurrent


class DeltaNet(Setting):
    """Qwen's gated linear attention, in all blocks but every Nth. Its keys and values have heads of one size."""

    _KEYS: Mapping[str, str] = {
        "linear_conv_kernel_dim": SSM_KERNEL,
        "linear_key_head_dim": SSM_STATE,
        "linear_num_key_heads": SSM_GROUPS,
        "linear_num_value_heads": SSM_HEADS,
    }

    def write(self, config: Any, keys: Keys) -> None:
        require_both(keys, config, LINEAR)
        keys.values |= {key: getattr(config, name) for name, key in self._KEYS.items()}
        keys.values[SSM_WIDTH] = config.linear_num_value_heads * config.linear_value_head_dim
        keys.values["full_attention_interval"] = period_of(config.layer_types)

    def read(self, keys: Keys, config: Config) -> None:
        config |= {name: keys.get(key) for name, key in self._KEYS.items()}
        config["linear_value_head_dim"] = keys.get(SSM_STATE)
        period = keys.get("full_attention_interval", int, 4)
        config["layer_types"] = periodic_types(period, config["num_hidden_layers"], LINEAR)


def shared_gate_vector(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """The shared expert's gate has one row, which the file holds as a vector."""
    return replace(rewrite, shapes=((1, -1), (-1,))) if name == "ffn_gate_inp_shexp.weight" else rewrite


def tiled_values(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """Linear attention's value heads go from [key head, copy] to [copy, key head] order."""
    groups = max(keys.get(SSM_GROUPS), 1)
    sides = (1, groups, keys.get(SSM_HEADS) // groups, -1)
    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):  # the queries and keys come first
        return replace(rewrite, swap=Swap(sides, 2 * groups * keys.get(SSM_STATE)))
    by_head = ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias")
    return replace(rewrite, swap=Swap(sides)) if name in by_head else rewrite


def split_qkvz(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """Qwen3-Next has each key head's queries, keys, values and gates together."""
    key = keys.get(SSM_STATE)
    values = key * keys.get(SSM_HEADS) // max(keys.get(SSM_GROUPS), 1)
    return replace(rewrite, split=Split((key, key, values, values))) if name == "attn_qkv.weight" else rewrite


_SHARED_EXPERT = mlp("mlp.shared_expert", "_shexp") | {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
_HYBRID = parts.NORMS_BY_PLACE | parts.ATTENTION | parts.QK_NORMS | within("linear_attn", parts.STATE_SPACE)
_JOINED_INPUTS = within("linear_attn", {"in_proj_qkvz": ("attn_qkv", "attn_gate"), "in_proj_ba": "ssm_ba"})
_INPUTS = within(
    "linear_attn",
    {"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"},
)
_DRAFT = Draft(
    "mtp_num_hidden_layers",
    "mtp.layers.0.",
    {
        "mtp.fc": "eh_proj",
        "mtp.pre_fc_norm_embedding": "enorm",
        "mtp.pre_fc_norm_hidden": "hnorm",
        "mtp.norm": "shared_head_norm",
    },
)
_QWEN35 = Naming(
    _HYBRID | _INPUTS | mlp("mlp"),
    transforms=(norms_plus_one, recurrent, tiled_values, shared_gate_vector),
    draft=_DRAFT,
    reoriented=r".*\.linear_attn\.out_proj\.weight",
)

_POSITIONS = (Rope(), IgnoredWindow(), Bidirectional())
_SHARED_ROUTING = (*parts.NARROW_ROUTING, Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length"))
_QWEN35_DECODER = (
    *parts.SIZES,
    parts.RMS_NORM,
    Heads(),
    DraftBlock(_DRAFT.count_field),
    DeltaNet(),
    SectionedRope(partial=True),
)

RECORDS = {
    "qwen2": Architecture("qwen2", Naming(parts.LLAMA, biased=parts.QKV_BIASES), (*parts.EVEN_DECODER, *_POSITIONS)),
    "qwen3": Architecture("qwen3", Naming(parts.LLAMA | parts.QK_NORMS), (*parts.DECODER, *_POSITIONS)),
    "qwen3_moe": Architecture(
        "qwen3moe",
        Naming(parts.NORMS | parts.ATTENTION | parts.QK_NORMS | parts.MIXTURE),
        (*parts.DECODER, *_POSITIONS, *parts.NARROW_ROUTING, Assumed("norm_topk_prob", True)),
    ),
    "qwen3_next": Architecture(
        "qwen3next",
        Naming(
            _HYBRID | _JOINED_INPUTS | parts.MIXTURE | _SHARED_EXPERT,
            transforms=(norms_plus_one, recurrent, split_qkvz, shared_gate_vector),
        ),
        (*parts.DECODER, DeltaNet(), Rope(partial=True), *_SHARED_ROUTING),
    ),
    "qwen3_5_text": Architecture("qwen35", _QWEN35, (*_QWEN35_DECODER, parts.MLP_WIDTH)),
    "qwen3_5_moe_text": Architecture(
        "qwen35moe",
        replace(_QWEN35, block=_HYBRID | _INPUTS | parts.MIXTURE | _SHARED_EXPERT),
        (*_QWEN35_DECODER, *_SHARED_ROUTING),
    ),
}
