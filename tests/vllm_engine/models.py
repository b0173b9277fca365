"""Tiny models that vLLM's attention takes, with weights large enough for every layer to move the logprobs."""

import re

import transformers

import exl3_models
import lowbit
import tested_cases
import tiny
from lowbit.readers import evidence
from tested_cases import PRUNED

SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.06, "head_dim": 64}
TEXT = tiny.SIZES | SIZES
TOWER = {"image_size": 28, "patch_size": 14, **tiny.VISION, "intermediate_size": 80}  # no group divides it
MULTIMODAL = {"auto": transformers.AutoModelForImageTextToText, "image_token_index": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},  # biases
    "qwen3": {},
    "phi3": {},  # stored merged
    "gpt2": {},  # stored transposed
    "bitnet": {"hidden_act": "silu", "attention_bias": True},
    "granitemoe": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": EXPERTS,
    "gemma3_text": tiny.WINDOWED | SIZES,
    "llava": MULTIMODAL
    | {"text_config": {"model_type": "llama", **TEXT}, "vision_config": {"model_type": "clip_vision_model", **TOWER}},
    "gemma3": MULTIMODAL
    | {"text_config": TEXT | tiny.WINDOWED | SIZES, "vision_config": TOWER, "mm_tokens_per_image": 4},
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"rope_theta": 500.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "scaled": {"rope_parameters": LLAMA3_ROPE},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}},
    "tied": {"tie_word_embeddings": True},
    "narrow": {"hidden_size": 224, "head_dim": 28, "num_attention_heads": 8}  # its heads are padded
    | {"attention_bias": False, "hidden_act": "relu2"},
    "all": {"num_experts_per_tok": 4},  # every expert, so that rounding changes no choice
    "retrained": {"initializer_range": 0.05},  # other weights, of the same shapes
    "ragged": {"hidden_size": 192, "intermediate_size": 400, "num_key_value_heads": 1},  # ranks share blocks
}
EXL3 = {
    "exl3": {},
    "exl3-apart": {"apart": True},
    "exl3-mcg": {"book": "mcg"},
    "exl3-mixed": {"book": "mcg", "rates": {"k_proj": 5, "w1": 2, "down_proj": None}},
}

RECIPES = {
    **{f"int{bits}": {"quantize": {"bits": bits, "group_size": 32}} for bits in range(2, 9)},
    "int3-zeros": {"quantize": {"bits": 3, "symmetric": False}},
    "int4-channel": {"quantize": {"bits": 4, "group_size": "channel"}},
    "dense-experts": {"quantize": {"bits": 4}, "ignore": ["*.experts.*"]},
    "int4-and-fp8": {
        "quantize": {"bits": 4},
        "overrides": [{"match": "*.mlp.*", "quantize": {"type": "fp8", "bits": 8, "activations": "token"}}],
    },
    "w4a4": {"quantize": {"type": "nvfp4", "activations": "group"}, "calibration": {"samples": 4, "length": 32}},
    "sparse": PRUNED,
    "pruned-in-place": PRUNED | {"format": "dense"},
    "sparse-dense-experts": PRUNED | {"ignore": ["*.experts.*"]},
    "sparse-and-int4": PRUNED | {"overrides": [{"match": "*.mlp.*", "quantize": {"bits": 4}}]},
}
# The schemes of the table of tests, and short names for those that store 2:4 in 8 bits.
RECIPES |= tested_cases.RECIPES | {
    f"sparse-{'fp8' if kind == 'fp' else kind}-{weights}-{inputs}": tested_cases.RECIPES[scheme]
    for (kind, weights, inputs), scheme in evidence.SPARSE_W8A8.items()
}


class Models:
    """Sources and outputs, each made when it is first asked for."""

    def __init__(self, root):
        self.root = root

    def source(self, family):
        if not (folder := self.root / family).exists():
            kind, _, variant = family.partition("-")
            tiny.save(folder, kind, **SIZES | FAMILIES[kind] | VARIANTS.get(variant, {}))
            if family == "llama":  # for the server
                tiny.add_tokenizer(folder)
        return folder

    def compressed(self, family, name):
        if (folder := self.root / re.sub(r"\W+", "-", f"{family}-{name}")).exists():
            return folder
        if name.startswith("exl3"):
            return exl3_models.with_random_codes(self.source(family), folder, **EXL3[name])
        if name == "autobitlinear":
            return self._with_scales_that_multiply(family, folder)
        lowbit.compress(self.source(family), RECIPES.get(name, name), folder, verify=False, max_kl="none", device="cpu")
        return folder

    def _with_scales_that_multiply(self, family, folder):
        def invert(tensors):
            tensors.update({name: 1 / scale for name, scale in tensors.items() if name.endswith(".weight_scale")})

        lowbit.compress(self.source(family), "ternary", folder, verify=False, max_kl="none", device="cpu")
        tiny.edit_tensors(folder, invert)
        tiny.edit_json(folder / "config.json", lambda c: c["quantization_config"].update(linear_class="autobitlinear"))
        (folder / "lowbit.json").unlink()  # it is another tool's checkpoint now
        return folder
