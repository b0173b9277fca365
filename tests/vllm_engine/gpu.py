"""vLLM's engine on a GPU, in the test's own process. It needs a whole vLLM: see docs/vllm.md."""

import torch

from vllm_engine.harness import PROMPTS, Served, gaps, with_decoded_weights

EAGER = {"dtype": "bfloat16", "gpu_memory_utilization": 0.02}
COMPILED = EAGER | {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]}}


def serve(folder, settings, prompts=PROMPTS, arrivals=None, **then):
    from vllm_engine import engine

    then = {key: str(value) for key, value in then.items()} | {"arrivals": arrivals}
    served = Served(**engine.serve({"folder": str(folder), "prompts": prompts, "settings": settings, **then}))
    assert settings.get("enforce_eager", True) or (served.compiled and served.cuda_graphs)
    return served


def assert_close(served, folder, adapt=lambda model: model, load=with_decoded_weights):
    """vLLM in bfloat16 may be twice as far from float32 as transformers in bfloat16 is."""
    exact, rounded = (adapt(load(folder, dtype=dtype)) for dtype in (torch.float32, torch.bfloat16))
    ours, theirs = gaps(served, exact), gaps(served.replayed_in(rounded), exact)
    print(f"{folder.name}: mean gap {ours.mean():.4f}, most {ours.max():.3f}; in transformers {theirs.mean():.4f}")
    assert ours.mean() < 2 * theirs.mean()
