"""A vLLM plugin that serves 2:4, BitNet, BitBLAS and EXL3 checkpoints, and on request others, on lowbit's kernels."""

import logging

from lowbit_vllm.names import LOGGER, misfit


def register() -> None:
    """vLLM calls this in each of its processes, whatever the model. So it must be quick, and must never raise."""
    try:
        from lowbit_vllm import claims

        claims.register()
    except Exception as error:
        logging.getLogger(LOGGER).warning(misfit(error))
