"""Verification must fail on what is wrong, and must not claim what it did not do."""

import hashlib
import json

import pytest
import torch

import lowbit
import tiny
from lowbit.checkpoint import data
from lowbit.formats import pack_quantized
from lowbit_kernels import PackedLinear, feedback, weight_only
from tiny import DOWN_PROJ


@pytest.fixture
def packed(llama, out):
    lowbit.compress(llama, "rtn4", out)
    return out


def renew_checksums(folder):
    """As a faulty writer would have: the files are whole, and wrong."""

    def renew(manifest):
        manifest["files"] = {n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in manifest["files"]}

    tiny.edit_json(folder / "lowbit.json", renew)


def swap_nibbles(words):
    octets = words.view(torch.uint8)
    octets.copy_(octets << 4 | octets >> 4)


FAULTS = {
    "flipped bit": lambda t: t[f"{DOWN_PROJ}.weight_packed"][3, 5].bitwise_xor_(1 << 16),
    "wrong scale": lambda t: t[f"{DOWN_PROJ}.weight_scale"][7, 1].mul_(2),
    "NaN scale": lambda t: t[f"{DOWN_PROJ}.weight_scale"][7, 1].fill_(torch.nan),
    "wrong layout": lambda t: swap_nibbles(t[f"{DOWN_PROJ}.weight_packed"]),
    "swapped rows": lambda t: t.update({f"{DOWN_PROJ}.weight_packed": t[f"{DOWN_PROJ}.weight_packed"].flip(0)}),
    "transposed": lambda t: t.update({f"{DOWN_PROJ}.weight_packed": t[f"{DOWN_PROJ}.weight_packed"].t()}),
    "wrong shape": lambda t: t[f"{DOWN_PROJ}.weight_shape"].mul_(2),
    "lost scale": lambda t: t.pop(f"{DOWN_PROJ}.weight_scale"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_traced_to_its_layer_even_behind_good_checksums(cli, packed, fault):
    tiny.edit_tensors(packed, FAULTS[fault])
    renew_checksums(packed)
    result = cli("verify", packed, "--json")
    assert (result.status, result.json["ok"], result.json["files"]["status"]) == (1, False, "failed")
    assert DOWN_PROJ in result.json["files"]["problems"][0]


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_flipped_bit_in_any_file(cli, packed, tmp_path, name):
    content = bytearray((packed / name).read_bytes())
    content[-1] ^= 1
    (packed / name).write_bytes(content)
    result = cli("verify", packed)
    assert result.status == 1 and f"{name} does not match its checksum" in result.out
    if name == "model.safetensors":
        assert cli("decompress", packed, "-o", tmp_path / "dense").status == 1


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "recipe.yaml"])
def test_a_missing_file(cli, packed, name):
    (packed / name).unlink()
    result = cli("verify", packed)
    assert result.status == 1 and name in result.out


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.update(quantization_status="frozen"),
        lambda block: block["ignore"].append(DOWN_PROJ),
        lambda block: block["config_groups"]["group_0"]["weights"].update(num_bits=8),
        lambda block: block["config_groups"]["group_0"]["weights"].update(symmetric=False),
    ],
)
def test_a_config_that_misdescribes_the_tensors(packed, change):
    tiny.edit_json(packed / "config.json", lambda config: change(config["quantization_config"]))
    renew_checksums(packed)
    assert lowbit.verify(packed).files.status == "failed"


def test_an_edited_model_card_is_only_a_warning(source, out):
    (source / "README.md").write_text("a card")
    lowbit.compress(source, "rtn4", out)
    (out / "README.md").write_text("a better card")
    report = lowbit.verify(out)
    assert report.ok and "README.md" in report.warnings[0]


def test_compress_notices_a_faulty_packer(cli, llama, out, monkeypatch):
    pack = pack_quantized.pack_rows
    monkeypatch.setattr(pack_quantized, "pack_rows", lambda codes, bits: pack(codes.roll(1, 1), bits))
    result = cli("compress", llama, "-r", "rtn4", "-o", out, "--json")
    assert result.status == 1 and result.json["report"]["files"]["status"] == "failed" and not out.exists()


def test_compress_notices_a_faulty_copy(llama, out, monkeypatch):
    write = data.write
    monkeypatch.setattr(data, "write", lambda place, t: write(place, t * 2 if t.shape == (96 * 64,) else t))
    with pytest.raises(lowbit.CheckError, match=r"embed_tokens\.weight should equal the source"):
        lowbit.compress(llama, "rtn4", out)


def test_the_source_gives_each_layers_error(llama, packed):
    recorded = json.loads((packed / "lowbit.json").read_text())["layers"]
    (packed / "lowbit.json").unlink()
    report = lowbit.verify(packed, source=llama)
    assert report.ok and report.source.errors == {name: record["error"] for name, record in recorded.items()}


def test_a_compressed_head_that_the_source_ties(tmp_path, out):
    """Some writers store a tied head, compressed. The source has nothing to compare it with."""
    source = tiny.save(tmp_path / "source", tie_word_embeddings=True)
    lowbit.compress(source, "w8a8-fp8", out)
    (out / "lowbit.json").unlink()
    head = {"lm_head.weight": torch.ones(96, 64).to(torch.float8_e4m3fn), "lm_head.weight_scale": torch.ones(96, 1)}
    tiny.edit_tensors(out, lambda tensors: tensors.update(head))
    tiny.edit_json(out / "config.json", lambda config: config["quantization_config"].update(ignore=[]))
    report = lowbit.verify(out, source=source)
    assert report.ok and len(report.source.errors) == 14


def test_the_wrong_source(source, packed, tmp_path):
    tiny.edit_tensors(source, lambda tensors: tensors[f"{DOWN_PROJ}.weight"].neg_())
    report = lowbit.verify(packed, source=source)
    assert (report.files.status, report.source.status) == ("passed", "failed") and DOWN_PROJ in report.problems[0]
    with pytest.raises(lowbit.InputError, match="another model"):
        lowbit.verify(packed, source=tiny.save(tmp_path / "other", num_hidden_layers=1))


def test_a_dense_model_has_nothing_to_verify(cli, llama):
    assert cli("verify", llama).status == 2


def test_without_a_gpu_it_says_that_no_kernel_ran(cli, llama, packed, tmp_path, no_gpu):
    compress = ["compress", llama, "-r", "rtn4", "-o", tmp_path / "second"]
    for command in (compress, ["verify", packed]):
        assert cli(*command, "--require-gpu").status == 3
        result = cli(*command)
        assert result.status == 0 and "no kernel ran" in result.out
    for backend in ("auto", "reference"):
        kernels = cli("verify", packed, "--backend", backend, "--json").json["kernels"]
        assert (kernels["status"], kernels["ran"]) == ("not checked", False)
    assert cli("verify", packed, "--backend", "cuda").status == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "recipe", ["rtn4", "rtn8", "w8a8-int8", "w8a8-fp8", {"quantize": {"bits": 3, "symmetric": False}}], ids=str
)
def test_every_layer_goes_through_its_kernel(tmp_path, out, recipe, dtype, device):
    source = tiny.save(tmp_path / "source", dtype=dtype)
    huge = 1e4 if dtype == torch.float16 else 1e12  # bf16 must not pass through fp16
    tiny.edit_tensors(source, lambda tensors: tensors[f"{DOWN_PROJ}.weight"].mul_(huge)[0].zero_())
    lowbit.compress(source, recipe, out, require_gpu=device == "cuda")
    kernels = lowbit.verify(out, backend="cuda" if device == "cuda" else "reference").kernels
    assert (kernels.layers, kernels.ran, kernels.problems) == (14, device == "cuda", [])
    assert 0 < kernels.largest_deviation < 0.015


@pytest.mark.parametrize("recipe", ["rtn4", "rtn8", "sparse24-magnitude"])
def test_rows_that_training_decayed_to_almost_nothing_pass(source, out, recipe, device):
    decay = torch.logspace(-10, -38, 57)[:, None]
    tiny.edit_tensors(source, lambda tensors: tensors[f"{DOWN_PROJ}.weight"][:57].mul_(decay))
    lowbit.compress(source, recipe, out, verify=False)
    kernels = lowbit.verify(out, backend="cuda" if device == "cuda" else "reference").kernels
    assert (kernels.layers, kernels.problems) == (14, [])


@pytest.mark.parametrize("fault", ["flipped bit", "wrong scale", "wrong layout"])
def test_a_kernel_that_holds_other_weights_fails(packed, monkeypatch, fault, device):
    hold = weight_only.WeightOnlyLinear.hold

    def spoil(layer, **tensors):
        if "codes" in tensors and fault == "flipped bit":
            tensors["codes"][0, 0, 0] ^= 8
        elif "codes" in tensors and fault == "wrong scale":
            tensors["scales"].view(torch.bfloat16)[0, 0, 0] *= 2
        elif "codes" in tensors:
            swap_nibbles(tensors["codes"])
        hold(layer, **tensors)

    monkeypatch.setattr(weight_only.WeightOnlyLinear, "hold", spoil)
    report = lowbit.verify(packed, backend="cuda" if device == "cuda" else "reference")
    assert (report.ok, report.files.status, report.kernels.status) == (False, "passed", "failed")
    assert len(report.kernels.problems) == 14


@pytest.mark.parametrize("recipe", ["rtn4", "w8a8-fp8", "ternary", "sparse24-magnitude"])
def test_a_kernel_that_drops_its_bias_fails(tmp_path, out, monkeypatch, recipe, device):
    lowbit.compress(tiny.save(tmp_path / "source", "qwen2"), recipe, out, verify=False)
    backend = "cuda" if device == "cuda" else "reference"
    assert lowbit.verify(out, backend=backend).ok
    monkeypatch.setattr(PackedLinear, "bias_as", lambda layer, dtype: None)
    assert len(lowbit.verify(out, backend=backend).kernels.problems) == 6  # q, k and v in two blocks


@pytest.mark.parametrize(
    "damage",
    [
        lambda out: tiny.edit_json(out / "config.json", lambda config: config.update(rms_norm_eps=0.1)),
        lambda out: tiny.edit_json(out / "config.json", lambda config: config.pop("quantization_config")),
        lambda out: (out / "config.json").write_text("{"),
        lambda out: (out / "tokenizer.json").unlink(),
        lambda out: (out / "adapter_config.json").write_text("{}"),
    ],
    ids=["edited config", "no block", "broken config", "no tokenizer", "adapter"],
)
def test_decompress_fails_as_verify_does(cli, talker, tmp_path, out, damage):
    lowbit.compress(talker, "rtn4", out)
    damage(out)
    verified, result = cli("verify", out, "--json"), cli("decompress", out, "-o", tmp_path / "dense", "--json")
    assert (verified.status, result.status) == (1, 1) and not (tmp_path / "dense").exists()
    assert result.json["error"]["problems"][0] in verified.json["files"]["problems"]


def test_files_that_were_added_and_that_loaders_read_are_named(llama, out):
    lowbit.compress(llama, "rtn4", out)
    for name in ("chat_template.jinja", "extra.safetensors", "notes.md"):
        (out / name).write_text("")
    report = lowbit.verify(out)
    assert report.ok and "not checked: chat_template.jinja, extra.safetensors." in report.warnings[0]
    (out / "adapter_config.json").write_text("{}")
    assert "transformers would load" in lowbit.verify(out).problems[0]


def test_a_gpu_that_nvrtc_does_not_know_leaves_the_kernels_unchecked(cli, llama, tmp_path, out, monkeypatch):
    pytest.importorskip("cuda.bindings")
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr("lowbit.verification.kernels.choose_device", lambda name: gpu)
    for module in ("launcher", "feedback"):
        monkeypatch.setattr(f"lowbit_kernels.{module}.architecture", lambda device: 990)
    result = cli("compress", llama, "-r", "rtn4", "-o", out, "--device", "cpu", "--json")
    kernels = result.json["verification"]["kernels"]
    assert (result.status, kernels["status"]) == (0, "not checked") and "does not know this GPU" in kernels["detail"]
    assert cli("compress", llama, "-r", "rtn4", "-o", tmp_path / "strict", "--require-gpu").status == 3
    assert not feedback.runs_on(gpu)
