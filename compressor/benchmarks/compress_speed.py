"""Time whole processes that compress one checkpoint, with the input in the page cache.

python compressor/benchmarks/compress_speed.py DIR [--recipe rtn4] [--peer PYTHON]

--peer is a Python that has llm-compressor, whose `model_free_ptq` is then timed in turn with lowbit.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(sys.argv[1], sys.argv[3], scheme=sys.argv[2], ignore=["lm_head", "model.embed_tokens"])
"""


def measure(command: list[str], scratch: Path | None) -> tuple[float, float]:
    """Seconds and peak RSS in GiB. The output folder is added to the command."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([*command, f"{folder}/out"], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command[:4]} failed:\n{log.read()[-2000:]}")
    return seconds, usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="rtn4")
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--peer-scheme", default="W4A16")
    parser.add_argument("--copy", action="store_true", help="time cp too")
    parser.add_argument("--extra", default="", help="more options for lowbit, as in --extra=--dry-run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="where outputs are written")
    options = parser.parse_args()
    arguments = [options.model, "-r", options.recipe, *shlex.split(options.extra), "-o"]
    commands = {"lowbit": [sys.executable, "-m", "lowbit", "compress", *arguments]}
    if options.peer:
        commands["llm-compressor"] = [options.peer, "-c", PEER, options.model, options.peer_scheme]
    if options.copy:
        commands["cp"] = ["cp", "-rL", options.model]
    for path in Path(options.model).glob("*.safetensors"):
        subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
    rounds = [{name: measure(line, options.scratch) for name, line in commands.items()} for _ in range(options.runs)]
    for name in commands:
        seconds, memory = zip(*(results[name] for results in rounds), strict=True)
        each = ", ".join(f"{s:.1f}" for s in seconds)
        print(f"{name:16}{statistics.median(seconds):6.1f} s ({each}){max(memory):7.2f} GiB peak RSS")


if __name__ == "__main__":
    main()
