"""vLLM's models as the blocks of the persistent kernel, on its twin. `test_gpu_runner.py` has the rest."""

import pytest

from vllm_engine.harness import PROMPTS, assert_agrees, in_transformers, with_decoded_weights

IN_ONE_LAUNCH = {"one_launch": True, "counted": "lowbit_kernels.persistent.decode"}
BOTH_KINDS = [("bitnet", "ternary", in_transformers), ("qwen2", "rtn4", with_decoded_weights)]


def serve(engine, folder, **then):
    return engine.serve(folder, kernels=True, prompts=PROMPTS[3:], then=IN_ONE_LAUNCH | then)


@pytest.mark.parametrize("family", ["bitnet", "bitnet-narrow"])
def test_bitnet_on_one_rank_alone(engine, models, family):
    served = serve(engine, folder := models.compressed(family, "ternary"))
    assert served.calls == (5 if engine.ranks == 1 else 0)
    assert_agrees(served, in_transformers(folder))


@pytest.mark.parametrize("family", ["llama-scaled", "mistral", "qwen2", "qwen3"])
def test_integers(one_rank, models, family):
    served = serve(one_rank, folder := models.compressed(family, "rtn4"))
    assert served.calls == 5
    assert_agrees(served, with_decoded_weights(folder))


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("qwen3-yarn", "rtn4"), ("gemma3_text", "rtn4"), ("qwen2", "sparse"), ("qwen2-ragged", "exl3")],
)
def test_other_models_are_left_to_vllm(one_rank, models, family, recipe):
    assert serve(one_rank, models.compressed(family, recipe)).calls == 0


@pytest.mark.parametrize(("family", "recipe", "load"), BOTH_KINDS)
def test_reloaded_weights_are_used(one_rank, models, family, recipe, load):
    other = models.compressed(f"{family}-retrained", recipe)
    served = serve(one_rank, models.compressed(family, recipe), reload=other)
    assert served.calls
    assert_agrees(served, load(other))


@pytest.mark.parametrize(("family", "recipe", "load"), BOTH_KINDS)
def test_the_transformers_backend(one_rank, models, family, recipe, load):
    folder = models.compressed(family, recipe)
    served = one_rank.serve(folder, kernels=True, prompts=PROMPTS[3:], then=IN_ONE_LAUNCH, model_impl="transformers")
    assert_agrees(served, load(folder))
