"""Jobs that write EXL3. On a CPU a greedy search stands in for Viterbi's, and so they use many bits."""

import json

import pytest
import torch

import lowbit
import tiny
from exl3_models import SIZES, decoded_model, decoded_tensors, greedy_search
from lowbit_kernels import viterbi

PLAIN = {"format": "exl3", "quantize": {"bits": 8}}
CALIBRATED = {"quantize": {"type": "trellis", "method": "gptq", "bits": 8}, "calibration": {"samples": 8, "length": 64}}


@pytest.fixture(autouse=True)
def quick_on_a_cpu(monkeypatch):
    search = viterbi.encode
    monkeypatch.setattr(viterbi, "encode", lambda x, bits: (search if x.is_cuda else greedy_search)(x, bits))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.add_tokenizer(tiny.save(tmp_path_factory.mktemp("exl3") / "wide", **SIZES, tie_word_embeddings=True))


def verdicts(report):
    return {reader.name: reader.loads for reader in report.readers}


def test_padded_layers_with_biases_decode_to_the_source(tmp_path, out, device):
    source = tiny.save(tmp_path / "source", "qwen2", **SIZES | {"hidden_size": 192}, tie_word_embeddings=True)
    report = lowbit.compress(source, PLAIN, out, device=device)
    stored, found = tiny.tensors(out), decoded_tensors(out, source)
    errors = [tiny.distance(found[name], exact) for name, exact in tiny.tensors(source).items()]
    assert max(errors) < 0.15  # the greedy search loses one weight of each tile
    assert stored[f"{tiny.Q_PROJ}.bias"].shape == stored[f"{tiny.Q_PROJ}.svh"].shape == (256,)
    assert not stored[f"{tiny.Q_PROJ}.bias"][192:].any() and not stored[f"{tiny.Q_PROJ}.svh"][192:].any()
    assert stored["lm_head.mul1"].shape == () and int(stored["lm_head.mul1"]) % 2**32 == 0x83DCD12D
    assert any("Padded to multiples of 128" in warning for warning in report.warnings)
    assert any("on this CPU takes" in warning for warning in report.warnings) == (device == "cpu")
    assert not verdicts(report)["exllamav3"] and verdicts(report)["vLLM with lowbit"]
    assert lowbit.verify(out, source=source).ok

    listing = json.loads((out / "quantization_config.json").read_text())
    assert (listing["quant_method"], listing["bits"], listing["head_bits"]) == ("exl3", 8, 8)
    listed = {
        name: x["shape"]
        for module in listing["tensor_storage"].values()
        for name, x in module["stored_tensors"].items()
    }
    assert listed == {name: [*tensor.shape] for name, tensor in stored.items()}


def test_distillation_trains_both_scales_and_no_code(wide, text, tmp_path, device):
    recipe = CALIBRATED | {"quantize": CALIBRATED["quantize"] | {"bits": 4}, "head": {"bits": 4}}
    plain, trained = tmp_path / "plain", tmp_path / "trained"
    lowbit.compress(wide, recipe, plain, calibration=text, device=device)
    distilled = recipe | {"distill": {"steps": 16, "batch": 4, "rate": 4}}
    outcome = lowbit.compress(wide, distilled, trained, calibration=text, device=device).distillation
    before, after = tiny.tensors(plain), tiny.tensors(trained)
    changed = {name.rpartition(".")[2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"suh", "svh", "weight"} and outcome.train == "scales"
    exact = tiny.logits(tiny.load(wide, dtype=torch.float32))
    first, second = (tiny.distance(tiny.logits(decoded_model(x, wide)), exact) for x in (plain, trained))
    assert outcome.kl_after < outcome.kl_before and second < first


def test_each_expert_is_coded_and_runs(tmp_path, text, out, device):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", "mixtral", **SIZES, num_local_experts=2))
    report = lowbit.compress(source, CALIBRATED, out, calibration=text, device=device)
    assert sum(".experts." in layer.name for layer in report.layers) == 6 and verdicts(report)["exllamav3"]
    model = lowbit.load(out, device=device)
    assert "GroupedExperts" in {type(module).__name__ for module in model.modules()}
    with torch.no_grad():
        found = model(input_ids=tiny.IDS.to(device)).logits.cpu()
    assert tiny.distance(found, tiny.logits(decoded_model(out, source))) < 0.02


def test_fused_matrices_are_stored_apart_and_read_whole(tmp_path, text, out):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", "phi3", **SIZES, num_key_value_heads=4))
    recipe = PLAIN | {"distill": {"steps": 2, "batch": 2}, "calibration": {"length": 32}}
    report = lowbit.compress(source, recipe, out, calibration=text)
    stored, found = tiny.tensors(out), decoded_tensors(out, source)
    assert f"{tiny.Q_PROJ}.trellis" in stored and not any("qkv_proj" in name or "gate_up" in name for name in stored)
    assert max(tiny.distance(found[name], exact) for name, exact in tiny.tensors(source).items()) < 0.15
    assert verdicts(report)["exllamav3"] and lowbit.verify(out, source=source).ok


def test_exllamav3_finds_the_number_of_experts(tmp_path, out):
    source = tiny.save(tmp_path / "source", "qwen3_moe", **SIZES, num_experts=2, **tiny.EXPERTS)
    lowbit.compress(source, PLAIN, out)
    assert json.loads((out / "config.json").read_text())["num_experts"] == 2


def test_a_mean_width_is_met_matrix_by_matrix(wide, out):
    report = lowbit.compress(wide, PLAIN | {"calibration": {"samples": 2}}, out, bits=1.6, dry_run=True)
    widths = {layer.name: (layer.bits, layer.shape[0] * layer.shape[1]) for layer in report.layers}
    assert widths.pop("lm_head")[0] == 6 and {bits for bits, _ in widths.values()} >= {1, 2}
    assert 1.45 < sum(bits * size for bits, size in widths.values()) / sum(size for _, size in widths.values()) <= 1.6


def test_its_own_output_is_repacked_with_no_new_loss(wide, tmp_path):
    lowbit.compress(wide, PLAIN, tmp_path / "first")
    lowbit.compress(tmp_path / "first", PLAIN, tmp_path / "second")
    assert (
        tiny.contents(tmp_path / "first")["model.safetensors"]
        == tiny.contents(tmp_path / "second")["model.safetensors"]
    )


def test_an_ignored_head_stays_tied(wide, out):
    lowbit.compress(wide, PLAIN | {"ignore": ["lm_head"]}, out)
    config = json.loads((out / "config.json").read_text())
    assert config["tie_word_embeddings"] and "head_bits" not in config["quantization_config"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"prune": {"method": "magnitude"}}, "no place for 'prune'"),
        ({"embeddings": {"bits": 8}}, "no place for 'embeddings'"),
        ({"quantize": {"type": "nvfp4"}}, "Use trellis"),
        ({"quantize": {"group_size": 64}}, "no groups"),
        ({"quantize": {"method": "imatrix"}}, "Use gptq, or rtn"),
        ({"distill": {"train": "all"}}, "cannot be trained"),
        ({"format": "pack-quantized", "quantize": {"type": "trellis"}}, "Use format: exl3"),
        ({"format": "gguf", "quantize": {"type": "trellis"}}, "trellis"),
        ({"format": "auto", "quantize": {"bits": 1}}, "cannot have 1 bits"),
        ({"format": "auto", "budget": {"bits": 2, "choices": [1, 2]}}, "only 'type: trellis' has 1 bit"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(wide, out, keys, words):
    with pytest.raises(lowbit.InputError, match=words):
        lowbit.compress(wide, PLAIN | keys, out, dry_run=True)
