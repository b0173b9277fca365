"""The search for scales, judged in float64."""

import pytest
import torch

from lowbit.methods import rtn
from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.grid import CHANNEL, Block, FP8Grid, IntGrid, MXFP4Grid, MXFP8Grid, NVFP4Grid
from lowbit.recipe.schema import TYPES

GROUP = Block(1, 32)
GRIDS = [
    *(IntGrid(bits, GROUP, torch.bfloat16, zero_points) for bits in (2, 4, 8) for zero_points in (False, True)),
    IntGrid(4, CHANNEL, torch.float16, positive_scales=True),
    FP8Grid(8, CHANNEL, torch.bfloat16),
    NVFP4Grid(4, Block(1, 16)),
    MXFP4Grid(4, GROUP),
    MXFP8Grid(8, GROUP),
]
SHARES = {"int": 0.85, "fp8": 0.9, "nvfp4": 0.6, "mxfp4": 0.97}  # of the loss of a search that knows no inputs


@pytest.fixture
def problem():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(48, 256, generator=generator), (torch.randn(256, generator=generator) * 2).exp()


def loss(weights, matrix, importance):
    return float(((weights.dense().double() - matrix).square() * importance).sum())


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: f"{grid.name}-{grid.zero_points}")
def test_it_beats_a_search_that_knows_no_inputs(problem, grid, device):
    matrix, importance = problem
    found, blind = (round_to_nearest(matrix, grid, True, known) for known in (importance, torch.ones(256)))
    if grid.type == "mxfp8":  # its codes are floats, so no other power of two rounds them better
        assert loss(found, matrix, importance) == pytest.approx(loss(blind, matrix, importance), rel=1e-6)
    else:
        assert loss(found, matrix, importance) < SHARES[grid.type] * loss(blind, matrix, importance)
    assert torch.equal(found.scales, grid.stored_scales(found.scales.float()))
    assert grid.signed_scales or found.scales.min() > 0
    elsewhere = round_to_nearest(matrix.to(device), grid, True, importance.to(device))
    assert (elsewhere.scales.cpu() == found.scales).float().mean() > 0.99


@pytest.mark.parametrize(
    ("grid", "magnitudes"),
    [
        (MXFP4Grid(4, GROUP), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])),
        (MXFP8Grid(8, GROUP), torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)),
    ],
    ids=["mxfp4", "mxfp8"],
)
def test_it_finds_the_best_power_of_two(problem, grid, magnitudes):
    matrix, importance = problem
    groups, weights = matrix.double().abs().view(48, -1, 32, 1), importance.double().view(-1, 32)
    errors = [(groups - 2.0**power * magnitudes.double()).square().amin(3) for power in range(-12, 3)]
    best = float((torch.stack(errors) * weights).sum(3).amin(0).sum())
    assert loss(round_to_nearest(matrix, grid, True, importance), matrix, importance) == pytest.approx(best, rel=0.005)


def test_it_comes_close_to_trying_every_scale(problem):
    matrix, importance = problem
    groups, weights = matrix.double().view(48, -1, 32, 1), importance.double().view(-1, 32, 1)
    scales = groups.abs().amax(2, keepdim=True) * torch.linspace(-0.2, 0.2, 400)
    errors = (groups / scales).round().clamp(-8, 7) * scales - groups
    best = float((errors.square() * weights).sum(2).amin(2).sum())
    assert loss(round_to_nearest(matrix, IntGrid(4, GROUP), True, importance), matrix, importance) < 1.15 * best


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: f"{grid.name}-{grid.zero_points}")
def test_dead_weights_and_dead_inputs(problem, grid):
    matrix, importance = problem
    matrix[0], matrix[1], matrix[2, :32], importance[:64] = 0, 1, -2, 0
    for known in (importance, torch.zeros(256)):
        found = round_to_nearest(matrix, grid, True, known)
        assert found.is_finite() and not found.dense()[0].any() and found.error(matrix) < 0.6


@pytest.mark.parametrize("type", ["int", "nvfp4", "q4_k", "q6_k"])
def test_judging_all_fits_at_once_finds_the_same(type, monkeypatch):
    kind = TYPES[type]
    grid = kind(kind.default_bits, Block(1, kind.fixed_group or 32), zero_points=kind.takes_zero_points)
    matrix = torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
    monkeypatch.setitem(rtn._MOST_AT_ONCE, "cpu", 0)
    one_by_one = rtn.round_to_nearest(matrix, grid, True, matrix[0].square())
    monkeypatch.setitem(rtn._MOST_AT_ONCE, "cpu", 1 << 25)
    assert rtn.round_to_nearest(matrix, grid, True, matrix[0].square()).fingerprint() == one_by_one.fingerprint()


@pytest.mark.parametrize("largest", [1, 30, 1792])
def test_nvfp4_s_lookup_is_as_good_as_trying_every_fp8_scale(largest, device):
    grid, matrix = NVFP4Grid(4, Block(1, 16)), torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    matrix *= largest / matrix.abs().max()
    found = round_to_nearest(matrix.to(device), grid, clip=True)
    assert torch.equal(found.block_scales, grid.stored_scales(found.block_scales))
    scales = torch.arange(8, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()[:, None, None]
    groups = matrix.view(1, -1, 16)
    least = (grid.encode_(groups.repeat(len(scales), 1, 1), scales, None) * scales - groups).square().sum(2).amin(0)
    assert (found.dense().cpu() - matrix).square().sum() < 1.01 * least.sum()
