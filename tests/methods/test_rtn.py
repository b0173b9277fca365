from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit.methods import LayerMethods
from lowbit.methods.rtn import round_to_nearest
from lowbit.quant import pieces
from lowbit.quant.grid import CHANNEL, TENSOR, AffineGrid, Block, FP8Grid, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from tiny import distance

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
GRIDS = [
    *(
        IntGrid(bits, Block(1, group), zero_points=zero_points)
        for bits, group in [(2, 32), (4, 64), (5, 32), (8, None)]
        for zero_points in (False, True)
    ),
    FP8Grid(8, CHANNEL),
    FP8Grid(8, TENSOR),
]


def quantize(matrix, grid):
    return round_to_nearest(matrix, replace(grid, scale_dtype=matrix.dtype))


def describe(grid):
    return str(Scheme(grid))


def random(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


@given(st.sampled_from(GRIDS[:-2]), st.sampled_from(DTYPES), st.integers(-4, 3), st.integers(0, 99))
def test_each_weight_gets_the_nearest_point_of_its_grid(grid, dtype, exponent, seed):
    matrix = (random(3, 128, seed) * 10.0**exponent).to(dtype)
    weights = quantize(matrix, grid)
    half = 1 << grid.bits - 1
    scales = weights.scales.double().repeat_interleave(128 // weights.scales.shape[1], 1)
    zeros = (
        0 if weights.zeros is None else weights.zeros.repeat_interleave(128 // weights.scales.shape[1], 1)[..., None]
    )
    points = (torch.arange(-half, half) - zeros) * scales[..., None]
    best = (points - matrix.double()[..., None]).abs().amin(-1)
    assert ((weights.dense().double() - matrix.double()).abs() <= best + 1e-4 * scales.abs()).all()
    assert weights.scales.dtype == dtype


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_weight_maps_to_the_lowest_code_whatever_its_sign(sign):
    matrix = random(1, 64).clamp(-1, 1)
    matrix[0, 5] = 2 * sign
    weights = quantize(matrix, IntGrid(4, Block(1, 64)))
    assert (weights.codes[0, 5], weights.scales[0, 0]) == (-8, -sign / 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grid", GRIDS, ids=describe)
def test_zeros_constants_and_extremes(grid, dtype):
    limits = torch.finfo(dtype)
    for value in (0, 0.37, -0.37, limits.smallest_normal / 4, limits.max / 4):
        matrix = torch.full((2, 64), value, dtype=dtype)
        matrix[1, :32] = 0
        weights = quantize(matrix, grid)
        assert weights.scales.isfinite().all() and (weights.scales != 0).all()
        assert (weights.dense()[matrix == 0] == 0).all()
        assert (weights.dense() - matrix).abs().max() <= max(abs(value) / 100, limits.smallest_normal)


def test_the_error_is_the_relative_frobenius_distance():
    matrix = random(700, 256).bfloat16()
    weights = quantize(matrix, IntGrid(4, Block(1, 64)))
    assert weights.error(matrix) == pytest.approx(distance(weights.dense(), matrix), rel=1e-5)


@pytest.mark.parametrize("grid", GRIDS, ids=describe)
def test_neither_the_device_nor_the_size_of_the_pieces_changes_a_bit(grid, device, monkeypatch):
    matrix = (random(512, 1024) * torch.logspace(-42, 3, 512)[:, None]).bfloat16()
    first = quantize(matrix, grid)
    expected = first.fingerprint(), first.error(matrix)
    monkeypatch.setitem(pieces._PIECE, device, 5000)
    second = quantize(matrix.to(device), grid)
    assert torch.equal(second.codes.cpu().view(torch.uint8), first.codes.view(torch.uint8))
    assert torch.equal(second.scales.cpu(), first.scales)
    assert (second.fingerprint(), second.error(matrix.to(device))) == expected


def test_a_head_is_rounded_finely_where_its_words_are_alike():
    """Such a column moves no probability, so training lets its input grow large."""
    torch.manual_seed(0)
    head, hidden = torch.randn(2048, 64), torch.randn(100, 64)
    head[:, 5], hidden[:, 5] = 2.5 + 0.05 * head[:, 5], 30
    layer = Layer("lm_head", *head.shape, head.dtype, Scheme(AffineGrid(4, Block(1, 64), zero_points=True)), "mlx")

    def error(is_head):
        weights = LayerMethods(quantize="rtn", clip=True, is_head=is_head).quantize_matrix(head, None, layer)
        return (hidden @ (weights.dense() - head).t()).square().mean()

    assert error(True) < 0.3 * error(False)
