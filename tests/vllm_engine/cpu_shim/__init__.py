"""A vLLM plugin that lets the engine of vLLM 0.35's CUDA wheel run on a CPU.

That wheel has all the Python of vLLM's CPU backend and none of its compiled operators. `batch.py` and
`layers.py` stand in for them in plain torch. vLLM finds this plugin through the dist-info folder beside it.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest import mock


def stand_in(function):
    """Put a function where vLLM looks for the compiled operator of the same name."""
    import torch

    setattr(torch.ops._C, function.__name__, function)
    return function


def _pretend_torchvision() -> None:
    """Let the files of vision models be imported. transformers goes on knowing that torchvision is absent."""
    from transformers.utils import is_torchvision_available

    if is_torchvision_available():  # the answer is cached
        return
    for suffix in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
        name = f"torchvision{suffix}"
        sys.modules[name] = mock.NonCallableMagicMock(name=name, __spec__=ModuleSpec(name, None), __path__=[])


def register() -> None:
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    import torch
    from vllm.platforms import CpuArchEnum, Platform

    # On x86 vLLM demands triton-cpu. On an unknown processor it takes its model runner that needs no Triton.
    Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
    _pretend_torchvision()

    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # it only guards CUDA, and imports everything again
    CustomOp.dispatch_forward = lambda self, compile_native: self.forward_native  # vLLM's own torch versions
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None  # looked up, and then never called

    from cpu_shim import batch, layers  # noqa: F401
