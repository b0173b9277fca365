"""Project the time that exl3-3 takes for Llama-3.1-8B's shapes and no data set, within 24 GiB of a GPU.

python compressor/benchmarks/trellis_cost.py --work DIR

One block is calibrated and coded in full. The whole model, with random codes, writes its text and is distilled for a
few steps. Each stage is then scaled up to the recipe's work, its fixed costs included.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml
from random_checkpoint import SHAPES, write
from vllm_requests import random_states

import lowbit
from lowbit.job import distilled
from lowbit.training.training_set import PASSES

MEMORY = 24 << 30
STEPS, BATCH, HELD_OUT = 6, 8, 16  # the windows of these steps fill one batch of the model's writing
VOCABULARY = 8192  # of the model of one block
BLOCK_ROWS = 53248  # a block has as many weights as these rows of the head


class Stopwatch(lowbit.Progress):
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.stage, self.since = "Starting", time.perf_counter()

    def start(self, stage: str, total: int | None = None, unit: str = "bytes") -> None:
        self.seconds[self.stage].append(time.perf_counter() - self.since)
        self.stage, self.since = stage.partition(",")[0], time.perf_counter()


def timed(source: Path, recipe: dict[str, Any]) -> dict[str, list[float]]:
    watch = Stopwatch()
    lowbit.compress(source, recipe, f"{source}-exl3", progress=watch, verify=False, max_kl="none", overwrite=True)
    watch.start("")
    print(source.name, {stage: [round(x, 1) for x in times] for stage, times in watch.seconds.items()}, flush=True)
    return watch.seconds


def project(block: Path, whole: Path) -> dict[str, float]:
    recipe = yaml.safe_load(next(recipe.text for recipe in lowbit.recipes().recipes if recipe.name == "exl3-3"))
    steps, calibration = recipe["distill"]["steps"], recipe["calibration"]
    coded = timed(block, recipe | {"distill": None})
    briefly = {"quantize": recipe["quantize"] | {"method": "rtn"}, "distill": {"steps": STEPS, "batch": BATCH}}
    with (
        mock.patch("lowbit_kernels.viterbi.encode", random_states),
        mock.patch.object(distilled, "MANY_CODES", math.inf),
    ):
        trained = timed(whole, recipe | briefly)
    blocks, windows = SHAPES["llama-8b"]["num_hidden_layers"], STEPS * BATCH + HELD_OUT
    more_weights = (blocks * BLOCK_ROWS + SHAPES["llama-8b"]["vocab_size"]) / (BLOCK_ROWS + VOCABULARY)
    trained_on = steps * BATCH / PASSES + HELD_OUT
    del trained["Compressing"]  # calibrating takes its place
    return {
        "Weighing tokens": sum(coded["Weighing tokens"]) * blocks,
        "Calibrating": sum(coded["Calibrating"]) * more_weights,
        "Writing text": sum(trained.pop("Writing text")) * (trained_on + calibration["samples"]) / windows,
        "Running the source": sum(trained.pop("Running the source")) * trained_on / windows,
        "Distilling": statistics.median(trained.pop("Distilling")) * steps,  # each with a measure of the held-out KL
        "The rest": sum(map(sum, trained.values())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    work = parser.parse_args().work
    torch.cuda.set_per_process_memory_fraction(MEMORY / torch.cuda.mem_get_info()[1])
    write("llama-8b", work / "block", layers=1, vocabulary=VOCABULARY)
    write("llama-8b", work / "whole", repeat=True)
    stages = project(work / "block", work / "whole")
    for stage, seconds in (stages | {"In all": sum(stages.values())}).items():
        print(f"{stage:20}{seconds / 60:5.1f} minutes")
    print(f"{torch.cuda.get_device_name()}, at most {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved")


if __name__ == "__main__":
    main()
