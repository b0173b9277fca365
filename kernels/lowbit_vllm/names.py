"""The names under which vLLM knows the plugin, and the release that it is tested with."""

# Two names, since the name is in the key of vLLM's cache of compiled graphs, and LOWBIT_KERNELS is not.
NAME, NAME_WITH_KERNELS = "lowbit", "lowbit-kernels"


TESTED_VLLM = "0.35"
LOGGER = "vllm.lowbit"  # vLLM prints only the loggers under its own name


def misfit(error: Exception) -> str:
    return (
        f"lowbit's plugin does not fit this vLLM ({error}), so it cannot serve 2:4, BitNet, EXL3 or LOWBIT_KERNELS=1. "
        f"Install vllm=={TESTED_VLLM}.*, or a newer lowbit. Other models are not affected."
    )
