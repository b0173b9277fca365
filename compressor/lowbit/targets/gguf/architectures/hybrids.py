"""LFM2 and Nemotron-H, which have a convolution or Mamba-2 in most blocks, and attention in few."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lowbit.checkpoint.rewrite import Rewrite
from lowbit.targets.gguf.architectures import parts
from lowbit.targets.gguf.architectures.parts import Architecture, mlp, within
from lowbit.targets.gguf.rope import Rope
from lowbit.targets.gguf.settings import (
    FEED_FORWARD,
    FULL,
    KV_HEADS,
    LINEAR,
    SSM_GROUPS,
    SSM_HEADS,
    SSM_KERNEL,
    SSM_STATE,
    SSM_WIDTH,
    Config,
    Heads,
    Key,
    Keys,
    Setting,
    Unused,
    require_both,
)
from lowbit.targets.gguf.tensors import Naming, recurrent


class ConvolutionBlocks(Setting):
    """LFM2's layer types. A block with a short convolution states 0 KV heads."""

    def write(self, config: Any, keys: Keys) -> None:
        require_both(keys, config, "conv")
        keys.values[KV_HEADS] = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
        if getattr(config, "block_auto_adjust_ff_dim", False):
            width, multiple = 2 * config.intermediate_size // 3, config.block_multiple_of
            if config.block_ffn_dim_multiplier is not None:
                width = math.ceil(int(config.block_ffn_dim_multiplier * width) / multiple) * multiple
            keys.values[FEED_FORWARD] = width

    def read(self, keys: Keys, config: Config) -> None:
        config["layer_types"] = [FULL if heads else "conv" for heads in keys.listed(KV_HEADS)]
        config["block_auto_adjust_ff_dim"] = False

    def exempt_fields(self) -> Collection[str]:
        widths = "intermediate_size", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"
        return *widths, "full_attn_idxs"


@dataclass(frozen=True)
class MambaBlocks(Setting):
    """Nemotron-H's layer types. A block that states neither KV heads nor an MLP width is a Mamba-2 block."""

    mlp: str  # transformers' name for the type of its MLPs

    def write(self, config: Any, keys: Keys) -> None:
        require_both(keys, config, LINEAR)
        width = config.moe_intermediate_size if self.mlp == "moe" else config.intermediate_size
        keys.values[KV_HEADS] = [config.num_key_value_heads * (kind == FULL) for kind in config.layer_types]
        keys.values[FEED_FORWARD] = [width * (kind not in (FULL, LINEAR)) for kind in config.layer_types]
        keys.values[SSM_WIDTH] = config.mamba_num_heads * config.mamba_head_dim

    def read(self, keys: Keys, config: Config) -> None:
        sizes = zip(keys.listed(KV_HEADS), keys.listed(FEED_FORWARD), strict=True)
        config["layers_block_type"] = [self.mlp if width else FULL if heads else LINEAR for heads, width in sizes]
        config["mamba_head_dim"] = keys.get(SSM_WIDTH) // max(keys.get(SSM_HEADS), 1)


def mamba_shapes(rewrite: Rewrite, name: str, keys: Keys) -> Rewrite:
    """Mamba-2's numbers for each head are columns, and its norm has a row for each group."""
    shape = {"ssm_a": (-1, 1), "ssm_d": (-1, 1), "ssm_norm.weight": (keys.get(SSM_GROUPS), -1)}.get(name)
    return replace(rewrite, shapes=((-1,), shape)) if shape else rewrite


def has_experts(config: Mapping[str, Any]) -> bool:
    """Whether a Nemotron-H has experts, by its list of blocks or by the older pattern of letters."""
    blocks = config.get("layers_block_type") or config.get("layer_types") or config.get("hybrid_override_pattern")
    return "moe" in str(blocks) or "E" in str(blocks)


_LFM2 = Naming(
    {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}
    | within(
        "self_attn", parts.QKV | {"out_proj": "attn_output", "q_layernorm": "attn_q_norm", "k_layernorm": "attn_k_norm"}
    )
    | {f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")}
    | mlp("feed_forward", "", parts.NUMBERED)
    | mlp("feed_forward.experts.{}", "_exps", parts.NUMBERED)
    | within("feed_forward", {"gate": "ffn_gate_inp", "expert_bias": "exp_probs_b.bias"}),
    outside={"embed_tokens": "token_embd", "embedding_norm": "token_embd_norm"},
    transforms=(recurrent,),
)
_LFM2_DECODER = (
    *parts.SIZES,
    parts.MLP_WIDTH,
    replace(parts.RMS_NORM, field="norm_eps"),
    Heads(any_size=False),
    Rope(),
    Key("conv_L_cache", "shortconv.l_cache"),
    ConvolutionBlocks(),
)
_LFM2_ROUTING = (*parts.NARROW_ROUTING, parts.SIGMOID_ROUTER, replace(parts.DENSE_BLOCKS, field="num_dense_layers"))

_UNGATED = ("up_proj", "down_proj")
_NEMOTRON_H = Naming(
    {"norm": "attn_norm"}
    | within("mixer", parts.STATE_SPACE | {"D": "ssm_d", "in_proj": "ssm_in"})
    | within("mixer", parts.QKV | {"o_proj": "attn_output"})
    | mlp("mixer", "", _UNGATED)
    | mlp("mixer.experts.{}", "_exps", _UNGATED)
    | mlp("mixer.shared_experts", "_shexp", _UNGATED)
    | within("mixer", {"gate": "ffn_gate_inp", "gate.e_score_correction_bias": "exp_probs_b.bias"})
    | within("mixer", {"fc1_latent_proj": "ffn_latent_down", "fc2_latent_proj": "ffn_latent_up"}),
    outside={"embeddings": "token_embd", "norm_f": "output_norm"},
    biased="ssm_conv1d|ffn_(up|down)",
    transforms=(recurrent, mamba_shapes),
    prefix="backbone.",
)
_NEMOTRON_H_DECODER = (
    *parts.SIZES,
    parts.MLP_WIDTH,
    parts.MLP_BIAS,
    replace(parts.RMS_NORM, field="layer_norm_epsilon"),
    Heads(),
    Key("conv_kernel", SSM_KERNEL),
    Key("ssm_state_size", SSM_STATE),
    Key("n_groups", SSM_GROUPS),
    Key("mamba_num_heads", SSM_HEADS),
    Unused(("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual")),  # they only initialize
    Unused(("chunk_size", "residual_in_fp32", "use_mamba_kernels", "mamba_ssm_cache_dtype", "num_logits_to_keep")),
    Unused(("expand", "sliding_window", "moe_shared_expert_overlap")),
)
_NEMOTRON_H_ROUTING = (
    *parts.DEEPSEEK_ROUTING,
    Key("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    Key("moe_latent_size", "moe_latent_size", int, 0),
)
_NO_ROUTING = Unused(("n_group", "topk_group", *(key.field for key in _NEMOTRON_H_ROUTING if isinstance(key, Key))))

RECORDS = {
    "lfm2": Architecture("lfm2", _LFM2, _LFM2_DECODER),
    "lfm2_moe": Architecture("lfm2moe", _LFM2, (*_LFM2_DECODER, *_LFM2_ROUTING)),
    "nemotron_h": Architecture("nemotron_h", _NEMOTRON_H, (*_NEMOTRON_H_DECODER, MambaBlocks("mlp"), _NO_ROUTING)),
    "nemotron_h, experts": Architecture(
        "nemotron_h_moe",
        _NEMOTRON_H,
        (*_NEMOTRON_H_DECODER, MambaBlocks("moe"), *_NEMOTRON_H_ROUTING, Unused(("intermediate_size",))),
    ),
}
