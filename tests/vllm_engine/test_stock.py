"""vLLM without the plugin, which is the evidence behind "loads in vLLM"."""

import pytest

import lowbit
import tiny
from lowbit.readers import evidence
from tested_cases import assert_is_the_entry, each
from vllm_engine.harness import Refused, assert_agrees, gaps, in_transformers, with_decoded_weights
from vllm_engine.models import SIZES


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


def test_conv1d_layers_packed_as_linear_ones(stock, models):
    folder = models.compressed("gpt2", "rtn4")
    served = stock.serve(folder)
    lowbit.decompress(folder, dense := folder.with_name("gpt2-dense"), device="cpu")
    assert len(served.layers) == 8 and gaps(served, in_transformers(dense)).max() < 0.02  # it is rounded to bf16


@each(evidence.LOADS, "vLLM")
def test_what_the_report_calls_tested(stock, models, family, scheme):
    folder = models.compressed(family, scheme)
    served = stock.serve(folder)
    assert len(served.layers) == 8 and not served.imported_at_start
    assert_agrees(served, with_decoded_weights(folder))
    assert_is_the_entry(folder, "vLLM", scheme)


@each(evidence.REFUSES, "vLLM")
def test_what_it_refuses(stock, models, family, scheme):
    with pytest.raises(Refused, match=r"Sparsity support has been removed|Unknown quantization method"):
        stock.serve(models.compressed(family, scheme))
    assert_is_the_entry(models.compressed(family, scheme), "vLLM", scheme, loads=False)


def test_it_passes_over_the_key_that_stops_transformers(stock, models):
    folder = models.compressed("granitemoe", "pruned-in-place")
    assert "transformers would" in (folder / "config.json").read_text()
    assert_agrees(stock.serve(folder), with_decoded_weights(folder))


@pytest.mark.parametrize("family", ["llama", "llama-tied"])
def test_the_tables_that_a_budget_packs_for_it(stock, tmp_path, out, family):
    source = tiny.save(tmp_path / "source", **SIZES | {"vocab_size": 8192, "tie_word_embeddings": family != "llama"})
    recipe = {"equalize": True, "quantize": {"symmetric": "auto"}, "calibration": {"samples": 2, "length": 16}}
    lowbit.compress(source, recipe, out, size="3.5MB", reader="vllm", max_kl="none")
    served = stock.serve(out)
    assert {"model.embed_tokens", "lm_head"} <= served.layers.keys()
    assert_agrees(served, with_decoded_weights(out))


def test_humming_is_stopped_where_it_would_misread_the_scales(stock, models, out):
    lowbit.compress(models.compressed("llama", "autobitlinear"), "ternary", out, verify=False)
    assert '"autobitlinear"' in (out / "config.json").read_text()
    with pytest.raises(Refused, match="Humming would misread these scales"):
        stock.serve(out, quantization="humming", dtype="bfloat16")


@pytest.mark.parametrize("recipe", [None, "rtn4", "w8a8-fp8"])
def test_the_plugin_changes_nothing_that_was_served_before(stock, one_rank, models, recipe):
    folder = models.compressed("llama", recipe) if recipe else models.source("llama")
    before, after = stock.serve(folder), one_rank.serve(folder)
    assert (after.logprobs, after.layers, after.quantization) == (before.logprobs, before.layers, before.quantization)
    assert after.imported_at_start == ["lowbit_vllm", "lowbit_vllm.claims", "lowbit_vllm.names"]
