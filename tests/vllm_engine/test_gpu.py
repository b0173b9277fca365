"""The plugin's routes and vLLM's features on the real kernels, with torch.compile and CUDA graphs."""

import math
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers

import drafts
import lowbit
from vllm_engine.gpu import COMPILED, assert_close, serve
from vllm_engine.harness import PROMPTS, in_transformers
from vllm_engine.server import complete, serving

pytestmark = pytest.mark.gpu

README = Path(__file__).parents[2] / "README.md"
WANDA = {"prune": {"method": "wanda"}, "calibration": {"samples": 4, "length": 256}}
TRAINED = {
    "rtn4": "rtn4",
    "sparse-fp8": WANDA | {"quantize": {"type": "fp8", "activations": "token"}},
}


@pytest.fixture(autouse=True)
def on_our_kernels(in_this_process, monkeypatch):
    monkeypatch.setenv("LOWBIT_KERNELS", "1")


def check(folder, prompts):
    served = serve(folder, COMPILED, prompts)
    assert_close(served, folder)
    return served.kernels


def test_the_server(models, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    monkeypatch.delenv("LOWBIT_KERNELS")
    folder = models.compressed("llama", "sparse-fp8-channel-token")
    with serving(folder, ["--gpu-memory-utilization=0.02"]) as url:
        assert_close(complete(url, PROMPTS[2]), folder)


@pytest.mark.parametrize(
    ("family", "recipe", "kernel"),
    [
        ("qwen2", "sparse", "Sparse24Linear"),
        ("qwen2", "sparse-fp8-channel-token", "Sparse24Linear"),
        ("qwen2", "sparse-fp8-tensor-tensor", "Sparse24Linear"),
        ("qwen2", "sparse-int-channel-token", "Sparse24Linear"),
        ("qwen2", "sparse-int-tensor-tensor", "Sparse24Linear"),
        ("bitnet", "ternary", "W2A8Linear"),
        ("bitnet", "autobitlinear", "W2A8Linear"),
        ("bitnet", "ternary-bitblas", "W2A8Linear"),
        ("qwen2", "int2", "WeightOnlyLinear"),
        ("qwen2", "int3-zeros", "WeightOnlyLinear"),
        ("qwen2", "rtn8", "WeightOnlyLinear"),
        ("qwen2", "nvfp4", "FP4Linear"),
        ("qwen2", "mxfp4", "FP4Linear"),
        ("qwen2-ragged", "exl3", "SideBySide"),
        ("mixtral", "exl3", "PackedExperts"),
        ("mixtral", "rtn4", "PackedExperts"),
        ("qwen2_moe", "sparse", "PackedExperts"),
    ],
)
def test_a_route(models, family, recipe, kernel):
    assert kernel in check(models.compressed(family, recipe), PROMPTS)


@pytest.mark.parametrize(
    ("family", "recipe", "prompts"), [("mixtral", "rtn4", 4), ("bitnet", "ternary", 1), ("qwen2", "rtn4", 1)]
)
@pytest.mark.parametrize("sleeps", [False, True])
def test_graphs_replay_with_reloaded_weights(models, family, recipe, prompts, sleeps):
    other = models.compressed(f"{family}-retrained", recipe)
    # vLLM wants to see memory come free as it falls asleep, whatever other processes take meanwhile.
    settings = COMPILED | {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2**31} if sleeps else COMPILED
    assert_close(serve(models.compressed(family, recipe), settings, PROMPTS[-prompts:], reload=other), other)


def test_an_adapter(models, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(in_transformers(models.source("qwen2")), config).save_pretrained(tmp_path)
    served = serve(folder := models.compressed("qwen2", "sparse"), COMPILED | {"enable_lora": True}, adapter=tmp_path)
    assert_close(served, folder, lambda model: peft.PeftModel.from_pretrained(model, tmp_path))


def test_a_dense_bitnet(models):
    """Its gate is not fused."""
    assert_close(serve(folder := models.source("bitnet-narrow"), COMPILED), folder, load=in_transformers)


def test_dummy_weights(models):
    served = serve(models.compressed("qwen2_moe", "sparse"), COMPILED | {"load_format": "dummy"})
    assert "PackedExperts" in served.kernels and all(map(math.isfinite, served.logprobs))


def test_speculative_decoding_with_a_draft_layer(tmp_path, out):
    drafts.save(source := tmp_path / "source", "glm4_moe", head_dim=64)
    lowbit.compress(source, "rtn4", out, verify=False, max_kl="none")
    speculation = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    served = serve(
        out, COMPILED | speculation, counted="vllm.v1.core.sched.scheduler.Scheduler.make_spec_decoding_stats"
    )
    assert "PackedExperts" in served.kernels and served.calls
    assert_close(served, out)


@pytest.mark.skipif("TRAINED_MODEL" not in os.environ, reason="needs a small trained model in TRAINED_MODEL")
@pytest.mark.parametrize(("name", "kernel"), [("rtn4", "WeightOnlyLinear"), ("sparse-fp8", "Sparse24Linear")])
def test_a_trained_model(tmp_path, name, kernel):
    options = {"calibration": README} if "calibration" in TRAINED[name] else {}
    lowbit.compress(os.environ["TRAINED_MODEL"], TRAINED[name], tmp_path / name, max_kl="none", **options)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / name).encode(README.read_text())
    assert check(tmp_path / name, [ids[start : start + 50] for start in (0, 50, 100, 150)]) == {kernel}
