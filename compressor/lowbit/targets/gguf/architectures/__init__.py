"""The model families that lowbit writes as GGUF. Each is a record of its tensors' names and of its settings."""

from collections.abc import Mapping
from typing import Any

from lowbit.errors import InputError
from lowbit.targets.gguf.architectures import deepseek, gemma, gpt, hybrids, llama, qwen
from lowbit.targets.gguf.architectures.parts import Architecture
from lowbit.targets.gguf.settings import Keys

# By `model_type`. After a comma comes what sets a record apart, where llama.cpp has two for one type.
ARCHITECTURES: dict[str, Architecture] = {
    kind: architecture
    for module in (llama, qwen, gemma, deepseek, hybrids, gpt)
    for kind, architecture in module.RECORDS.items()
}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    if (kind := str(config.get("model_type"))) not in ARCHITECTURES:
        known = ", ".join(sorted(kind for kind in ARCHITECTURES if "," not in kind))
        raise InputError(f"lowbit's GGUF covers {known}, and this model is '{kind:.40}'. Use another format.")
    return ARCHITECTURES[f"{kind}, experts" if kind == "nemotron_h" and hybrids.has_experts(config) else kind]


def model_type_of(keys: Keys) -> tuple[str, Architecture]:
    """transformers' type for a file, and its record."""
    named = [(kind.partition(",")[0], x) for kind, x in ARCHITECTURES.items() if x.name == keys.architecture]
    if not named:
        known = ", ".join(sorted({architecture.name for architecture in ARCHITECTURES.values()}))
        raise InputError(f"lowbit reads GGUFs of {known}, and this one is '{keys.architecture:.40}'.")
    return next((pair for pair in named if pair[1].marker and keys.values.get(pair[1].marker)), named[0])
