"""Real models go through the documented commands, and answer in each program that runs here. `make real` runs these.

Outputs are kept in out/real, and a later run reuses them.
"""

import base64
import contextlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from sentence_transformers import SentenceTransformer

import llama_cpp
import tiny
from vllm_engine.harness import Engine

OUTPUTS = Path(__file__).parents[2] / "out" / "real"
GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
VISION, SPEECH = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
START, QUESTION = "The capital of France is", "What is the capital of France? Answer in one sentence."
CHAT = [{"role": "system", "content": "Be brief. /no_think /system_override"}, {"role": "user", "content": QUESTION}]
SENTENCES = ["How do I bake bread?", "Knead the dough, let it rise and put it in the oven.", "The train leaves at six."]
each_language_model = pytest.mark.parametrize("model", [GRANITE, SMOL], ids=["granite", "smollm3"])


def lowbit(*arguments):
    done = subprocess.run([sys.executable, "-m", "lowbit", *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


def compressed(model, program, *options):
    """The output, and the command that its report gives for the program, if there is one."""
    if not (folder := OUTPUTS / f"{Path(model).name}-{program}").exists():
        OUTPUTS.mkdir(parents=True, exist_ok=True)
        lowbit("compress", model, "--for", program, "-o", folder, *options)
    report = lowbit("inspect", folder)
    print(f"\n{folder.name}: {report['bytes'] / 1e6:.0f} MB")
    commands = (reader["command"] for reader in report["readers"] if reader["name"].lower() == program)
    return folder, (next(commands, None) or "").replace("MODEL", str(folder))


def assert_says(answer, words):
    print(repr(answer))
    assert words.lower() in answer.lower()


def chat_in_llama_cpp(command, messages):
    with llama_cpp.server(f"{command} --ctx-size 2048 --no-warmup") as ask:
        reply = ask("/v1/chat/completions", messages=messages, max_tokens=16, temperature=0)
    return reply["choices"][0]["message"]["content"]


def test_a_language_model_in_transformers():
    folder, _ = compressed(SMOL, "vllm")  # transformers cannot load Granite's packed experts
    writer = transformers.pipeline("text-generation", folder, dtype=torch.bfloat16)
    assert_says(writer(CHAT, max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]["content"], "Paris")


@each_language_model
def test_a_language_model_in_vllm(model, tmp_path, monkeypatch):
    folder, _ = compressed(model, "vllm")
    monkeypatch.setenv("PYTHONPATH", os.environ["VLLM"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"kernels": model == GRANITE, "dtype": "bfloat16"}  # on a CPU, vLLM has no kernel for packed experts
    prompt = tokenizer(START).input_ids
    with contextlib.closing(Engine(tmp_path)) as engine:
        (ids,) = engine.serve(folder, prompts=[prompt], max_model_len=len(prompt) + 2, **options).sequences
    assert_says(tokenizer.decode(ids), "Paris")


@each_language_model
def test_a_language_model_in_llama_cpp(model):
    assert_says(chat_in_llama_cpp(compressed(model, "llama.cpp")[1], CHAT), "Paris")


@each_language_model
def test_a_language_model_in_ollama(model, tmp_path):
    folder, address = compressed(model, "llama.cpp")[0], llama_cpp.free_address()
    own = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with llama_cpp.serving(["ollama", "serve"], address, "/api/version", env=os.environ | own) as ask:
        subprocess.run(["ollama", "create", "real", "-f", folder / "Modelfile"], env=os.environ | own, check=True)
        options = {"num_predict": 64, "temperature": 0, "num_ctx": 1024, "num_thread": 1}  # SmolLM3 thinks first there
        reply = ask("/api/chat", model="real", messages=CHAT, stream=False, options=options)
    assert_says(reply["message"]["content"], "Paris")


@each_language_model
def test_a_language_model_in_mlx_lm(model):
    options = ["--model", compressed(model, "mlx")[0], "--prompt", START, "--ignore-chat-template", "--max-tokens", "4"]
    command = [sys.executable, "-m", "mlx_lm", "generate", *options, "--verbose", "false"]
    assert_says(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.environ["MLX"]}, text=True), "Paris"
    )


@pytest.fixture
def picture(tmp_path):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), "red")
    image.save(tmp_path / "circle.png")
    return tmp_path / "circle.png"


def test_a_picture_in_transformers(picture):
    folder, _ = compressed(VISION, "transformers")
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What color is the circle?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(picture)], return_tensors="pt").to(torch.bfloat16)
    written = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert_says(processor.decode(written, skip_special_tokens=True), "red")


def test_a_picture_in_llama_cpp(picture, tmp_path):
    """The picture stays one tile, since a portable build of llama.cpp is very slow on the usual 17."""
    source = snapshot_download(VISION, local_dir=tmp_path / Path(VISION).name, ignore_patterns="onnx/*")
    whole = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    tiny.edit_json(Path(source, "preprocessor_config.json"), lambda settings: settings.update(whole))
    image = {"url": f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What color is the circle?"}]
    assert_says(chat_in_llama_cpp(compressed(source, "llama.cpp")[1], [{"role": "user", "content": parts}]), "red")


def spoken(path, text):
    path.parent.mkdir(exist_ok=True)
    wave = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text])
    sound, rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    soundfile.write(path, soxr.resample(sound, rate, 16_000), 16_000)
    return path


def test_speech_in_transformers_and_in_lowbit(tmp_path):
    sentences = re.findall(r"[A-Z][a-z ,]{40,100}\.", " ".join(llama_cpp.CORPUS))
    for i, sentence in enumerate(sentences[:16]):
        spoken(tmp_path / "speech" / f"{i}.wav", sentence)
    folder, _ = compressed(SPEECH, "transformers", "--calibration", tmp_path / "speech")
    file = spoken(tmp_path / "question.wav", "I would like a cup of coffee.")  # the source mishears many others
    listener = transformers.pipeline("automatic-speech-recognition", folder)
    assert_says(listener(soundfile.read(file, dtype="float32")[0])["text"], "a cup of coffee")
    assert_says(lowbit("generate", folder, "--audio", file)["text"], "a cup of coffee")


def assert_finds_the_answer(vectors):
    expected = SentenceTransformer(EMBEDDER).encode(SENTENCES, convert_to_tensor=True)
    cosines, scores = torch.cosine_similarity(vectors, expected), torch.cosine_similarity(vectors[:1], vectors[1:])
    print(f"the least cosine with the source's vectors is {cosines.min():.3f}")
    assert cosines.min() > 0.93 and scores[0] > scores[1] + 0.3


def test_an_embedder_in_sentence_transformers():
    model = SentenceTransformer(str(compressed(EMBEDDER, "transformers")[0]))
    assert_finds_the_answer(model.encode(SENTENCES, convert_to_tensor=True).float())


def test_an_embedder_in_llama_cpp():
    with llama_cpp.server(compressed(EMBEDDER, "llama.cpp")[1]) as ask:
        found = ask("/v1/embeddings", input=SENTENCES)["data"]
    assert_finds_the_answer(torch.tensor([one["embedding"] for one in found]))
