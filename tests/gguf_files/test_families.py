"""Each family in llama.cpp, against transformers on the source."""

import itertools
import re
from dataclasses import replace

import gguf
import pytest
import torch
import transformers
from safetensors.torch import save_file

import gguf_models
import llama_cpp
import lowbit
import tiny
from gguf_models import BITNET, CLOSE, MODELS, rope
from lowbit.readers import evidence
from lowbit.targets.gguf.architectures import ARCHITECTURES
from lowbit.targets.gguf.hyperparameters import from_config, to_config

EQUALIZED = {"equalize": True, "quantize": {"type": "q8_0"}}


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_logits(tmp_path, out, name):
    source = gguf_models.save(tmp_path / "source", name)
    lowbit.compress(source, EQUALIZED, out)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(source, dtype=torch.float32)) < CLOSE
    assert lowbit.verify(out, source=source).ok

    # From llama.cpp's keys alone, as for a file that another tool made.
    lowbit.decompress(gguf_models.as_theirs(out, tmp_path / "theirs.gguf"), tmp_path / "dense")
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(tmp_path / "dense", dtype=torch.float32)) < CLOSE


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("family", "types"), evidence.LOADS["llama.cpp"].items(), ids=evidence.LOADS["llama.cpp"])
def test_what_the_report_calls_tested(tmp_path, out, family, types):
    """One file holds every type, each in other layers."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    sizes |= {"block_auto_adjust_ff_dim": False, "q_lora_rank": 256, "v_head_dim": 64}
    name = family if family in MODELS else family.partition(",")[0]
    source = gguf_models.save(tmp_path / "source", name, **sizes, initializer_range=0.04)
    names = (
        layer.name for layer in lowbit.compress(source, "gguf-q8", out, dry_run=True).layers if ".layers." in layer.name
    )
    patterns = dict.fromkeys(re.sub(r"(?<=experts\.)\d+", "*", name) for name in names)
    overrides = [{"match": x, "quantize": {"type": type.lower()}} for x, type in zip(patterns, itertools.cycle(types))]
    report = lowbit.compress(source, {"quantize": {"type": "q8_0"}, "overrides": overrides}, out, verify=False)
    assert {evidence.scheme_name(use.format, use.scheme) for use in report.schemes} == set(types)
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
def test_gpt_oss_keeps_its_codes(tmp_path, out):
    lowbit.compress(gguf_models.save(tmp_path / "dense", "gpt_oss"), "mxfp4", source := tmp_path / "source")
    lowbit.compress(source, "gguf-q4", out)
    before, after = tiny.decoded(source), tiny.decoded(out)
    assert len(before) == 16 and all(torch.equal(after[name], before[name]) for name in before)
    lowbit.decompress(out, tmp_path / "again")
    assert llama_cpp.distance(llama_cpp.gguf_in(out), gguf_models.load(tmp_path / "again")) < CLOSE


def add_draft(source, kind):
    """A copy of the last block, and the modules that join its two inputs, as these families are released."""
    parts = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    block = "mtp.layers.0." if kind.startswith("qwen") else "model.layers.2."
    if not kind.startswith("qwen"):
        parts = [block + part for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]

    def add(tensors):
        last = {name.partition(".layers.1.")[2]: x for name, x in tensors.items() if ".layers.1." in name}
        if kind == "qwen3_5_moe_text":  # stacked
            gate, up, down = (
                torch.stack([last.pop(f"mlp.experts.{i}.{side}_proj.weight") for i in range(4)])
                for side in ("gate", "up", "down")
            )
            last |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
        tensors |= {block + name: x.clone() for name, x in last.items()}
        tensors |= {f"{part}.weight": torch.randn(64).bfloat16() for part in parts}
        tensors[f"{parts[0]}.weight"] = torch.randn(64, 128).bfloat16() / 10

    tiny.edit_tensors(source, add)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "deepseek_v3", "qwen3_next"])
def test_a_draft_block_is_kept_or_named(tmp_path, out, kind):
    model = gguf_models.load(source := gguf_models.save(tmp_path / "source", kind))
    add_draft(source, kind)
    if kind == "qwen3_5_text":  # in a file of its own
        save_file({name: x for name, x in tiny.tensors(source).items() if "mtp" in name}, tmp_path / "draft")
        tiny.edit_tensors(source, lambda tensors: [tensors.pop(name) for name in list(tensors) if "mtp" in name])
        (tmp_path / "draft").rename(source / "mtp.safetensors")
    report = lowbit.compress(source, EQUALIZED, out)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), model) < CLOSE and lowbit.verify(out, source=source).ok
    stored = {x.name: x for x in gguf.GGUFReader(llama_cpp.gguf_in(out)).tensors}
    if kind in ("deepseek_v3", "qwen3_next"):
        assert "no place for them" in " ".join(report.warnings) and "blk.2.attn_norm.weight" not in stored
        return
    assert {stored[f"blk.2.{name}.weight"].tensor_type.name for name in ("nextn.eh_proj", "attn_q")} == {"Q8_0"}
    if kind.startswith("qwen"):  # llama.cpp drafts with it
        with llama_cpp.server(f"llama-server -m {llama_cpp.gguf_in(out)} --spec-type draft-mtp") as ask:
            assert ask("/completion", prompt="the", n_predict=8, grammar="root ::= [a-z]+")["timings"]["draft_n"]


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


@pytest.mark.parametrize("name", ["llama, tied and biased", "gemma2", "qwen3_5_text", "gpt_oss", "deepseek_v3", "gpt2"])
def test_the_package_reads_the_file_and_decompress_gives_the_model_back(tmp_path, out, name):
    source = gguf_models.save(tmp_path / "source", name)
    lowbit.compress(source, EQUALIZED, out)
    reader = gguf.GGUFReader(llama_cpp.gguf_in(out))
    known = {name.replace("{bid}", "0") for name in gguf.TENSOR_NAMES.values()}
    assert {re.sub(r"\.(weight|bias)$", "", x.name.replace("blk.1.", "blk.0.")) for x in reader.tensors} <= known
    assert lowbit.verify(out, source=source).ok
    lowbit.decompress(out, tmp_path / "dense")
    found, expected = (
        tiny.logits(tiny.load(x, dtype=torch.float32)).flatten(0, -2) for x in (tmp_path / "dense", source)
    )
    tokens = (found - expected).norm(dim=1).argsort()
    tokens = tokens[:-1] if name == "gpt_oss" else tokens  # rounding sends one token to another expert
    assert tiny.distance(found[tokens], expected[tokens]) < CLOSE


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt2"])
def test_matrices_that_move_are_calibrated_and_distilled(tmp_path, out, prose, name):
    source, rounded = gguf_models.save(tmp_path / "source", name), {"quantize": {"type": "q4_0"}}
    recipe = {"quantize": {"type": "q4_0", "method": "gptq"}, "calibration": {"samples": 16, "length": 32}}
    lowbit.compress(source, rounded, tmp_path / "rounded")
    lowbit.compress(source, recipe | {"distill": {"steps": 2, "batch": 2}}, out, calibration=prose, max_kl="none")
    plain, trained = (
        lowbit.evaluate(x, source, text=prose, windows=8, context=32) for x in (tmp_path / "rounded", out)
    )
    assert trained.kl < plain.kl and lowbit.verify(out, source=source).ok


@pytest.mark.parametrize("name", MODELS)
def test_the_keys_alone_give_a_config_with_the_same_keys(name):
    kind, settings = MODELS[name]
    config = {"model_type": kind} | tiny.SIZES | llama_cpp.SIZES | settings | {"dtype": "bfloat16"}
    keys = from_config(config)
    again = from_config(to_config(keys))
    assert again.values == {key: pytest.approx(value) for key, value in keys.values.items()}
    assert again.vectors == keys.vectors


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if "," not in kind])
def test_transformers_defaults_are_taken(kind):
    """Most are the sizes of a released model."""
    released = {
        "bitnet": BITNET,
        "qwen3_moe": {"norm_topk_prob": True},
        "lfm2": {"full_attn_idxs": [2, 5]},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
        "nemotron_h": {"hybrid_override_pattern": "M-M*-"},
    }
    assert from_config({"model_type": kind} | released.get(kind, {})).architecture == ARCHITECTURES[kind].name


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "opt"}, "this model is 'opt'"),
        ("llama", {"hidden_act": "relu"}, "hidden_act: silu, and this model has relu"),
        ("llama", rope("linear", partial_rotary_factor=0.5), "rope_parameters"),
        ("llama", {"num_hidden_layers": 513}, "block_count as 513"),
        ("bitnet", {"hidden_act": "relu2"}, "hidden_act: silu, and this model has relu2"),
        ("bitnet", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("qwen2", rope("yarn", beta_fast=2.0), "rope_parameters"),
        ("qwen2", rope("yarn", truncate=False), "'truncate': False"),
        ("qwen2", {"head_dim": 32}, "head_dim: 16"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_next", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen3_5_text", {"is_causal": False}, "is_causal"),
        ("qwen3_5_text", {"head_dim": 64}, "mrope_section"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping: 30"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, "both full_attention and sliding_attention"),
        ("lfm2", {"layer_types": ["full_attention"] * 2}, "both full_attention and conv"),
        ("deepseek_v3", rope("linear"), "rope_type"),
        ("nemotron_h", {"use_conv_bias": False}, "use_conv_bias"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "one config for all blocks"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmoe", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("llama4_text", {"use_qk_norm": False}, "use_qk_norm"),
        ("llama4_text", {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"num_hidden_layers": 27}, "q_lora_rank"),
        ("deepseek_v3", rope("yarn"), "mscale"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("nemotron_h", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M*-E"}, "layers_block_type"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(name, change, message):
    kind, settings = MODELS[name]
    with pytest.raises(lowbit.InputError, match=message):
        from_config({"model_type": kind} | tiny.SIZES | llama_cpp.SIZES | settings | change)


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_gpt_oss_s_file_is_read_with_the_rounded_ramp_that_llama_cpp_runs(tmp_path, out, key):
    source, unrounded = gguf_models.save(tmp_path / "source", "gpt_oss"), rope("yarn", truncate=False)
    assert "truncate" not in " ".join(lowbit.compress(source, "gguf-q8", out, dry_run=True).warnings)
    tiny.edit_json(source / "config.json", lambda config: config.update({key: unrounded["rope_parameters"]}))
    assert "truncate: false" in " ".join(lowbit.compress(source, "gguf-q8", out).warnings)
    found = lowbit.load(out, device="cpu").config.rope_parameters
    assert found == unrounded["rope_parameters"] | {"truncate": True}


def test_a_tensor_with_no_place_is_refused(tmp_path, out):
    source = llama_cpp.save(tmp_path / "source", auto=transformers.AutoModelForSequenceClassification)
    with pytest.raises(lowbit.InputError, match=r"no place for score\.weight"):
        lowbit.compress(source, "gguf-q8", out, dry_run=True)


def test_a_window_that_llama_cpp_ignores_limits_the_context(tmp_path, out):
    report = lowbit.compress(llama_cpp.save(tmp_path / "source", "mistral", sliding_window=8), "gguf-q8", out)
    assert "sliding window" in report.warnings[0]
    assert gguf.GGUFReader(llama_cpp.gguf_in(out)).fields["llama.context_length"].contents() == 8
