"""Write a checkpoint with a real model's shapes and random bf16 weights.

python compressor/benchmarks/random_checkpoint.py llama-8b DIR [--layers N] [--vocabulary N] [--repeat]
"""

import argparse
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.shards import index_file, lay_out

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "llama-8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-70b": LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "small": LLAMA | {"vocab_size": 1024, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8},
    "many-experts": LLAMA
    | {
        "model_type": "qwen3_moe",
        "vocab_size": 1024,
        "hidden_size": 128,
        "moe_intermediate_size": 32,
        "num_experts": 260,
        "num_hidden_layers": 64,
    },
    "gemma3-12b": {
        "model_type": "gemma3_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
    },
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "bitnet-3b": {
        "model_type": "bitnet",
        "vocab_size": 32002,
        "hidden_size": 3200,
        "intermediate_size": 8640,
        "num_hidden_layers": 26,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "hidden_act": "silu",
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}


def random(shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
    return (tensor.normal_(std=0.02) if tensor.ndim == 2 else tensor.fill_(1)).cpu()


def stored_shapes(model: torch.nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    """transformers stacks experts, and checkpoints hold them one by one."""
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if parameter.ndim < 3:
            yield name, tuple(parameter.shape)
            continue
        experts, rows, columns = parameter.shape
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for index, part in itertools.product(range(experts), leaves):
            yield f"{path}.{index}.{part}.weight", (rows // len(leaves), columns)


def write(
    shape: str, folder: Path, layers: int | None = None, vocabulary: int | None = None, repeat: bool = False
) -> None:
    asked = {"num_hidden_layers": layers, "vocab_size": vocabulary}
    settings = SHAPES[shape] | {key: value for key, value in asked.items() if value}
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    torch.manual_seed(0)
    shapes = dict(stored_shapes(model))
    if repeat:
        in_first = {name: re.sub(r"layers\.\d+", "layers.0", name) for name in shapes}
        first = {name: random(shapes[name]) for name in dict.fromkeys(in_first.values())}
        torch.save({name: first[in_first[name]] for name in shapes}, folder / "pytorch_model.bin")
        return
    shards = lay_out(({name: Spec(torch.bfloat16, shape)} for name, shape in shapes.items()), 5 * 10**9)
    for shard in shards:
        save_file(
            {name: random(spec.shape) for name, spec in shard.specs.items()}, folder / shard.name, {"format": "pt"}
        )
    for name, content in index_file(shards).items():
        (folder / name).write_bytes(content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--repeat", action="store_true", help="store one block, which all the others share")
    write(**vars(parser.parse_args()))
