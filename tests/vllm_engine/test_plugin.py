"""Each of the plugin's routes in vLLM's engine, on the kernels' torch twins."""

import shutil

import pytest

import exl3_models
import lowbit
import tiny
from lowbit.readers import evidence
from tested_cases import assert_is_the_entry, each
from vllm_engine.harness import Refused, assert_agrees, gaps, in_transformers, with_decoded_weights


def verdict(folder):
    return next(reader for reader in lowbit.inspect(folder).readers if reader.name == "vLLM with lowbit")


@each(evidence.LOADS, "vLLM with lowbit")
def test_what_the_report_calls_tested(engine, models, family, scheme):
    folder, is_sparse = models.compressed(family, scheme), scheme.startswith(evidence.SPARSE)
    served = engine.serve(folder)
    assert len(served.layers) == 8 and served.kernels == {"Sparse24Linear" if is_sparse else "W2A8Linear"}
    if is_sparse:
        assert_agrees(served, with_decoded_weights(folder, engine.ranks))
    else:
        assert_agrees(served, in_transformers(models.compressed(family, evidence.TERNARY)))
    assert_is_the_entry(folder, "vLLM with lowbit", scheme)
    assert engine.ranks in lowbit.inspect(folder).tensor_parallel
    assert "Attempted to load" not in served.log


@pytest.mark.parametrize(
    ("family", "recipe", "kernels"),
    [
        ("phi3", "sparse-int-tensor-token", {"Sparse24Linear"}),
        ("llava", "sparse", {"Sparse24Linear"}),
        ("llama", "sparse-and-int4", {"Sparse24Linear", "CompressedTensorsWNA16"}),
        ("mixtral", "sparse-dense-experts", {"Sparse24Linear"}),
    ],
)
def test_sparse_layers_that_are_stored_merged_or_beside_others(one_rank, models, family, recipe, kernels):
    folder = models.compressed(family, recipe)
    served = one_rank.serve(folder)
    assert served.kernels == kernels and verdict(folder).loads
    assert_agrees(served, with_decoded_weights(folder))


@pytest.mark.parametrize(
    ("recipe", "kernel"),
    [
        *((recipe, "WeightOnlyLinear") for recipe in ("int2", "int3-zeros", "int4-channel", "rtn4-hq", "int6", "rtn8")),
        *((recipe, "FP4Linear") for recipe in ("nvfp4", "mxfp4")),
    ],
)
def test_ordinary_formats_on_request(engine, models, recipe, kernel):
    folder = models.compressed("qwen2", recipe)
    served = engine.serve(folder, kernels=True)
    assert len(served.layers) == 8 and served.kernels == {kernel}
    assert_agrees(served, with_decoded_weights(folder))


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("mixtral", "rtn4"), ("mixtral", "nvfp4"), ("qwen2_moe", "mxfp4"), ("qwen2_moe", "sparse")],
)
def test_experts(engine, models, family, recipe):
    folder = models.compressed(family, recipe)
    served = engine.serve(folder, kernels=recipe != "sparse")
    assert "PackedExperts" in served.kernels
    assert_agrees(served, with_decoded_weights(folder))


@pytest.mark.parametrize(
    ("family", "form"),
    [("llama-tied", "exl3-mixed"), ("qwen2-ragged", "exl3"), ("phi3", "exl3-apart"), ("mixtral", "exl3-mixed")],
)
def test_exl3(engine, models, family, form):
    folder = models.compressed(family, form)
    served = engine.serve(folder)
    assert "lm_head" in served.layers and verdict(folder).loads and "Attempted to load" not in served.log
    assert_agrees(served, exl3_models.decoded_model(folder, models.source(family)))


def test_experts_that_are_dealt_out_to_the_ranks(two_ranks, models):
    folder = models.compressed("mixtral", "rtn4")
    assert_agrees(two_ranks.serve(folder, kernels=True, enable_expert_parallel=True), with_decoded_weights(folder))


@pytest.mark.parametrize(("family", "recipe"), [("qwen2", "sparse-fp8-channel-token"), ("bitnet", "ternary")])
def test_weights_stay_packed(one_rank, models, family, recipe):
    folder = models.compressed(family, recipe)
    stored = sum(tensor.nbytes for name, tensor in tiny.tensors(folder).items() if "_proj." in name)
    assert 0.95 < sum(layer["bytes"] for layer in one_rank.serve(folder).layers.values()) / stored < 1.1


def test_torch_compile_traces_one_graph_for_all_batch_sizes(one_rank, models):
    folder = models.compressed("qwen2", "sparse-fp8-channel-token")
    served = one_rank.serve(folder, enforce_eager=False)
    assert served.compiled
    assert_agrees(served, with_decoded_weights(folder))


def test_a_layer_that_the_kernels_cannot_take_is_left_to_vllm_and_the_log_says_so(one_rank, models):
    folder = models.compressed("llama", "int4-and-fp8")
    served = one_rank.serve(folder, kernels=True)
    assert served.kernels == {"WeightOnlyLinear", "CompressedTensorsW8A8Fp8"}
    assert served.log.count("run on WeightOnlyLinear") == served.log.count("left to vLLM's own kernels") == 1
    assert_agrees(served, with_decoded_weights(folder))


def test_the_comparison_can_tell_a_model_from_its_source(one_rank, models):
    served = one_rank.serve(models.compressed("qwen2", "rtn8"), kernels=True)
    assert gaps(served, in_transformers(models.source("qwen2"))).max() > 1e-2


@pytest.mark.parametrize(
    ("family", "recipe", "tensor", "named"),
    [
        ("qwen2", "sparse", "model.layers.1.self_attn.k_proj.bitmask", "layers.1.self_attn.qkv_proj.bitmask.k"),
        ("qwen2", "sparse", "model.norm.weight", "model.norm.weight"),
        ("bitnet", "ternary", "model.layers.0.mlp.down_proj.weight_scale", "layers.0.mlp.down_proj.weight_scale"),
        ("phi3", "exl3", "model.layers.0.mlp.down_proj.svh", "layers.0.mlp.down_proj"),
        ("mixtral", "rtn4", "model.layers.0.block_sparse_moe.experts.2.w3.weight_scale", "experts.2.w3.weight_scale"),
    ],
)
def test_a_missing_tensor_is_an_error(one_rank, models, out, family, recipe, tensor, named):
    shutil.copytree(models.compressed(family, recipe), out)
    tiny.edit_tensors(out, lambda tensors: tensors.pop(tensor))
    with pytest.raises(Refused, match=named):
        one_rank.serve(out, kernels=recipe == "rtn4")


def test_a_changed_hook_stops_only_our_models(one_rank, models):
    change = {"vllm.model_executor.layers.linear.LinearMethodBase.apply": "lambda self, layer, x, bias, more: None"}
    with pytest.raises(Refused, match=r"does not fit this vLLM .*LinearMethodBase\.apply.* Install vllm==0\.35"):
        one_rank.serve(models.compressed("qwen2", "sparse"), patches=change)
    folder = models.compressed("llama", "rtn4")
    assert_agrees(one_rank.serve(folder, patches=change), with_decoded_weights(folder))
