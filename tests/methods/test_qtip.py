"""Trellis coding: its feedback against the definition in float64, and its errors against known ones."""

from dataclasses import replace

import pytest
import torch

from exl3_models import greedy_search
from lowbit.methods import qtip
from lowbit.methods.gptq import Statistics
from lowbit.quant.trellis import TrellisGrid
from lowbit_kernels import trellis, viterbi


@pytest.fixture(autouse=True)
def quick_on_a_cpu(monkeypatch):
    search = viterbi.encode
    monkeypatch.setattr(viterbi, "encode", lambda x, bits: (search if x.is_cuda else greedy_search)(x, bits))
    torch.manual_seed(0)


def correlated(size, device):
    """Samples whose energy lies in few directions."""
    return (torch.randn(4 * size, size) * torch.logspace(0, -2, size) @ torch.randn(size, size)).to(device)


def test_each_kind_of_feedback_lowers_the_cost(device):
    matrix, x, g = torch.randn(100, 200, device=device), correlated(200, device), correlated(100, device)
    inputs = Statistics.empty(200, matrix.device, with_hessian=True)
    inputs.add(x)
    given = None, inputs, replace(inputs, outputs=(g.t() @ g)[None])
    none, one, both = (
        float((g @ (qtip.find_codes(matrix, TrellisGrid(8), seen).dense() - matrix) @ x.t()).square().sum())
        for seen in given
    )
    assert both < 0.7 * one and one < 0.7 * none


def test_diagonals_give_each_tile_the_target_that_the_definition_does(monkeypatch):
    target, asked = torch.randn(48, 80, dtype=torch.float64), []
    h, g = (x.t() @ x + torch.eye(x.shape[1]) for x in (correlated(size, "cpu").double() for size in target.shape))
    by_inputs, by_outputs = qtip._block_ldl(h.flip(0, 1)).flip(0, 1).t(), qtip._block_ldl(g)

    def round_to_whole(tiles, bits):
        asked.append(tiles - tiles.round())
        return torch.zeros(len(tiles) // 16, 1, 16 * bits), tiles.round()

    monkeypatch.setattr(qtip, "_encode", round_to_whole)
    qtip._by_diagonals(target, by_inputs, by_outputs, 1)
    left = torch.zeros_like(target)  # what rounding left in each tile
    for offset, tiles in zip(range(4, -3, -1), asked, strict=True):
        left.view(3, 16, 5, 16).diagonal(offset, 0, 2).permute(2, 0, 1).copy_(tiles.view(-1, 16, 16))
    values = target - by_inputs.inverse() @ left @ by_outputs.inverse()
    assert (values - values.round()).abs().max() < 1e-9


def test_empty_rows_and_columns_decode_exactly(device):
    matrix = torch.randn(128, 256, device=device) * torch.logspace(-3, 1, 128, device=device)[:, None]
    matrix[5], matrix[:, 60:] = 0, 0
    found = qtip.find_codes(matrix, TrellisGrid(8), None).dense()
    errors = (found - matrix).norm(dim=1) / matrix.norm(dim=1)
    assert not found[matrix == 0].any() and errors.nanmean() < 0.15  # the small rows are kept as well as the large
    assert not qtip.find_codes(matrix * 0, TrellisGrid(8), None).dense().any()


@pytest.mark.gpu
@pytest.mark.parametrize("bits", range(1, 9))
def test_the_error_is_the_known_one_whatever_the_channels_sizes(bits):
    rows, columns = torch.rand(512, 1, device="cuda") + 0.1, torch.rand(640, device="cuda") ** 2 + 0.01
    matrix, grid = torch.randn(512, 640, device="cuda") * rows * columns, TrellisGrid(bits)
    assert qtip.find_codes(matrix, grid, None).error(matrix) == pytest.approx(
        grid.known_error, rel=0.25 if bits > 5 else 0.05
    )


def test_the_stand_in_closes_its_rings():
    for bits in (3, 4, 8):
        states = greedy_search(torch.randn(1, 2, 256), bits)
        assert torch.equal(trellis.unpack(trellis.pack(states, bits)), states)
