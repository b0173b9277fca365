"""The layout of `1bitLLM/bitnet_b1_58-*`, mapped to transformers' native BitNet.

It calls itself a Llama, so unmapped it loads without its two extra norms, and gives garbage.
"""

from dataclasses import replace

from lowbit.errors import InputError
from lowbit.models.families import FAMILIES
from lowbit.targets.base import Declared

# The older class's defaults, where the native one has others.
_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def to_native(model: Declared) -> Declared:
    """Any other model is returned as it is."""
    tensors = {_native_name(name): location for name, location in model.tensors.items()}
    if tensors.keys() == model.tensors.keys() or model.config.get("model_type") not in ("llama", "bitnet"):
        return model
    config = dict(model.config)
    if config["model_type"] == "llama":
        if config.get("input_bits", 8) != 8:
            raise InputError(f"config.json has input_bits {config['input_bits']}, and BitNet's layers take 8 only.")
        config.pop("auto_map", None)
        config |= {"architectures": ["BitNetForCausalLM"], "model_type": "bitnet"}
        config |= {key: value for key, value in _DEFAULTS.items() if key not in config}
        if not config.get("rope_parameters"):
            config.setdefault("rope_theta", 10000.0)
    return replace(model, config=config, tensors=tensors, bitnet=replace(model.bitnet, master_weights=not model.layers))


def _native_name(name: str) -> str:
    for native, older in FAMILIES["bitnet"].older_names.items():
        name = name.replace(older, native)
    return name
