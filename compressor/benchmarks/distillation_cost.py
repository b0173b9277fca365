"""The time and memory of `best4` on Llama-3.1-8B shapes, on a GPU that is held to 24 GiB. The time is projected.

python compressor/benchmarks/distillation_cost.py --tokenizer MODEL --calibration TEXT --work DIR

The recipe's methods run on two blocks. Distillation runs on all of them, after plain rounding, for a few steps.
"""

import argparse
import collections
import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml
from random_checkpoint import SHAPES, write
from transformers import AutoTokenizer

import lowbit
from lowbit.job.distilled import HELD_OUT, PASSES
from lowbit.training.distill import CHECKS

SHAPE, BLOCKS = "llama-8b", 2
STEPS, BATCH = 6, 8  # the fewest steps at which all of HELD_OUT is held out
CARD, CONTEXT = 24 << 30, 768 << 20  # CUDA takes the second for itself


class Stopwatch(lowbit.Progress):
    """The seconds of each stage. Distillation's steps and checks are timed one by one."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)
        self.stage, self.since = "Starting", time.perf_counter()

    def start(self, stage: str, total: int | None = None, unit: str = "bytes") -> None:
        torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[self.stage].append(now - self.since)
        self.stage, self.since = "A step" if unit == "steps" else stage, now

    def advance(self, done: int) -> None:
        if self.stage == "A step":
            self.start("A check")


@contextlib.contextmanager
def small_card() -> Iterator[None]:
    torch.cuda.set_per_process_memory_fraction((CARD - CONTEXT) / torch.cuda.mem_get_info()[1])
    with (
        mock.patch("torch.cuda.mem_get_info", lambda *_: (CARD - CONTEXT - torch.cuda.memory_reserved(), CARD)),
        mock.patch("lowbit.training.student.total_memory", lambda _: CARD),
        mock.patch("lowbit.job.distilled.total_memory", lambda _: CARD),
    ):
        yield


def prepare(options: argparse.Namespace) -> None:
    for name, blocks in (("methods", BLOCKS), ("training", None)):
        if not (source := options.work / name).exists():
            write(SHAPE, source, blocks)
            AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(source)


def stages(name: str, recipe: dict[str, Any], options: argparse.Namespace) -> dict[str, list[float]]:
    torch.cuda.reset_peak_memory_stats()
    settings = {"calibration": options.calibration, "overwrite": True, "progress": (watch := Stopwatch())}
    lowbit.compress(options.work / name, recipe, options.work / "output", max_kl="none", **settings)
    watch.start("Done")
    print(f"{name}: at most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB allocated")
    for stage, times in watch.seconds.items():
        print(f"  {stage:24}", *(f"{seconds:.2f}" for seconds in times), flush=True)
    return watch.seconds


def project(options: argparse.Namespace) -> None:
    recipe = yaml.safe_load(next(found.text for found in lowbit.recipes().recipes if found.name == "best4"))
    steps = recipe.pop("distill")["steps"]
    rounded = {"equalize": False, "quantize": recipe["quantize"] | {"method": "rtn", "clip": False}}
    with small_card():
        methods = stages("methods", recipe, options)
        training = stages("training", recipe | rounded | {"distill": {"steps": STEPS, "batch": BATCH}}, options)
    by_block = sum(sum(methods[stage]) for stage in ("Measuring layers", "Balancing", "Calibrating"))
    windows = math.ceil(steps * BATCH / PASSES) + HELD_OUT
    parts = {
        "methods": by_block * SHAPES[SHAPE]["num_hidden_layers"] / BLOCKS,
        "the source": sum(training.pop("Running the source")) * windows / (STEPS * BATCH + HELD_OUT),
        "steps": statistics.median(training.pop("A step")) * steps,
        "checks": statistics.mean(training.pop("A check")) * CHECKS,
        "the rest": sum(map(sum, training.values())),
    }
    each = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in parts.items())
    print(f"projected: {sum(parts.values()) / 60:.0f} minutes ({each})")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("tokenizer", "calibration", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    return parser.parse_args()


if __name__ == "__main__":
    prepare(arguments := parse())
    project(arguments)
