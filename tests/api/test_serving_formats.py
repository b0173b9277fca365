"""NVFP4, MX, block FP8, W4A8, cache scales and the parts outside the blocks, judged by stock transformers."""

import contextlib
import json

import pytest
import torch
import transformers
from compressed_tensors.offload import remove_dispatch

import any_family
import lowbit
import sweep
import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
SHORT = {"samples": 8, "length": 64}
SCHEMES = {
    "nvfp4": {"type": "nvfp4"},
    "nvfp4-w4a4": {"type": "nvfp4", "activations": "group"},
    "mxfp4": {"type": "mxfp4"},
    "mxfp4-w4a4": {"type": "mxfp4", "activations": "group"},
    "mxfp8": {"type": "mxfp8"},
    "mxfp8-w8a8": {"type": "mxfp8", "activations": "group"},
    "fp8-block": {"type": "fp8", "group_size": "128x128", "activations": "group"},
    "fp8-block-a16": {"type": "fp8", "group_size": "128x128"},
    "w4a8": {"bits": 4, "activations": "token"},
    "w4afp8": {"bits": 4, "activations": "token", "activation_type": "fp8"},
}
EQUALIZED_ONLY_WITH_TEXT = {"mxfp4-w4a4", "mxfp8-w8a8", "fp8-block"}  # NVFP4's activations always bring text


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.add_tokenizer(tiny.save(tmp_path_factory.mktemp("wide"), initializer_range=0.05, **WIDE))


def reader(report, name):
    return next(reader for reader in report.readers if reader.name == name)


def perplexity(folder):
    """As `lowbit.evaluate(..., windows=2, context=64)` reads the fixture `text`."""
    model, ids = tiny.load(folder, dtype=torch.float32), tiny.random_ids(3000)[:128].view(2, 64)
    with torch.no_grad():
        with contextlib.suppress(RuntimeError):  # the first call unpacks it, and FP4 to bfloat16 alone
            model(ids[:1])
        remove_dispatch(model)
        torch.nn.Module.float(model)
        return float(model(ids, labels=ids).loss.exp())


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_runs_on_its_kernel_and_in_transformers(wide, text, tmp_path, out, device, name):
    recipe = {"quantize": SCHEMES[name] | {"clip": True}, "equalize": True, "calibration": SHORT}
    report = lowbit.compress(wide, recipe, out, device=device)
    assert len(report.layers) == 14
    assert any("Not equalized" in warning for warning in report.warnings) == (name in EQUALIZED_ONLY_WITH_TEXT)
    assert reader(report, "transformers").loads and reader(report, "vLLM").loads
    checked = lowbit.verify(out, source=wide, backend="cuda" if device == "cuda" else "reference")
    assert checked.ok and checked.kernels.layers == 14

    stock = tiny.load(out)
    expected = tiny.logits(stock)
    for layer, matrix in tiny.decoded(out).items():
        assert torch.equal(stock.get_submodule(layer).weight, matrix)
    with torch.no_grad():
        found = lowbit.load(out, device=device)(tiny.IDS.to(device)).logits.float().cpu()
    assert tiny.distance(found, expected) < (0.3 if "w4a4" in name else 0.08)
    again = lowbit.compress(wide, out / "recipe.yaml", tmp_path / "again", device=device)
    assert again.layers == report.layers


@pytest.mark.parametrize("name", ["nvfp4-w4a4", "mxfp4-w4a4", "mxfp8-w8a8", "fp8-block", "w4afp8"])
def test_eval_rounds_the_activations_as_transformers_does(tmp_path, text, out, name):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", dtype=torch.float32, initializer_range=0.1, **WIDE))
    lowbit.compress(source, {"quantize": SCHEMES[name], "calibration": SHORT}, out, device="cpu")
    (out / "lowbit.json").unlink()  # as another tool's output
    tiny.edit_json(out / "config.json", lambda config: config["quantization_config"].pop("dequantize", None))
    lowbit.decompress(out, tmp_path / "unrounded")
    found = lowbit.evaluate(out, source, text=text, windows=2, context=64, device="cpu").perplexity
    assert abs(found - perplexity(out)) < 0.2 * abs(perplexity(tmp_path / "unrounded") - perplexity(out))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "fp8-block-a16", "w4a8"])
def test_gptq_beats_rounding(wide, text, tmp_path, device, name):
    held_out, found = tmp_path / "held-out.txt", {}
    held_out.write_text(tiny.as_words(tiny.random_ids(1000, seed=1)))
    for method in ("rtn", "gptq"):
        recipe = {"quantize": SCHEMES[name] | {"method": method}, "calibration": {"samples": 16, "length": 128}}
        lowbit.compress(wide, recipe, tmp_path / method, calibration=text, device=device)
        found[method] = lowbit.evaluate(tmp_path / method, wide, text=held_out, context=128, device=device).kl
    assert found["gptq"] < 0.9 * found["rtn"]


def test_fused_layers_share_their_global_scales(tmp_path, out):
    source = tiny.save_family(tmp_path / "source", "qwen3_moe")
    louder = [f"model.layers.0.{name}.weight" for name in ("self_attn.k_proj", "mlp.experts.1.up_proj")]
    tiny.edit_tensors(source, lambda tensors: tensors.update({name: tensors[name] * 9 for name in louder}))
    lowbit.compress(source, {"quantize": SCHEMES["nvfp4-w4a4"], "calibration": SHORT}, out)
    stored = tiny.tensors(out)
    for parent, leaves in (("self_attn", "q k v"), ("mlp.experts.1", "gate up")):
        for suffix in ("weight_global_scale", "input_global_scale"):
            assert len({float(stored[f"model.layers.0.{parent}.{x}_proj.{suffix}"]) for x in leaves.split()}) == 1
    scales = [float(stored[f"model.layers.0.mlp.experts.{i}.gate_proj.weight_global_scale"]) for i in (0, 1)]
    assert scales[0] > scales[1]


@pytest.mark.parametrize("recipe", ["mxfp4", "fp8-block", "w4a8", {"quantize": {"type": "mxfp8"}}])
def test_the_verdict_on_experts_is_true(tmp_path, recipe):
    source = any_family.save(tmp_path / "source", "qwen3_moe")
    assert sweep.judge("qwen3_moe", source, tmp_path, recipe).share > 0.9


def test_an_override_of_another_type_takes_that_types_own_keys(wide, out):
    override = {"match": "*.mlp.*", "quantize": {"type": "nvfp4"}}
    report = lowbit.compress(wide, {"quantize": SCHEMES["fp8-block"], "overrides": [override]}, out)
    assert [use.format for use in report.schemes] == ["nvfp4-pack-quantized", "float-quantized"]
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(lowbit.load(out, device="cpu"))) < 0.08


def test_layers_that_blocks_do_not_fit_stay_dense_with_those_fused_to_them(tmp_path, out):
    report = lowbit.compress(tiny.save(tmp_path / "source", **WIDE | {"num_key_value_heads": 1}), "fp8-block", out)
    assert {layer.name.rpartition(".")[2] for layer in report.layers} == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert "no multiple of the blocks of 128 x 128" in report.warnings[0]
    tiny.load(out)


def test_mxfp4_on_gpt_oss_is_that_models_own_layout(tmp_path, out, device):
    source = any_family.save(tmp_path / "source", "gpt_oss")
    report = lowbit.compress(source, "mxfp4", out, device=device)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    assert tiny.tensors(out)["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (4, 512, 4, 16)
    assert all(".experts." in layer.name for layer in report.layers) and all(r.loads for r in report.readers)

    lowbit.decompress(out, tmp_path / "dense")
    unpacking = transformers.Mxfp4Config(dequantize=True)
    stock, dense = tiny.load(out, quantization_config=unpacking, use_kernels=False), tiny.load(tmp_path / "dense")
    assert all(torch.equal(tensor, dense.state_dict()[name]) for name, tensor in stock.state_dict().items())
    original = tiny.tensors(source)["model.layers.0.mlp.experts.gate_up_proj"]
    assert tiny.distance(dense.model.layers[0].mlp.experts.gate_up_proj.detach(), original) < 0.13
    assert any_family.drift(any_family.logits(lowbit.load(out, device="cpu")), any_family.logits(stock)) < 0.03
    assert lowbit.verify(out, source=source).ok


def test_cache_scales_cover_the_keys_and_values_and_count_in_eval(tmp_path, text, out):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", dtype=torch.float32, initializer_range=0.1))
    recipe = {"quantize": {"bits": 8}, "kv_cache": "fp8", "calibration": SHORT}
    assert lowbit.compress(source, recipe, out, calibration=text, device="cpu").verification.ok
    lowbit.decompress(out, tmp_path / "dense")
    with torch.no_grad():
        cache = tiny.load(tmp_path / "dense")(tiny.random_ids(3000)[:512].view(8, 64)).past_key_values.layers[1]
    for side, seen in (("k", cache.keys), ("v", cache.values)):
        scale = float(tiny.tensors(out)[f"model.layers.1.self_attn.{side}_scale"])
        assert scale * 448 == pytest.approx(2 * float(seen.abs().max()), rel=0.03)
    found = lowbit.evaluate(out, source, text=text, windows=2, context=64, device="cpu").perplexity
    assert abs(found - perplexity(out)) < 0.2 * abs(perplexity(tmp_path / "dense") - perplexity(out))


@pytest.mark.parametrize("case", ["gemma3", "qwen3_5", "phi3", "gemma4", "marian"])
def test_the_verdict_on_cache_scales_is_true(tmp_path, case):
    recipe = {"quantize": {"bits": 8}, "kv_cache": "fp8", "calibration": {"samples": 2, "length": 16}}
    assert not sweep.judge(case, any_family.save(tmp_path / "source", case), tmp_path, recipe).refused


def test_cache_scales_where_attention_asks_the_cache_for_its_length(tmp_path, out):
    source = any_family.save(tmp_path / "source", "llama4_text")
    lowbit.compress(source, {"quantize": {"bits": 8}, "kv_cache": "fp8", "calibration": SHORT}, out)
    assert lowbit.evaluate(out, source, windows=2, context=16).kl < 0.01
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.3


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("sections", [["head"], ["embeddings"], ["head", "embeddings"]])
def test_the_head_and_the_embedding_on_request(tmp_path, sections, tied):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=tied)
    recipe = {"quantize": {"bits": 8}} | {key: {"bits": 8} for key in sections}
    assert sweep.judge("llama", source, tmp_path, recipe).transformers
    stored = tiny.tensors(tmp_path / "output")
    assert ("lm_head.weight_packed" in stored) == ("head" in sections)
    assert ("model.embed_tokens.weight_packed" in stored) == ("embeddings" in sections)
    assert lowbit.verify(tmp_path / "output", source=source).ok


def test_transformers_is_not_claimed_for_an_embedding_with_a_scheme_of_its_own(llama, tmp_path):
    outcome = sweep.judge("llama", llama, tmp_path, {"quantize": {}, "embeddings": {"bits": 8}})
    assert outcome.vllm and not outcome.transformers


@pytest.mark.parametrize("case", ["llava", "gemma3", "qwen3_vl"])
def test_towers_and_the_head_of_a_multimodal_model_on_request(tmp_path, case):
    recipe = {"quantize": {"bits": 8}, "towers": {"type": "fp8"}, "head": {"bits": 8}}
    assert sweep.judge(case, any_family.save(tmp_path / "source", case), tmp_path, recipe).transformers
    names = [layer.name for layer in lowbit.inspect(tmp_path / "output").layers]
    assert any("vis" in name for name in names) and any(name.endswith("lm_head") for name in names)
    assert not any("projector" in name or "merger" in name for name in names)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"quantize": {}, "targets": ["model.embed_tokens"]}, "add a section such as 'embeddings: "),
        ({"quantize": {}, "towers": {}}, "'towers' finds nothing"),
        ({"quantize": {}, "towers": {"method": "ternary"}}, "towers: use the method rtn"),
        ({"quantize": {}, "embeddings": {"type": "fp8"}}, "only integer weights"),
        ({"quantize": {"type": "nvfp4", "group_size": 32}}, "Set group_size: 16"),
        ({"quantize": {"type": "mxfp4", "activations": "token"}}, "Use group"),
        ({"quantize": {"group_size": "128x128"}}, "cannot have blocks"),
        ({"quantize": {"bits": 8, "activations": "token", "activation_type": "fp8"}}, "is for 4-bit"),
        ({"quantize": {"type": "mxfp4"}, "format": "mxfp4"}, "gpt-oss's own"),
        ({"quantize": {"method": "ternary"}, "kv_cache": "fp8"}, "no place for 'kv_cache'"),
    ],
)
def test_what_no_reader_takes_is_refused_with_the_remedy(llama, out, recipe, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(llama, recipe, out)
