"""What vLLM 0.35 does with a checkpoint, alone and with lowbit's plugin: what it refuses, and where it runs."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lowbit.formats.exl3 import Joined, Tiles, WithSigns
from lowbit.formats.sparse24 import Sparse24
from lowbit.models.families import text_config
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import quantization_config
from lowbit.quant.grid import CHANNEL, TENSOR, Block, FP8Grid, IntGrid, MXFP4Grid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, experts_among, registry, transformers
from lowbit.reporting.reports import Reader
from lowbit_kernels.trellis import BLOCK

NAME = "vLLM"
WITH_PLUGIN = "vLLM with lowbit"
COMMAND = "vllm serve MODEL"
_UNROUNDED = """--quantization-config '{"linear": {"activation": null}}'"""  # or vLLM runs all MXFP4 as W4A4
SPARSE = Sparse24.name
_PLUGIN_FORMATS = (SPARSE, "bitnet", "bitblas", Tiles.name, WithSigns.name, Joined.name)
NO_READER = "no reader takes this model's experts packed"
_GROUPS = (None, 16, 32, 64, 128, 256)
# vLLM's transformers backend builds these, although vLLM's registry does not name them.
_ON_TRANSFORMERS_BACKEND = {"BitNetForCausalLM", "Mistral4ForCausalLM"}
_BUILT_DENSE = re.compile(
    r"\.(indexer|altup)\.|\.(input_mix_weight_\w+|block_inject_weight|hc_fn|\w+_res_proj|eh_proj)$"
)
_DENSE_HEADS = {"gpt_oss", "qwen3_next", "bloom", "opt", "falcon_h1", "mamba2", "zamba2", "zaya", "deepseek_v4"}
_ODD_EXPERTS = {"gpt_oss", "llama4_text", "nemotron_h"}  # with biases, weighted inputs, or no gate
_PACKED_EMBEDDINGS = {
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "gemma3_text", "gemma3n_text", "gemma4_text"),
    *("deepseek_v2", "deepseek_v3", "granite", "nemotron_h", "minimax_m2", "phi3", "olmo", "smollm3"),
}

# How tensor parallelism splits a layer, by the last part of its name: along its inputs, its outputs, or not at all.
_ROW_PARALLEL = re.compile(r"(o|out|down|c)_proj|w2|(linear_)?fc2|dense(_4h_to_h)?|wo(_b)?|output_linear")
_COLUMN_PARALLEL = re.compile(
    r"(q|k|v|qkv|gate|up|gate_up|q_b|kv_b)_proj|w[13]|fc1|c_fc|query|key|value|dense_h_to_4h|in_proj\w*|input_linear"
)
_REPLICATED = re.compile(r"q_a_proj|kv_a_proj_with_mqa|per_layer_(input_gate|projection)|fc[12]_latent_proj")


def serves(config: Mapping[str, Any]) -> bool:
    stated = config.get("architectures")
    return isinstance(stated, list) and any(str(name) in registry("vllm") | _ON_TRANSFORMERS_BACKEND for name in stated)


def packed_sections(config: Mapping[str, Any]) -> list[str]:
    """Which of the sections `embeddings` and `head` vLLM can load packed in this family."""
    kind = text_config(config).get("model_type")
    return (["embeddings"] if kind in _PACKED_EMBEDDINGS else []) + ([] if kind in _DENSE_HEADS else ["head"])


def obstacles(layers: Sequence[Layer], config: Mapping[str, Any], survey: Survey) -> dict[str, str]:
    if not serves(config):
        return {x.name: NO_READER for x in experts_among(layers, survey) if transformers.loses_experts(survey)}
    found = {}
    for layer in layers:
        if _BUILT_DENSE.search(layer.name):
            found[layer.name] = "vLLM builds it dense, and drops or misreads it if it is packed"
        elif _leaf(layer) == "kv_b_proj" and layer.scheme.has_input_scale:
            found[layer.name] = "vLLM recovers its weights through the layer, and a fixed input scale would clip them"
        elif _is_misread(layer, survey) or (_is_reordered(layer, survey) and _has_blocks(layer.scheme)):
            found[layer.name] = "vLLM reorders its rows, which it cannot do with zero points or blocks"
    return found


def verdict(contents: Contents) -> Reader:
    if refusal := next(_refusals(contents), None):
        return Reader(name=NAME, loads=False, note=refusal)
    if misread := next((layer for layer in contents.layers if _is_misread(layer, contents.survey)), None):
        note = f"it loads silently wrong, as it reorders {_leaf(misread)} without its zero points; compress it again"
        return Reader(name=NAME, loads=False, silently_wrong=True, note=note)
    schemes, command = _schemes(contents.layers), COMMAND
    limits = dict.fromkeys(limit for scheme in schemes for limit in _hardware(scheme))
    if any(x.format == "pack-quantized" and not x.scheme.group_size for x in contents.experts):
        limits["experts with no groups need NVIDIA, and --moe-backend marlin"] = None
        command += " --moe-backend marlin"
    if all(scheme.is_weight_only for scheme in schemes) and any(isinstance(s.weights, MXFP4Grid) for s in schemes):
        limits["from Hopper on it rounds the activations, unless --quantization-config forbids that"] = None
        command += f" {_UNROUNDED}"
    return Reader(name=NAME, loads=True, note="; ".join(limits), command=command)


def plugin_verdict(contents: Contents) -> Reader:
    """The verdict with lowbit's plugin, which runs the 2:4, BitNet and EXL3 layers and leaves the others to vLLM."""
    ours = [layer for layer in contents.layers if layer.format in _PLUGIN_FORMATS]
    rest = verdict(replace(contents, layers=[x for x in contents.layers if x.format not in _PLUGIN_FORMATS]))
    if refusal := next(_plugin_refusals(ours, contents), None):
        return Reader(name=WITH_PLUGIN, loads=False, note=refusal)
    if not rest.loads:
        return rest.model_copy(update={"name": WITH_PLUGIN})
    oldest = "Ada" if any(isinstance(layer.scheme.weights, FP8Grid) for layer in ours) else "Ampere"
    note = "; ".join(filter(None, [f"NVIDIA, from {oldest} on", rest.note]))
    return Reader(name=WITH_PLUGIN, loads=True, note=note, command=rest.command)


def _plugin_refusals(layers: Sequence[Layer], contents: Contents) -> Iterator[str]:
    if quantization_config(contents.config).get("use_rms_norm"):
        yield "its merged layers have no place for use_rms_norm"
    for name, obstacle in obstacles(layers, contents.config, contents.survey).items():
        yield f"{name} must be ignored: {obstacle}"
    if experts := experts_among(layers, contents.survey):
        config = text_config(contents.config)
        gate = config.get("hidden_act") or config.get("hidden_activation") or "silu"
        if (
            gate not in ("silu", "gelu_pytorch_tanh")
            or config.get("swiglu_limit")
            or config.get("model_type") in _ODD_EXPERTS
        ):
            yield "it takes such experts only with a plain SiLU or tanh GELU gate"
        if any(layer.rows % (multiple := BLOCK if _is_rotated(layer) else 16) for layer in experts):
            yield f"it takes such experts only if their sides are multiples of {multiple}"
    if any(map(_is_rotated, layers)):
        yield from _exl3_refusals(contents)


def _exl3_refusals(contents: Contents) -> Iterator[str]:
    coded, survey = {layer.name for layer in contents.layers}, contents.survey
    if not coded.issuperset(survey.names(Role.EXPERT)):
        yield "it takes no dense experts beside trellis codes"
    for layer in contents.layers:
        parent, _, leaf = layer.name.rpartition(".")
        siblings = (f"{parent}.{x}" for leaves in survey.family.fused.values() if leaf in leaves for x in leaves)
        if dense := [name for name in siblings if f"{name}.weight" in survey.modules and name not in coded]:
            yield f"it merges {dense[0]}, which is dense, with trellis codes"
        if layer.rows % BLOCK and f"{layer.name}.bias" in contents.tensors and not _COLUMN_PARALLEL.fullmatch(leaf):
            yield f"it cannot load the padded bias of {leaf}"


def _is_rotated(layer: Layer) -> bool:
    return layer.scheme.weights is not None and layer.grid.rotated


def _refusals(contents: Contents) -> Iterator[str]:
    layers, family = contents.layers, contents.survey.family
    if not serves(contents.config):
        yield "its registry lacks this architecture, though its transformers backend may take it"
    if contents.survey.unbuildable:
        yield "it cannot build the model from this config"
    for scheme in _schemes(layers):
        if scheme.group_size not in _GROUPS:
            yield "its kernels need groups of 16, 32, 64, 128 or 256"
        if scheme.weights and _has_blocks(scheme) and scheme.weights.block != Block(128, 128):
            yield "its kernels need blocks of 128 x 128"
        if _is_w4a8(scheme) and (scheme.group_size or 32) < 32:
            yield "its kernels need groups of 32 or more with 8-bit activations"
    packable = packed_sections(contents.config)
    for layer in layers:
        section = contents.survey.module(layer.name).section
        if section == "head" and (section not in packable or _has_blocks(layer.scheme)):
            yield "it cannot load this model's head packed in this way"
        if section == "embeddings" and not (section in packable and _takes_embedding(layer.scheme)):
            yield "it takes a packed embedding in some families only, and there at 2, 4 or 8 bits with no zero points"
        fits_hopper = layer.scheme.group_size == 128 and layer.rows % 128 == 0 and layer.format == "pack-quantized"
        if _is_w4_fp8(layer.scheme) and not fits_hopper:
            yield "4-bit weights with FP8 activations must be packed, in groups of 128 and multiples of 128 rows"
    for scheme in _schemes(contents.experts):
        if not _takes_experts(scheme):
            yield f"it refuses experts in {scheme}"
    if family.renamed_in_vllm and _leaves_differ(contents):
        yield "it renames this model's layers, so each kind must have one scheme in every block"


def _is_reordered(layer: Layer, survey: Survey) -> bool:
    return _leaf(layer) in survey.family.misread_zero_points and not survey.module(layer.name).section


def _is_misread(layer: Layer, survey: Survey) -> bool:
    return layer.scheme.has_zero_points and _is_reordered(layer, survey)


def _is_w4a8(scheme: Scheme) -> bool:
    return isinstance(scheme.weights, IntGrid) and scheme.weights.bits < 8 and not scheme.is_weight_only


def _has_blocks(scheme: Scheme) -> bool:
    return scheme.weights is not None and scheme.weights.block.is_tile


def _is_w4_fp8(scheme: Scheme) -> bool:
    return _is_w4a8(scheme) and isinstance(scheme.activations, FP8Grid)


def _takes_embedding(scheme: Scheme) -> bool:
    return scheme.weights is not None and scheme.weights.bits in (2, 4, 8) and not scheme.has_zero_points


def _takes_experts(scheme: Scheme) -> bool:
    if scheme.weights is None or scheme.is_ternary:
        return scheme.weights is None
    if scheme.weights.fixed_group:
        return True
    if scheme.activations is None:
        return not isinstance(scheme.weights, FP8Grid)
    if _is_w4a8(scheme) or scheme.activations.block.columns:
        return scheme.activations.is_float
    if scheme.is_static:
        return isinstance(scheme.weights, FP8Grid) and scheme.weights.block == TENSOR
    return scheme.weights.block == CHANNEL


def _hardware(scheme: Scheme) -> Iterator[str]:
    grid = scheme.weights
    if scheme.is_ternary:
        yield "NVIDIA only"
    elif grid and grid.fixed_group:
        yield "GPUs only" if scheme.activations or not grid.has_global_scale else "NVIDIA only"
        if scheme.activations:
            yield "NVIDIA before Blackwell leaves the activations in 16 bits"
        elif not grid.has_global_scale:
            yield "Blackwell may round the activations too"
    elif _is_w4a8(scheme):
        yield "Hopper only, in bf16" if _is_w4_fp8(scheme) else "only its Humming kernel rounds the activations"
    elif isinstance(grid, IntGrid) and scheme.activations:
        yield "not on Blackwell"
    elif isinstance(grid, IntGrid) and (grid.bits not in (4, 8) or (grid.bits == 8 and grid.zero_points)):
        yield "NVIDIA only"
    elif isinstance(grid, IntGrid) and grid.bits == 8:
        yield "GPUs only"
    elif isinstance(grid, FP8Grid):
        yield "NVIDIA before Ada leaves the activations in 16 bits" if scheme.activations else "NVIDIA only"


def _leaves_differ(contents: Contents) -> bool:
    schemes = {layer.name: layer.scheme for layer in contents.layers}
    kinds = {(name.rpartition(".")[2], schemes.get(name)) for name in contents.survey.compressible}
    return len(kinds) > len({leaf for leaf, _ in kinds})


def tensor_parallel_sizes(contents: Contents) -> list[int]:
    """The GPU counts, up to 8, over which the language model splits. Empty if a layer's split is not known."""
    config = text_config(contents.config)
    layers = [layer for layer in contents.layers if not contents.survey.module(layer.name).section]
    if any(contents.survey.module(layer.name).section == "towers" for layer in contents.layers):
        return []
    heads = config.get("num_attention_heads")
    leaves = {_leaf(layer) for layer in layers}
    known = all(any(kind.fullmatch(leaf) for kind in (_ROW_PARALLEL, _COLUMN_PARALLEL, _REPLICATED)) for leaf in leaves)
    if not (serves(contents.config) and known and type(heads) is int and heads > 0):
        return []
    needs_plugin = any(layer.format in _PLUGIN_FORMATS for layer in layers)
    if contents.survey.family.trained_ternary and not needs_plugin:  # vLLM splits BitNet's gate and up, but not down
        return [1]
    return [n for n in (1, 2, 4, 8) if n == 1 or (_heads_split(config, leaves, n) and _layers_split(layers, config, n))]


def _heads_split(config: Mapping[str, Any], leaves: set[str], gpus: int) -> bool:
    def counts(*keys: str) -> list[int]:
        return [config[key] for key in keys if type(config.get(key)) is int and config[key] > 0]

    divided = counts("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
    if mamba_heads := counts("mamba_num_heads", "mamba_n_heads", "n_mamba_heads"):
        groups = counts("n_groups", "mamba_n_groups", "mamba_ngroups")
        # One group is copied to every GPU, by a loader that a packed in_proj does not get.
        divided += mamba_heads + [count for count in groups if count > 1 or "in_proj" in leaves]
    shared = [] if "kv_lora_rank" in config else counts("num_key_value_heads", "num_global_key_value_heads")
    return all(count % gpus == 0 for count in divided) and all(n % gpus == 0 or gpus % n == 0 for n in shared)


def column_multiple(layer: Layer) -> int:
    """What a rank's share of a layer's inputs must be a multiple of, so that no group, word or mask byte is cut."""
    scheme = layer.scheme
    if layer.format == "pack-quantized" or scheme.is_ternary:
        word = 32 // math.gcd(32, layer.grid.bits)
    elif _is_rotated(layer):
        word = BLOCK if ".experts." in layer.name else 1
    else:
        word = 8 if layer.format == SPARSE else 1
    return math.lcm(word, scheme.group_size or 1, (scheme.activations and scheme.activations.block.columns) or 1)


def _layers_split(layers: Sequence[Layer], config: Mapping[str, Any], gpus: int) -> bool:
    key_heads = config.get("num_key_value_heads")
    for layer in layers:
        grid, leaf = layer.scheme.weights, _leaf(layer)
        bits = grid.bits if grid and layer.format == "pack-quantized" else 32  # no word may be cut
        if _ROW_PARALLEL.fullmatch(leaf):
            columns, rest = divmod(layer.columns, gpus)
            if rest or columns % column_multiple(layer):
                return False
        elif _COLUMN_PARALLEL.fullmatch(leaf):
            copied = leaf in ("k_proj", "v_proj") and type(key_heads) is int and 0 < key_heads < gpus
            rows, rest = divmod(layer.rows, config["num_key_value_heads"] if copied else gpus)
            block_rows = 128 if _is_w4_fp8(layer.scheme) else grid and grid.block.rows
            if rest or rows % (block_rows or 1) or (layer.scheme.has_zero_points and rows * bits % 32):
                return False
    return True


def _schemes(layers: Sequence[Layer]) -> list[Scheme]:
    return list(dict.fromkeys(layer.scheme for layer in layers))


def _leaf(layer: Layer) -> str:
    return layer.name.rpartition(".")[2]
