"""The plugin's own BitNet class, beside transformers'."""

import contextlib

import peft
import pytest
import torch

from vllm_engine.harness import PROMPTS, Engine, assert_agrees, gaps, in_transformers, with_decoded_weights


@pytest.mark.parametrize("recipe", ["autobitlinear", "ternary-vllm"])
def test_other_ternary_forms(engine, models, recipe):
    folder = models.compressed("bitnet", recipe)
    served = engine.serve(folder, kernels=recipe == "ternary-vllm")
    assert len(served.layers) == 8 and served.kernels == {"W2A8Linear"}
    assert_agrees(served, with_decoded_weights(folder) if recipe == "ternary-vllm" else in_transformers(folder))


@pytest.mark.parametrize("family", ["bitnet", "bitnet-narrow"])
def test_dense_weights_are_exact(engine, models, family):
    assert gaps(engine.serve(models.source(family)), in_transformers(models.source(family))).max() < 1e-4


def test_dense_weights_compile_in_a_new_process(models, tmp_path):
    """A shared engine would hide whatever a first forward pass sets up, which torch cannot compile."""
    folder = models.source("bitnet-narrow")  # its activation is relu2
    with contextlib.closing(Engine(tmp_path)) as engine:
        served = engine.serve(folder, enforce_eager=False)
    assert served.compiled and gaps(served, in_transformers(folder)).max() < 1e-4


def test_padded_heads_compile(engine, models):
    folder = models.compressed("bitnet-narrow", "ternary")
    served = engine.serve(folder, enforce_eager=False, then={"counted": "lowbit_kernels.pointwise.rms_norm"})
    assert served.compiled and served.calls
    assert_agrees(served, in_transformers(folder))


def test_an_adapter_is_not_passed_over(one_rank, models, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(in_transformers(models.source("bitnet")), config).save_pretrained(tmp_path)
    base = with_decoded_weights(folder := models.compressed("bitnet", "ternary-vllm"))
    then = {"adapter": tmp_path, "one_launch": True}
    served = one_rank.serve(folder, kernels=True, prompts=PROMPTS[3:], then=then, enable_lora=True)
    assert gaps(served, base).mean() > 0.1
    assert_agrees(served, peft.PeftModel.from_pretrained(base, tmp_path))
