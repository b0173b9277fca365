"""Each route on the real kernels, with torch.compile and CUDA graphs. It needs a whole vLLM: see docs/vllm.md."""

import os
from pathlib import Path

import pytest
import torch
import transformers

import lowbit
from vllm_engine.harness import PROMPTS, Served, gaps, with_decoded_weights
from vllm_engine.server import complete, serving

pytestmark = pytest.mark.gpu

README = Path(__file__).parents[2] / "README.md"
SETTINGS = {
    "dtype": "bfloat16",
    "enforce_eager": False,
    "compilation_config": {"cudagraph_capture_sizes": [4, 32]},
    "gpu_memory_utilization": 0.02,
}
WANDA = {"prune": {"method": "wanda"}, "calibration": {"samples": 4, "length": 256}}
TRAINED = {
    "rtn4": "rtn4",
    "sparse-fp8": WANDA | {"quantize": {"type": "fp8", "activations": "token"}},
}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("LOWBIT_KERNELS", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)


def assert_close(served, folder):
    """vLLM in bfloat16 may be twice as far from float32 as transformers in bfloat16 is."""
    exact = with_decoded_weights(folder)
    rounded = with_decoded_weights(folder, dtype=torch.bfloat16)
    ours, theirs = gaps(served, exact), gaps(served.replayed_in(rounded), exact)
    print(f"{folder.name}: mean gap {ours.mean():.4f}, most {ours.max():.3f}; in transformers {theirs.mean():.4f}")
    assert ours.mean() < 2 * theirs.mean()


def check(folder, prompts):
    from vllm_engine.engine import serve

    served = Served(**serve({"folder": str(folder), "prompts": prompts, "settings": SETTINGS}))
    assert_close(served, folder)
    assert served.compiled and served.cuda_graphs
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


@pytest.mark.skipif("TRAINED_MODEL" not in os.environ, reason="needs a small trained model in TRAINED_MODEL")
@pytest.mark.parametrize(("name", "kernel"), [("rtn4", "WeightOnlyLinear"), ("sparse-fp8", "Sparse24Linear")])
def test_a_trained_model(tmp_path, name, kernel):
    options = {"calibration": README} if "calibration" in TRAINED[name] else {}
    lowbit.compress(os.environ["TRAINED_MODEL"], TRAINED[name], tmp_path / name, verify=False, **options)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / name).encode(README.read_text())
    assert check(tmp_path / name, [ids[start : start + 50] for start in (0, 50, 100, 150)]) == {kernel}
