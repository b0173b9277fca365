"""Tiny random models, and outside readers to judge what lowbit makes of them."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.sources import open_model

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
WINDOWED = {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma2": WINDOWED,
    "gemma3_text": WINDOWED,
    "phi3": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32},
    "bert": {"auto": transformers.AutoModelForSequenceClassification},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
    }
    | EXPERTS
    | LATENT,
    "llava": {
        "auto": transformers.AutoModelForImageTextToText,
        "text_config": {"model_type": "llama", **SIZES},
        "vision_config": {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14, **VISION},
    },
}
IDS = torch.arange(3, 43).view(2, 20)
Q_PROJ = "model.layers.0.self_attn.q_proj"
DOWN_PROJ = "model.layers.1.mlp.down_proj"


def build(kind="llama", dtype=torch.bfloat16, auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings), dtype=dtype)
    for parameter in model.parameters():  # norms and biases start as constants, which would hide mistakes
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


def save(folder, kind="llama", shard_size="1GB", **settings):
    build(kind, **settings).save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def save_family(folder, kind):
    return save(folder, kind, **FAMILIES[kind])


def auto_class(kind):
    return FAMILIES[kind].get("auto", transformers.AutoModelForCausalLM)


def add_tokenizer(folder):
    """One token for each of the words w3 to w95."""
    words = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{i}": i for i in range(3, SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}"
    wrapped.save_pretrained(folder)
    return folder


def random_ids(count, seed=0):
    return torch.randint(3, SIZES["vocab_size"], (count,), generator=torch.Generator().manual_seed(seed))


def as_words(ids):
    return " ".join(f"w{i}" for i in ids.tolist())


def tensors(folder):
    return {name: t.clone() for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_tensors(folder, change):
    stored = tensors(folder)
    change(stored)
    save_file({n: t.contiguous() for n, t in stored.items()}, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def load(folder, auto=transformers.AutoModelForCausalLM, **options):
    """The model as stock transformers loads it, with every key accounted for."""
    model, info = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS)[0].float()


def decoded(folder):
    """Each compressed layer's matrix, by lowbit's own decoder."""
    stored = open_model(open_checkpoint(folder))
    return {name: stored.tensor(f"{name}.weight", CPU) for name in stored.layers}


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())
