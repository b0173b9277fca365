"""The quality of FP4, MX, block FP8, W4A8 and the FP8 cache, beside llm-compressor's at the same scheme and data.

python compressor/benchmarks/serving_formats.py MODEL --calibration TEXT --text TEXT --work DIR --peer PYTHON

Both tools round to nearest. Stock transformers scores both outputs, in float32, on 8 windows of 1024 tokens.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from scoring import Scorer, load

import lowbit

SAMPLES = 32
W4A8 = {"bits": 4, "group_size": 64, "activations": "token"}
# llm-compressor's name for a scheme -> lowbit's keys.
SCHEMES: dict[str, dict[str, Any]] = {
    "NVFP4A16": {"type": "nvfp4"},
    "NVFP4": {"type": "nvfp4", "activations": "group"},
    "MXFP4A16": {"type": "mxfp4"},
    "MXFP4": {"type": "mxfp4", "activations": "group"},
    "MXFP8": {"type": "mxfp8", "activations": "group"},
    "FP8_BLOCK": {"type": "fp8", "group_size": "128x128", "activations": "group"},
    "W4A8": W4A8,
    "W4AFP8": W4A8 | {"activation_type": "fp8"},
    "W8A16+KV": {"bits": 8, "group_size": 64},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("schemes", nargs="*", metavar="SCHEME", help=", ".join(SCHEMES))
    for name in ("calibration", "text", "work", "peer"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    options = parser.parse_intermixed_args()
    score = Scorer(options.model, options.text)

    print("| Scheme | Layers | lowbit: perplexity | KL | llm-compressor: perplexity | KL |\n|---|--:|--:|--:|--:|--:|")
    for name in options.schemes or SCHEMES:
        ours, theirs = options.work / f"lowbit-{name}", options.work / f"peer-{name}"
        recipe = {"equalize": True, "quantize": SCHEMES[name] | {"clip": True}, "calibration": {"samples": SAMPLES}}
        recipe |= {"kv_cache": "fp8"} if name.endswith("+KV") else {}
        report = lowbit.compress(options.model, recipe, ours, calibration=options.calibration, overwrite=True)
        if not theirs.exists():  # it gets the layers that lowbit took, since blocks may not fit the others
            leaves = sorted({layer.name.rpartition(".")[2] for layer in report.layers})
            settings = ["--scheme", name, "--group", "64", "--targets", json.dumps([f"re:.*{x}$" for x in leaves])]
            data = ["--text", options.calibration, "--samples", str(SAMPLES)]
            peer = [options.peer, Path(__file__).with_name("peer.py"), options.model, theirs, *settings, *data]
            subprocess.run(peer, check=True, capture_output=True)
        scores = ("{:.2f} | {:.4f}".format(*score(load(folder))) for folder in (ours, theirs))
        print(f"| {name} | {len(report.layers)} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
