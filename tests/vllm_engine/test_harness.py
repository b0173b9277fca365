"""The comparison that allows for ties still fails a model that is slightly wrong."""

import pytest

import tiny
from vllm_engine.harness import assert_agrees, with_decoded_weights


def test_a_layer_that_is_wrong_after_its_first_rows_does_not_agree(stock, models):
    folder = models.compressed("llama", "w8a8-int8")
    served, model = stock.serve(folder), with_decoded_weights(folder)
    assert_agrees(served, model)

    def misscale(module, arguments, output):
        output[:, 4:] *= 1.15

    model.get_submodule(tiny.DOWN_PROJ).register_forward_hook(misscale)
    with pytest.raises(AssertionError):
        assert_agrees(served, model)
