"""Common families in each bundled scheme, on vLLM's own GPU kernels, beside their decoded weights."""

import json
import shlex

import pytest
import torch

import lowbit
from vllm_engine.gpu import EAGER, serve
from vllm_engine.harness import gaps, with_decoded_weights
from vllm_engine.models import RECIPES

pytestmark = pytest.mark.gpu

FAMILIES = ["llama", "qwen3", "gemma3_text", "phi3", "mixtral-all", "qwen3_moe-all", "granitemoe-all"]
WEIGHTS_ALONE = ["rtn4", "rtn4-hq", "rtn8", "int3", "int2", "nvfp4", "mxfp4"]
WITH_ACTIVATIONS = ["w8a8-int8", "w8a8-fp8", "fp8-block", "w4a8", "w4a4", "ternary-vllm"]
FOR_VLLM = {"reader": "vllm", "verify": False, "max_kl": "none", "device": "cpu"}


def flags(reader):
    """Those of the command that the report gives, as arguments of `vllm.LLM`."""
    words = shlex.split(reader.command)[3:]
    values = (json.loads(word) if word.startswith("{") else word for word in words[1::2])
    return {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], values, strict=True)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", WEIGHTS_ALONE + WITH_ACTIVATIONS)
def test_vllm_alone_computes_what_the_weights_say(in_this_process, models, tmp_path, family, recipe):
    """Kernels round activations in ways of their own or not at all, so the yardstick holds that noise too."""
    folder = tmp_path / f"{family}-{recipe}"
    try:
        lowbit.compress(models.source(family), RECIPES.get(recipe, recipe), folder, **FOR_VLLM)
    except lowbit.InputError as refusal:
        assert "experts" in str(refusal)
        pytest.skip(str(refusal))
    reader = next(reader for reader in lowbit.inspect(folder).readers if reader.name == "vLLM")
    if recipe == "w4a4" and torch.cuda.get_device_capability() >= (10, 0):
        pytest.skip("the yardstick does not round to FP4")
    try:
        served = serve(folder, EAGER | flags(reader))
    except torch.AcceleratorError as error:
        if "unsupported toolchain" not in str(error):
            raise
        pytest.skip("vLLM has this kernel only as PTX, which needs a newer driver")
    exact = with_decoded_weights(folder, rounds=False)
    yardstick = gaps(served.replayed_in(with_decoded_weights(folder, dtype=torch.bfloat16)), exact).mean()
    found = gaps(served, exact).mean()
    print(f"{folder.name}: mean gap {found:.4f}; in transformers {yardstick:.4f}")
    assert served.layers and not served.quantization.startswith("lowbit")
    assert found < (2 if recipe in WEIGHTS_ALONE else 3) * yardstick
