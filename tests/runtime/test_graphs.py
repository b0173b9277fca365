import contextlib
import gc

import pytest
import torch

from lowbit.runtime.graphs import recording


def test_no_garbage_is_collected_while_a_graph_is_recorded(monkeypatch):
    """A decoder that is no longer used holds its graphs in a cycle, and CUDA forbids freeing them at that time."""
    for name in ("device", "graph"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    with pytest.raises(KeyError), recording(None, None):
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
