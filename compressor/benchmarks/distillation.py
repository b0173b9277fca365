"""The most accurate recipes, as they are bundled. Stock transformers scores the written files. Wants a GPU.

python compressor/benchmarks/distillation.py MODEL [CASE ...] --calibration TEXT --text TEXT... --work DIR

--old-reader is a folder with transformers 4.57 and compressed-tensors 0.14, which still read the 2:4 format.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import lowbit


class Case(NamedTuple):
    recipe: str
    has_text: bool = True


CASES = {
    "gptq4": Case("gptq4"),
    "gptq4-no-text": Case("gptq4", has_text=False),
    "best4": Case("best4"),
    "best4-no-text": Case("best4", has_text=False),
    "best3": Case("best3"),
    "best2": Case("best2"),
    "best-sparse24": Case("best-sparse24"),
    "best-ternary": Case("best-ternary"),
    "gguf-best4": Case("gguf-best4"),
    "rtn4-hq": Case("rtn4-hq", has_text=False),
}


def run(name: str, options: argparse.Namespace) -> None:
    case, output, started = CASES[name], options.work / name, time.perf_counter()
    text = options.calibration if case.has_text else None
    lowbit.compress(options.model, case.recipe, output, calibration=text, max_kl="none", overwrite=True)
    print(f"{name}: {lowbit.inspect(output).bytes / 1e6:.1f} MB in {time.perf_counter() - started:.0f} s", flush=True)
    scoring = [sys.executable, Path(__file__).with_name("scoring.py"), options.model, output, "--text", *options.text]
    reader = {"PYTHONPATH": options.old_reader} if "sparse" in name else {}
    subprocess.run(scoring, env=os.environ | reader, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--old-reader", default="")
    options = parser.parse_intermixed_args()
    for name in options.cases or CASES:
        run(name, options)


if __name__ == "__main__":
    main()
