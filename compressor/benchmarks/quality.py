"""Compress models with bundled recipes, and write a table of size against quality.

python compressor/benchmarks/quality.py MODEL_DIR... --calibration TEXT --text TEXT --work DIR [--peer PYTHON]

--peer is a Python that has llm-compressor. Finished rows are kept in the work folder, so a run can be resumed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import yaml

import lowbit

PEER = "llm-compressor"
# The others have benchmarks of their own: serving_formats.py, distillation.py and gguf_types.py.
RECIPES = ("rtn", "gptq", "w8a8", "sparse24", "ternary")
Row = dict[str, Any]


def commands(model: Path, output: Path, options: argparse.Namespace) -> dict[str, list[Any]]:
    found = {}
    for recipe in lowbit.recipes().recipes:
        if not recipe.name.startswith(tuple(options.recipes)):
            continue
        settings, path = yaml.safe_load(recipe.text), options.work / f"{recipe.name}.yaml"
        calibrated = ["--calibration", options.calibration] if "calibration" in settings else []
        settings.get("calibration", {})["samples"] = options.samples
        path.write_text(yaml.safe_dump(settings))
        found[recipe.name] = [sys.executable, "-m", "lowbit", "compress", model, "-r", path, "-o", output, *calibrated]
        found[recipe.name] += ["--max-kl", "none"]
    if options.peer:
        peer = [options.peer, Path(__file__).with_name("peer.py"), model, output, "--group", options.group]
        found[f"{PEER} RTN"] = peer
        found[f"{PEER} RTN, zero points"] = [*peer, "--asymmetric"]
        found[f"{PEER} GPTQ"] = [*peer, "--gptq", options.calibration, "--samples", options.samples]
    return found


def measure(command: list[Any], model: Path, output: Path, text: Path) -> Row:
    shutil.rmtree(output, ignore_errors=True)
    started = time.perf_counter()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    seconds = time.perf_counter() - started
    contents, quality = lowbit.inspect(output), lowbit.evaluate(output, model, text=text)
    readers = [reader.name for reader in contents.readers if reader.loads]
    return {"seconds": seconds, "bytes": contents.bytes, "readers": readers, **quality.model_dump()}


def table(results: dict[str, dict[str, Row]]) -> str:
    def cells(row: Row) -> str:
        perplexity = f"{row['perplexity']:.2f}" if row["perplexity"] < 1000 else f"{row['perplexity']:.0e}"
        return f"{row['bytes'] / 1e6:.0f} | {perplexity} | {row['kl']:.3f} | {row['seconds']:.0f}"

    headings = (f"{model}: MB | Perplexity | KL | Seconds" for model in results)
    sources = (f"| {next(iter(rows.values()))['source_perplexity']:.2f} | |" for rows in results.values())
    lines = [f"Recipe | {' | '.join(headings)} | Loads in", "---|" + "--:|" * 4 * len(results) + "---"]
    lines.append(f"uncompressed | {' | '.join(sources)} |")
    for name, row in next(iter(results.values())).items():
        each = " | ".join(cells(rows[name]) for rows in results.values())
        lines.append(f"{name if name.startswith(PEER) else f'`{name}`'} | {each} | {', '.join(row['readers'])}")
    return "".join(f"| {line} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    for name in ("calibration", "text", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=32, help="of 512 tokens, for every calibrated method")
    parser.add_argument("--recipes", nargs="+", default=RECIPES, metavar="PREFIX")
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--group", type=int, default=64, help="the peer's group size")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    results: dict[str, dict[str, Row]] = {}
    for model in options.models:
        output = options.work / "output"
        for name, command in commands(model, output, options).items():
            if not (kept := options.work / f"{model.name} {name}.json").exists():
                kept.write_text(json.dumps(measure(command, model, output, options.text)))
            results.setdefault(model.name, {})[name] = json.loads(kept.read_text())
    print(table(results))


if __name__ == "__main__":
    main()
