"""Perplexity and KL by stock transformers, in float32, on the first 8 windows of 1024 tokens of a text."""

import contextlib
import math
from pathlib import Path

import torch
from compressed_tensors.offload import remove_dispatch
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Scorer:
    def __init__(self, source: Path, text: Path) -> None:
        ids = AutoTokenizer.from_pretrained(source)(text.read_text()[:100_000]).input_ids
        self.windows = torch.tensor(ids[: 8 * 1024], device=DEVICE).view(8, 1024)
        self.source = self._predictions(source)

    def __call__(self, folder: Path) -> tuple[float, float]:
        found, count = self._predictions(folder), len(self.windows)
        loss = sum(float(-q.gather(1, ids[1:, None]).mean()) for q, ids in zip(found, self.windows, strict=True))
        kl = sum(float((p.exp() * (p - q)).sum(1).mean()) for p, q in zip(self.source, found, strict=True))
        return math.exp(loss / count), kl / count

    @torch.no_grad()
    def _predictions(self, folder: Path) -> list[torch.Tensor]:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=DEVICE)
        with contextlib.suppress(RuntimeError):  # the first call unpacks the weights, FP4 and MX ones to bfloat16 alone
            model(self.windows[:1, :4])
        remove_dispatch(model)
        torch.nn.Module.float(model)
        return [model(window[None]).logits[0, :-1].log_softmax(-1) for window in self.windows]
