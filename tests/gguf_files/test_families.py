"""Each family in llama.cpp, against transformers on the source."""

import itertools
import re

import gguf
import pytest
import torch
import transformers

import llama_cpp
import lowbit
import tiny
from lowbit import readers
from lowbit.checkpoint.header import Rewrite
from lowbit.targets.gguf.architectures import Architecture

CLOSE = 0.06  # at 8 bits, with llama.cpp's own rounding of activations
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
BITNET = {"hidden_act": "silu", "tie_word_embeddings": True}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
FACTORS = {"long_factor": [1.0 + i for i in range(8)], "short_factor": [1 + i / 4 for i in range(8)]}


def rope(kind, original=32, **keys):
    scaled = {} if kind == "linear" else {"original_max_position_embeddings": original}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 128 / original} | scaled | keys}


MODELS = {
    "llama": ("llama", {}),
    "llama, tied and biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, float16 and wide heads": ("llama", {"dtype": torch.float16, "head_dim": 32}),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "linear rope": ("llama", rope("linear")),
    "yarn": ("qwen2", rope("yarn")),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 4}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "norm_topk_prob": True, **tiny.EXPERTS}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "phi3, longrope": ("phi3", rope("longrope", **FACTORS) | {"original_max_position_embeddings": 32}),
    "bitnet": ("bitnet", BITNET),
}
EQUALIZED = {"equalize": True, "quantize": {"type": "q8_0"}}


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_logits(tmp_path, out, name):
    kind, settings = MODELS[name]
    source = llama_cpp.save(tmp_path / "source", kind, **settings)
    lowbit.compress(source, EQUALIZED, out)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(source, dtype=torch.float32)) < CLOSE
    assert lowbit.verify(out, source=source).ok

    # From llama.cpp's keys alone, as for a file that another tool made.
    theirs = tmp_path / "theirs.gguf"
    theirs.write_bytes(llama_cpp.gguf_in(out).read_bytes().replace(b"lowbit.config", b"nobody.config"))
    lowbit.decompress(theirs, tmp_path / "dense")
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(tmp_path / "dense", dtype=torch.float32)) < CLOSE


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("family", "types"), readers.LOADS["llama.cpp"].items(), ids=readers.LOADS["llama.cpp"])
def test_what_the_report_calls_tested(tmp_path, out, family, types):
    """One file holds every type, each in other layers."""
    kind, settings = MODELS[{"gemma3_text": "gemma3", "llama, llama3 rope": "llama3 rope"}.get(family, family)]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    source = llama_cpp.save(tmp_path / "source", kind, **settings | sizes | {"initializer_range": 0.04})
    names = (
        layer.name for layer in lowbit.compress(source, "gguf-q8", out, dry_run=True).layers if ".layers." in layer.name
    )
    patterns = dict.fromkeys(re.sub(r"(?<=experts\.)\d+", "*", name) for name in names)
    overrides = [{"match": x, "quantize": {"type": type.lower()}} for x, type in zip(patterns, itertools.cycle(types))]
    report = lowbit.compress(source, {"quantize": {"type": "q8_0"}, "overrides": overrides}, out, verify=False)
    assert {readers.scheme_name(use.format, use.scheme) for use in report.schemes} == set(types)
    lowbit.decompress(out, tmp_path / "dense")
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(tmp_path / "dense", dtype=torch.float32)) < CLOSE
    assert [(r.name, r.evidence) for r in report.readers] == [("llama.cpp", "tested"), ("Ollama", "untested")]


@pytest.mark.llama_cpp
def test_the_comparison_would_see_rows_that_are_not_permuted(narrow, out, monkeypatch):
    monkeypatch.setattr(Architecture, "rewrite", lambda *_: Rewrite())
    lowbit.compress(narrow, "gguf-q8", out)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(narrow, dtype=torch.float32)) > 4 * CLOSE


@pytest.mark.llama_cpp
@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize("packed", [False, True], ids=["master weights", "packed"])
def test_bitnet_in_ternary(tmp_path, out, width, packed):
    sizes = {"hidden_size": width, "intermediate_size": 256, "initializer_range": width**-0.5}
    source = llama_cpp.save(tmp_path / "source", "bitnet", **BITNET | sizes)
    online = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config=online))
    if packed:
        lowbit.compress(source, "ternary", tmp_path / "packed")
    report = lowbit.compress(tmp_path / "packed" if packed else source, "gguf-ternary", out)
    assert not report.damaging and "TQ2_0" in {use.scheme.split(",")[0] for use in report.schemes}
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(source, dtype=torch.float32)) < CLOSE


@pytest.mark.llama_cpp
def test_gemma3_loses_its_tower(tmp_path, out):
    text = tiny.SIZES | llama_cpp.SIZES | MODELS["gemma3"][1]
    vision = tiny.VISION | {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(source := tmp_path / "source")
    report = lowbit.compress(llama_cpp.add_tokenizer(source), "gguf-q8", out)
    assert "not the vision tower" in " ".join(report.warnings) and lowbit.verify(out, source=source).ok
    assert (
        llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(source, transformers.AutoModelForImageTextToText)) < CLOSE
    )
    assert lowbit.evaluate(out, source, windows=1, context=8).kl < 0.01


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", ["Q4_K_M", "Q3_K_M"])
def test_a_file_that_llama_cpp_made(wide, tmp_path, out, type):
    lowbit.compress(wide, "gguf-q8", out)
    (ours := tmp_path / "plain.gguf").write_bytes(llama_cpp.gguf_in(out).read_bytes().replace(b"lowbit.c", b"nobody.c"))
    (folder := tmp_path / "theirs").mkdir()
    llama_cpp.run("quantize", "--allow-requantize", ours, theirs := folder / "made.gguf", type, 1)
    assert type[:4] in {use.scheme.split(",")[0] for use in lowbit.inspect(theirs).schemes}
    lowbit.decompress(theirs, tmp_path / "dense")
    assert llama_cpp.distance(theirs, tiny.load(tmp_path / "dense", dtype=torch.float32)) < CLOSE
    short = {"windows": 2, "context": 16}
    near, far = lowbit.compare(wide, outputs=[out, theirs], **short).contenders
    assert 10 * near.kl < far.kl == pytest.approx(lowbit.evaluate(theirs, wide, **short).kl, rel=0.01)


@pytest.mark.parametrize("name", ["llama, tied and biased", "qwen3_moe", "gemma2"])
def test_the_package_reads_the_file_and_decompress_gives_the_model_back(tmp_path, out, name):
    kind, settings = MODELS[name]
    source = llama_cpp.save(tmp_path / "source", kind, **settings)
    lowbit.compress(source, EQUALIZED, out)
    reader = gguf.GGUFReader(llama_cpp.gguf_in(out))
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[
        reader.fields["general.architecture"].contents()
    ]
    names = gguf.get_tensor_name_map(architecture, 2)
    assert all(names.get_name(tensor.name, (".weight", ".bias")) == tensor.name for tensor in reader.tensors)
    assert lowbit.verify(out, source=source).ok
    lowbit.decompress(out, tmp_path / "dense")
    assert (
        tiny.distance(*(tiny.logits(tiny.load(x, dtype=torch.float32)) for x in (tmp_path / "dense", source))) < CLOSE
    )


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("opt", tiny.FAMILIES["opt"], "this model is 'opt'"),
        ("bitnet", {"tie_word_embeddings": True}, "hidden_act: silu, and this model has relu2"),
        ("qwen3_moe", tiny.FAMILIES["qwen3_moe"], "norm_topk_prob"),
        ("qwen3", {"attention_bias": True}, "no place for"),
        ("gemma2", GEMMA | {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
        ("qwen2", rope("yarn", beta_fast=8.0), "YaRN"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, out, kind, settings, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(llama_cpp.save(tmp_path / "source", kind, **settings), "gguf-q8", out, dry_run=True)


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path, out):
    report = lowbit.compress(llama_cpp.save(tmp_path / "source", "mistral", sliding_window=8), "gguf-q8", out)
    assert "sliding window" in report.warnings[0]
    assert gguf.GGUFReaderllama_cpp.gguf_in(out).fields["llama.context_length"].contents() == 8
