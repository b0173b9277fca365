"""What lowbit knows of an architecture beyond what transformers can tell it. Most families need no entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A key in the config of a model whose matrices have their columns as llama.cpp takes them. `Skeleton` builds it so.
REORIENTED = "lowbit_reoriented"


@dataclass(frozen=True)
class ExpertNames:
    """An expert's projections are stored as `<parent>.experts.<number>.<gate, up or down>`.

    If `gate` and `up` are the same name, the two projections are one matrix.
    """

    gate: str
    up: str
    down: str
    parent: str | None = None  # the name that replaces the block's `mlp` under this spelling


# The first is what readers expect of experts that have no spelling of their own.
EXPERT_SPELLINGS = (
    ExpertNames("gate_proj", "up_proj", "down_proj"),
    ExpertNames("w1", "w3", "w2", parent="block_sparse_moe"),
    ExpertNames("w1", "w3", "w2"),
)
_QKV_LEAVES = ("q_proj", "k_proj", "v_proj")
_FUSED = {
    "qkv_proj": _QKV_LEAVES,
    "qkv": ("query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "qkvr": ("wq_du", "wk_dv", "wv_dv", "wr_du"),
}


def _fused_with_qkv(*leaves: str) -> dict[str, tuple[str, ...]]:
    return _FUSED | {"qkv_proj": (*_QKV_LEAVES, *leaves)}


@dataclass(frozen=True)
class LlamaLike:
    """How a family's tensors differ from Llama's. Such a family is surveyed without importing transformers."""

    causal_class: str
    head_dim: int | None = None  # the default, if that is not hidden_size / num_attention_heads
    qkv_bias: bool = False
    qk_norm: bool = False
    sub_norms: bool = False  # before o_proj and down_proj


@dataclass(frozen=True)
class DecoderBlock:
    """A block that `runtime/fused.py` can run: Llama's, with these differences.

    Biases, norms of queries and keys, BitNet's inner norms and experts behind a softmax router are found by name.
    """

    activation_key: str = "hidden_act"
    norm_offset: int = 0  # a norm's gain is offset + weight
    branch_norms: bool = False  # attention and the MLP each have a norm after them too
    rope_by_layer: bool = False  # each type of layer has its own rotary table
    one_window: bool = False  # the config's sliding window applies to every layer
    wrappers: tuple[str, ...] = ()  # multimodal classes that change nothing for text alone


@dataclass(frozen=True)
class Family:
    # Sibling layers that vLLM joins into one matrix, by that matrix's name.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: _FUSED)
    dense: Mapping[str, str] = field(default_factory=dict)  # a pattern of layers that must stay dense -> why
    expert_names: tuple[ExpertNames, ...] = EXPERT_SPELLINGS
    expert_format: str | None = None  # the only format in which readers take its experts packed
    misread_zero_points: tuple[str, ...] = ()  # layers whose rows vLLM reorders, but not their zero points
    renamed_in_vllm: bool = False  # so that only the last part of a layer's name selects it in a config
    unpack_on_load: bool = False  # the model's code breaks if transformers decompresses at the first call
    splits_experts: bool = False  # transformers wants its experts stacked if dense, and separate if quantized
    llama_like: LlamaLike | None = None
    block: DecoderBlock | None = None
    trained_ternary: bool = False
    conv1d: tuple[str, ...] = ()  # layers that are stored as inputs x outputs, and that vLLM takes packed the usual way
    older_names: Mapping[str, str] = field(default_factory=dict)  # part of a tensor's name -> its first release's


_GEMMA3_BLOCK = DecoderBlock(
    "hidden_activation", 1, branch_norms=True, rope_by_layer=True, wrappers=("Gemma3ForConditionalGeneration",)
)

# By the text model's `model_type`.
FAMILIES = {
    "bitnet": Family(
        llama_like=LlamaLike("BitNetForCausalLM", sub_norms=True),
        block=DecoderBlock(),
        trained_ternary=True,
        older_names={
            ".self_attn.attn_sub_norm.": ".self_attn.inner_attn_ln.",
            ".mlp.ffn_sub_norm.": ".mlp.ffn_layernorm.",
        },
    ),
    "bailing_hybrid": Family(fused=_fused_with_qkv("b_proj")),
    "beam": Family(fused=_fused_with_qkv("output_gate_proj")),
    "bloom": Family(dense={r"\.query_key_value$": "vLLM reshapes it while loading, which fails if it is packed"}),
    "ctrl": Family(unpack_on_load=True),
    "falcon_h1": Family(renamed_in_vllm=True),
    "gemma3_text": Family(block=_GEMMA3_BLOCK),
    "glm5_next_text": Family(fused=_fused_with_qkv("b_proj", "f_a_proj", "g_a_proj")),
    "gpt2": Family(conv1d=("c_attn", "c_proj", "c_fc")),
    "gpt_oss": Family(expert_names=(ExpertNames("gate_up_proj", "gate_up_proj", "down_proj"),), expert_format="mxfp4"),
    "granitemoehybrid": Family(renamed_in_vllm=True),
    "kimi_linear": Family(fused=_fused_with_qkv("b_proj", "f_a_proj")),
    "llama": Family(llama_like=LlamaLike("LlamaForCausalLM"), block=DecoderBlock()),
    "llama4_text": Family(misread_zero_points=("q_proj", "k_proj"), splits_experts=True),
    "mistral": Family(llama_like=LlamaLike("MistralForCausalLM"), block=DecoderBlock(one_window=True)),
    "mixtral": Family(block=DecoderBlock(one_window=True)),
    "muse_spark_text": Family(fused=_fused_with_qkv("gate_proj")),
    "olmo_hybrid": Family(fused=_fused_with_qkv("g_proj")),
    "qwen2": Family(llama_like=LlamaLike("Qwen2ForCausalLM", qkv_bias=True), block=DecoderBlock()),
    "qwen3": Family(llama_like=LlamaLike("Qwen3ForCausalLM", head_dim=128, qk_norm=True), block=DecoderBlock()),
    "qwen3_moe": Family(block=DecoderBlock()),
    "zamba2": Family(renamed_in_vllm=True),
}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def family_of(config: Mapping[str, Any]) -> Family:
    return FAMILIES.get(str(text_config(config).get("model_type")), Family())
