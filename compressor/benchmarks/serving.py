"""Time whole requests on random models of real shapes, each made by `lowbit.compress`. Needs a GPU.

python compressor/benchmarks/serving.py [llama-8b] [bitnet-3b] ... --work DIR

A checkpoint holds a model's first blocks, which are copied on the GPU until it has them all. The checkpoints, 17 GB in
all, stay in the work folder and are reused.
"""

import argparse
import copy
import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from random_checkpoint import SHAPES, write

import lowbit
from lowbit.api.run import time_requests
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.reporting.progress import Progress
from lowbit.runtime.decoding import PlainDecoder, decoder_for
from lowbit.runtime.loading import load_model
from lowbit.sources import open_model
from lowbit.workers import choose_device
from lowbit_kernels import PackedLinear

SPARSE_FP8 = {"prune": {"method": "magnitude"}, "quantize": {"type": "fp8", "activations": "token"}}
RECIPES: dict[str, Any] = {"int4": "rtn4", "int8": "rtn8", "sparse-fp8": SPARSE_FP8, "ternary": "ternary"}
WEIGHTS = {
    "llama-8b": ["bf16", "int8", "int4", "sparse-fp8"],
    "gemma3-12b": ["bf16", "int4"],
    "qwen3-30b": ["bf16", "int4"],
    "llama-70b": ["int4"],
    "bitnet-3b": ["ternary"],
}
STORED_BLOCKS = {"gemma3-12b": 6, "bitnet-3b": 26}  # one of Gemma's six has no window; transformers loads BitNet too
BITNET_REQUESTS = [(16, 32, 128), (1, 512, 1024), (32, 32, 128)]  # batch, tokens in, tokens out
EAGER_TOKENS = 16  # the eager paths are slow, and every step costs them the same


def checkpoint(shape: str, weights: str, work: Path) -> Path:
    """bf16 is the int4 model, which is expanded as it loads."""
    weights = "int4" if weights == "bf16" else weights
    if not (folder := work / f"{shape}-{weights}").exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as source:
            write(shape, Path(source), STORED_BLOCKS.get(shape, 1), repeat=shape in STORED_BLOCKS)
            lowbit.compress(source, RECIPES[weights], folder, verify=False, max_kl="none")
    return folder


def whole_model(shape: str, weights: str, work: Path) -> Any:
    stored = open_model(open_checkpoint(checkpoint(shape, weights, work)))
    model = load_model(stored, choose_device("cuda"), Progress(), packed=weights != "bf16")
    blocks, count = model.get_decoder().layers, STORED_BLOCKS.get(shape, 1)
    shared = [module._decode for module in model.modules() if isinstance(module, PackedLinear)]
    while len(blocks) < SHAPES[shape]["num_hidden_layers"]:
        blocks.append(copy.deepcopy(blocks[-count], {id(part): part for part in shared}))
    return model


def latencies(shape: str, weights: str, work: Path, batches: list[int]) -> None:
    checkpoint(shape, weights, work)  # first, so that the memory it takes to make is not counted
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = whole_model(shape, weights, work)
    size = torch.cuda.memory_allocated() - before
    times = [time_requests(decoder_for(model, batch, 256 + 32), batch, 256, 32, 2, 3) for batch in batches]
    print(f"{weights:12}", *(f"{time:7.4f}" for time in times), f"  {size / 1e9:.2f} GB on the GPU", flush=True)


def ladder(packed: Path) -> None:
    def row(name: str, model: Any, graph: bool) -> None:
        speeds = []
        for batch, given, new in BITNET_REQUESTS:
            decoder = decoder_for(model, batch, given + new) if graph else PlainDecoder(model)
            steps = new if graph else EAGER_TOKENS
            speeds.append(batch * steps / time_requests(decoder, batch, given, steps, 1 + graph, 1))
        print(f"{name:28}", *(f"{speed:8.0f}" for speed in speeds), flush=True)

    print("generated tokens/s for (batch, in, out) =", *BITNET_REQUESTS)
    load_stock = transformers.AutoModelForCausalLM.from_pretrained
    row("transformers, eager", load_stock(packed, device_map="cuda", use_kernels=False), False)  # none from the hub
    model = lowbit.load(packed)
    row("our kernels, eager", model, False)
    row("our kernels, under a graph", model, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(WEIGHTS), help=" ".join(WEIGHTS))
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 4, 8, 16])
    options = parser.parse_args()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # transformers' BitNet layers would compile themselves
    for shape in options.shapes:
        print(f"\n{shape} on {torch.cuda.get_device_name()}, torch {torch.__version__}")
        if shape == "bitnet-3b":
            ladder(checkpoint(shape, "ternary", options.work))
            continue
        print("seconds for 256 tokens in and 32 out, at batch", *options.batch)
        for weights in WEIGHTS[shape]:
            latencies(shape, weights, options.work, options.batch)


if __name__ == "__main__":
    main()
