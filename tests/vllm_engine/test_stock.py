"""vLLM without the plugin, which is the evidence behind "loads in vLLM"."""

import pytest

import lowbit
from vllm_engine.harness import Refused, assert_agrees, gaps, in_transformers, with_decoded_weights


def verdict(folder):
    return next(reader for reader in lowbit.inspect(folder).readers if reader.name == "vLLM")


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_towers_are_ignored_under_the_names_that_vllm_uses(stock, models, family):
    folder = models.compressed(family, "rtn4")
    served = stock.serve(folder)
    assert len(served.layers) == 8 and all("language_model" in name for name in served.layers)
    assert gaps(served, in_transformers(folder)).max() < 1e-4


def test_dense_experts_beside_packed_attention(stock, models):
    folder = models.compressed("mixtral", "dense-experts")
    served = stock.serve(folder)
    assert len(served.layers) == 4 and all("self_attn" in name for name in served.layers)
    assert gaps(served, in_transformers(folder)).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *((family, "rtn4") for family in ("llama", "mistral", "qwen2", "qwen3")),
        *(("llama", recipe) for recipe in ("int2", "int3-zeros", "rtn4-hq", "rtn8", "w8a8-fp8", "w8a8-int8")),
        ("bitnet", "ternary-vllm"),
    ],
)
def test_what_the_report_calls_tested(stock, models, family, recipe):
    folder = models.compressed(family, recipe)
    served = stock.serve(folder)
    assert len(served.layers) == 8 and not served.imported_at_start
    assert_agrees(served, with_decoded_weights(folder))
    assert (verdict(folder).loads, verdict(folder).evidence) == (True, "tested")


@pytest.mark.parametrize(
    ("family", "recipe", "words"),
    [("llama", "sparse", "Sparsity support has been removed"), ("bitnet", "ternary", "Unknown quantization method")],
)
def test_what_it_refuses(stock, models, family, recipe, words):
    with pytest.raises(Refused, match=words):
        stock.serve(models.compressed(family, recipe))
    assert not verdict(models.compressed(family, recipe)).loads


@pytest.mark.parametrize("recipe", [None, "rtn4", "w8a8-fp8"])
def test_the_plugin_changes_nothing_that_was_served_before(stock, one_rank, models, recipe):
    folder = models.compressed("llama", recipe) if recipe else models.source("llama")
    before, after = stock.serve(folder), one_rank.serve(folder)
    assert (after.logprobs, after.layers, after.quantization) == (before.logprobs, before.layers, before.quantization)
    assert after.imported_at_start == ["lowbit_vllm", "lowbit_vllm.claims"]
