"""Draw what `speed.py --save` wrote: speed-up against batch size, with the read floor.

python kernels/benchmarks/plot.py FILE PICTURE
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PEERS = {
    "int4": "humming-int4",
    "int8": "humming-int8",
    "ternary": "humming-w2a8",
    "sparse-bf16": "cublas-bf16",
    "sparse-from-int8": "cublas-int8",
    "sparse-from-fp8": "cublas-fp8",
}


def main(saved: str, picture: str) -> None:
    records = {(r["model"], r["name"]): r for r in map(json.loads, Path(saved).read_text().splitlines())}
    figure = Figure((9, 6), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (model, name), ours in records.items():
        peer = records.get((model, PEERS.get(name))) or records.get((model, "cublas-bf16"))
        if name in PEERS and peer:
            ratios = {int(m): peer["times"][m] / time for m, time in ours["times"].items() if m in peer["times"]}
            (line,) = axes.plot(*zip(*ratios.items(), strict=True), "o-", label=f"{name}, {model}, over {peer['name']}")
            axes.plot([1, 16], [peer["times"]["1"] / ours["floor"]] * 2, ":", color=line.get_color())
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(xlabel="batch", ylabel="times as fast", title="Dotted: the read floor. Below 1 we lose.")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
