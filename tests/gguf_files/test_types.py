"""Each tensor type, judged by the decoders of the `gguf` package and of llama.cpp."""

import ctypes
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import llama_cpp
import lowbit
import tiny
from lowbit.formats import FORMATS
from lowbit.formats.gguf import scheme_of
from lowbit.methods import LayerMethods
from lowbit.methods.gptq import Statistics
from lowbit.quant.scheme import Layer

TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "TQ2_0"]
FORMAT = FORMATS["gguf"]


def layer_of(type, rows=6):
    return Layer("layer", rows, 512, torch.bfloat16, scheme_of(type), "gguf")


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def by_package(blocks, type):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[type]))


def assert_same(found, expected):
    """A minimum goes through a float32 zero point."""
    assert ((found - expected).abs() <= 1e-6 * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("type", TYPES)
@settings(max_examples=8)
@given(seed=st.integers(0, 1000), size=st.sampled_from([1e-7, 1e-3, 1, 300]), clip=st.booleans())
def test_the_package_decodes_what_was_rounded(type, seed, size, clip):
    matrix, layer = random(6, 512, seed=seed) * size, layer_of(type)
    matrix[0], matrix[1], matrix[2, :32], matrix[3, 7], matrix[4] = 0, size, 0, 50 * size, -matrix[4].abs()
    weights = LayerMethods(quantize="rtn", clip=clip).quantize_matrix(matrix, None, layer)
    tensors = FORMAT.encode(weights, layer)
    assert_same(weights.dense(), by_package(tensors["blocks"], type))
    assert FORMAT.decode(tensors, layer).fingerprint() == weights.fingerprint()


@pytest.mark.parametrize("type", TYPES)
def test_any_bytes_decode_as_in_the_package(type):
    layer = layer_of(type, rows=64)
    shape = FORMAT.specs(layer)["blocks"].shape
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if type == "MXFP4":
        blocks[:, ::17] = blocks[:, ::17].clamp(2, 200)
    with np.errstate(invalid="ignore"):
        expected = by_package(blocks, type)
    finite = expected.isfinite().all(1)
    assert finite.sum() > 10
    assert_same(FORMAT.decode({"blocks": blocks}, layer).dense()[finite], expected[finite])


@pytest.mark.parametrize("type", TYPES)
def test_each_method_improves_on_the_one_before(type, device):
    x = ((random(900, 40) @ random(40, 512, seed=1) + random(900, 512, seed=2)) * random(512, seed=3).exp()).to(device)
    inputs, matrix, layer = (
        Statistics.empty(512, x.device, True),
        random(32, 512, seed=4).to(device),
        layer_of(type, 32),
    )
    inputs.add(x)
    errors = []
    for method, clip in (("rtn", False), ("rtn", True), ("gptq", True)):
        weights = LayerMethods(quantize=method, clip=clip).quantize_matrix(matrix, None, layer, inputs)
        assert FORMAT.decode(FORMAT.encode(weights, layer), layer).fingerprint() == weights.fingerprint()
        errors.append(inputs.output_energy(weights.dense() - matrix))
    assert errors[2] < errors[1] < errors[0]


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", TYPES)
def test_llama_cpp_decodes_the_same_and_rounds_no_better(type):
    library = ctypes.CDLL(str(next(Path(shutil.which("llama-perplexity")).parents[1].glob("lib*/libggml-base.*"))))
    name = type.lower().replace("_k", "_K")

    def call(function, given, result):
        addresses = (ctypes.c_void_p(x.data_ptr()) for x in (given, result))
        getattr(library, function)(*addresses, ctypes.c_int64(matrix.numel()))
        return result

    matrix, layer = random(64, 512) * 0.05, layer_of(type, 64)
    weights = LayerMethods(quantize="rtn", clip=True).quantize_matrix(matrix, None, layer)
    blocks = FORMAT.encode(weights, layer)["blocks"]
    assert_same(weights.dense(), call(f"dequantize_row_{name}", blocks, torch.empty_like(matrix)))
    theirs = by_package(call(f"quantize_row_{name}_ref", matrix, torch.empty_like(blocks)), type)
    assert weights.error(matrix) <= 1.001 * tiny.distance(theirs, matrix)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", TYPES)
def test_llama_cpp_computes_what_the_decoded_model_does(wide, tmp_path, out, type):
    report = lowbit.compress(wide, {"format": "gguf", "quantize": {"type": type}}, out)
    assert {layer.scheme.split(",")[0].upper() for layer in report.layers if "proj" in layer.name} == {type}
    lowbit.decompress(out, tmp_path / "dense")
    assert llama_cpp.distance(out / "model.gguf", tiny.load(tmp_path / "dense", dtype=torch.float32)) < 0.04
