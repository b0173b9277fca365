"""vLLM's features on the plugin's layers. Each works, or is refused at the start with its reason."""

import math

import peft
import pytest
import torch

import drafts
import exl3_models
import lowbit
from vllm_engine.harness import Refused, assert_agrees, gaps, in_transformers, with_decoded_weights
from vllm_engine.models import RECIPES

ROUTES = [
    ("qwen2", "rtn4-hq"),
    ("qwen2", "sparse-int-tensor-tensor"),
    ("bitnet", "autobitlinear"),
    ("mixtral", "nvfp4"),
    ("mixtral", "exl3-mixed"),
    ("llama", "exl3-mixed"),
]


def expected(models, family, recipe, ranks=1):
    folder = models.compressed(family, recipe)
    if recipe.startswith("exl3"):
        return exl3_models.decoded_model(folder, models.source(family))
    return in_transformers(folder) if family.startswith("bitnet") else with_decoded_weights(folder, ranks)


@pytest.mark.parametrize(("family", "recipe"), ROUTES)
def test_weights_are_reloaded_in_place(one_rank, models, family, recipe):
    other = models.compressed(f"{family}-retrained", recipe)
    served = one_rank.serve(models.compressed(family, recipe), kernels=True, then={"reload": other})
    assert_agrees(served, expected(models, f"{family}-retrained", recipe))


@pytest.mark.parametrize(("family", "recipe"), [("qwen2", "sparse"), ("mixtral", "rtn4")])
def test_weights_are_reloaded_on_two_ranks(two_ranks, models, family, recipe):
    other = models.compressed(f"{family}-retrained", recipe)
    served = two_ranks.serve(models.compressed(family, recipe), kernels=True, then={"reload": other})
    assert_agrees(served, with_decoded_weights(other))


def test_weights_in_another_scheme_are_not_reloaded(one_rank, models):
    with pytest.raises(Refused, match="another scheme"):
        one_rank.serve(models.compressed("llama", "exl3"), then={"reload": models.compressed("llama", "exl3-mcg")})


@pytest.mark.parametrize(("family", "recipe"), [*ROUTES[:4], ("qwen2_moe", "sparse"), ("bitnet", "ternary-bitblas")])
def test_dummy_weights_run(one_rank, models, family, recipe):
    served = one_rank.serve(models.compressed(family, recipe), kernels=True, load_format="dummy")
    assert all("Compressed" not in kernel for kernel in served.kernels) and all(map(math.isfinite, served.logprobs))


@pytest.mark.parametrize(("family", "recipe"), [("qwen2", "sparse"), ("llama", "rtn4")])
def test_an_adapter_is_applied(engine, models, tmp_path, family, recipe):
    base = with_decoded_weights(folder := models.compressed(family, recipe))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(in_transformers(models.source(family)), config).save_pretrained(tmp_path)
    served = engine.serve(folder, kernels=True, then={"adapter": tmp_path}, enable_lora=True)
    assert gaps(served, base).mean() > 0.1
    assert_agrees(served, peft.PeftModel.from_pretrained(base, tmp_path))


def test_experts_are_left_to_vllm_for_lora(one_rank, models):
    with pytest.raises(Refused, match="No WNA16 MoE backend"):  # vLLM has no kernel of its own for them on a CPU
        one_rank.serve(models.compressed("mixtral", "rtn4"), kernels=True, enable_lora=True)


def test_lora_may_leave_the_experts_out(one_rank, models):
    folder = models.compressed("qwen2_moe", "sparse")
    served = one_rank.serve(folder, enable_lora=True, lora_target_modules=["qkv_proj", "o_proj"])
    assert "PackedExperts" in served.kernels
    assert_agrees(served, with_decoded_weights(folder))


def test_offloaded_layers_are_left_to_vllm(one_rank, models):
    served = one_rank.serve(models.compressed("llama", "rtn4"), kernels=True, cpu_offload_gb=1)
    assert served.kernels == {"CompressedTensorsWNA16"} and "offloading would free none" in served.log


@pytest.mark.parametrize(
    ("family", "recipe", "settings", "reason"),
    [
        ("qwen2", "sparse", {"load_format": "sharded_state"}, "Serve the compressed folder itself"),
        ("bitnet", "ternary", {"cpu_offload_gb": 1}, "offloading would free none"),
        ("llama", "exl3", {"load_format": "dummy"}, "tell each layer's rate"),
        ("qwen2_moe", "sparse", {"enable_lora": True}, "LoRA on experts"),
        ("qwen2", "sparse", {"environment": {"VLLM_RELOAD_MODE": "direct"}}, "a layer that lowbit has repacked"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(one_rank, models, family, recipe, settings, reason):
    with pytest.raises(Refused, match=reason):
        one_rank.serve(models.compressed(family, recipe), **settings)


@pytest.fixture(scope="module")
def with_draft(one_rank, tmp_path_factory):
    drafts.save(source := tmp_path_factory.mktemp("draft") / "source", "glm4_moe", head_dim=64)
    return source, one_rank.serve(source, then={"draft": True}).draft


@pytest.mark.parametrize("recipe", ["rtn4", "sparse"])
def test_a_draft_layer_is_loaded_as_from_the_source(one_rank, with_draft, out, recipe):
    source, expected = with_draft
    lowbit.compress(source, RECIPES.get(recipe, recipe), out, verify=False, max_kl="none")
    served = one_rank.serve(out, kernels=True, then={"draft": True})
    assert "PackedExperts" in served.kernels and any("eh_proj" in name for name in expected)
    assert served.draft.items() >= expected.items()
