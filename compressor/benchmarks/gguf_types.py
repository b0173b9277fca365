"""GGUF outputs beside llama.cpp's at no larger a size, for a Llama or Granite's mixture. Put its programs on PATH.

python compressor/benchmarks/gguf_types.py MODEL [CASE...] --converter FILE --calibration TEXT --text TEXT --work DIR

A case is one of llama.cpp's types, or `plain` for Q4_K_M beside gguf-q4, both with no text. The `gguf` package decodes
each file, and stock transformers runs it in float32 on the first 4 windows of 1024 tokens of each text. Files that are
in the work folder already are reused.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

import lowbit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOWS, LENGTH = 4, 1024
BITS = {"Q4_K_M": 4, "IQ3_XXS": 3, "IQ2_M": 2}  # of the recipe that is set beside each
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt")  # a budget counts these too


def widened(source: Path, folder: Path) -> Path:
    """SmolLM2-135M, padded with zeros to widths that every type divides. It computes the same, but for rounding."""
    if folder.exists():
        return folder
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    tensors, share = load_file(source / "model.safetensors"), 576 / 768
    for name, tensor in tensors.items():
        tensors[name] = tensor.new_zeros([{576: 768, 192: 256}.get(size, size) for size in tensor.shape])
        tensors[name][tuple(map(slice, tensor.shape))] = tensor if tensor.ndim == 2 else tensor.float() * share**0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": config["rms_norm_eps"] * share}))
    return folder


def by_llama_cpp(case: str, options: argparse.Namespace) -> Path:
    """A case's file, or one that it needs: `source` or `imatrix`."""
    path: Path = options.work / f"{case}.gguf"
    if path.exists():
        return path
    draft = path.with_name("draft.gguf")
    if case == "source":
        command = [sys.executable, options.converter, options.model, "--outtype", "bf16", "--outfile", draft]
    elif case == "imatrix":
        text = ["-f", options.calibration, "-c", 512, "--no-ppl"]
        command = ["llama-imatrix", "-m", by_llama_cpp("source", options), *text, "-o", draft]
    elif case == "plain":
        command = ["llama-quantize", by_llama_cpp("source", options), draft, "Q4_K_M"]
    else:
        importance = ["--imatrix", by_llama_cpp("imatrix", options)]
        command = ["llama-quantize", *importance, by_llama_cpp("source", options), draft, case]
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    return draft.rename(path)


def by_lowbit(case: str, options: argparse.Namespace) -> Path:
    folder: Path = options.work / f"lowbit-{case}{'-distilled' * options.distill}"
    if not folder.exists() and case == "plain":
        lowbit.compress(options.model, "gguf-q4", folder)
    elif not folder.exists():
        recipe = f"gguf-{'best' if options.distill else 'q'}{BITS[case]}"
        files = [by_llama_cpp(case, options), *(x for x in options.model.iterdir() if x.name in TOKENIZER_FILES)]
        size = sum(file.stat().st_size for file in files)
        lowbit.compress(options.model, recipe, folder, calibration=options.calibration, size=size)
    return next(folder.glob("*.gguf"))


def decoded(source: Path, file: Path, config: Any) -> dict[str, Tensor]:
    """The file's tensors, under the source's names."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    family = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}[config.model_type]
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}

    def read(name: str) -> Tensor:
        block, module = name.split(".")[2], name.split(".")[-2]
        parts = [names.get_name(name, try_suffixes=(".weight",))]
        if module == "input_linear":
            parts = [f"blk.{block}.ffn_{half}_exps.weight" for half in ("gate", "up")]
        found = [torch.tensor(gguf.dequantize(stored[part].data, stored[part].tensor_type)) for part in parts]
        tensor = torch.cat(found, 1) if len(found) > 1 else found[0]
        return tensor.unflatten(0, (heads[module], -1, 2)).transpose(1, 2).flatten(0, 2) if module in heads else tensor

    return {name: read(name) for name in safe_open(source / "model.safetensors", "pt").keys()}  # noqa: SIM118


@torch.no_grad()
def predictions(source: Path, file: Path | None, windows: Tensor) -> list[Tensor]:
    config = AutoConfig.from_pretrained(source)
    weights = {"state_dict": decoded(source, file, config)} if file else {}
    model, loading = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None if file else source, config=config, dtype=torch.float32, output_loading_info=True, **weights
    )
    assert not loading["missing_keys"], loading
    model.to(DEVICE)
    return [model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1) for window in windows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=[*BITS, "plain"], help="%(default)s")
    for name in ("converter", "calibration", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--distill", action="store_true", help="use the gguf-best recipes")
    parser.add_argument("--widen", action="store_true", help=widened.__doc__)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.widen:
        options.model = widened(options.model, options.work / "widened")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = [tokenizer(text.read_text()[:100_000]).input_ids[: WINDOWS * LENGTH] for text in options.text]
    windows = torch.tensor(ids, device=DEVICE).view(-1, LENGTH)
    expected = predictions(options.model, None, windows)
    print("Case", "Made by", "MB", *(f"KL on {text.name}" for text in options.text), sep=" | ")
    for case in options.cases:
        for maker, make in (("llama.cpp", by_llama_cpp), ("lowbit", by_lowbit)):
            pairs = zip(expected, predictions(options.model, file := make(case, options), windows), strict=True)
            kl = torch.stack([(p.exp() * (p - q)).sum(1).mean() for p, q in pairs]).view(-1, WINDOWS).mean(1)
            print(case, maker, f"{file.stat().st_size / 1e6:.1f}", *(f"{x:.4f}" for x in kl), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
