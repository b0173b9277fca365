"""Checkpoints that auto-round and llm-compressor wrote, judged by those tools' own weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lowbit
import tiny
from lowbit.formats import FORMATS
from lowbit.quant.grid import Block, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from sources.foreign.record import probe
from tiny import Q_PROJ

FOREIGN = Path(__file__).parent / "foreign"
NAMES = sorted(path.parent.name for path in FOREIGN.glob("*/config.json"))
IDS = tiny.IDS % 32


def copy_of(name, tmp_path, **settings):
    folder = shutil.copytree(FOREIGN / name, tmp_path / name, ignore=shutil.ignore_patterns("expected.*"))
    tiny.edit_json(folder / "config.json", lambda config: config["quantization_config"].update(settings))
    return folder


def assert_decodes_as(folder, name):
    expected, found = load_file(FOREIGN / name / "expected.safetensors"), tiny.decoded(folder)
    assert found.keys() == expected.keys()
    for layer, matrix in found.items():
        assert tiny.distance(matrix.float() @ probe(matrix.shape[1]), expected[layer]) < 1e-3, layer


@pytest.mark.parametrize("name", NAMES)
def test_every_command_reads_it(name, tmp_path, out, device):
    source = copy_of(name, tmp_path)
    assert_decodes_as(source, name)
    lowbit.decompress(source, out)
    with torch.no_grad():
        found, expected = lowbit.load(source, device=device)(IDS.to(device)).logits.cpu(), tiny.load(out)(IDS).logits
    assert tiny.distance(found, expected) < 0.02
    report = lowbit.verify(source, backend="cuda" if device == "cuda" else "reference")
    assert report.ok and bool(report.kernels.layers) == (name not in ("g_idx", "desc_act"))
    assert lowbit.evaluate(source, out, windows=1, context=8).kl < 1e-4


@pytest.mark.parametrize(
    ("name", "format", "scheme", "in_transformers", "in_vllm"),
    [
        ("awq", "awq", "int4, group 32, asymmetric", True, True),
        ("gptq2", "gptq", "int2, group 32", True, False),
        ("gptq8", "gptq", "int8, per channel", True, True),
        ("desc_act", "g_idx", "int3, group 32, asymmetric", True, False),
        ("g_idx", "g_idx", "int4, group 32, asymmetric", False, False),
    ],
)
def test_inspect(name, format, scheme, in_transformers, in_vllm):
    report = lowbit.inspect(FOREIGN / name)
    assert [(use.format, use.scheme) for use in report.schemes] == [(format, scheme)] and not report.tensor_parallel
    assert [reader.loads for reader in report.readers] == [in_transformers, in_vllm]
    assert all(reader.evidence == "untested" for reader in report.readers if reader.loads)


def test_current_transformers_refuses_reordered_groups():
    with pytest.raises(ValueError, match="actorder"):
        tiny.load(FOREIGN / "g_idx")


def test_the_second_convention_of_zero_points(tmp_path):
    assert_decodes_as(copy_of("auto-round", tmp_path, quant_method="gptq", checkpoint_format="gptq_v2"), "auto-round")


@pytest.mark.parametrize(
    ("bits", "release", "offsets"),
    [
        (2, "7.3.4", [0x55555555]),
        (4, "1.0.0", [0x11111111]),
        (8, "7.3.4", [0x01010101]),
        (3, "5.8.0", [0x24924924, 0x92492492, 0x49249249]),
        (3, "7.3.4", None),
    ],
)
def test_zero_points_as_gptqmodel_writes_them(tmp_path, bits, release, offsets):
    """It subtracts from whole words, so that a zero point of 0 borrows from the next."""
    generator, writer = torch.Generator().manual_seed(0), {"quantizer": ["optimum:2.0", f"gptqmodel:{release}"]}
    second = copy_of(f"gptq{bits}", tmp_path / "second", sym=False, checkpoint_format="gptq_v2")
    first = copy_of(f"gptq{bits}", tmp_path / "first", sym=False, meta=writer)
    tensors = tiny.tensors(second)
    words = {n: torch.randint(2**32, t.shape, generator=generator) & ~0xFF for n, t in tensors.items() if "qzeros" in n}
    tiny.edit_tensors(second, lambda t: t.update({name: x.int() for name, x in words.items()}))

    def lowered(row):
        if offsets:
            return (row - torch.tensor(offsets * (len(row) // len(offsets)))).int()
        stream = sum((field - 1) % 8 << 3 * i for i, field in enumerate(fields(row.int(), 3)))
        return torch.frombuffer(bytearray(stream.to_bytes(4 * len(row), "little")), dtype=torch.int32)

    tiny.edit_tensors(first, lambda t: t.update({name: torch.stack([*map(lowered, x)]) for name, x in words.items()}))
    found = tiny.decoded(first)
    assert all(torch.equal(found[name], matrix) for name, matrix in tiny.decoded(second).items())


def test_a_checkpoint_as_autogptq_saved_it(tmp_path, out):
    """Its settings in a file of their own, and a bias of zeros on every layer."""
    source = copy_of("gptq4", tmp_path)
    tiny.edit_json(source / "config.json", lambda config: config.pop("quantization_config"))
    (source / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "sym": True}))
    scales = {name: t for name, t in tiny.tensors(source).items() if name.endswith("scales")}
    tiny.edit_tensors(source, lambda t: t.update({n.replace("scales", "bias"): 0 * s[0] for n, s in scales.items()}))
    (source / "model.safetensors").rename(source / "gptq_model-4bit-64g.safetensors")
    assert_decodes_as(source, "gptq4")
    assert not lowbit.inspect(source).readers[0].loads
    lowbit.decompress(source, out)
    assert tiny.load(out) and not (out / "quantize_config.json").exists()


@pytest.mark.parametrize(
    ("name", "settings", "change", "message"),
    [
        ("awq", {"version": "GEMV"}, None, "version 'gemv'"),
        ("gptq4", {"checkpoint_format": "marlin"}, None, "'marlin'"),
        ("gptq4", {"checkpoint_format": "gptq_v2"}, None, "off centre by -1"),
        ("gptq4", {"act_bits": 8}, None, "act_bits"),
        ("awq", {}, lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(64)}), "rescales activations"),
        ("awq", {}, lambda t: t.pop(f"{Q_PROJ}.qzeros"), "qzeros is missing"),
        ("awq", {}, lambda t: t.update({f"{Q_PROJ}.qweight": t[f"{Q_PROJ}.qweight"][:, :3]}), "qweight is int32"),
        ("desc_act", {}, lambda t: t.pop(f"{Q_PROJ}.g_idx"), "g_idx is missing"),
        ("desc_act", {}, lambda t: t[f"{Q_PROJ}.g_idx"].add_(1), "groups that the layer does not have"),
    ],
)
def test_what_is_refused(tmp_path, name, settings, change, message):
    source = copy_of(name, tmp_path, **settings)
    tiny.edit_tensors(source, change or len)
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.inspect(source)


def fields(words, bits):
    stream = int.from_bytes(words.contiguous().numpy().tobytes(), "little")
    return [stream >> start & (1 << bits) - 1 for start in range(0, 32 * len(words), bits)]


@given(st.sampled_from(["gptq", "gptq_v2", "awq"]), st.sampled_from([2, 3, 4, 8]), st.integers(0, 1000))
def test_any_words_decode_as_the_layout_says(name, bits, seed):
    bits, format, generator = 4 if name == "awq" else bits, FORMATS[name], torch.Generator().manual_seed(seed)
    layer = Layer("x", 32, 64, torch.float32, Scheme(IntGrid(bits, Block(1, 32), zero_points=True)), name)
    specs = format.specs(layer)
    tensors = {k: torch.randint(-(2**31), 2**31, s.shape, generator=generator).int() for k, s in specs.items()}
    tensors["scales"] = torch.rand(2, 32, generator=generator)
    order = [8 * word + i for word in range(4) for i in (0, 4, 1, 5, 2, 6, 3, 7)] if name == "awq" else range(32)
    zeros = (torch.tensor([fields(row, bits) for row in tensors["qzeros"]])[:, order] + (name == "gptq")) % 2**bits
    if name == "awq":
        codes = torch.tensor([fields(row, bits) for row in tensors["qweight"]])[:, order]
    else:
        codes = torch.tensor([fields(column, bits) for column in tensors["qweight"].t()]).t()
    expected = (codes - zeros.repeat_interleave(32, 0)) * tensors["scales"].repeat_interleave(32, 0)
    assert torch.equal(format.decode(tensors, layer).dense(), expected.t())
