"""GGUF outputs beside llama.cpp's own, from the same text. For a Llama, with llama.cpp's programs on PATH.

python compressor/benchmarks/gguf_quality.py MODEL CASE... --calibration TEXT --text TEXT --work DIR

Stock transformers decodes and scores every file. Files that are in the work folder already are reused.
"""

import argparse
import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from scoring import Scorer, load

import lowbit

LENGTH = 512
EQUALIZED = {"format": "gguf", "equalize": True}
RECIPES: dict[str, Any] = {
    "gguf-q8": "gguf-q8",
    "gguf-q4": "gguf-q4",
    "gguf-q4+text": EQUALIZED | {"quantize": {"method": "auto", "type": "q4_k"}},
    "q4_0+text": EQUALIZED | {"quantize": {"method": "auto", "type": "q4_0"}},
    "budget+text": EQUALIZED | {"quantize": {"method": "imatrix", "type": "q4_k"}},  # the size of Q4_K_M+text
}
PEER_CASES = ("IQ4_NL", "IQ4_NL+text", "Q4_0+text", "Q4_K_M+text")


def llama_cpp(program: str, *arguments: object) -> None:
    subprocess.run([f"llama-{program}", *map(str, arguments)], check=True, capture_output=True)


def write_bf16(model: Path, template: Path, path: Path) -> None:
    """The model's own weights, under the metadata of one of our files."""
    reader, writer = gguf.GGUFReader(template), gguf.GGUFWriter(path, "llama")
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, metadata[key], *field.types)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, metadata["llama.block_count"])
    heads = {"attn_q": metadata["llama.attention.head_count"], "attn_k": metadata["llama.attention.head_count_kv"]}
    for name, tensor in load_file(model / "model.safetensors").items():
        stored = names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(stored.split(".")[-2]):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if tensor.ndim == 1:
            writer.add_tensor(stored, tensor.float().numpy())
        else:
            writer.add_tensor(stored, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def made(case: str, options: argparse.Namespace) -> Path:
    kind, _, has_text = case.partition("+")
    path, folder = options.work / f"{case}.gguf", options.work / case
    if found := path if path.exists() else next(folder.glob("*.gguf"), None):
        return found
    if case in RECIPES:
        size = made("Q4_K_M+text", options).stat().st_size if kind == "budget" else None
        recipe, text = RECIPES[case], None
        if has_text:
            recipe, text = recipe | {"calibration": {"samples": options.samples, "length": LENGTH}}, options.calibration
        lowbit.compress(options.model, recipe, folder, calibration=text, size=size)
        return next(folder.glob("*.gguf"))
    if case == "bf16":
        write_bf16(options.model, made("gguf-q8", options), path)
    elif case == "imatrix":
        text = ["-f", options.calibration, "-c", LENGTH, "--chunks", options.samples, "--no-ppl"]
        llama_cpp("imatrix", "-m", made("bf16", options), *text, "-o", path)
    else:
        importance = ["--imatrix", made("imatrix", options)] if has_text else []
        llama_cpp("quantize", *importance, made("bf16", options), path, kind)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cases", nargs="+", metavar="CASE", choices=[*RECIPES, *PEER_CASES], help="%(choices)s")
    for name in ("calibration", "text", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=32, help="of 512 tokens, for both tools")
    options = parser.parse_args()
    files = {case: made(case, options) for case in options.cases}
    score = Scorer(options.model, options.text)
    print(f"| Case | MB | Perplexity | KL |\n|---|--:|--:|--:|\n| the source | | {score.source_perplexity:.2f} | |")
    for case, file in files.items():
        print(
            "| {} | {:.1f} | {:.2f} | {:.4f} |".format(case, file.stat().st_size / 1e6, *score(load(file))), flush=True
        )


if __name__ == "__main__":
    main()
