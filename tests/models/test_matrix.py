import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from lowbit.checkpoint.header import read_header
from lowbit.models.matrix import Matrix

STACK = torch.arange(3 * 6 * 10, dtype=torch.float32).view(3, 6, 10)
rows = st.builds(slice, st.integers(0, 2), st.none() | st.integers(5, 12), st.integers(1, 2))


@given(st.integers(0, 2), st.booleans(), rows, st.integers(1, 4))
def test_a_view_reads_what_torch_would_index(tmp_path_factory, expert, transposed, rows, first):
    path = tmp_path_factory.mktemp("stack") / "a"
    save_file({"before": torch.ones(5), "stack": STACK}, path)
    matrix = Matrix.of_expert(read_header(path)["stack"], expert, transposed)
    whole = STACK[expert].t() if transposed else STACK[expert]
    views = [matrix, matrix.select(rows), matrix.select(rows).select(slice(first))]
    for view, expected in zip(views, [whole, whole[rows], whole[rows][:first]], strict=True):
        assert view.spec.shape == expected.shape and torch.equal(view.read(), expected)
