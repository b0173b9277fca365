import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.grid import Block, FP8Grid

sides = st.none() | st.integers(1, 9)


@given(st.integers(1, 20), st.integers(1, 20), sides, sides)
def test_each_block_has_a_scale_of_its_own_even_at_a_ragged_edge(rows, columns, height, width):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    weights = round_to_nearest(matrix, FP8Grid(8, Block(height, width)))
    blocks = [band.split(width or columns, 1) for band in matrix.split(height or rows)]
    torch.testing.assert_close(weights.scales, torch.tensor([[b.abs().max() / 448 for b in band] for band in blocks]))
    torch.testing.assert_close(weights.dense(), matrix, rtol=1 / 16, atol=1e-4)
