"""Images and audio as samples, judged by stock transformers with the model's own processor."""

import base64

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image

import lowbit
import media_models
import tiny
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.data.samples import Encoder
from lowbit.data.text import Text, read_documents
from lowbit.runtime.lazy_model import LazyModel
from lowbit.sources import open_model
from media_models import jsonl, picture, recording, words

VLM, SPEECH = transformers.AutoModelForImageTextToText, transformers.AutoModelForSpeechSeq2Seq
GPTQ = {"quantize": {"method": "gptq", "bits": 3}, "calibration": {"samples": 16, "length": 32, "own": 0.25}}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return media_models.save_llava(tmp_path_factory.mktemp("llava") / "model")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    pytest.importorskip("soundfile")
    return media_models.save_whisper(tmp_path_factory.mktemp("whisper") / "model")


def turns(i, image=None):
    question = [image or {"type": "image"}, {"type": "text", "text": words(2, i)}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": words(4 + i % 3, 99 + i)}]


def chats(folder, seeds):
    records = [{"messages": turns(i), "images": [picture(folder / f"{i}.png", i).name]} for i in seeds]
    return jsonl(folder / "chats.jsonl", records)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """To calibrate on, and to measure on."""
    return [chats(tmp_path_factory.mktemp("pictures"), seeds) for seeds in (range(12), range(20, 28))]


def test_a_picture_is_found_wherever_people_keep_it(tmp_path):
    data = picture(tmp_path / "a.png").read_bytes()
    uri = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    (question, answer), held = (words(2, 0), words(4, 99)), {"bytes": data, "path": None}
    said = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    records = [
        {"messages": turns(0), "images": ["a.png"]},
        {"messages": turns(0, {"type": "image", "image": str(tmp_path / "a.png")})},
        {"messages": turns(0, {"type": "image_url", "image_url": {"url": uri}})},
        {"messages": [said[0] | {"images": [uri.partition(",")[2]]}, said[1]]},
        {"messages": said, "image": "a.png"},
        {"conversations": [{"from": "human", "value": f"<image>{question}"}, {"from": "gpt", "value": answer}]}
        | {"image": "a.png"},
        {"file_name": "a.png", "question": question, "answer": answer},
    ]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([records[-1] | {"file_name": None, "image": held}]), tmp_path / "a.parquet"
    )
    (tmp_path / "a.csv").write_text(f"image,question,answer\na.png,{question},{answer}\n")
    found = [*read_documents(jsonl(tmp_path / "a.jsonl", records))]
    found += [*read_documents(tmp_path / "a.parquet"), *read_documents(tmp_path / "a.csv")]
    expected = [said[0] | {"content": f"<image>{question}"}, said[1]]
    assert [(chat.messages, [one.read() for one in chat.media]) for chat in found] == [(expected, [data])] * 9


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns(0)}, "1 place for images or audio in its turns, and 0 files"),
        ({"messages": turns(0), "images": ["a.png", "a.png"]}, "and 2 files"),
        ({"image": "absent.png"}, "cannot read .*absent.png"),
        ({"image": "a.jsonl"}, "no image that can be read"),
        ({"image": "https://example.invalid/a.png"}, "fetches no image"),
        ({"audio": "a.wav"}, "has audio, and Llava.* reads none"),
        ({"video": "a.mp4", "text": "a b c"}, "has video"),
    ],
    ids=range(7),
)
def test_media_that_cannot_be_used_are_an_error(llava, tmp_path, out, record, message):
    picture(tmp_path / "a.png")
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(llava, GPTQ, out, calibration=jsonl(tmp_path / "a.jsonl", [record]), dry_run=True)


def test_a_model_of_text_refuses_pictures_unless_the_column_is_chosen(talker, tmp_path, out):
    data = jsonl(tmp_path / "a.jsonl", [{"image": picture(tmp_path / "a.png").name, "text": words(80, 0)}])
    with pytest.raises(lowbit.InputError, match=r"line 1 has image, and LlamaForCausalLM reads none.*column"):
        lowbit.compress(talker, GPTQ, out, calibration=data, dry_run=True)
    assert lowbit.compress(talker, GPTQ, out, calibration=data, column="text", dry_run=True).ok
    jsonl(data, [{"text": words(80, 0)}])
    with pytest.raises(lowbit.InputError, match="beside tables that name no such file"):
        read_documents(tmp_path)


@torch.no_grad()
def test_chats_with_pictures_are_scored_and_answered_as_transformers_does(cli, llava, pictures, tmp_path, out):
    lowbit.compress(llava, "rtn4", out)
    processor, kls = transformers.AutoProcessor.from_pretrained(llava), []
    source, model = (tiny.load(one, VLM, dtype=torch.float32) for one in (llava, out))
    for i in range(20, 28):
        text, image = processor.apply_chat_template(turns(i)), Image.open(pictures[1].with_name(f"{i}.png"))
        inputs = processor(image, text, return_tensors="pt")
        p, q = (one(**inputs).logits[0, -(6 + i % 3) : -1].log_softmax(-1) for one in (source, model))
        kls.append((p.exp() * (p - q)).sum(-1))
    report = lowbit.evaluate(out, llava, text=pictures[1])
    assert report.kl == pytest.approx(float(torch.cat(kls).mean()), rel=0.03) and report.windows == 8
    assert lowbit.evaluate(llava, llava, text=picture(tmp_path / "folder/a.jpg").parent).same_continuations == 1

    inputs = processor(
        image, processor.apply_chat_template(turns(i)[:1], add_generation_prompt=True), return_tensors="pt"
    )
    options = ["--image", image.filename, "--prompt", words(2, i), "--max-new-tokens", 4, "--json"]
    lowbit.decompress(out, dense := tmp_path / "dense")
    expected = tiny.load(dense, VLM).generate(**inputs, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
    assert cli("generate", dense, *options).json["token_ids"] == expected.tolist()


def test_pictures_calibrate_a_tower_and_distill_a_model(llava, pictures, out, device):
    def kl(recipe, **options):
        options |= {"eval_data": pictures[1], "overwrite": True, "max_kl": "none", "device": device, "verify": False}
        return lowbit.compress(llava, GPTQ | recipe, out, **options)

    tower = {"bits": 3, "group_size": 32, "clip": True}
    rounded = kl({"quantize": {"bits": 8}, "towers": tower})
    with pytest.raises(lowbit.InputError, match="towers: their method needs images"):
        kl({"towers": tower | {"method": "gptq"}})
    calibrated = kl({"quantize": {"bits": 8}, "towers": tower | {"method": "gptq"}}, calibration=pictures[0])
    assert calibrated.quality.kl < 0.8 * rounded.quality.kl
    assert not any("No calibration token" in warning for warning in calibrated.warnings)
    distilled = kl({"quantize": {"bits": 3}, "distill": {"steps": 8, "batch": 4, "rate": 10}}, calibration=pictures[0])
    assert distilled.distillation.kl_after < distilled.distillation.kl_before


def test_speech_calibrates_distills_and_is_scored(whisper, tmp_path, out, device):
    for i in range(20):
        recording(tmp_path / ("train" if i < 16 else "test") / f"{i}.wav", i)
    options = {"eval_data": tmp_path / "test", "overwrite": True, "max_kl": "none", "device": device, "verify": False}
    rounded = lowbit.compress(whisper, {"quantize": {"bits": 3}}, out, **options)
    with pytest.raises(lowbit.InputError, match="Give images or audio with --calibration"):
        lowbit.compress(whisper, GPTQ, out, **options)
    recipe = GPTQ | {"distill": {"steps": 2, "batch": 2}}
    calibrated = lowbit.compress(whisper, recipe, out, calibration=tmp_path / "train", **options)
    assert calibrated.quality.kl < 0.7 * rounded.quality.kl and calibrated.distillation.kl_before > 0


def test_a_spectrum_is_the_same_during_a_pass_in_bf16(whisper, tmp_path):
    lazy = LazyModel(open_model(open_checkpoint(whisper)), torch.device("cpu"))
    (sample,) = Encoder(lazy, 16).samples(Text("a", read_documents(recording(tmp_path / "a.wav"))))
    with torch.autocast("cpu"):
        found = sample.media()
    assert torch.equal(found["input_features"], sample.media()["input_features"])


def test_a_recording_is_transcribed_as_transformers_does_whatever_its_rate(whisper, tmp_path):
    features = transformers.AutoFeatureExtractor.from_pretrained(whisper)(media_models.tone(0), return_tensors="pt")
    expected = tiny.load(whisper, SPEECH).generate(**features, max_new_tokens=6)[0].tolist()
    assert lowbit.generate(whisper, "", audio=recording(tmp_path / "a.wav"), max_new_tokens=6).token_ids == expected
    (chat,) = read_documents(recording(tmp_path / "b.wav", rate=44_100, channels=2))
    assert np.abs(chat.media[0].decoded(16_000) - media_models.tone(0))[100:-100].max() < 1e-3
