"""Ternary, judged by transformers' own BitNet layers on a model that is trained here."""

import importlib.util
import json
import shutil
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.bitnet import pack_weights, replace_with_bitnet_linear

import lowbit
import tiny
from lowbit.formats import FORMATS
from lowbit.formats.ternary import interleave
from lowbit.quant.grid import CHANNEL, TENSOR
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.quant.weights import Weights
from lowbit_kernels import KernelError, bitblas_backend
from tiny import DOWN_PROJ, Q_PROJ

RECIPES = ["ternary", "ternary-vllm", "ternary-bitblas"]
ONLINE = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
TEXT = (torch.arange(16)[:, None] * 5 + torch.arange(24) * 7) % 96
needs_bitblas = pytest.mark.skipif(not importlib.util.find_spec("bitblas"), reason="needs the bitblas extra")


def train(folder, kind, **settings):
    """Master weights from transformers' online mode. Their scales are near 0.02, far from 1."""
    model = tiny.build(kind, torch.float32, **settings)
    replace_with_bitnet_linear(model, ["lm_head"], transformers.BitNetQuantConfig(**ONLINE))
    model.load_state_dict(tiny.build(kind, torch.float32, **settings).state_dict(), assign=True)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        model(TEXT, labels=TEXT).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config=ONLINE))
    return folder


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    return train(tmp_path_factory.mktemp("master"), "bitnet", hidden_act="silu", rope_theta=10000.0)


@pytest.fixture(scope="module")
def biased_llama(tmp_path_factory):
    return train(tmp_path_factory.mktemp("biased"), "llama", attention_bias=True)


@torch.no_grad()
def run(folder):
    return tiny.load(folder)(TEXT, labels=TEXT)


def assert_same_model(folder, source):
    found, expected = run(folder), run(source)
    assert expected.loss < 0.5  # it has learned: chance is 4.56
    assert float(found.loss) == pytest.approx(float(expected.loss), rel=0.02)
    assert tiny.distance(found.logits, expected.logits) < 0.02


def loadable(folder, recipe):
    """transformers cannot read BitBLAS's layout, so that one goes back to its own first."""
    if recipe != "ternary-bitblas":
        return folder
    lowbit.compress(folder, "ternary", folder.with_name("converted"))
    return folder.with_name("converted")


def packed_by_transformers(master, folder, linear_class, dtype=torch.float32):
    shutil.copytree(master, folder)

    def pack(tensors):
        tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items()})
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scale = tensors[name].float().abs().mean().reshape(1)
            tensors[name] = pack_weights((tensors[name] / scale).round().clamp(-1, 1).to(torch.int8))
            tensors[f"{name}_scale"] = (1 / scale if linear_class == "bitlinear" else scale).to(dtype)
            if linear_class == "autobitlinear" and (bias := name.replace("weight", "bias")) in tensors:
                tensors[bias] /= scale  # that class multiplies the bias too

    tiny.edit_tensors(folder, pack)
    block = {"quant_method": "bitnet", "linear_class": linear_class}
    tiny.edit_json(folder / "config.json", lambda c: c.update(quantization_config=block, dtype=str(dtype)[6:]))
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", ["master", "biased_llama"])
def test_each_output_keeps_the_loss_and_the_logits(request, model, recipe, out, tmp_path):
    source = request.getfixturevalue(model)
    report = lowbit.compress(source, recipe, out)
    assert not report.damaging and not report.warnings
    assert all(matrix.abs().max() < 0.1 for matrix in tiny.decoded(out).values())
    assert_same_model(loadable(out, recipe), source)
    assert lowbit.verify(out, source=source).ok
    assert lowbit.inspect(out).schemes == report.schemes and "ternary" in report.schemes[0].scheme
    lowbit.decompress(out, tmp_path / "dense")
    assert_same_model(tmp_path / "dense", source)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_kernel_agrees_and_the_bytes_do_not_depend_on_the_device(master, tmp_path, out, recipe, device):
    lowbit.compress(master, recipe, out, device=device)
    lowbit.compress(master, recipe, tmp_path / "cpu", device="cpu", verify=False)
    assert tiny.contents(out) == tiny.contents(tmp_path / "cpu")
    kernels = lowbit.verify(out, backend="cuda" if device == "cuda" else "reference").kernels
    assert kernels.layers == 14 and kernels.largest_deviation < 0.005


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("linear_class", ["bitlinear", "autobitlinear"])
def test_a_packed_source_converts_without_loss(master, tmp_path, out, linear_class, recipe):
    source = packed_by_transformers(master, tmp_path / "source", linear_class, torch.bfloat16)
    report = lowbit.compress(source, recipe, out)
    assert max(layer.error for layer in report.layers) < 2e-7
    before, after = tiny.decoded(source), tiny.decoded(out)
    assert all(torch.equal(after[name], matrix) for name, matrix in before.items())
    if recipe == "ternary":
        after = tiny.tensors(out)
        assert all(torch.equal(after[name], tensor) for name, tensor in tiny.tensors(source).items())


@pytest.mark.parametrize("recipe", RECIPES[:2])
@pytest.mark.parametrize("linear_class", ["bitlinear", "autobitlinear"])
def test_biases_keep_their_meaning_under_either_convention(biased_llama, tmp_path, out, linear_class, recipe):
    source = packed_by_transformers(biased_llama, tmp_path / "source", linear_class)
    assert_same_model(source, biased_llama)
    lowbit.compress(source, recipe, out)
    assert_same_model(out, source)


@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_that_are_ternary_already_come_through_exactly(source, out, recipe):
    def make_ternary(tensors):
        for i, name in enumerate(name for name in tensors if name.endswith("_proj.weight")):
            tensors[name] = (tensors[name] * 30).round().clamp(-1, 1) * (0.011 + i / 7)
        tensors[f"{Q_PROJ}.weight"][0] = 0
        tensors[f"{DOWN_PROJ}.weight"][:] = 0

    tiny.edit_tensors(source, make_ternary)
    assert not lowbit.compress(source, recipe, out).damaging
    before = tiny.tensors(source)
    assert all(torch.equal(matrix, before[f"{name}.weight"]) for name, matrix in tiny.decoded(out).items())
    if recipe != "ternary-bitblas":
        assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.2


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_an_ordinary_model_is_warned_of_before_it_is_measured(cli, llama, out, options):
    result = cli("compress", llama, "-r", "ternary", "-o", out, *options)
    assert result.status == 0 and "RUINED" in result.err
    report = cli("compress", llama, "-r", "ternary", "-o", out, "--overwrite", "--json", *options).json
    assert report["damaging"] and "RUINED" in report["warnings"][0]


def test_layers_that_were_trained_dense_stay_dense(master, tmp_path, out):
    source = shutil.copytree(master, tmp_path / "source")
    dense = ["lm_head", "model.layers.1.mlp"]
    tiny.edit_json(source / "config.json", lambda c: c["quantization_config"].update(modules_to_not_convert=dense))
    assert len(lowbit.compress(source, "ternary", out).layers) == 11
    assert tiny.distance(run(out).logits, run(source).logits) < 0.02


def test_a_norm_in_each_layer_is_carried_or_refused(master, tmp_path, out):
    source = shutil.copytree(master, tmp_path / "source")
    tiny.edit_json(source / "config.json", lambda c: c["quantization_config"].update(use_rms_norm=True))
    tiny.edit_tensors(
        source, lambda t: t.update({f"{n[:-6]}rms_norm.weight": torch.rand(t[n].shape[1]) for n in t if "_proj" in n})
    )
    with pytest.raises(lowbit.InputError, match="use_rms_norm"):
        lowbit.compress(source, "ternary-vllm", out)
    lowbit.compress(source, "ternary", out)
    assert tiny.distance(run(out).logits, run(source).logits) < 0.02


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_older_layout_becomes_the_native_one(master, tmp_path, out, recipe):
    source = shutil.copytree(master, tmp_path / "source")

    def rename(tensors):
        for name in list(tensors):
            older = name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm")
            tensors[older] = tensors.pop(name)

    def older_config(config):
        config.update(model_type="llama", architectures=["BitnetForCausalLM"], weight_bits=1, input_bits=8)
        for key in ("quantization_config", "hidden_act", "rope_parameters"):
            del config[key]

    tiny.edit_tensors(source, rename)
    tiny.edit_json(source / "config.json", older_config)
    assert not lowbit.compress(source, recipe, out).damaging
    assert_same_model(loadable(out, recipe), master)
    config = transformers.AutoConfig.from_pretrained(out)
    assert (config.model_type, config.hidden_act, config.rope_parameters["rope_theta"]) == ("bitnet", "silu", 10000)
    assert lowbit.verify(out, source=source).ok
    with pytest.raises(lowbit.InputError, match="master weights"):
        lowbit.compress(source, "rtn4", tmp_path / "other")


def test_bitblas_fuses_unequal_parts_each_with_its_own_scale(master, out):
    lowbit.compress(master, "ternary-bitblas", out)
    source, stored = tiny.tensors(master), tiny.tensors(out)
    for fused, parts in (("self_attn.qkv", "q k v"), ("mlp.gate_up", "gate up")):
        parent = f"model.layers.1.{fused.split('.')[0]}"
        matrices = [source[f"{parent}.{part}_proj.weight"] for part in parts.split()]
        inverses = torch.cat([(1 / matrix.abs().mean()).expand(len(matrix)) for matrix in matrices])
        codes = (torch.cat(matrices) * inverses[:, None]).round().clamp(-1, 1).to(torch.int8)
        torch.testing.assert_close(stored[f"model.layers.1.{fused}_proj.sw"], inverses)
        assert torch.equal(stored[f"model.layers.1.{fused}_proj.qweight"], interleave(codes))
    assert "model.layers.0.self_attn.inner_attn_ln.weight" in stored
    assert json.loads((out / "quantize_config.json").read_text())["checkpoint_format"] == "bitblas"
    with pytest.raises(ValueError, match="linear_class"):  # and not random weights
        tiny.load(out)


def test_bitblas_known_bytes():
    codes = torch.tensor([[-1, 0, 1, 1, 0, 0, -1, 1, 1, -1, -1, 0, 0, 1, 0, -1]], dtype=torch.int8)
    assert interleave(codes).numpy().tobytes().hex() == "b9da976f"


@given(st.sampled_from(["bitnet", "bitblas"]), st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_packing_round_trips(format, rows, columns, seed):
    rows, columns = rows * 4, columns * 16
    codes = torch.randint(-1, 2, (rows, columns), dtype=torch.int8, generator=torch.Generator().manual_seed(seed))
    scheme = ternary_scheme(TENSOR if format == "bitnet" else CHANNEL, torch.float32, inverse_scales=True)
    layer = Layer("layer", rows, columns, torch.float32, scheme, format)
    weights = Weights(codes, layer.grid, torch.full(layer.scale_shape, 0.25))
    tensors = FORMATS[format].encode(weights, layer)
    assert FORMATS[format].decode(tensors, layer).fingerprint() == weights.fingerprint()
    if format == "bitnet":
        assert torch.equal(tensors["weight"], pack_weights(codes.clone())) and tensors["weight_scale"] == 4


@pytest.mark.gpu
@needs_bitblas
def test_bitblas_takes_our_bytes_and_would_have_made_the_same(master, out):
    lowbit.compress(master, "ternary-bitblas", out)
    kernels = lowbit.verify(out, backend="bitblas").kernels
    assert (kernels.status, kernels.backend, kernels.layers) == ("passed", "bitblas", 14)
    codes = tiny.decoded(out)[DOWN_PROJ].sign().to(torch.int8)
    theirs = bitblas_backend.matmul(*codes.shape, torch.device("cuda", 0)).transform_weight(codes)
    assert torch.equal(theirs.cpu(), tiny.tensors(out)[f"{DOWN_PROJ}.qweight"])


def test_a_missing_bitblas_is_explained(cli, master, out, monkeypatch):
    lowbit.compress(master, "ternary-bitblas", out)
    monkeypatch.setitem(sys.modules, "bitblas", None)
    with pytest.raises(KernelError, match=r"lowbit\[bitblas\]"):
        bitblas_backend.load_bitblas()
    result = cli("verify", out, "--backend", "bitblas")
    assert result.status == 3 and "--backend bitblas" in result.err
    assert cli("verify", out).status == 0


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("ternary", {"intermediate_size": 66}, "multiple of 4 rows"),
        ("ternary-bitblas", {"intermediate_size": 72}, "multiple of 16 columns"),
        ({"quantize": {"method": "ternary", "bits": 4}}, {}, "fixes bits"),
        ({"quantize": {"method": "ternary"}, "format": "bitblas", "ignore": ["*.mlp.*"]}, {}, "cannot leave"),
        (
            {"quantize": {"method": "ternary"}, "overrides": [{"match": "*.mlp.*", "quantize": {"method": "rtn"}}]},
            {},
            "cannot mix",
        ),
    ],
)
def test_what_a_format_cannot_hold(tmp_path, out, recipe, settings, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(tiny.save(tmp_path / "source", **settings), recipe, out)


def test_a_damaged_or_unknown_packed_source(cli, master, tmp_path, out):
    source = packed_by_transformers(master, tmp_path / "source", "bitlinear")
    assert "already compressed" in cli("compress", source, "-r", "rtn4", "-o", out).err
    tiny.edit_tensors(source, lambda tensors: tensors[f"{DOWN_PROJ}.weight"][2, 5].fill_(0b01011101))
    for command in (["compress", source, "-r", "ternary-vllm"], ["decompress", source]):
        result = cli(*command, "-o", out)
        assert result.status == 2 and f"{DOWN_PROJ} holds the code 2 at row 18, column 5" in result.err
    assert cli("verify", source).status == 1
    tiny.edit_json(source / "config.json", lambda config: config["quantization_config"].update(linear_class="other"))
    result = cli("compress", source, "-r", "ternary", "-o", out)
    assert result.status == 2 and "scale convention is unknown" in result.err and not out.exists()
