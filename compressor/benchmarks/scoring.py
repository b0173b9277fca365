"""Perplexity and KL by stock transformers, in float32, on the first 8 windows of 1024 tokens of a text.

python compressor/benchmarks/scoring.py SOURCE OUTPUT... --text TEXT...

An output is a folder or a GGUF file.
"""

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.offload import remove_dispatch
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Scorer:
    def __init__(self, source: Path, text: Path) -> None:
        ids = AutoTokenizer.from_pretrained(source)(text.read_text()[:100_000]).input_ids
        self.windows = torch.tensor(ids[: 8 * 1024], device=DEVICE).view(8, 1024)
        self.source = self._predictions(load(source))
        self.source_perplexity = self._perplexity(self.source)

    def __call__(self, model: Any) -> tuple[float, float]:
        found = self._predictions(model)
        kl = sum(float((p.exp() * (p - q)).sum(1).mean()) for p, q in zip(self.source, found, strict=True))
        return self._perplexity(found), kl / len(found)

    @torch.no_grad()
    def _predictions(self, model: Any) -> list[torch.Tensor]:
        return [model(window[None]).logits[0, :-1].log_softmax(-1) for window in self.windows]

    def _perplexity(self, found: list[torch.Tensor]) -> float:
        loss = sum(float(-q.gather(1, ids[1:, None]).mean()) for q, ids in zip(found, self.windows, strict=True))
        return math.exp(loss / len(found))


@torch.no_grad()
def load(output: Path) -> Any:
    options = {"dtype": torch.float32, "use_kernels": False}  # which would be fetched from the hub
    if file := output if output.is_file() else next(output.glob("*.gguf"), None):
        return AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, **options).to(DEVICE)
    model = AutoModelForCausalLM.from_pretrained(output, device_map=DEVICE, **options)
    with contextlib.suppress(RuntimeError):  # the first call unpacks the weights, FP4 and MX ones to bfloat16 alone
        model(torch.arange(4, device=DEVICE)[None])
    remove_dispatch(model)
    return torch.nn.Module.float(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("outputs", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    options = parser.parse_args()
    for text in options.text:
        score = Scorer(options.source, text)
        for output in options.outputs:
            perplexity, kl = score(load(output))
            figures = f"perplexity {perplexity:.2f} (the source's is {score.source_perplexity:.2f}), KL {kl:.4f}"
            print(f"{output.name} on {text.name}: {figures}", flush=True)
        del score


if __name__ == "__main__":
    main()
