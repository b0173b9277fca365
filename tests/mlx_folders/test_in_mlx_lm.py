"""mlx-lm judges what lowbit writes, and what lowbit reads. `make test-mlx` installs it and runs these."""

import importlib
import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

import lowbit
import mlx_models
import tiny
from lowbit.readers.evidence import LOADS, scheme_name
from lowbit.readers.mlx import MODELS, spelled_out
from lowbit.targets.mlx.names import Names

mlx_lm = pytest.importorskip("mlx_lm", reason="needs mlx-lm; 'make test-mlx' installs it and runs these")
mx = pytest.importorskip("mlx.core")

FP32 = torch.float32
EACH_ROPE = [(kind, rope) for kind in LOADS["mlx-lm"] for rope in (None, *MODELS[kind].ropes)]


def in_mlx_lm(folder):
    """The logits, computed in float32."""
    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array(tiny.IDS.numpy()))))


def in_transformers(folder, **options):
    return tiny.logits(tiny.load(folder, dtype=FP32, attn_implementation="eager", **options))


def assert_read_alike(folder, bound=1e-4):
    """mlx-lm computes from the packed folder what transformers does from lowbit's decoding of it."""
    lowbit.decompress(folder, dense := folder.with_name("dense"))
    assert tiny.distance(in_mlx_lm(folder), in_transformers(dense)) < bound
    return dense


def assert_computes_as_the_source(folder, source):
    """And the source's own config gives the same function as the one that was written."""
    written = in_transformers(dense := assert_read_alike(folder))
    shutil.copy(source / "config.json", dense)
    assert torch.equal(written, in_transformers(dense))


@pytest.mark.parametrize(("kind", "rope"), EACH_ROPE)
def test_each_family_computes_as_in_transformers(tmp_path, out, kind, rope):
    source = mlx_models.save(tmp_path / "source", kind, mlx_models.ROPES.get(rope), dtype=FP32)
    report = lowbit.compress(source, mlx_models.MIXED | {"equalize": not rope}, out, max_kl="none")
    assert {scheme_name(use.format, use.scheme) for use in report.schemes} == set(LOADS["mlx-lm"][kind])
    assert report.readers[0].evidence == "tested"
    assert_computes_as_the_source(out, source)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"rope_scaling": mlx_models.ROPES["llama3"]}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "sliding_window": 8, "use_sliding_window": False}),
        ("gemma3_text", {"rope_scaling": mlx_models.LINEAR, "rope_local_base_freq": 90.0, "sliding_window_pattern": 2}),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [2.0] * 8, "long_factor": [2.0] * 8}}),
        ("mistral", {"sliding_window": 20, "max_position_embeddings": 20}),
        ("smollm3", {"rope_scaling": None, "use_sliding_window": False}),
    ],
)
def test_configs_with_the_older_keys(tmp_path, out, kind, keys):
    source = mlx_models.save(tmp_path / "source", kind, dtype=FP32)
    config = json.loads((source / "config.json").read_text())
    older = {key: value for key, value in config.items() if key not in ("rope_parameters", "layer_types")}
    (source / "config.json").write_text(json.dumps(older | {"rope_theta": 300.0} | keys))
    lowbit.compress(source, "mlx8", out)
    assert_computes_as_the_source(out, source)


def test_gpt_oss_s_folder_states_the_rounded_ramp_that_mlx_lm_runs(tmp_path, out):
    source = mlx_models.save(tmp_path / "source", "gpt_oss", mlx_models.ROPES["yarn"] | {"truncate": False}, dtype=FP32)
    lowbit.compress(source, "mlx8", out)
    assert_read_alike(out)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"])
def test_the_language_model_of_a_multimodal_one(tmp_path, out, kind):
    source = tiny.add_tokenizer(mlx_models.save_with_tower(tmp_path / "source", kind))
    assert any("vision tower" in warning for warning in lowbit.compress(source, "mlx8", out).warnings)
    found, expected = in_mlx_lm(out), in_transformers(source, auto=transformers.AutoModelForImageTextToText)
    assert tiny.distance(found, expected) < 0.1
    assert_read_alike(out, bound=0.05)  # the dense weights are rounded to bf16
    assert mlx_lm.generate(*mlx_lm.load(out), [5, 6], max_tokens=3)


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.parametrize("ignore", [[], ["*.layers.0.*.experts.*"]])
def test_experts_that_were_saved_stacked_or_stay_dense(tmp_path, out, kind, ignore):
    model = tiny.build(kind, FP32, **mlx_models.SETTINGS[kind])
    model.save_pretrained(tmp_path / "source", save_original_format=False)
    recipe = {"format": "mlx", "quantize": {"bits": 8}, "ignore": ignore}
    lowbit.compress(tmp_path / "source", recipe, out, max_shard_size="100kB")
    assert_read_alike(out)
    assert tiny.distance(in_mlx_lm(out), tiny.logits(model)) < 0.03
    assert lowbit.verify(out, source=tmp_path / "source").ok


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("llama", {"q_bits": bits, "q_group_size": 32}) for bits in (2, 3, 6)),
        *(("llama", {"q_mode": mode}) for mode in ("mxfp4", "nvfp4", "mxfp8")),
        ("llama", {"quant_predicate": "mixed_3_6"}),
        *((kind, {}) for kind in ("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "qwen3_5_text")),
    ],
)
def test_a_folder_that_mlx_lm_quantized(tmp_path, out, kind, options):
    source = tiny.add_tokenizer(mlx_models.save(tmp_path / "source", kind, dtype=FP32))
    config = spelled_out(json.loads((source / "config.json").read_text()))
    (source / "config.json").write_text(json.dumps(Names.of(config).wrapped(config)))
    mlx_lm.convert(str(source), str(out), quantize=True, **options)
    assert_read_alike(out)
    assert tiny.distance(tiny.logits(lowbit.load(out, device="cpu")), in_mlx_lm(out)) < 1e-4
    report = lowbit.verify(out, source=source, backend="reference")
    assert report.ok and report.kernels.layers == len(lowbit.inspect(out).layers)


def test_gpt_oss_keeps_its_experts_as_in_mlx_lm_s_own_folder(tmp_path, out):
    dense, source, theirs = (
        mlx_models.save(tmp_path / "original", "gpt_oss", dtype=FP32),
        tmp_path / "a",
        tmp_path / "b",
    )
    recipe = {"equalize": True, "quantize": {"type": "mxfp4", "clip": True}, "dtype": "float32"}
    lowbit.compress(tiny.add_tokenizer(dense), recipe, source)
    tiny.edit_json(source / "config.json", lambda config: config.update(rope_theta=700.0))
    lowbit.compress(source, "mlx4", out)
    mlx_lm.convert(str(source), str(theirs), quantize=True)
    ours, expected = ({n: t for n, t in tiny.tensors(folder).items() if ".experts." in n} for folder in (out, theirs))
    assert ours.keys() == expected.keys() and all(torch.equal(ours[name], expected[name]) for name in ours)
    assert_read_alike(theirs)


def test_the_card_s_command_runs(talker, out, capsys, monkeypatch):
    lowbit.compress(talker, "mlx4", out)
    command = re.search(r"mlx_lm.generate .*", (out / "README.md").read_text())[0].replace("MODEL", str(out))
    monkeypatch.setattr(sys, "argv", [*command.split(), "--max-tokens", "4"])
    importlib.import_module(sys.argv[0]).main()
    assert re.search(r"w\d+ w\d+", capsys.readouterr().out)
