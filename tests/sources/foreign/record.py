"""Have other tools quantize tiny models, and keep what they wrote beside their own view of the weights.

    python record.py auto-round    # with auto-round 0.16.1
    python record.py desc_act      # likewise
    python record.py g_idx         # with llmcompressor 0.10, the last to write weight_g_idx
    python record.py recipes       # with llmcompressor 0.15

`expected.safetensors` has, for each quantized layer, the product of the tool's own matrix with `probe`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
KEPT = ("config.json", "model.safetensors", "recipe.yaml")
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# name -> family, auto-round's format, bits, group size, symmetric
AUTO_ROUND = {
    "awq": ("qwen2", "auto_awq", 4, 32, False),
    "awq-experts": ("qwen3_moe", "auto_awq", 4, 32, False),
    "gptq2": ("llama", "auto_gptq", 2, 32, True),
    "gptq3": ("llama", "auto_gptq", 3, 32, False),
    "gptq4": ("llama", "auto_gptq", 4, 64, True),
    "gptq8": ("llama", "auto_gptq", 8, -1, True),
    "gptq-experts": ("qwen3_moe", "auto_gptq", 4, 32, True),
    "auto-round": ("llama", "auto_round:gptqmodel", 4, 32, False),
}


def probe(columns):
    return torch.arange(2 * columns).view(columns, 2).square().float().sin()


def build(kind, folder):
    torch.manual_seed(0)
    settings = SIZES | HEADS | (EXPERTS if "moe" in kind else {})
    config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, initializer_range=0.1, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, unk_token="w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16), tokenizer


def keep(name, folder, matrices):
    written = next(Path(folder).rglob("config.json")).parent
    (HERE / name).mkdir(exist_ok=True)
    for file in filter(Path.exists, (written / file for file in KEPT)):
        shutil.copyfile(file, HERE / name / file.name)
    products = {layer: matrix.detach().float() @ probe(matrix.shape[1]) for layer, matrix in matrices.items()}
    save_file(products, HERE / name / "expected.safetensors")


def linears(model):
    found = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return {name: module.weight.detach().clone() for name, module in found if name.endswith("_proj")}


def auto_round(scratch):
    from auto_round import AutoRound

    for name in sys.argv[2:] or AUTO_ROUND:
        kind, format, bits, group, symmetric = AUTO_ROUND[name]
        model, tokenizer = build(kind, scratch / "dense" / name)
        settings = {"bits": bits, "group_size": group, "sym": symmetric, "iters": 0, "disable_opt_rtn": True}
        tool = AutoRound(model, tokenizer, device_map="cpu", **settings)
        matrices = linears(tool.quantize()[0])
        tool.save_quantized(str(scratch / name), format=format)
        keep(name, scratch / name, matrices)


def desc_act(scratch):
    """auto-round never shuffles g_idx, but its layers compute with one that is shuffled."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    folder, matrices = shutil.copytree(HERE / "gptq3", scratch / "shuffled"), {}
    tensors, config = load_file(HERE / "gptq3/model.safetensors"), json.loads((folder / "config.json").read_text())
    torch.manual_seed(0)
    for name in [name.removesuffix(".g_idx") for name in tensors if name.endswith(".g_idx")]:
        tensors[f"{name}.g_idx"] = tensors[f"{name}.g_idx"][torch.randperm(64)]
        layer = QuantLinear(3, 32, 64, tensors[f"{name}.scales"].shape[1], bias=False, g_idx=True)
        layer.load_state_dict({key: tensors[f"{name}.{key}"] for key in layer.state_dict()})
        matrices[name] = layer(torch.eye(64)).t()
    config["quantization_config"]["desc_act"] = True
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    keep("desc_act", folder, matrices)


def g_idx(scratch):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.pruning import SparseGPTModifier
    from llmcompressor.modifiers.quantization import GPTQModifier
    from llmcompressor.recipe import Recipe

    model, tokenizer = build("llama", scratch / "dense")
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32, "actorder": "group"}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    rows = Dataset.from_dict({"input_ids": torch.randint(32, (8, 32)).tolist(), "attention_mask": [[1] * 32] * 8})
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=rows, num_calibration_samples=8)
    matrices = linears(model)
    model.save_pretrained(scratch / "g_idx", save_compressed=True)
    keep("g_idx", scratch / "g_idx", matrices)
    pruning = Recipe.create_instance([SparseGPTModifier(sparsity=0.5, mask_structure="2:4")])
    (HERE / "recipes").mkdir(exist_ok=True)
    pruning.yaml(str(HERE / "recipes/sparsegpt.yaml"))


def recipes(scratch):
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
    from llmcompressor.recipe import Recipe

    usual = {"targets": "Linear", "ignore": ["lm_head", "re:.*mlp.gate$"]}
    four = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}
    groups = {
        "most": {"targets": ["Linear"], "weights": four},
        "down": {"targets": ["re:.*down_proj$"], "weights": {"num_bits": 8, "strategy": "channel"}},
    }
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    modifiers = {
        "gptq": [GPTQModifier(scheme="W4A16", **usual)],
        "fp8": [QuantizationModifier(scheme="FP8_DYNAMIC", **usual)],
        "groups": [QuantizationModifier(config_groups=groups, ignore=["lm_head", "re:.*layers.0.mlp"])],
        "cache": [QuantizationModifier(scheme="FP8", kv_cache_scheme=cache, **usual)],
        "awq": [AWQModifier(), QuantizationModifier(scheme="W4A16_ASYM", **usual)],
        "smoothquant": [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(scheme="W8A8", **usual)],
    }
    (HERE / "recipes").mkdir(exist_ok=True)
    for name, stage in modifiers.items():
        path = HERE / "recipes" / f"{name}.yaml"
        Recipe.create_instance(stage).yaml(str(path))
        path.write_text(path.read_text().replace(sys.prefix, "venv"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"auto-round": auto_round, "desc_act": desc_act, "g_idx": g_idx, "recipes": recipes}[sys.argv[1]](
            Path(temporary)
        )
