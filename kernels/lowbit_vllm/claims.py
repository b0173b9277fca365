"""Which checkpoints the plugin takes. Nothing of lowbit is imported until it has taken one."""

import os
from typing import Any

from vllm import ModelRegistry
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    QuantizationConfig,
    register_quantization_config,
)

from lowbit_vllm.names import NAME, NAME_WITH_KERNELS, misfit


class Claim(QuantizationConfig):
    """Takes the checkpoints that vLLM itself refuses. It has no instances: `from_config` returns the format's."""

    all_kernels = False

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None = None, *_: Any, **__: Any
    ) -> str | None:
        method = hf_quant_cfg.get("quant_method")
        if user_quant not in (None, method, NAME, NAME_WITH_KERNELS):
            return None
        if method in ("bitnet", "exl3"):
            return None if method in QUANTIZATION_METHODS else NAME  # another plugin may serve it already
        if method != "compressed-tensors":
            return None
        if os.environ.get("LOWBIT_KERNELS") == "1":
            return NAME_WITH_KERNELS
        sparsity = hf_quant_cfg.get("sparsity_config")
        return NAME if isinstance(sparsity, dict) and sparsity.get("format") == "sparse-24-bitmask" else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        try:
            from lowbit_vllm import bitnet, compressed, exl3, internals

            internals.check_hooks()
        except (ImportError, AttributeError, TypeError) as error:
            raise RuntimeError(misfit(error)) from error
        if config["quant_method"] == "bitnet":
            return bitnet.BitNetConfig.from_config(config)
        if config["quant_method"] == "exl3":
            return exl3.EXL3Config.from_config(config)
        return compressed.CompressedConfig.from_config(config, cls.all_kernels)

    @staticmethod
    def get_config_filenames() -> list[str]:
        raise ValueError("This model is not compressed. Run 'lowbit compress' on it, or leave out --quantization.")


class ClaimWithKernels(Claim):
    all_kernels = True


def register() -> None:
    register_quantization_config(NAME)(Claim)
    register_quantization_config(NAME_WITH_KERNELS)(ClaimWithKernels)
    if "BitNetForCausalLM" not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model("BitNetForCausalLM", "lowbit_vllm.bitnet_model:BitNetForCausalLM")
