"""Each family in llama.cpp, against transformers on the source."""

import itertools
import re
from dataclasses import replace

import gguf
import pytest
import torch
import transformers

import gguf_models
import llama_cpp
import lowbit
import tiny
from gguf_models import BITNET, GEMMA, MODELS, rope
from lowbit import readers
from lowbit.targets.gguf.architectures import ARCHITECTURES

CLOSE = 0.06  # at 8 bits, with llama.cpp's own rounding of activations
EQUALIZED = {"equalize": True, "quantize": {"type": "q8_0"}}


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_logits(tmp_path, out, name):
    source = gguf_models.save(tmp_path / "source", name)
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
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    source = gguf_models.save(tmp_path / "source", family, **sizes, initializer_range=0.04)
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
@pytest.mark.parametrize(
    ("kind", "transform"),
    [("llama", "interleaved"), ("gemma2", "norms_plus_one"), ("qwen3_5_text", "tiled_values")],
)
def test_the_comparison_would_see_a_missing_transform(tmp_path, out, monkeypatch, kind, transform):
    naming = ARCHITECTURES[kind].naming
    naming = replace(naming, transforms=tuple(step for step in naming.transforms if step.__name__ != transform))
    monkeypatch.setitem(ARCHITECTURES, kind, replace(ARCHITECTURES[kind], naming=naming))
    lowbit.compress(source := gguf_models.save(tmp_path / "source", kind), "gguf-q8", out)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), gguf_models.load(source)) > 4 * CLOSE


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
    text = tiny.SIZES | llama_cpp.SIZES | MODELS["gemma3_text"][1]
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
    source = gguf_models.save(tmp_path / "source", name)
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
        ("qwen3", {"attention_bias": True}, "attention_bias: False"),
        ("gemma2", GEMMA | {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
        ("qwen2", rope("yarn", beta_fast=2.0), "rope_parameters"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, out, kind, settings, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(llama_cpp.save(tmp_path / "source", kind, **settings), "gguf-q8", out, dry_run=True)


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path, out):
    report = lowbit.compress(llama_cpp.save(tmp_path / "source", "mistral", sliding_window=8), "gguf-q8", out)
    assert "sliding window" in report.warnings[0]
    assert gguf.GGUFReader(llama_cpp.gguf_in(out)).fields["llama.context_length"].contents() == 8
