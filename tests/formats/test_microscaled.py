"""FP4, MX and block formats, judged by compressed-tensors' own packer, rounding and decoder."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from hypothesis import given
from hypothesis import strategies as st

from lowbit.formats.microscaled import from_exponents, pack_fp4, to_exponents, unpack_fp4
from lowbit.methods import LayerMethods
from lowbit.quant.grid import GRIDS, Block, NVFP4Grid
from lowbit.quant.scheme import Layer, Scheme

NVFP4 = NVFP4Grid(4, Block(1, 16))


@given(st.integers(1, 9), st.integers(1, 40), st.integers(0, 2**31))
def test_any_bytes_unpack_and_pack_as_the_library_does(rows, pairs, seed):
    packed = torch.randint(256, (rows, pairs), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    values = unpack_fp4(packed)
    assert torch.equal(values, unpack_fp4_from_uint8(packed, rows, 2 * pairs))
    assert torch.equal(pack_fp4(values), pack_fp4_to_uint8(values))


def test_fp4_rounds_as_the_library_does_ties_included():
    values = torch.cat([torch.arange(-64, 65) / 8, torch.randn(4096, generator=torch.Generator().manual_seed(0)) * 3])
    assert torch.equal(NVFP4.encode_(values.clone(), torch.ones(1), None), FP4_E2M1_DATA.cast_to_fp4(values.clone()))


def test_scales_round_as_torchs_fp8_does():
    scales = torch.logspace(-6, 8.8, 5000, base=2)
    assert torch.equal(NVFP4.stored_scales(scales), scales.to(torch.float8_e4m3fn).float())


def test_every_exponent_is_a_power_of_two():
    exponents = torch.arange(1, 255, dtype=torch.uint8)
    assert from_exponents(exponents).tolist() == [2.0 ** (e - 127) for e in range(1, 255)]
    assert torch.equal(to_exponents(from_exponents(exponents)), exponents)


@pytest.mark.parametrize("size", [0, 1e-20, 1e-3, 1e20])
@pytest.mark.parametrize(("kind", "most_error"), [("nvfp4", 0.1), ("mxfp4", 0.13), ("mxfp8", 0.03)])
def test_weights_of_any_size_round_well_and_alike_on_every_device(device, kind, most_error, size):
    grid = GRIDS[kind](GRIDS[kind].default_bits, Block(1, GRIDS[kind].fixed_group))
    matrix = (torch.randn(48, 128, generator=torch.Generator().manual_seed(0)) * size).bfloat16()
    matrix[3] = 0
    layer = Layer("layer", 48, 128, torch.bfloat16, Scheme(grid), "")

    def rounded(source, clip):
        largest = float(source.abs().max())
        return LayerMethods(quantize="rtn", clip=clip).quantize_matrix(source, None, layer, largest=[largest])

    plain, clipped = rounded(matrix, False), rounded(matrix, True)
    assert clipped.is_finite() and clipped.error(matrix) <= plain.error(matrix) <= most_error
    assert torch.equal(clipped.dense(), clipped.dense(torch.bfloat16).float())
    assert rounded(matrix.to(device), True).fingerprint() == clipped.fingerprint()
