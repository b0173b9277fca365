"""What the report says of each reader, and the config that each is given."""

import functools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.utils.match import match_name

import any_family
import lowbit
import tiny
from lowbit.readers import evidence
from tested_cases import RECIPES, assert_is_the_entry, each


def verdicts(folder):
    return {reader.name: reader.loads for reader in lowbit.inspect(folder).readers}


def test_sparse_layers_beside_a_width_that_the_old_readers_lack(llama, out):
    overrides = [{"match": "*.mlp.*", "quantize": {"bits": 3}}]
    lowbit.compress(llama, {"prune": {"method": "magnitude"}, "overrides": overrides}, out, verify=False)
    assert verdicts(out) == {"transformers": False, "vLLM with lowbit": True, "vLLM": False}


def test_our_format_beside_another_tools(llama, out):
    overrides = [{"match": "*.mlp.*", "quantize": {"type": "fp8"}}]
    lowbit.compress(llama, {"quantize": {}, "overrides": overrides}, out)
    (out / "lowbit.json").unlink()
    blocks = {"strategy": "block", "block_structure": [1, 192]}
    tiny.edit_json(
        out / "config.json", lambda c: c["quantization_config"]["config_groups"]["group_1"]["weights"].update(blocks)
    )
    (reader,) = lowbit.inspect(out).readers
    assert reader.name == "transformers" and "not tried" in reader.note


def reader(report, name):
    return next(reader for reader in report.readers if reader.name == name)


def planned(folder, recipe, out):
    return lowbit.compress(folder, recipe, out, dry_run=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return any_family.save(folder, family) if family == "gpt_oss" else tiny.save(folder, family)

    return save


@each(evidence.LOADS, "transformers")
def test_what_is_called_tested_in_transformers(saved, out, family, scheme):
    lowbit.compress(saved(family), RECIPES[scheme], out, verify=False)
    is_mxfp4 = transformers.AutoConfig.from_pretrained(out).quantization_config["quant_method"] == "mxfp4"
    offline = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    found, expected = tiny.load(out, use_kernels=False, **offline), lowbit.load(out, device="cpu")
    assert any_family.drift(any_family.logits(found), any_family.logits(expected)) < 0.05
    assert_is_the_entry(out, "transformers", scheme)


@each(evidence.REFUSES, "transformers")
def test_the_refusals_that_are_called_tested_in_transformers(saved, out, family, scheme):
    lowbit.compress(saved(family), RECIPES[scheme], out, verify=False)
    with pytest.raises(ValueError, match=r"2:4 bitmask|linear_class"):
        transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_is_the_entry(out, "transformers", scheme, loads=False)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen2", "nvfp4"),
        ("smolvlm", "rtn4"),
        ("llama", {"quantize": {"bits": 5}}),
        ("llama", {"quantize": {}, "head": {}}),
        ("llama", {"quantize": {}, "overrides": [{"match": "*.mlp.*", "quantize": {"bits": 8}}]}),
        ("llama", {"quantize": {}, "kv_cache": "fp8", "calibration": {"samples": 2, "length": 16}}),
        ("mixtral", "sparse24-magnitude"),
    ],
)
def test_nothing_else_is_called_tested(tmp_path, out, family, recipe):
    report = planned(any_family.save(tmp_path / "source", family), recipe, out)
    assert "tested" not in {verdict.evidence for verdict in report.readers}
    assert not reader(report, "transformers").loads or reader(report, "transformers").evidence == "checked"


def test_no_verdict_claims_a_test_by_itself():
    claims = [path.parent.name for path in Path(lowbit.__file__).parent.rglob("*.py") if '"tested"' in path.read_text()]
    assert sorted(claims) == ["readers", "reporting"]


@pytest.mark.parametrize(
    "change",
    [{"hidden_act": None}, {"hidden_act": "wiggle"}, {"rms_norm_eps": None}, {"rope_parameters": {"rope_type": "x"}}],
)
def test_a_config_that_transformers_refuses_is_claimed_for_no_reader(source, out, change):
    tiny.edit_json(source / "config.json", lambda config: config.update(change))
    report = lowbit.compress(source, "rtn4", out)
    assert not any(reader.loads for reader in report.readers)
    assert "transformers" in report.warnings[0] and not report.tensor_parallel


@pytest.mark.parametrize(
    ("recipe", "loads", "words"),
    [
        ("rtn4", True, ""),
        ("w8a8-int8", True, "not on Blackwell"),
        ({"quantize": {"bits": 3}}, True, "NVIDIA only"),
        ({"quantize": {"group_size": 8}}, False, "groups of 16"),
    ],
)
def test_where_vllm_runs_a_scheme(llama, out, recipe, loads, words):
    verdict = reader(planned(llama, recipe, out), "vLLM")
    assert verdict.loads == loads and words in verdict.note
    assert verdict.command == ("vllm serve MODEL" if loads else "")


def test_the_command_for_mxfp4_keeps_vllm_from_rounding_the_activations(llama, out):
    *start, settings = shlex.split(reader(planned(llama, "mxfp4", out), "vLLM").command)
    assert start == ["vllm", "serve", "MODEL", "--quantization-config"]
    assert json.loads(settings) == {"linear": {"activation": None}}
    rounded = {"quantize": {"type": "mxfp4", "activations": "group"}}
    assert reader(planned(llama, rounded, out), "vLLM").command == "vllm serve MODEL"


@pytest.mark.parametrize(
    ("recipe", "server"),
    [("rtn4", "vLLM"), *((name, "vLLM with lowbit") for name in ("sparse24-magnitude", "ternary", "ternary-bitblas"))],
)
def test_the_report_and_the_card_give_the_command_that_serves(cli, llama, tmp_path, monkeypatch, recipe, server):
    monkeypatch.chdir(tmp_path)
    assert "vllm serve 'my out'" in cli("compress", llama, "-r", recipe, "-o", "my out", "--no-verify").out
    assert f"Serve it in {server}:\n\n```sh\nvllm serve MODEL\n```" in (tmp_path / "my out/README.md").read_text()


def test_the_plugin_is_not_claimed_for_experts_that_it_refuses(tmp_path, out):
    source = tiny.save(tmp_path / "source", "mixtral", num_local_experts=2, hidden_act="relu")
    verdict = reader(planned(source, "sparse24-magnitude", out), "vLLM with lowbit")
    assert not verdict.loads and not verdict.command and "SiLU" in verdict.note


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.save_family(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.mark.parametrize(
    ("recipe", "loads"),
    [
        ("rtn4", True),
        ("w8a8-fp8", True),
        ({"quantize": {"type": "fp8", "group_size": "tensor", "activations": "tensor"}}, True),
        ("ternary-vllm", False),
        ({"quantize": {"type": "fp8"}}, False),
        ({"quantize": {"type": "fp8", "activations": "tensor"}}, False),
        ({"quantize": {"type": "fp8", "group_size": "tensor", "activations": "token"}}, False),
    ],
)
def test_the_schemes_in_which_vllm_takes_experts(mixtral, out, recipe, loads):
    report = planned(mixtral, recipe, out)
    assert reader(report, "vLLM").loads == loads
    is_static = "activations per tensor" in report.schemes[0].scheme
    assert ("drops the experts' input_scale" in reader(report, "transformers").note) == is_static


@pytest.mark.parametrize(
    ("heads", "key_heads", "group", "sizes"),
    [(8, 2, 16, [1, 2, 4]), (2, 2, 16, [1, 2]), (6, 3, 16, [1]), (8, 8, 32, [1, 2])],
)
def test_gpu_splits_cut_no_head_and_no_group(tmp_path, out, heads, key_heads, group, sizes):
    shape = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "hidden_size": 192, "head_dim": 32}
    source = tiny.save(tmp_path / "source", num_hidden_layers=1, **shape)
    assert planned(source, {"quantize": {"group_size": group}}, out).tensor_parallel == sizes


def block_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_a_tower_is_ignored_under_every_name_that_readers_give_it(tmp_path, out):
    lowbit.compress(tiny.save_family(tmp_path / "source", "llava"), "rtn4", out)
    ignored = block_of(out)["ignore"]
    for root in ("vision_tower", "model.vision_tower", "vision_tower.vision_model", "model.vision_tower.vision_model"):
        assert any(match_name(f"{root}.encoder.layers.0.self_attn.qkv_proj", target) for target in ignored)
    assert not any(match_name("language_model.model.layers.0.self_attn.q_proj", target) for target in ignored)


def test_an_override_names_the_fused_layer_for_servers_that_try_the_class_next(llama, out):
    override = {"match": "*.layers.1.self_attn.[qkv]_proj", "quantize": {"bits": 8}}
    lowbit.compress(llama, {"quantize": {}, "overrides": [override]}, out)
    targets = block_of(out)["config_groups"]["group_1"]["targets"]
    matched = [any(match_name(f"model.layers.{i}.self_attn.qkv_proj", target) for target in targets) for i in (0, 1)]
    assert matched == [False, True]


def test_an_override_of_shared_experts_does_not_take_the_routed_ones(tmp_path, out):
    source = tiny.save_family(tmp_path / "source", "deepseek_v3")
    override = {"match": "*.shared_experts.*", "quantize": {"bits": 8}}
    lowbit.compress(source, {"quantize": {}, "overrides": [override]}, out)
    lowbit.decompress(out, tmp_path / "dense")
    assert torch.equal(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(tmp_path / "dense")))


@pytest.mark.parametrize("imports", ["lowbit", "loguru, lowbit"])
def test_a_rehearsal_prints_nothing_and_leaves_the_callers_log_working(tmp_path, out, imports):
    source = any_family.save(tmp_path / "source", "falcon")
    program = f"""
import sys, {imports}
recipe = {{"quantize": {{"group_size": "channel"}}}}  # which compressed-tensors warns of
assert lowbit.compress(sys.argv[1], recipe, sys.argv[2], dry_run=True).readers[0].evidence == "checked"
import loguru
loguru.logger.info("the caller's own")
"""
    done = subprocess.run([sys.executable, "-c", program, source, out], capture_output=True, text=True, check=True)
    assert [line.rpartition(" - ")[2] for line in done.stderr.splitlines()] == ["the caller's own"]
