"""A vLLM plugin that serves 2:4, BitNet and BitBLAS checkpoints, and on request others, on lowbit's kernels."""

import logging

TESTED_VLLM = "0.35"
LOGGER = "vllm.lowbit"  # vLLM prints only the loggers under its own name


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model. So it must be quick, and must never raise."""
    try:
        from lowbit_vllm import claims

        claims.register()
    except Exception as error:
        logging.getLogger(LOGGER).warning(misfit(error))


def misfit(error: Exception) -> str:
    return (
        f"lowbit's plugin does not fit this vLLM ({error}), so it cannot serve 2:4, BitNet or LOWBIT_KERNELS=1. "
        f"Install vllm=={TESTED_VLLM}.*, or a newer lowbit. Other models are not affected."
    )
