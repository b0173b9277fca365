"""Write, with a release, an equalized checkpoint of each family that it folds without keeping a record.

usage: python record_folds.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers

import lowbit

SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "num_attention_heads": 4, "max_position_embeddings": 32}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8}
SHARED = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4}
CASES = {
    "bert": {},
    "deepseek_v3": EXPERTS | LATENT | SHARED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 2},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "opt-gelu": {"ffn_dim": 32, "word_embed_proj_dim": 32, "activation_function": "gelu"},
    "phi3": GROUPED,
    "qwen2": GROUPED,
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 2},
}


def write_case(case, folder):
    torch.manual_seed(0)
    auto = transformers.AutoModel if case == "bert" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(case.partition("-")[0], **SIZES | CASES[case])
    model = auto.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * torch.rand(parameter.shape[-1]) * 0.2
    model.save_pretrained(folder / "source")
    (folder / "source" / "generation_config.json").unlink(missing_ok=True)
    lowbit.compress(folder / "source", "rtn4-hq", folder / "output")


if __name__ == "__main__":
    for name in CASES:
        write_case(name, Path(sys.argv[1]) / "folds" / name)
