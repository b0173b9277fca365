"""The KL of GGUF files from their source, a Llama or Granite's mixture, whichever tool made them.

python compressor/benchmarks/gguf_types.py SOURCE FILE... --text TEXT...

The `gguf` package decodes each file, and stock transformers runs it in float32 on the first 4 windows of 1024 tokens.
"""

import argparse
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOWS, LENGTH = 4, 1024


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
    parser.add_argument("source", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.source)
    ids = [tokenizer(text.read_text()[:100_000]).input_ids[: WINDOWS * LENGTH] for text in options.text]
    windows = torch.tensor(ids, device=DEVICE).view(-1, LENGTH)
    expected = predictions(options.source, None, windows)
    for file in options.files:
        pairs = zip(expected, predictions(options.source, file, windows), strict=True)
        kl = torch.stack([(p.exp() * (p - q)).sum(1).mean() for p, q in pairs]).view(-1, WINDOWS).mean(1)
        figures = ", ".join(f"{text.name} {value:.4f}" for text, value in zip(options.text, kl.tolist(), strict=True))
        print(f"{file}: {file.stat().st_size:,} bytes; KL on {figures}", flush=True)


if __name__ == "__main__":
    main()
