"""The main job, judged by stock transformers and compressed-tensors."""

import hashlib
import json

import pytest
import torch
from compressed_tensors import QuantizationConfig

import lowbit
import tiny
from tiny import DOWN_PROJ, Q_PROJ

MIXED = {
    "quantize": {"bits": 4},
    "ignore": ["*.layers.0.mlp.*"],
    "overrides": [
        {"match": "*.down_proj", "quantize": {"bits": 8, "group_size": "channel"}},
        {"match": r"re:.*\.1\.self_attn\.[qkv]_proj", "quantize": {"bits": 3, "symmetric": False}},
    ],
}


def assert_transformers_agrees(folder):
    QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    model = tiny.load(folder)
    found = tiny.logits(model)  # the first call expands the weights
    ours = tiny.decoded(folder)
    assert ours
    for name, matrix in ours.items():
        assert torch.equal(model.get_submodule(name).weight, matrix), name
    return found


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_every_width(llama, out, bits, symmetric):
    group = "channel" if bits in (3, 8) else 32
    report = lowbit.compress(llama, {"quantize": {"bits": bits, "symmetric": symmetric, "group_size": group}}, out)
    assert_transformers_agrees(out)
    source, ours = tiny.tensors(llama), tiny.decoded(out)
    for layer in report.layers:
        assert layer.error == pytest.approx(tiny.distance(ours[layer.name], source[f"{layer.name}.weight"]), rel=0.1)
        assert layer.error < 2 / 2**bits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("recipe", "bound"), [("rtn4", 0.2), ("rtn8", 0.02), ("w8a8-int8", 0.03), ("w8a8-fp8", 0.1)])
def test_bundled_recipes_in_every_dtype(tmp_path, out, recipe, bound, dtype):
    source = tiny.save(tmp_path / "source", dtype=dtype, tie_word_embeddings=True)
    lowbit.compress(source, recipe, out)
    assert tiny.distance(assert_transformers_agrees(out), tiny.logits(tiny.load(source))) < bound


@pytest.mark.parametrize("group", ["channel", "tensor"])
def test_fp8_weights_alone(llama, out, group):
    lowbit.compress(llama, {"quantize": {"type": "fp8", "group_size": group}}, out)
    assert_transformers_agrees(out)


def test_ignore_and_overrides(llama, out):
    report = lowbit.compress(llama, MIXED, out)
    assert_transformers_agrees(out)
    schemes = {layer.name: layer.scheme for layer in report.layers}
    assert len(schemes) == 11 and "model.layers.0.mlp.down_proj" not in schemes
    assert schemes[Q_PROJ] == "int4, group 64"
    assert schemes[DOWN_PROJ] == "int8, per channel"
    assert schemes["model.layers.1.self_attn.k_proj"] == "int3, group 64, asymmetric"
    assert [len(match.names) for match in report.matches] == [3, 2, 3]


def test_formats_can_mix(llama, out):
    fp8 = {"type": "fp8", "activations": "token"}
    lowbit.compress(llama, {"quantize": {}, "overrides": [{"match": "*.mlp.*", "quantize": fp8}]}, out)
    assert_transformers_agrees(out)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["format"] == "mixed-precision"


def test_a_layer_that_no_group_divides_stays_dense_and_the_saved_recipe_repeats_the_job(tmp_path, out):
    source = tiny.save(tmp_path / "source", intermediate_size=100)
    report = lowbit.compress(source, "rtn4", out)
    assert "model.layers.{0-1}.mlp.down_proj" in report.warnings[0]
    assert_transformers_agrees(out)
    lowbit.compress(source, out / "recipe.yaml", tmp_path / "again")
    for name in ("model.safetensors", "config.json", "recipe.yaml"):
        assert (tmp_path / "again" / name).read_bytes() == (out / name).read_bytes()


@pytest.mark.parametrize("recipe", [MIXED, "w8a8-int8", "w8a8-fp8"], ids=["mixed", "int8", "fp8"])
def test_the_bytes_depend_on_neither_the_shards_nor_the_device_nor_verification(llama, tmp_path, out, recipe, device):
    sharded = tiny.save(tmp_path / "sharded", shard_size="30KB")
    assert len(list(sharded.glob("*.safetensors"))) > 5
    first = lowbit.compress(llama, recipe, out, device="cpu", verify=False)
    second = lowbit.compress(sharded, recipe, tmp_path / "again", device=device)
    files, again = tiny.contents(out), tiny.contents(tmp_path / "again")
    if first.quality and device != "cpu":  # the gate's figures are measured on the device
        assert second.quality.kl == pytest.approx(first.quality.kl, rel=1e-3)
        for found in (files, again):
            manifest = json.loads(found["lowbit.json"])
            del found["README.md"], manifest["files"]["README.md"], manifest["quality"]
            found["lowbit.json"] = manifest
    assert again == files


def test_sharded_output(llama, out):
    report = lowbit.compress(llama, "rtn4", out, max_shard_size="20kB")
    shards = list(out.glob("model-0000?-of-0000?.safetensors"))
    assert len(shards) > 2 and sum(path.stat().st_size for path in shards) == report.bytes
    assert_transformers_agrees(out)


def test_what_is_not_compressed_comes_through_unchanged(source, out):
    extra = {"mtp.0.proj.weight": torch.randn(8, 64), "model.norm.weight": torch.randn(64), "step": torch.tensor(7)}
    tiny.edit_tensors(source, lambda tensors: tensors.update(extra))
    sides = {"LICENSE": b"a\r\nb", "chat_template.jinja": b"\xff\x00", "helper.py": b"raise SystemExit"}
    for name, content in (sides | {"pytorch_model.bin": b"", "onnx/model.onnx": b"", ".git/HEAD": b""}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    report = lowbit.compress(source, "rtn4", out, include="*.py")

    written, before, after = tiny.contents(out), tiny.tensors(source), tiny.tensors(out)
    assert written.keys() == {
        *sides,
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "recipe.yaml",
        "README.md",
        "lowbit.json",
    }
    assert all(written[name] == content for name, content in sides.items())
    assert report.left_out == ["onnx/model.onnx", "pytorch_model.bin"]
    for name in before.keys() - {f"{layer.name}.weight" for layer in report.layers}:
        assert after[name].dtype == before[name].dtype and torch.equal(after[name], before[name])
    config = json.loads(written["config.json"])
    assert set(config.pop("quantization_config")["ignore"]) == {"lm_head", "mtp.0.proj"}
    assert list(config.items()) == list(json.loads((source / "config.json").read_text()).items())
    checksums = json.loads(written.pop("lowbit.json"))["files"]
    assert checksums == {name: hashlib.sha256(content).hexdigest() for name, content in written.items()}
    assert not any(str(source.parent).encode() in content for content in tiny.contents(out).values())


def test_secrets_stay_behind_whatever_is_included(source, out):
    for name in (".env", ".env.local", ".netrc", ".ssh/key"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(b"not for the output")
    lowbit.compress(source, "rtn4", out, include="*")
    assert b"not for the output" not in tiny.contents(out).values()


def test_scales_are_rounded_to_the_dtype_that_the_config_loads_in(tmp_path, out):
    source = tiny.save(tmp_path / "source", dtype=torch.float32)
    tiny.edit_json(source / "config.json", lambda config: config.update(dtype="bfloat16"))
    lowbit.compress(source, "rtn4", out)
    assert_transformers_agrees(out)


def test_a_dry_run_writes_nothing_and_foresees_the_size(llama, out):
    planned = lowbit.compress(llama, MIXED, out, dry_run=True)
    assert not any(out.parent.iterdir())
    lowbit.compress(llama, MIXED, out)
    assert planned.bytes == (out / "model.safetensors").stat().st_size


def test_inspect_tells_what_compress_told(llama, out):
    made, seen = lowbit.compress(llama, MIXED, out).model_dump(), lowbit.inspect(out).model_dump()
    assert seen == {key: made[key] for key in seen}
    dense = lowbit.inspect(llama)
    assert dense.parameters == seen["parameters"] == tiny.build().num_parameters()
    assert dense.bits_per_weight is None and dense.dense[0].reason == "linear layer, not compressed"


def test_true_bits_count_the_scales(llama, out):
    report = lowbit.compress(llama, "rtn4", out)
    stored = sum(tensor.nbytes for name, tensor in tiny.tensors(out).items() if ".weight_" in name)
    assert report.bits_per_weight == pytest.approx(8 * stored / sum(map(torch.numel, tiny.decoded(out).values())), 1e-3)
    assert report.tensor_parallel == [1]


def test_decompress(llama, tmp_path, out):
    lowbit.compress(llama, MIXED, out)
    dense = tmp_path / "dense"
    assert lowbit.decompress(out, dense, dry_run=True).layers == 11 and not dense.exists()
    lowbit.decompress(out, dense)
    assert json.loads((dense / "config.json").read_text()) == json.loads((llama / "config.json").read_text())
    assert torch.equal(tiny.logits(tiny.load(dense)), tiny.logits(tiny.load(out)))
    assert lowbit.verify(dense).ok and lowbit.compress(dense, "rtn8", tmp_path / "again").ok


def test_the_callers_thread_count_is_left_alone(llama, out):
    threads = torch.get_num_threads()
    lowbit.compress(llama, "rtn4", out)
    assert torch.get_num_threads() == threads


def test_a_dry_run_estimates_more_for_more_work(cli, talker, out):
    def estimate(recipe):
        return lowbit.compress(talker, recipe, out, dry_run=True, device="cpu").estimate

    plain, few, many = (
        estimate({"quantize": {"method": method}, "calibration": {"samples": samples}})
        for method, samples in (("rtn", 1), ("gptq", 100), ("gptq", 100_000))
    )
    assert plain.seconds < few.seconds < many.seconds and plain.memory_bytes < few.memory_bytes < many.memory_bytes
    assert "of memory" in " ".join(cli("compress", talker, "-r", "best4", "-o", out, "--dry-run").out.split()).replace(
        "GPU ", ""
    )
    assert lowbit.compress(talker, "rtn4", out).estimate is None
