"""The recipes that come with lowbit, grouped by where their outputs run. Listing them imports no torch."""

from pathlib import Path

# Where the outputs run -> the recipes, with the recommended one first.
GROUPS = {
    "transformers and vLLM": (
        "rtn4-hq",
        "rtn4",
        "gptq4",
        "best4",
        "rtn8",
        "nvfp4",
        "mxfp4",
        "gptq3",
        "best3",
        "best2",
        "best-ternary",
        "ternary-vllm",
    ),
    "vLLM at large batches": ("w8a8-fp8", "w8a8-int8", "fp8-block", "w4a8", "nvfp4-w4a4"),
    "llama.cpp and Ollama": (
        "gguf-q4",
        "gguf-best4",
        "gguf-q8",
        "gguf-q3",
        "gguf-best3",
        "gguf-q2",
        "gguf-best2",
        "gguf-ternary",
    ),
    "exllamav3, and vLLM with lowbit installed": ("exl3-4", "exl3-3", "exl3-2"),
    "a Mac": ("mlx4", "mlx-best4", "mlx8"),
    "vLLM with lowbit installed": (
        "sparse24-fp8",
        "sparse24-int8",
        "sparse24",
        "best-sparse24",
        "sparse24-magnitude",
        "ternary",
        "ternary-bitblas",
    ),
}


def bundled_recipes() -> dict[str, Path]:
    here = Path(__file__).parent
    in_wheel = here / "builtin"
    folder = in_wheel if in_wheel.is_dir() else here.parents[2] / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def short_name(name: str) -> str:
    return name.lower().removesuffix(".yaml").removesuffix(".yml")
