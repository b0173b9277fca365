"""Time whole requests in vLLM, on random checkpoints of real shapes. Needs a GPU, and vLLM beside lowbit.

python compressor/benchmarks/vllm_requests.py [CASE ...] --work DIR

The checkpoints, 27 GB in all, stay in the work folder and are reused.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from random_checkpoint import write
from serving import BITNET_REQUESTS, SPARSE_FP8

import lowbit

LLAMA_REQUESTS = [(1, 256, 32), (16, 256, 32)]  # batch, tokens in, tokens out
RECIPES: dict[str, Any] = {"int4": "rtn4", "fp8": "w8a8-fp8", "sparse-fp8": SPARSE_FP8, "ternary": "ternary"}
RECIPES["exl3"] = {"format": "exl3", "quantize": {"bits": 3}}
RUNS = 5


@dataclass(frozen=True)
class Case:
    shape: str
    recipe: str
    requests: list[tuple[int, int, int]]
    environment: dict[str, str] = field(default_factory=dict)


CASES = {
    "int4-default": Case("llama-8b", "int4", LLAMA_REQUESTS),
    "int4-humming": Case("llama-8b", "int4", LLAMA_REQUESTS, {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}),
    "int4-lowbit": Case("llama-8b", "int4", LLAMA_REQUESTS, {"LOWBIT_KERNELS": "1"}),
    "exl3-3": Case("llama-8b", "exl3", LLAMA_REQUESTS),
    "fp8": Case("llama-8b", "fp8", LLAMA_REQUESTS),
    "sparse-fp8": Case("llama-8b", "sparse-fp8", LLAMA_REQUESTS),
    "bitnet": Case("bitnet-3b", "ternary", BITNET_REQUESTS),
}


def random_states(tiles: torch.Tensor, bits: int) -> torch.Tensor:
    """In place of the search for trellis codes, which takes minutes. Any codes run at the same speed."""
    return torch.randint_like(tiles, 2**16, dtype=torch.int32)


def prepare(case: Case, work: Path) -> Path:
    source, folder = work / case.shape, work / f"{case.shape}-{case.recipe}"
    if not source.exists():
        write(case.shape, source, repeat=True)
    if not folder.exists():
        with mock.patch("lowbit_kernels.viterbi.encode", random_states):
            lowbit.compress(source, RECIPES[case.recipe], folder, verify=False, max_kl="none")
    return folder


def start(case: Case, folder: Path, **more: Any) -> Any:
    """With vLLM's default compilation, but graphs only for the sizes that occur, and no cache of prompts."""
    os.environ.update(case.environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")  # so that a batch starts in one step
    from vllm import LLM

    batches = [batch for batch, _, _ in case.requests]
    prompts = [batch * given for batch, given, _ in case.requests]
    settings = {
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(given + new for _, given, new in case.requests) + 1,
        "max_num_seqs": max(batches),
        "max_num_batched_tokens": max(*prompts, 2048),
        "kv_cache_memory_bytes": 2**31 if case.shape == "bitnet-3b" else 3 * 2**28,
        "kernel_config": {"enable_jit_warmup": False},  # the first request compiles what is needed
        "compilation_config": {"cudagraph_capture_sizes": sorted({n for n in batches + prompts if n <= 512})},
    }
    return LLM(str(folder), **settings | more)


def measure(llm: Any, case: Case, runs: int = RUNS) -> Iterator[str]:
    """The median time of each request, after one that warms up."""
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(0)
    for batch, given, new in case.requests:
        greedy = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        times = []
        for _ in range(1 + runs):
            prompts = torch.randint(10000, (batch, given), generator=generator).tolist()
            started = time.perf_counter()
            replies = llm.generate(prompts, greedy, use_tqdm=False)
            times.append(time.perf_counter() - started)
        seconds, tokens = statistics.median(times[1:]), sum(len(reply.outputs[0].token_ids) for reply in replies)
        yield f"batch {batch:2}, {given} in, {new} out: {seconds:.4f} s, {tokens / seconds:,.0f} tokens/s"


def run(name: str, work: Path) -> None:
    case = CASES[name]
    for line in measure(start(case, prepare(case, work)), case):
        print(f"{name:13} {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" ".join(CASES))
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    for name in options.cases:  # each in a process of its own, which gives the GPU's memory back
        process = multiprocessing.get_context("spawn").Process(target=run, args=(name, options.work))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
