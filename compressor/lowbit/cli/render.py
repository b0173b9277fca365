"""Render each command's report for the terminal, and append it as Markdown to the file of `--summary`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from lowbit.cli.process import outcome
from lowbit.cli.terminal import MOST_PROBLEMS, print_warning, text
from lowbit.errors import InputError, LowbitError, ResourceError
from lowbit.recipe.bundled import GROUPS
from lowbit.reporting import markdown
from lowbit.reporting.markdown import HEADING, is_summary
from lowbit.reporting.wording import block_and_projection, condensed, count, size, some, stack_pattern

if TYPE_CHECKING:
    from lowbit.reporting import reports

Row = tuple[str, list[Text]]
Rows = Iterator[Row]
_SERVE = "Serve"
_COLOURS = {"passed": "green", "failed": "bold red", "not checked": "yellow"}
_COMPARED = {  # a field of `Quality` -> its column's title and format
    "kl": ("KL", ".4f"),
    "perplexity": ("perplexity", ".5g"),
    "same_continuations": ("same answers", ".0%"),
    "cosine": ("cosine", ".4f"),
    "kept_neighbours": ("neighbours kept", ".0%"),
    "rank_correlation": ("rank correlation", ".4f"),
}


class Page:
    """A rendered report: a headline, then labelled rows. Rows with no lines are left out."""

    def __init__(self, headline: Text, rows: Iterable[Row]) -> None:
        self.headline, self.rows = headline, [row for row in rows if row[1]]

    def __rich__(self) -> Group:
        table = Table.grid(Column(style="cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        margin, commands = max((len(label) for label, _ in self.rows), default=0) + 2, []
        for label, lines in self.rows:
            if label == _SERVE:  # outside the table, which would break a command that is to be copied
                commands = [
                    Text.assemble((start.ljust(margin), "cyan"), line, overflow="ignore", no_wrap=True)
                    for start, line in zip([label] + [""] * len(lines), lines, strict=False)
                ]
            else:
                table.add_row(text(label), Text("\n").join(lines))
        return Group(self.headline, table, *commands)

    def markdown(self) -> str:
        rows = [(label, [line.plain for line in lines]) for label, lines in self.rows]
        return f"{HEADING}{markdown.escaped(self.headline.plain)}\n\n{markdown.table(rows)}\n\n"


def compress(report: reports.CompressReport) -> Page:
    def rows() -> Rows:
        yield "Recipe", _line(report.chosen_recipe)
        share = report.bytes / report.source_bytes
        weights = f"{size(report.source_bytes)} -> {size(report.bytes)} ({share:.0%}), {_bits(report)}"
        yield "Size", [text(weights), text(f"{size(report.folder_bytes)} with the tokenizer and the other files")]
        yield from _contents(report)
        yield "Leaves", _line(report.fit)
        patterns = [match for match in report.matches if not _is_plain_name(match)]
        yield "Matched", [text(f"{m.pattern}: {some(condensed(m.names))} ({len(m.names)})") for m in patterns]
        yield "Not copied", _left_out(report.left_out)
        yield "Distilled", _line(report.distillation)
        if report.verification:
            yield from _checks(report.verification)
        elif not report.dry_run:
            yield "Verified", [text("nothing, and no kernel ran (--no-verify)", "yellow")]
        yield "Quality", _quality(report)
        yield from _readers(report)
        yield "Would take", _line(report.estimate)
        if report.resumed:
            yield "Resumed", [text(f"reused {report.resumed} of an earlier run")]
        if report.pushed:
            yield from _pushed(report.pushed)
        yield _commands(report, _short_path(report.output))

    return Page(_wrote(report.output, report.dry_run), rows())


def verify(report: reports.VerifyReport) -> Page:
    worst = _errors(report.source.errors, "weight")
    rows = [*_checks(report), ("Worst", worst), _problems(report.problems)]
    if not report.ok:
        return Page(text("Verification failed", "bold red"), rows)
    headline = "Verified" if report.kernels.status == "passed" else "Verified, but for the kernels"
    return Page(text(headline, "bold"), rows)


def inspect(report: reports.InspectReport) -> Page:
    headline = text(f"{count(report.parameters, 'parameter')} in {size(report.bytes)}, {_bits(report)}", "bold")
    quality = [*map(text, report.quality.lines())] if report.quality else []
    return Page(headline, [*_contents(report), ("Quality", quality), *_readers(report), _commands(report, "MODEL")])


def decompress(report: reports.DecompressReport) -> Page:
    sizes = text(f"{size(report.source_bytes)} -> {size(report.bytes)}, {count(report.layers, 'layer')} expanded")
    return Page(_wrote(report.output, report.dry_run), [("Size", [sizes]), ("Not copied", _left_out(report.left_out))])


def evaluate(report: reports.EvaluateReport) -> Page:
    headline = text("{} {:.4f}".format(*report.main_figure), "bold" if report.ok else "bold red")
    if report.max_kl is not None:
        headline.append(f" is {'within' if report.ok else 'past'} the limit of {report.max_kl:g}")
    worst = _errors(report.output_errors, "output")
    saved = [text("in the model's folder")] if report.saved else []
    tasks = [text(str(score)) for score in report.tasks]
    rows = [("Quality", [*map(text, report.lines())]), ("Tasks", tasks), ("Worst", worst), ("Saved", saved)]
    return Page(headline, rows)


def compare(report: reports.CompareReport) -> Page:
    def row(label: str, *cells: str) -> Row:
        widths = (max(12, len(title) + 2) for title in titles)
        return label, [text("".join(map(str.rjust, cells, widths)))]

    first = report.contenders[0]
    columns = {key: column for key, column in _COMPARED.items() if getattr(first, key) is not None}
    titles = ["size", *(title for title, _ in columns.values()), "seconds"]
    of_source = (f"{first.source_perplexity:.5g}" if key == "perplexity" else "" for key in columns)
    rows = [row("", *titles), row("source", size(report.source_bytes), *of_source, "")]
    for one in report.contenders:
        figures = (format(getattr(one, key), form) for key, (_, form) in columns.items())
        rows.append(row(one.name, size(one.bytes), *figures, "" if one.seconds is None else f"{one.seconds:,.1f}"))
    return Page(text(f"On {first.extent}", "bold"), rows)


def bench(report: reports.BenchReport) -> Page:
    def rows() -> Rows:
        models = {"packed": report.compressed} | ({"dense": report.dense} if report.dense else {})
        sizes = [text(f"{name:6} {size(m.weight_bytes):>9} on the GPU, {m.path} path") for name, m in models.items()]
        yield "Weights", sizes
        for timings in zip(*(model.timings for model in models.values()), strict=True):
            lines = [
                f"{name:6} {t.seconds:7.3f} s {t.tokens_per_second:9,.0f} tokens/s {size(t.peak_bytes):>9} peak"
                for name, t in zip(models, timings, strict=True)
            ]
            if report.dense:
                lines[0] += f"  {timings[-1].seconds / timings[0].seconds:.2f}x"
            yield f"Batch {timings[0].batch}", [*map(text, lines)]

    return Page(text(f"{report.device}: {report.input_len} tokens in, {report.output_len} out", "bold"), rows())


def push(report: reports.PushReport) -> Page:
    rows = [*_pushed(report), *_checks(report.verification)]
    return Page(text(f"Uploaded {report.repo}", "bold"), rows)


def recipe_list(report: reports.RecipesReport) -> Page:
    def rows() -> Rows:
        descriptions = {recipe.name: recipe.description for recipe in report.recipes}
        for place, names in GROUPS.items():
            yield "", [text(""), text(f"For {place}", "bold")]
            yield from ((name, [text(descriptions[name])]) for name in names if name in descriptions)

    return Page(text("Bundled recipes. Each group begins with its usual choice.", "bold"), rows())


def _line(part: object) -> list[Text]:
    """The line for an optional part of a report."""
    return [] if part is None else [text(str(part))]


def _problems(problems: list[str]) -> Row:
    lines = [text(problem, "red") for problem in problems[:MOST_PROBLEMS]]
    if len(problems) > MOST_PROBLEMS:
        lines.append(text(f"... and {len(problems) - MOST_PROBLEMS} more; --json lists them all."))
    return "Problems", lines


def _quality(report: reports.CompressReport) -> list[Text]:
    if report.quality:
        return [*map(text, report.quality.lines())]
    if report.quality_command:
        command = report.quality_command.replace(shlex.quote(report.output), shlex.quote(_short_path(report.output)), 1)
        return [text("not measured; this measures it:", "yellow"), text(command)]
    if report.dry_run:
        return []
    return [text("not measured, since lowbit has no measure for this model; the errors above are a guide", "yellow")]


def _left_out(names: list[str]) -> list[Text]:
    """The files that were not copied. Those in a subfolder are shown as that folder."""
    return [text(some(dict.fromkeys("".join(name.partition("/")[:2]) for name in names), 30))] if names else []


def _bits_by_block(layers: list[reports.LayerReport]) -> list[Text]:
    """If bit widths differ: a line for each kind of layer, with its bits in each block as one digit."""
    kinds: dict[str, dict[int, str]] = {}
    for layer in layers:
        if layer.bits and (found := block_and_projection(layer.name)):
            block, kind = found
            kinds.setdefault(kind, {})[block] = str(layer.bits)
    if len({bits for blocks in kinds.values() for bits in blocks.values()}) < 2:
        return []
    last, margin = max(map(max, kinds.values())), max(map(len, kinds))
    rows = {kind: "".join(blocks.get(i, ".") for i in range(last + 1)) for kind, blocks in kinds.items()}
    return [
        text(f"bits in blocks 0 to {last}", "dim"),
        *(text(f"{kind:{margin}}  {row}") for kind, row in rows.items()),
    ]


def _is_plain_name(match: reports.Match) -> bool:
    """Whether a pattern names one layer or one stack of experts, as a budget's do, so its matches need no listing."""
    return all(match.pattern in (name, stack_pattern(name)) for name in match.names)


def _pushed(report: reports.PushReport) -> Rows:
    commit = f"{count(len(report.files), 'file')} in {report.commit:.8} on {report.branch}"
    yield "Hub", [text(report.url), text(commit)]
    if report.removed:
        yield "Removed", [text(some(report.removed))]


def _short_path(output: str) -> str:
    return os.path.relpath(output) if Path(output).is_relative_to(Path.cwd()) else output


def _wrote(output: str, dry_run: bool) -> Text:
    return text(f"Dry run: would write {_short_path(output)}" if dry_run else f"Wrote {_short_path(output)}", "bold")


def _bits(report: reports.InspectReport) -> str:
    return f"{report.bits_per_parameter:.2f} bits per parameter in all"


def _contents(report: reports.InspectReport) -> Rows:
    yield "Compressed", [text(str(use)) for use in report.schemes] or [text("nothing")]
    yield "Widths", _bits_by_block(report.layers)
    yield "Worst", _errors({layer.name: layer.error or 0 for layer in report.worst_layers}, "weight")
    dense = []
    for group in report.dense:
        names = condensed(name.removesuffix(".weight") for name in group.names)
        dense.append(text(f"{size(group.bytes)}, {group.reason}: ").append(text(some(names, 1), "dim")))
    yield "Dense", dense
    yield "Cache", _line(report.cache)


def _errors(errors: dict[str, float], kind: str) -> list[Text]:
    return [text(f"{errors[name]:.2%} {kind} error in {name}") for name in sorted(errors, key=lambda n: -errors[n])[:3]]


def _checks(report: reports.VerifyReport) -> Rows:
    for label, check in (("Files", report.files), ("Kernels", report.kernels), ("Source", report.source)):
        yield label, [text(check.status, _COLOURS[check.status]).append(text(f": {check.detail}"))]


def _readers(report: reports.InspectReport) -> Rows:
    for label, loads, style in (("Loads in", True, ""), ("Not in", False, "yellow")):
        readers = (reader for reader in report.readers if reader.loads == loads)
        yield label, [text(str(reader), style) for reader in readers]
    if report.layers and report.tensor_parallel:
        counts = ", ".join(map(str, report.tensor_parallel))
        yield "GPU splits", [text(f"vLLM's tensor-parallel sizes for the language model: {counts}")]


def _commands(report: reports.InspectReport, model: str) -> Row:
    return _SERVE, [text(reader.command_for(model)) for reader in report.readers if reader.command]


class Summary:
    """The Markdown file of `--summary`. Its path is checked before the command runs."""

    def __init__(self, path: str | None, output: str | None, inputs: Sequence[str]) -> None:
        self.path = Path(path) if path else None
        self.output = _real(output) if output else None
        if self.path and (fault := self._path_problem(self.path)):
            raise InputError(f"Cannot write the summary {path}: {fault}. Check the path.")
        if self.path and _is_input(self.path, inputs):
            raise InputError(f"The summary would be appended to {path}, which this command uses. Choose another file.")

    def _path_problem(self, path: Path) -> str | None:
        if self.output and _real(path).parent == self.output:
            is_free = path.suffix.lower() in (".md", ".markdown", ".txt") and path.name.lower() != "readme.md"
            return None if is_free else "in the output, it needs a name of its own that ends in .md"
        if os.path.isdir(path) or not os.path.isdir(path.parent):  # noqa: PTH112 - Path's raises on a long name
            return "it names no file in a folder that exists"
        return None if os.access(path if os.path.lexists(path) else path.parent, os.W_OK) else "it may not be written"

    def add_result(self, page: Page, report: Any) -> None:
        warnings = [text(warning) for warning in report.warnings]
        if failure := self._append(Page(page.headline, [*page.rows, ("Warning", warnings)])):
            raise ResourceError(f"{failure} {outcome}", report=report)

    def add_failure(self, error: LowbitError) -> None:
        if failure := self._append(Page(text(f"Failed with status {error.exit_status}"), [_problems(error.problems)])):
            print_warning(failure)

    def _append(self, page: Page) -> str | None:
        """Append a page. Returns an error message if that failed."""
        if self.path is None:
            return None
        if self.output and _real(self.path).parent == self.output and not self.output.is_dir():
            print_warning(f"The summary {self.path} was not written, since there is no output folder.")
            return None
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(page.markdown())
        except OSError as error:
            return f"Cannot write the summary {self.path}: {error.strerror}."
        return None


def _is_input(path: Path, inputs: Sequence[str]) -> bool:
    """Whether a file is named by an argument, or is one of a model's or data set's own."""
    real = _real(path)
    if not real.is_file() or not real.stat().st_size or is_summary(real):
        return False
    places = {real, *real.parents, _real(path.parent)}  # the last, for a link such as those of the hub's cache
    return not places.isdisjoint(map(_real, filter(None, inputs)))


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises on an unknown user
