"""ModelOpt's checkpoints and FP8 with exponents for scales, written here from their definitions."""

import json

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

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
