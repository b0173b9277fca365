"""Tiny models that see and hear, with their processors, and files for them."""

import json
import wave

import numpy as np
import torch
import transformers
from PIL import Image

import tiny

IMAGE_TOKEN = 95
TEMPLATE = (
    "{% for m in messages %}{{ 'w3 ' if m.role == 'user' else 'w4 ' }}{% if m.content is string %}{{ m.content }} "
    "{% else %}{% for part in m.content %}{{ 'w95' if part.type == 'image' else part.text }} {% endfor %}{% endif %}"
    "</s> {% endfor %}{{ 'w4 ' if add_generation_prompt }}"
)


def save_llava(folder):
    settings = tiny.FAMILIES["llava"]
    sizes = {key: settings[key] | {"initializer_range": 0.1} for key in ("text_config", "vision_config")}
    sizes["vision_config"] |= {"image_size": 56, "num_hidden_layers": 2}
    tiny.save(folder, "llava", **settings | sizes, image_token_index=IMAGE_TOKEN, vision_feature_layer=-1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.add_tokenizer(folder), chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"extra_special_tokens": ["w95"]})
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "image_token": "w95"}
    transformers.LlavaProcessor(pixels, tokenizer, 14, chat_template=TEMPLATE, **options).save_pretrained(folder)
    return folder


def save_whisper(folder):
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("ffn_dim", 128))}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 50}
    tokens = {"decoder_start_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(
        vocab_size=96, d_model=64, max_target_positions=24, init_std=0.1, **sizes, **tokens
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.max_length = 12
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.add_tokenizer(folder))
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer).save_pretrained(
        folder
    )
    return folder


def picture(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)).resize((56, 56)).save(path)
    return path


def tone(seed, rate=16_000):
    pitches = np.random.default_rng(seed).uniform(100, 3000, (3, 1))
    return np.sin(2 * np.pi * pitches * np.arange(rate) / rate).mean(0).astype(np.float32) / 2


def recording(path, seed=0, rate=16_000, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((tone(seed, rate) * 2**15).astype("<i2").repeat(channels).tobytes())
    return path


def words(count, seed):
    return tiny.as_words(tiny.random_ids(count, seed).clamp(5, IMAGE_TOKEN - 1))


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
