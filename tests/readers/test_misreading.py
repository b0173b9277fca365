"""No reader loads an output without an error and computes something else."""

import functools
import json
import re

import pytest
import torch
import transformers
from compressed_tensors.utils.match import match_name
from safetensors.torch import save_file

import any_family
import drafts
import lowbit
import tiny
from any_family import drift, logits, stock
from lowbit.readers import vllm as in_vllm

MISREAD = [
    ("granitemoe", "rtn4", "leave the experts random"),
    ("granitemoe", {"prune": {"method": "magnitude"}, "format": "dense"}, "leave the experts random"),
    ("gemma4_moe", "rtn8", "leave the experts random"),
    ("qwen3_vl_moe", "nvfp4", "leave the experts random"),
    ("qwen3_moe", "nvfp4", "ignore the global scales"),
    ("mixtral", {"quantize": {}, "overrides": [{"match": "*.experts.*", "quantize": {"type": "nvfp4"}}]}, "ignore"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda case: any_family.save(tmp_path_factory.mktemp(case), case))


def verdicts(report):
    return {reader.name: reader for reader in report.readers}


def without_the_stop(config):
    """As releases up to 0.2.2 wrote it."""
    groups = config["quantization_config"]["config_groups"]
    for name, group in groups.items():
        groups[name] = {key: value for key, value in group.items() if " " not in key}
    if "none" in groups:
        del config["quantization_config"]


@pytest.mark.parametrize(("case", "recipe", "why"), MISREAD)
def test_transformers_raises_with_the_reason_where_it_would_misread_experts(saved, tmp_path, out, case, recipe, why):
    report = lowbit.compress(saved(case), recipe, out)
    with pytest.raises(ValueError, match=f"transformers would {why}.*lowbit decompress"):
        any_family.model_class(case).from_pretrained(out)
    found = verdicts(report)
    assert not found["transformers"].loads and not found["transformers"].silently_wrong and found["vLLM"].loads
    assert lowbit.inspect(out).readers == report.readers

    lowbit.decompress(out, tmp_path / "dense")
    expected = logits(stock(case, tmp_path / "dense"))
    assert drift(logits(lowbit.load(out, device="cpu")), expected) < 0.1

    tiny.edit_json(out / "config.json", without_the_stop)
    assert verdicts(lowbit.inspect(out))["transformers"].silently_wrong
    misread = logits(any_family.model_class(case).from_pretrained(out))
    assert not misread.isfinite().all() or drift(misread, expected) > 0.1


def test_nvfp4_experts_that_are_plain_layers_in_transformers_load(saved, out):
    case = "llama4_text"
    assert verdicts(lowbit.compress(saved(case), "nvfp4", out))["transformers"].loads
    assert drift(logits(stock(case, out)), logits(lowbit.load(out, device="cpu"))) < 0.02


@pytest.mark.parametrize("recipe", [{"quantize": {"symmetric": False}}, "fp8-block"])
def test_what_vllm_cannot_reorder_stays_dense(saved, out, recipe):
    report = lowbit.compress(saved("llama4_text"), recipe, out, dry_run=True)
    assert not any(layer.name.endswith(("q_proj", "k_proj")) for layer in report.layers)
    assert verdicts(report)["vLLM"].loads and any("vLLM reorders" in warning for warning in report.warnings)


def test_an_output_whose_zero_points_vllm_misreads_is_called_silently_wrong(saved, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(in_vllm, "_is_misread", lambda *_: False)
        lowbit.compress(saved("llama4_text"), {"quantize": {"symmetric": False}}, out)
    verdict = verdicts(lowbit.inspect(out))["vLLM"]
    assert verdict.silently_wrong and not verdict.loads and not verdict.command


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", {"quantize": {"type": "mxfp8"}}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_microscaled_weights_load_in_the_models_own_dtype(tmp_path, out, dtype, recipe):
    lowbit.compress(tiny.save(tmp_path / "source", dtype=dtype), recipe, out)
    lowbit.decompress(out, tmp_path / "dense")
    assert torch.equal(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(tmp_path / "dense")))


@pytest.mark.parametrize("recipe", ["rtn8", "w8a8-int8", "w8a8-fp8"])
def test_an_encoder_decoder_generates_at_once(saved, tmp_path, out, recipe):
    lowbit.compress(saved("t5"), recipe, out)
    lowbit.decompress(out, tmp_path / "dense")
    options = {"max_new_tokens": 1, "decoder_start_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (stock("t5", x).generate(any_family.IDS, **options).logits[0] for x in (out, tmp_path / "dense"))
    assert drift(found.float(), expected.float()) < 0.02


def test_one_half_of_clip_runs_alone(tmp_path, out):
    halves = {"text_config": tiny.SIZES, "vision_config": tiny.VISION | {"image_size": 28, "patch_size": 14}}
    transformers.CLIPModel(transformers.CLIPConfig(**halves)).save_pretrained(tmp_path / "source")
    lowbit.compress(tmp_path / "source", "rtn8", out)
    with torch.no_grad():
        models = (transformers.AutoModel.from_pretrained(folder) for folder in (out, tmp_path / "source"))
        assert tiny.distance(*(model.get_text_features(tiny.IDS).pooler_output for model in models)) < 0.03


# The names by which vLLM and SGLang ask whether a draft's layer is quantized.
ASKED = {
    "deepseek_v3": ("model.layers.4", "model.decoder"),
    "glm4_moe": ("model.layers.4", "model.decoder"),
    "qwen3_next": ("mtp.layers.0",),
    "qwen3_5_moe": ("mtp.layers.0",),
}
FUSED = ("self_attn.qkv_proj", "self_attn.fused_qkv_a_proj_with_mqa", "mlp.experts", "mlp.experts.0.gate_proj")


@pytest.mark.parametrize("case", ASKED)
def test_draft_layers_survive_and_are_declared_dense_under_the_names_that_servers_use(tmp_path, out, case):
    draft = drafts.save(tmp_path / "source", case)
    report = lowbit.compress(tmp_path / "source", "rtn4", out)
    stored = tiny.tensors(out)
    assert all(torch.equal(stored[name], tensor) for name, tensor in draft.items())
    assert any(".experts." in layer.name for layer in report.layers) and verdicts(report)["transformers"].loads

    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [target for target in ignored if target.startswith("re:")]
    for name in (f"{root}.{leaf}" for root in ASKED[case] for leaf in FUSED):
        assert any(re.match(pattern[3:], name) for pattern in patterns), name
    assert not any(match_name(layer.name, target) for layer in report.layers for target in ignored)


def test_a_draft_in_a_file_of_its_own_is_copied_and_declared_dense(tmp_path, out):
    draft = drafts.save(source := tmp_path / "source", "glm4_moe")
    tiny.edit_tensors(source, lambda tensors: [tensors.pop(name) for name in draft])
    save_file(draft, source / "mtp.safetensors")
    lowbit.compress(source, "rtn4", out)
    assert (out / "mtp.safetensors").read_bytes() == (source / "mtp.safetensors").read_bytes()
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert any(match_name("model.layers.4.mlp.experts", target) for target in ignored) and lowbit.verify(out).ok


def test_a_drafts_stacked_experts_do_not_keep_the_models_own_dense(tmp_path, out):
    source = any_family.save(tmp_path / "source", "qwen3_5_moe")
    model = stock("qwen3_5_moe", source)
    model.save_pretrained(source, save_original_format=False)
    stack = {"mtp.layers.0.mlp.experts.down_proj": torch.randn(4, 128, 128).bfloat16()}
    tiny.edit_tensors(source, lambda tensors: tensors.update(stack))
    assert any(".experts." in layer.name for layer in lowbit.compress(source, "rtn4", out).layers)
    assert all(torch.equal(tiny.tensors(out)[name], tensor) for name, tensor in stack.items())


def test_an_output_that_a_reader_would_misread_needs_for(cli, tmp_path, out, monkeypatch):
    """Without the key that stops it, transformers would leave Granite's experts random."""
    monkeypatch.setattr("lowbit.targets.compressed_tensors.writing.misreading_of", lambda *_: None)
    command = "compress", any_family.save(tmp_path / "source", "granitemoe"), "-r", "rtn4", "-o", out, "--json"
    refusal = cli(*command)
    assert refusal.status == 2 and "Add --for vllm" in refusal.err and not out.exists()
    assert cli(*command, "--for", "transformers").status == 2
    readers = cli(*command, "--for", "vllm").json["readers"]
    assert {reader["name"]: reader["silently_wrong"] for reader in readers} == {"transformers": True, "vLLM": False}
    card = (out / "README.md").read_text()
    assert "library_name: vllm" in card and "Do not load in" in card and "from_pretrained" not in card


@pytest.mark.parametrize(
    ("recipe", "reader"), [("rtn4", "ollama"), ("sparse24-magnitude", "transformers"), ("rtn4", "x")]
)
def test_for_refuses_what_that_reader_would_not_load(cli, llama, out, recipe, reader):
    assert cli("compress", llama, "-r", recipe, "-o", out, "--for", reader).status == 2
    assert cli("compress", llama, "-r", recipe, "-o", out, "--for", "vLLM").status == 0


def test_an_encoder_with_no_pooler_is_not_taken_for_misread(tmp_path, out):
    tiny.build("bert", auto=transformers.AutoModel).save_pretrained(tmp_path / "source")
    tiny.edit_tensors(tmp_path / "source", lambda t: [t.pop(f"pooler.dense.{leaf}") for leaf in ("weight", "bias")])
    assert lowbit.compress(tmp_path / "source", "rtn4", out).readers[0].loads
