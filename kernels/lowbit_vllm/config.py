"""What the configs share of the containers that only the plugin serves."""

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig

from lowbit_kernels.launcher import OLDEST_ARCH
from lowbit_vllm.names import NAME


class LowbitConfig(QuantizationConfig):
    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_ARCH

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
