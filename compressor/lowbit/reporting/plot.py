"""Plots: each layer's error by block and projection, and KL against size."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lowbit.errors import InputError, ResourceError
from lowbit.reporting.reports import Contender
from lowbit.reporting.wording import block_and_projection

SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--plot cannot draw {path.name}. End the name in {', '.join(SUFFIXES)}.")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--plot cannot write {path}. Name a file in a folder that exists.")


def check_plot_apart(path: Path, inputs: Iterable[Path]) -> None:
    if path in map(Path.resolve, inputs):
        raise InputError(f"--plot would replace {path}, which is one of the model's files. Choose another name.")


def by_projection(errors: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """Projection -> block -> error. A block's experts are averaged."""
    found: dict[str, dict[int, list[float]]] = {}
    for name, error in errors.items():
        block, projection = block_and_projection(name) or (0, name)
        found.setdefault(projection, {}).setdefault(block, []).append(error)
    return {name: {block: statistics.fmean(each) for block, each in blocks.items()} for name, blocks in found.items()}


def draw_errors(errors: Mapping[str, float], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure((9, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for projection, blocks in by_projection(errors).items():
        axes.plot(*zip(*sorted(blocks.items()), strict=True), marker="o", markersize=3, label=projection)
    axes.set(xlabel="block", ylabel="error in the layer's output", ylim=(0, None))
    axes.set_title(f"Worst: {max(errors, key=errors.__getitem__)}", parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    for label in figure.legend(loc="outside right upper").get_texts():
        label.set_parse_math(False)
    _save(figure, path)


def draw_comparison(contenders: Sequence[Contender], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    title = "KL from the source" if contenders[0].kl is not None else f"1 - {contenders[0].main_figure[0]}"
    distances = (1 - one.main_figure[1] if one.kl is None else one.kl for one in contenders)
    points = [
        axes.scatter(one.bytes / 1e6, max(y, 1e-5), zorder=2) for one, y in zip(contenders, distances, strict=True)
    ]
    axes.set(xlabel="size in MB", ylabel=title, yscale="log")
    axes.grid(alpha=0.3, which="both")
    for label in figure.legend(points, [one.name for one in contenders], loc="outside right upper").get_texts():
        label.set_parse_math(False)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise ResourceError(f"Cannot write the plot {path}: {error.strerror}. Check its disk.") from error
