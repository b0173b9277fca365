"""Checkpoints that bitsandbytes wrote, judged by its own decoder."""

import json

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.sources import open_model
from sources.test_adapter import train
from tiny import Q_PROJ

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def quantize(source, folder, **settings):
    """Saves the quantized model, and returns the dense one that bitsandbytes decodes it to."""
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    dense = tiny.load(source)
    for name, module in model.named_modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            dense.get_submodule(name).weight.data = bnb.dequantize_4bit(module.weight.data, state)
        elif hasattr(getattr(module, "weight", None), "SCB"):
            decoded = bnb.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
            dense.get_submodule(name).weight.data = decoded.bfloat16()
    return dense


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        (NF4, "nf4, blocks of 64"),
        ({"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, "fp4, blocks of 64"),
        ({"load_in_8bit": True}, "int8, per channel"),
    ],
)
def test_every_command_reads_it(llama, tmp_path, out, settings, scheme):
    source, dense = tmp_path / "source", tmp_path / "dense"
    expected = quantize(llama, source, **settings)
    assert [use.scheme for use in lowbit.inspect(source).schemes] == [scheme]
    lowbit.decompress(source, dense)
    for name, tensor in tiny.load(dense).state_dict().items():
        assert tiny.distance(tensor, expected.state_dict()[name]) < 1e-4, name
    lowbit.compress(source, "rtn8", out)
    for model in (tiny.load(out), lowbit.load(source, device="cpu")):
        assert tiny.distance(tiny.logits(model), tiny.logits(expected)) < 0.02
    assert lowbit.verify(out, source=source).ok and lowbit.verify(source, backend="reference").ok


def test_an_adapter_is_merged_on_the_decoded_base(talker, tmp_path, out):
    quantize(talker, tmp_path / "base", **NF4)
    expected = train(tmp_path / "base", tmp_path / "adapter")
    lowbit.compress(tmp_path / "adapter", "rtn8", out)
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(expected.train())) < 0.05


def save_layer(folder, codes, state):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    parts = {f"model.x.weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    save_file({"model.x.weight": codes} | parts, folder / "model.safetensors")
    return folder


@given(
    st.sampled_from(["nf4", "fp4"]), st.booleans(), st.sampled_from([64, 256]), st.integers(2, 70), st.integers(2, 300)
)
def test_any_shape_decodes_as_bitsandbytes_does(tmp_path_factory, kind, nested, block, rows, columns):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    codes, state = bnb.quantize_4bit(matrix, blocksize=block, compress_statistics=nested, quant_type=kind)
    folder = save_layer(tmp_path_factory.getbasetemp() / "one layer", codes, state)
    found = open_model(open_checkpoint(folder)).matrix("model.x", CPU)
    torch.testing.assert_close(found, bnb.dequantize_4bit(codes, state))


STATE = f"{Q_PROJ}.weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{Q_PROJ}.weight.nested_absmax"), "nested_absmax is missing"),
        (lambda t: t.pop(f"{Q_PROJ}.weight"), "weight is missing"),
        (lambda t: t.pop(STATE), "does not account for"),
        (lambda t: t.update({STATE: t[STATE][:20]}), "is damaged"),
        (lambda t: t.update({f"{Q_PROJ}.weight": t[f"{Q_PROJ}.weight"][:9]}), "needs uint8"),
    ],
)
def test_damage_is_named(llama, tmp_path, change, message):
    quantize(llama, tmp_path, **NF4)
    tiny.edit_tensors(tmp_path, change)
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.inspect(tmp_path)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "fp8", "mxfp4", "compressed-tensors", "hqq"])
def test_a_leftover_block_on_dense_weights(llama, source, tmp_path, out, method):
    tiny.edit_json(source / "config.json", lambda c: c.update(quantization_config=NF4 | {"quant_method": method}))
    lowbit.compress(llama, "rtn4", tmp_path / "expected")
    lowbit.compress(source, "rtn4", out)
    assert tiny.contents(out) == tiny.contents(tmp_path / "expected") and not lowbit.inspect(source).layers
    lowbit.decompress(source, tmp_path / "dense")
    assert json.loads((tmp_path / "dense/config.json").read_text()) == json.loads((llama / "config.json").read_text())


def test_a_base_that_cannot_be_read_is_answered_with_the_adapter_option(source, tmp_path, out):
    train(source, tmp_path / "adapter")
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config={"quant_method": "hqq"}))
    tiny.edit_tensors(source, lambda t: t.update({f"{Q_PROJ}.W_q": t.pop(f"{Q_PROJ}.weight").byte()}))
    with pytest.raises(lowbit.InputError, match=r"(?s)cannot read.*with --adapter"):
        lowbit.compress(tmp_path / "adapter", "rtn8", out)
