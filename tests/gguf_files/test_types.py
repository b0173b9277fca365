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
from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit_kernels import feedback

BOOKS = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
K_TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "IQ4_NL", "MXFP4", "TQ2_0", *K_TYPES, *BOOKS]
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
    for method, clip in (("rtn", False), ("imatrix", True), ("gptq", True)):
        weights = LayerMethods(quantize=method, clip=clip).quantize_matrix(
            matrix, None, layer, inputs if clip else None
        )
        assert FORMAT.decode(FORMAT.encode(weights, layer), layer).fingerprint() == weights.fingerprint()
        errors.append(inputs.output_energy(weights.dense() - matrix))
    assert errors[2] < errors[1] < errors[0]


@pytest.mark.parametrize("type", ["Q2_K", "Q4_K", "Q5_K"])
def test_the_search_by_table_is_as_good_as_rounding_with_each_range(type, device):
    grid, normal = scheme_of(type).weights, random(32, 512)
    for matrix, slack in [(normal, 1.002), (normal**3, 1.02), (normal.abs(), 1.05), (normal / 10 - 1, 1.05)]:
        found = round_to_nearest(matrix, grid, clip=True)
        assert found.error(matrix) < slack * round_to_nearest(matrix, grid, True, torch.ones(512)).error(matrix)
        assert round_to_nearest(matrix.to(device), grid, clip=True).fingerprint() == found.fingerprint()
    for matrix in (normal / 100 + 1, torch.ones(2, 512), -torch.ones(2, 512)):
        assert round_to_nearest(matrix, grid, clip=True).error(matrix) < 0.03


@pytest.mark.parametrize("type", BOOKS)
def test_every_entry_of_a_book_is_found_and_packed(type, device):
    grid = scheme_of(type).weights
    codes = grid.entries(torch.device(device)).view(-1, 512).clone()
    codes[:, 1::8], codes[:, 7::8] = -codes[:, 1::8], -codes[:, 7::8]
    assert torch.equal(grid.nearest_(codes + 0.3), codes)
    near = codes + torch.randn(codes.shape, generator=torch.Generator().manual_seed(0)).to(device) * 3
    with torch.autocast(device, torch.bfloat16):  # as during distillation
        found = grid.nearest_(near.clone())
    assert torch.equal(found, grid.nearest_(near))
    integers = 2 * torch.randint(16, grid.block.counts(codes.shape), generator=torch.Generator().manual_seed(0)) + 1
    weights = Weights(codes.to(torch.int8), grid, (integers * 0.75).to(device))
    blocks = FORMAT.encode(weights, layer_of(type, len(codes)))["blocks"]
    assert torch.equal(by_package(blocks.cpu(), type), weights.dense().cpu())


@pytest.mark.gpu
def test_the_kernel_rounds_to_uneven_levels_as_torch_does():
    grid, values, factor = scheme_of("IQ4_NL").weights, random(128, 300).cuda(), random(128, 128, seed=1).cuda()
    factor = factor.triu(1) / 30 + torch.eye(128, device="cuda")
    ranges = torch.stack([torch.full_like(values, x) for x in (0.02, *grid.limits)])
    feedback.round_in_turn(found := values.clone(), ranges, factor, grid.rounding_table(values.device))
    feedback.round_in_turn_twin(values, ranges, factor, grid.nearest_)
    assert ((found - values).abs() < 1e-4).float().mean() > 0.99


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", TYPES)
def test_llama_cpp_decodes_the_same_and_rounds_no_better(type):
    library = ctypes.CDLL(str(next(Path(shutil.which("llama-perplexity")).parents[1].glob("lib*/libggml-base.*"))))
    matrix, layer = random(64, 512) * 0.05, layer_of(type, 64)

    def call(function, *arguments):
        typed = (ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else ctypes.c_int64(x) for x in arguments)
        getattr(library, function)(*typed)

    weights = LayerMethods(quantize="rtn", clip=True).quantize_matrix(matrix, None, layer)
    blocks = FORMAT.encode(weights, layer)["blocks"]
    name, decoded, theirs = type.lower().replace("_k", "_K"), torch.empty_like(matrix), torch.empty_like(blocks)
    call(f"dequantize_row_{name}", blocks, decoded, matrix.numel())
    assert_same(weights.dense(), decoded)
    if type in BOOKS:  # some need an importance matrix, which is even here
        call("ggml_quantize_chunk", gguf.GGMLQuantizationType[type], matrix, theirs, 0, 64, 512, torch.ones(512))
    else:
        call(f"quantize_row_{name}_ref", matrix, theirs, matrix.numel())
    assert weights.error(matrix) <= 1.001 * tiny.distance(by_package(theirs, type), matrix)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", TYPES)
def test_llama_cpp_computes_what_the_decoded_model_does(wide, tmp_path, out, type):
    report = lowbit.compress(wide, {"format": "gguf", "quantize": {"type": type}}, out, max_kl="none")
    assert {layer.scheme.split(",")[0].upper() for layer in report.layers if "proj" in layer.name} == {type}
    lowbit.decompress(out, tmp_path / "dense")
    assert llama_cpp.distance(llama_cpp.gguf_in(out), tiny.load(tmp_path / "dense", dtype=torch.float32)) < 0.04
