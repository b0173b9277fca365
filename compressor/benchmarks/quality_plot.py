"""Draw size against KL for the small model, from the tables in the docs.

python compressor/benchmarks/quality_plot.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
DENSE_MB, BLOCK_WEIGHTS = 56.7, 106.2  # of the embedding and the norms; millions
Points = list[tuple[float, float]]


def rows(page: str, first: str, after: str = "\n\n") -> list[list[str]]:
    """The cells of a table, from the row that starts with `first`."""
    table = first + (DOCS / page).read_text().partition(first)[2].partition(after)[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.sub("[`*]", "", table).splitlines()]


def prose(cell: str) -> float:
    return float(cell.partition("/")[0])


def by_bits() -> dict[str, Points]:
    sized = {row[1]: (row[2], row[4]) for row in rows("distillation.md", "| 135M |", "| 360M |")}
    sized |= {row[0]: (row[1], row[3]) for row in rows("choosing.md", "| llm-compressor RTN |")}
    trellises = rows("exl3.md", "| 4 |")

    def integers(*names: str) -> Points:
        return [((float(sized[name][0]) - DENSE_MB) * 8 / BLOCK_WEIGHTS, float(sized[name][1])) for name in names]

    return {
        "exl3-4, -3, -2 (padded)": [(float(row[0]), prose(row[3])) for row in trellises],
        "exllamav3 (padded)": [(float(row[0]), prose(row[1])) for row in trellises],
        "best4, 3, 2": integers("best4", "best3", "best2"),
        "AutoRound": integers("AutoRound, 4 bits"),
        "rtn4-hq": integers("rtn4-hq, no text"),
        "llm-compressor GPTQ": integers("llm-compressor GPTQ"),
    }


def by_megabytes() -> dict[str, Points]:
    table = rows("gguf.md", "| SmolLM2-135M,")
    return {
        "gguf-best4, 3, 2 (padded)": [(float(row[5]), prose(row[6])) for row in table],
        "llama.cpp (padded)": [(float(row[2]), prose(row[3])) for row in table],
    }


def main() -> None:
    figure = Figure((10, 4.5), dpi=100, layout="constrained")
    panels = {"bits a weight in the blocks, with scales": by_bits(), "MB of the whole GGUF": by_megabytes()}
    for axes, (label, lines) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for index, (name, points) in enumerate(lines.items()):  # each of ours is followed by its peer
            axes.plot(*zip(*points, strict=True), "x--" if index % 2 else "o-", color=f"C{index // 2}", label=name)
        axes.set(xlabel=label, yscale="log")
        axes.set_yticks(ticks := [0.02, 0.05, 0.1, 0.2, 0.5, 1], map(str, ticks))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.supylabel("KL on prose (lower is better)", fontsize="medium")
    figure.suptitle("SmolLM2-135M-Instruct: lowbit's recipes are dots, and peers are crosses")
    figure.savefig(DOCS / "images" / "quality.png")


if __name__ == "__main__":
    main()
