import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.grid import Block, FP8Grid
from lowbit.quant.pieces import copied_pieces

sides = st.none() | st.integers(1, 9)


@given(st.integers(1, 20), st.integers(1, 20), sides, sides)
def test_each_block_has_a_scale_of_its_own_even_at_a_ragged_edge(rows, columns, height, width):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    weights = round_to_nearest(matrix, FP8Grid(8, Block(height, width)))
    blocks = [band.split(width or columns, 1) for band in matrix.split(height or rows)]
    torch.testing.assert_close(weights.scales, torch.tensor([[b.abs().max() / 448 for b in band] for band in blocks]))
    torch.testing.assert_close(weights.dense(), matrix, rtol=1 / 16, atol=1e-4)


def test_every_fp8_code_is_copied_as_torch_casts_it():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    for matrix in (codes[None], codes[:127][None], codes[128:255][None]):
        ((_, copied),) = copied_pieces(matrix)
        torch.testing.assert_close(copied, matrix.float(), rtol=0, atol=0, equal_nan=True)
