"""What pictures gain in the calibration of SmolVLM. Each shows one coloured shape, and stock transformers is asked.

python compressor/benchmarks/pictures.py --work DIR
"""

import argparse
import itertools
import json
import math
import random
from pathlib import Path

import torch
import yaml
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import lowbit

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = ("red", "green", "blue", "yellow", "orange", "purple")
SHAPES = ("circle", "square", "triangle", "star")
QUESTIONS = ("What color is the shape, and what shape is it?", "What color is the shape?", "What shape is this?")
OTHER_QUESTIONS = ("Describe this image.", "What is shown here?", "Name the color of this figure.", "What is it?")
SIDE, CALIBRATION = 512, {"samples": 48, "length": 128, "own": 0.5}


def drawn(colour: str, shape: str, dice: random.Random) -> Image.Image:
    image, radius = Image.new("RGB", (SIDE, SIDE), "white"), dice.randint(110, 190)
    x, y = (dice.randint(radius, SIDE - radius) for _ in range(2))
    corners, turn = {"circle": (120, 0), "square": (4, 0.5), "triangle": (3, 0), "star": (10, 0)}[shape]
    angles = [2 * math.pi * (i + turn) / corners for i in range(corners)]
    reaches = [radius * (0.4 if shape == "star" and i % 2 else 1) for i in range(corners)]
    points = [(x + r * math.sin(angle), y - r * math.cos(angle)) for r, angle in zip(reaches, angles, strict=True)]
    ImageDraw.Draw(image).polygon(points, colour)
    return image


def chats(path: Path, copies: int, questions: tuple[str, ...]) -> list[tuple[str, str, Path]]:
    """Writes a table of chats with no answers. Returns each one's colour, shape and picture."""
    dice, cases, rows = random.Random(path.stem), [], []
    for i, (colour, shape) in enumerate([*itertools.product(COLOURS, SHAPES)] * copies):
        drawn(colour, shape, dice).save(picture := path.with_name(f"{path.stem}-{i}.png"))
        cases.append((colour, shape, picture))
        rows.append(json.dumps({"image": picture.name, "question": dice.choice(questions)}))
    path.write_text("\n".join(rows))
    return cases


def named(folder: Path, cases: list[tuple[str, str, Path]], question: str) -> tuple[int, int]:
    """How many answers have the right colour and no other, and how many have the right shape and no other."""
    processor, colours, shapes = AutoProcessor.from_pretrained(folder), 0, 0
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    for colour, shape, picture in cases:
        inputs = processor(text=text, images=[Image.open(picture)], return_tensors="pt").to(torch.bfloat16)
        written = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
        answer = processor.decode(written, skip_special_tokens=True).lower()
        print(f"{folder.name}, {colour} {shape}:{answer}", flush=True)
        colours += [word for word in COLOURS if word in answer] == [colour]
        shapes += [word for word in SHAPES if word in answer] == [shape]
    return colours, shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    work = parser.parse_args().work
    source = Path(snapshot_download(MODEL, local_dir=work / "source", ignore_patterns="onnx/*"))
    settings = json.loads((file := source / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"do_image_splitting": False, "size": {"longest_edge": SIDE}}))
    chats(work / "train.jsonl", 1, OTHER_QUESTIONS)
    cases = chats(work / "test.jsonl", 2, QUESTIONS[:1])
    recipe = yaml.safe_load(lowbit.recipes("gptq4").recipes[0].text) | {"calibration": CALIBRATION}
    outputs = {work / "text": None, work / "pictures": work / "train.jsonl"}
    for folder, data in outputs.items():
        if not folder.exists():
            lowbit.compress(source, recipe, folder, calibration=data)
    for question in QUESTIONS:
        counts = {folder.name: named(folder, cases, question) for folder in (source, *outputs)}
        print(f"{question} Colours and shapes named, of {len(cases)}: {counts}")
    for row in lowbit.compare(source, [], [*outputs], text=work / "test.jsonl", windows=len(cases)).contenders:
        print(row.model_dump_json(exclude_none=True))


if __name__ == "__main__":
    main()
