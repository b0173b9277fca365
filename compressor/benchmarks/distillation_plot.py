"""Draw the small model's rows of the table in docs/distillation.md, beside that page.

python compressor/benchmarks/distillation_plot.py
"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"


def rows() -> list[tuple[str, float, float]]:
    """The name, megabytes and KL of each compressed model."""
    table = (DOCS / "distillation.md").read_text().partition("| 135M |")[2].partition("| 360M |")[0]
    cells = (line.replace("`", "").split("|")[2:] for line in table.splitlines()[1:])
    return [(name.strip(), float(size), float(kl)) for name, size, _, kl, *_ in cells]


def main() -> None:
    figure = Figure((8, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, size, kl in rows():
        axes.scatter(size, kl, marker="x" if name.startswith("AutoRound") else "o", label=name)
    axes.set(title="SmolLM2-135M-Instruct", xlabel="size, MB", ylabel="KL (lower is better)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right center", fontsize="small")
    figure.savefig(DOCS / "images" / "distillation.png")


if __name__ == "__main__":
    main()
