"""A verdict counts as `tested` if `LOADS` or `REFUSES` lists it, since the tests take their cases from them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from lowbit.models.families import text_config
from lowbit.models.stored import quantization_config
from lowbit.readers import Contents
from lowbit.reporting.reports import Reader

Table = Mapping[str, Mapping[str, Sequence[str]]]  # reader -> family -> schemes, as `scheme_name` writes them

INT2, INT4, INT8 = (f"pack-quantized: int{bits}, group" for bits in (2, 4, 8))
INT3_ZEROS, INT4_ZEROS = (f"pack-quantized: int{bits}, group, asymmetric" for bits in (3, 4))
W8A8_INT8 = "int-quantized: int8, per channel, 8-bit activations per token"
W8A8_FP8 = "float-quantized: fp8, per channel, 8-bit activations per token"
NVFP4, MXFP4 = "nvfp4-pack-quantized: nvfp4, group", "mxfp4-pack-quantized: mxfp4, group"
OWN_MXFP4 = "mxfp4: mxfp4, group"
TERNARY = "bitnet: ternary, per tensor, 8-bit activations per token"
TERNARY_VLLM = "pack-quantized: ternary, per channel, 8-bit activations per token"
BITBLAS = "bitblas: ternary, per channel, 8-bit activations per token"
SPARSE = "sparse-24-bitmask: 2:4"
SPARSE_W8A8 = {
    (type, weights, inputs): f"{SPARSE} {type}8, per {weights}, 8-bit activations per {inputs}"
    for type in ("fp", "int")
    for weights in ("channel", "tensor")
    for inputs in ("token", "tensor")
}
GGUF_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q8_0", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K")
_GGUF_FAMILIES = (
    *("llama", "mistral", "mixtral", "smollm3", "granite", "granitemoe", "olmo2", "olmo3", "olmoe", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma2", "gemma3_text", "gemma4_text", "glm4", "glm4_moe", "lfm2", "lfm2_moe", "nemotron_h"),
    *("llama, llama3 rope", "llama4_text, llama3 rope", "ministral3, yarn rope", "deepseek_v3, yarn rope"),
)
MLX_TYPES = (*(f"mlx: affine{bits}, group, asymmetric" for bits in (2, 3, 4, 5, 6, 8)), "mlx: mxfp4, group")
_MLX_FAMILIES = (
    *("llama", "mistral", "mixtral", "smollm3", "granite", "granitemoe", "olmo2", "olmoe", "phi3", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma2", "gemma3_text", "cohere", "ernie4_5", "glm4", "helium", "seed_oss"),
)
_COMMON = (INT4, INT4_ZEROS, INT8, W8A8_INT8, W8A8_FP8)

LOADS: Table = {
    "transformers": {
        "llama": (*_COMMON, INT2, INT3_ZEROS, NVFP4, MXFP4, TERNARY, TERNARY_VLLM),
        **dict.fromkeys(("mistral", "qwen2", "qwen3"), _COMMON),
        "bitnet": (TERNARY, TERNARY_VLLM),
        "gpt_oss": (OWN_MXFP4,),
    },
    "sentence-transformers": dict.fromkeys(("BertModel", "BertForSequenceClassification", "qwen3"), (INT4, INT4_ZEROS)),
    "vLLM": {
        "llama": (*_COMMON, INT2, INT3_ZEROS),
        **dict.fromkeys(("mistral", "qwen2", "qwen3"), (INT4,)),
        "bitnet": (TERNARY_VLLM,),
    },
    "vLLM with lowbit": {
        "llama": (SPARSE, TERNARY, BITBLAS),
        "qwen2": (SPARSE, *SPARSE_W8A8.values()),
        "bitnet": (TERNARY, BITBLAS),
    },
    "llama.cpp": dict.fromkeys(_GGUF_FAMILIES, GGUF_TYPES),
    "mlx-lm": dict.fromkeys(_MLX_FAMILIES, MLX_TYPES),
    "Ollama": {"llama": ("Q8_0",)},
}
REFUSES: Table = {
    "transformers": {"llama": (SPARSE, BITBLAS), "bitnet": (BITBLAS,)},
    "vLLM": {"llama": (SPARSE,), "bitnet": (TERNARY,)},
}


def entries(table: Table, reader: str) -> list[tuple[str, str]]:
    return [(family, scheme) for family, schemes in table[reader].items() for scheme in schemes]


def with_evidence(contents: Contents, readers: Iterable[Reader]) -> list[Reader]:
    return [r.model_copy(update={"evidence": "tested"}) if covers(contents, r) else r for r in readers]


def covers(contents: Contents, verdict: Reader) -> bool:
    """Whether a test gives this reader a checkpoint of this kind, and confirms the verdict."""
    listed = (LOADS if verdict.loads else REFUSES).get(verdict.name, {}).get(_family(contents), ())
    schemes = {scheme_name(layer.format, str(layer.scheme)) for layer in contents.layers}
    if verdict.silently_wrong or not schemes or not schemes.issubset(listed):
        return False
    if _is_gguf(contents) or schemes.issubset(MLX_TYPES):  # their tests mix all the types in one model
        return True
    survey, declared = contents.survey, quantization_config(contents.config)
    only_blocks = all(survey.module(layer.name).role.compressible for layer in contents.layers)
    return len(schemes) == 1 and only_blocks and not declared.get("kv_cache_scheme") and not survey.guessed


def scheme_name(format: str, scheme: str) -> str:
    """A format and a scheme as reports show them, whatever the size of the groups."""
    return scheme.partition(",")[0] if format == "gguf" else f"{format}: " + re.sub(r"group \d+", "group", scheme)


def _family(contents: Contents) -> str:
    """A causal language model's type, or else the class. GGUF rewrites RoPE's scaling, so there that counts too."""
    config = contents.config
    named = ", ".join(map(str, config.get("architectures") or ()))
    family = str(config.get("model_type")) if named.endswith("ForCausalLM") else named
    rope = text_config(config).get("rope_parameters") or text_config(config).get("rope_scaling")
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else "default"
    return f"{family}, {scaling} rope" if _is_gguf(contents) and scaling != "default" else family


def _is_gguf(contents: Contents) -> bool:
    return any(layer.format == "gguf" for layer in contents.layers)
