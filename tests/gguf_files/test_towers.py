"""The `mmproj` file: llama.cpp's prediction after a picture, against transformers'."""

import base64
import json
import struct

import pytest
import torch
import transformers

import gguf_models
import llama_cpp
import lowbit
import tiny

SIDE, MEAN, STD = 32, [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
PIXELS = torch.randint(256, (SIDE, SIDE, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IMAGE = llama_cpp.ROWS - 1  # the token that stands for a part of a picture
SIGLIP = tiny.VISION | {"image_size": SIDE, "patch_size": 4, "intermediate_size": 96, "num_hidden_layers": 2}
QWEN = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
AROUND = "<fake_token_around_image>"
# The text model's case, the other settings, and the text that llama.cpp puts around each copy of a picture.
WRAPPERS = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": SIGLIP, "mm_tokens_per_image": 16, "image_token_index": IMAGE},
        ("<start_of_image>", "<end_of_image>"),
    ),
    "smolvlm": (
        "llama",
        {"vision_config": SIGLIP, "image_token_id": IMAGE},
        (f"{AROUND}<row_1_col_1>", f"\n\n{AROUND}<global-img>", AROUND),
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"vision_config": QWEN | {"num_position_embeddings": 64}, "image_token_id": IMAGE},
        ("<|vision_start|>", "<|vision_end|>"),
    ),
    "mistral3": ("ministral3", {"vision_config": SIGLIP | {"model_type": "pixtral"}}, ()),
    "llama4": ("llama4_text", {"vision_config": SIGLIP | {"vision_output_dim": 64}}, ()),
    "gemma4": ("gemma4_text", {"vision_config": tiny.VISION | {"position_embedding_size": 16}}, ()),
}


def save(folder, kind):
    text, settings, _ = WRAPPERS[kind]
    text_kind, text_settings = gguf_models.MODELS[text]
    text_config = tiny.SIZES | llama_cpp.SIZES | text_settings | {"model_type": text_kind}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor += torch.randn_like(tensor) * 0.2
        elif "language_model" not in name and "text_model" not in name and "lm_head" not in name:
            tensor.normal_(0, 0.1)
    gguf_models.soften(model).save_pretrained(folder)
    images = {
        "image_mean": MEAN,
        "image_std": STD,
        "max_image_size": {"longest_edge": SIDE},
        "do_image_splitting": False,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_cpp.add_tokenizer(folder))
    tokenizer.add_tokens([AROUND, "<global-img>", "\n\n"])
    tokenizer.save_pretrained(folder)
    return folder


def as_bitmap(pixels):
    """A BMP file has its rows from the bottom up, and blue first."""
    data = pixels.flip(0, 2).numpy().tobytes()
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(data), 54, 40, SIDE, SIDE, 1, 24) + data


@torch.no_grad()
def expected_after_picture(source, kind):
    first, *others = WRAPPERS[kind][2]
    encode = transformers.AutoTokenizer.from_pretrained(source).encode
    ids = torch.tensor([encode(first) + [i for text in others for i in [IMAGE] * 16 + encode(text)]])
    pixels = ((PIXELS / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)[None]
    inputs = {"pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()}
    if kind == "smolvlm":
        inputs = {"pixel_values": pixels.expand(1, 2, -1, -1, -1)}
    if kind == "qwen3_5":  # patches in blocks of 2 x 2, each with its two frames
        patches = pixels.reshape(3, 1, 4, 2, 4, 4, 2, 4).expand(3, 2, *[-1] * 6).permute(2, 5, 3, 6, 0, 1, 4, 7)
        inputs = {"pixel_values": patches.reshape(64, -1), "image_grid_thw": torch.tensor([[1, 8, 8]])}
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    return gguf_models.load(source, transformers.AutoModelForImageTextToText)(ids, **inputs).logits[0, -1]


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["gemma3", "smolvlm", "qwen3_5"])
def test_llama_cpp_sees_what_transformers_sees(tmp_path, out, kind):
    report = lowbit.compress(source := save(tmp_path / "source", kind), "gguf-q8", out)
    assert "vision tower" not in " ".join(report.warnings) and lowbit.verify(out, source=source).ok

    def found_after(pixels):
        picture = base64.b64encode(as_bitmap(pixels)).decode()
        prompt = {"prompt_string": ask("/props")["media_marker"], "multimodal_data": [picture]}
        answer = ask(
            "/completion",
            prompt=prompt,
            n_predict=1,
            n_probs=llama_cpp.ROWS,
            grammar='root ::= "a"',
            cache_prompt=False,
        )
        by_id = sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda token: token["id"])
        return torch.tensor([token["logprob"] for token in by_id])

    expected = expected_after_picture(source, kind)
    with llama_cpp.server(report.readers[0].command.replace("MODEL", str(out)) + " --no-warmup") as ask:
        near, far = (
            tiny.distance(x - x.mean(), expected - expected.mean()) for x in map(found_after, (PIXELS, ~PIXELS))
        )
    assert near < gguf_models.CLOSE < far / 2


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", ["mistral3", "llama4", "gemma4"])
def test_another_tower_is_named_and_left_out(tmp_path, out, kind):
    report = lowbit.compress(source := save(tmp_path / "source", kind), "gguf-q8", out)
    assert "not the vision tower" in " ".join(report.warnings) and len(list(out.glob("*.gguf"))) == 1
    whole = gguf_models.load(source, transformers.AutoModelForImageTextToText)
    assert llama_cpp.distance(llama_cpp.gguf_in(out), whole) < gguf_models.CLOSE


def test_the_tower_is_checked_and_passed_on(tmp_path, out):
    lowbit.compress(source := save(tmp_path / "source", "smolvlm"), "gguf-q8", out)
    assert lowbit.evaluate(out, source, windows=1, context=8).kl < 0.01
    (projector,) = out.glob("mmproj*")
    lowbit.compress(out, "gguf-q4", tmp_path / "again")
    assert (tmp_path / "again" / projector.name).read_bytes() == projector.read_bytes()
    projector.write_bytes(projector.read_bytes()[:-4] + b"\1\2\3\4")
    assert projector.name in lowbit.verify(out).files.problems[0]

    tiny.edit_json(source / "config.json", lambda config: config["vision_config"].update(hidden_act="relu"))
    assert "it has relu" in " ".join(lowbit.compress(source, "gguf-q8", tmp_path / "blind", dry_run=True).warnings)
