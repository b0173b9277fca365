"""Embedders in llama.cpp, against sentence-transformers."""

import json

import pytest
import torch
import transformers

import gguf_models
import llama_cpp
import lowbit
import tiny

TEXT = "The assert statement is a convenient way to insert debugging assertions"


def save(folder, kind, pooling, steps=("Pooling", "Normalize"), **settings):
    """With no head and no prefix, as Qwen3-Embedding is. Its config names the causal class all the same."""
    gguf_models.build(kind, auto=transformers.AutoModel, **settings).save_pretrained(folder)
    if kind == "qwen3":
        tiny.edit_json(folder / "config.json", lambda config: config.update(architectures=["Qwen3ForCausalLM"]))
    paths = {"Transformer": ""} | {step: f"{i}_{step}" for i, step in enumerate(steps, 1)}
    modules = [
        {"name": step, "path": path, "type": f"sentence_transformers.models.{step}"} for step, path in paths.items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64} | pooling))
    return llama_cpp.add_word_piece(folder) if kind == "bert" else llama_cpp.add_tokenizer(folder, pad_token="<pad>")


def vector_of(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(TEXT, convert_to_tensor=True)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("kind", "pooling", "settings"),
    [
        ("bert", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, {}),
        ("bert", {"pooling_mode": "cls"}, {"type_vocab_size": 3}),
        ("qwen3", {"pooling_mode_lasttoken": True}, {"head_dim": 32}),
        ("qwen3", {"pooling_mode": "mean"}, {"head_dim": 32, "is_causal": False, "tie_word_embeddings": True}),
    ],
)
def test_llama_cpp_gives_the_one_vector(tmp_path, out, kind, pooling, settings):
    source = save(tmp_path / "source", kind, pooling, **settings)
    report = lowbit.compress(source, {"equalize": True, "quantize": {"type": "q8_0"}}, out)
    with llama_cpp.server(report.readers[0].command.replace("MODEL", str(out))) as ask:
        found = torch.tensor(ask("/v1/embeddings", input=TEXT)["data"][0]["embedding"])
    assert tiny.distance(found, vector_of(source)) < gguf_models.CLOSE and lowbit.verify(out, source=source).ok

    lowbit.decompress(gguf_models.as_theirs(out, tmp_path / "theirs.gguf"), tmp_path / "dense")
    assert tiny.distance(found, vector_of(tmp_path / "dense")) < gguf_models.CLOSE


@pytest.mark.parametrize(
    ("pooling", "steps", "message"),
    [
        ({"pooling_mode_max_tokens": True}, ["Pooling"], "this model by max"),
        ({"pooling_mode": ["cls", "mean"]}, ["Pooling"], "by cls and mean"),
        ({}, ["Pooling", "Dense"], "has Transformer, Pooling, Dense"),
    ],
)
def test_what_llama_cpp_cannot_pool_is_refused(tmp_path, out, pooling, steps, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(save(tmp_path / "source", "bert", pooling, steps), "gguf-q8", out, dry_run=True)


def test_what_a_gguf_cannot_say_is_named(tmp_path, out):
    source = save(tmp_path / "source", "bert", {"include_prompt": False}, ["Pooling"])
    (source / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 32, "do_lower_case": True}))
    (source / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "query: "}}))
    warnings = " ".join(lowbit.compress(source, "gguf-q8", out, dry_run=True).warnings)
    assert all(word in warnings for word in ("at 32 tokens", "do_lower_case", "include_prompt", "embd_normalize"))
    (source / "modules.json").unlink()
    assert "--pooling" in " ".join(lowbit.compress(source, "gguf-q8", out, dry_run=True).warnings)


def test_an_embedder_is_calibrated(tmp_path, out, prose):
    source = save(tmp_path / "source", "bert", {})
    recipe = {"quantize": {"type": "q4_0", "method": "gptq"}, "calibration": {"samples": 8, "length": 32}}
    report = lowbit.compress(source, recipe, out, calibration=prose)
    assert "No calibration token" not in " ".join(report.warnings) and lowbit.verify(out, source=source).ok
