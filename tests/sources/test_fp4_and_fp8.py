"""ModelOpt's checkpoints and FP8 with exponents for scales, written here from their definitions."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import lowbit
import tiny


def rewrite(source, convert):
    """Replaces each layer's weight with `convert`'s tensors, and returns the matrices that those stand for."""
    meant = {}

    def change(tensors):
        for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
            parts, meant[name] = convert(tensors[f"{name}.weight"].float())
            tensors.update({f"{name}.{suffix}": tensor for suffix, tensor in parts.items()})

    tiny.edit_tensors(source, change)
    return meant


def modelopt_fp4(matrix):
    rows, columns = matrix.shape
    packed = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales, second = (torch.rand(rows, columns // 16) * 400 + 1).to(torch.float8_e4m3fn), torch.tensor(2.3e-5)
    values = unpack_fp4_from_uint8(packed, rows, columns).float() * scales.float().repeat_interleave(16, 1) * second
    return {
        "weight": packed,
        "weight_scale": scales,
        "weight_scale_2": second,
        "input_scale": torch.tensor(2e-3),
    }, values


def modelopt_fp8(matrix):
    scale = matrix.abs().max() / 448
    codes = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.01)}, codes.float() * scale


@pytest.mark.parametrize("own_file", [False, True])
@pytest.mark.parametrize(("algorithm", "convert"), [("NVFP4", modelopt_fp4), ("FP8", modelopt_fp8)])
def test_modelopt(source, tmp_path, out, algorithm, convert, own_file):
    torch.manual_seed(0)
    meant, settings = rewrite(source, convert), {"quant_algo": algorithm}
    if own_file:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        block = {"quantization_config": settings | {"quant_method": "modelopt"}}
        tiny.edit_json(source / "config.json", lambda config: config.update(block))
    assert "activations" in lowbit.inspect(source).schemes[0].scheme
    lowbit.decompress(source, out)
    assert not (out / "hf_quant_config.json").exists()
    assert all(tiny.distance(tiny.tensors(out)[f"{name}.weight"], matrix) < 3e-3 for name, matrix in meant.items())
    assert tiny.distance(tiny.logits(lowbit.load(source, device="cpu")), tiny.logits(tiny.load(out))) < 0.3
    assert lowbit.verify(source, backend="reference").kernels.layers == 14
    recipe = {"type": "nvfp4"} if algorithm == "NVFP4" else {"type": "fp8"}
    again = lowbit.compress(source, {"quantize": recipe}, tmp_path / "again")
    assert "Repacked" in again.warnings[0] and min(layer.error for layer in again.layers) == 0


def test_a_modelopt_algorithm_that_is_unknown_is_refused(source):
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(lowbit.InputError, match="W4A8_AWQ"):
        lowbit.inspect(source)


@pytest.mark.parametrize(
    ("dtype", "stated", "readable"),
    [
        (torch.uint8, {"scale_fmt": "ue8m0"}, True),
        (torch.float8_e8m0fnu, {}, True),
        (torch.uint8, {}, False),
        (torch.int8, {"scale_fmt": "ue8m0"}, False),
    ],
)
def test_block_scales_that_are_exponents(source, out, dtype, stated, readable):
    def convert(matrix):
        codes = (matrix * 2**11).to(torch.float8_e4m3fn)
        exponents = torch.full((len(matrix) // 32, matrix.shape[1] // 32), 127 - 11, dtype=torch.uint8)
        return {"weight": codes, "weight_scale_inv": exponents.view(dtype)}, codes.float() / 2**11

    meant = rewrite(source, convert)
    block = {"quant_method": "fp8", "weight_block_size": [32, 32]} | stated
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config=block))
    if readable:
        lowbit.compress(source, "rtn8", out)
        assert all(tiny.distance(matrix, meant[name]) < 0.01 for name, matrix in tiny.decoded(out).items())
    else:
        with pytest.raises(lowbit.InputError, match="scale_fmt"):
            lowbit.compress(source, "rtn8", out)


QWEN3_VL = {
    "auto": transformers.AutoModelForImageTextToText,
    "text_config": tiny.SIZES | tiny.FAMILIES["qwen3_moe"] | {"head_dim": 16, "moe_intermediate_size": 96},
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64},
}


@pytest.mark.parametrize(
    ("kind", "settings", "block"),
    [
        ("qwen3_vl_moe", QWEN3_VL, (16, 32)),
        ("qwen3_vl_moe", QWEN3_VL, (32, 64)),  # a block spans the gate and the up projection
        ("qwen3_moe", tiny.FAMILIES["qwen3_moe"], (32, 16)),
        ("mixtral", tiny.FAMILIES["mixtral"], None),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}, (32, 32)),
    ],
    ids=["transposed", "spanning", "plain", "one scale", "interleaved"],
)
def test_experts_that_are_stacked_in_fp8(tmp_path, out, kind, settings, block):
    source, dense, auto = (
        tmp_path / "source",
        tmp_path / "dense",
        settings.get("auto", transformers.AutoModelForCausalLM),
    )
    model = tiny.build(kind, **settings)
    model.save_pretrained(source, save_original_format=False)

    def to_fp8(tensors):
        for name in [name for name, tensor in tensors.items() if "experts" in name and tensor.ndim == 3]:
            stack = tensors[name].mT if kind == "qwen3_vl_moe" else tensors[name]  # as Qwen publishes them
            sides = (stack.shape[1] // block[0], stack.shape[2] // block[1]) if block else (1, 1)
            tensors[name] = codes = (stack * 2000).to(torch.float8_e4m3fn).contiguous()
            tensors[f"{name}_scale_inv"] = scales = (0.5 + torch.rand(len(stack), *sides)) / 2000
            meant = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
            model.get_parameter(name).data = meant.mT.contiguous() if kind == "qwen3_vl_moe" else meant

    tiny.edit_tensors(source, to_fp8)
    declared = {"quant_method": "fp8", "weight_block_size": block}
    tiny.edit_json(source / "config.json", lambda config: config.update(quantization_config=declared))
    lowbit.decompress(source, dense)
    assert all(torch.equal(t, model.state_dict()[name]) for name, t in tiny.load(dense, auto).state_dict().items())
    assert 8 < lowbit.inspect(source).bits_per_weight < 8.6 and lowbit.verify(source, backend="reference").ok
    lowbit.compress(source, "rtn8", out)
    for folder in (source, out):
        assert tiny.distance(tiny.logits(lowbit.load(folder, device="cpu")), tiny.logits(model)) < 0.05
    assert lowbit.verify(out, source=source).ok
