"""Reports as people read them: a headline, then labelled rows."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from lowbit.cli.page import Page, Row, problem_row
from lowbit.cli.terminal import text
from lowbit.reporting.wording import condensed, count, size, some

if TYPE_CHECKING:  # they need pydantic, which --help should not wait for
    from lowbit.reporting.reports import (
        BenchReport,
        CompressReport,
        DecompressReport,
        EvaluateReport,
        InspectReport,
        PushReport,
        RecipesReport,
        VerifyReport,
    )

Rows = Iterator[Row]
_COLOURS = {"passed": "green", "failed": "bold red", "not checked": "yellow"}


def compress(report: CompressReport) -> Page:
    def rows() -> Rows:
        share = report.bytes / report.source_bytes
        yield "Size", [text(f"{size(report.source_bytes)} -> {size(report.bytes)} ({share:.0%}), {_bits(report)}")]
        yield from _contents(report)
        yield "Matched", [text(f"{m.pattern}: {some(condensed(m.names))} ({len(m.names)})") for m in report.matches]
        yield "Not copied", [text(some(report.left_out))] * bool(report.left_out)
        if report.verification:
            yield from _checks(report.verification)
        elif not report.dry_run:
            yield "Verified", [text("nothing, and no kernel ran (--no-verify)", "yellow")]
        if report.quality:
            yield "Quality", [*map(text, report.quality.lines())]
        yield from _readers(report)
        yield "Resumed", [text(f"reused {report.resumed} of an earlier run")] * bool(report.resumed)
        if report.pushed:
            yield from _pushed(report.pushed)
        yield from _warnings(report.warnings)

    return Page(_wrote(report.output, report.dry_run), rows())


def verify(report: VerifyReport) -> Page:
    worst = _errors(report.source.errors, "weight")
    rows = [*_checks(report), ("Worst", worst), problem_row(report.problems), *_warnings(report.warnings)]
    if not report.ok:
        return Page(text("Verification failed", "bold red"), rows)
    return Page(
        text("Verified" if report.kernels.status == "passed" else "Verified, but for the kernels", "bold"), rows
    )


def inspect(report: InspectReport) -> Page:
    headline = text(f"{count(report.parameters, 'parameter')} in {size(report.bytes)}, {_bits(report)}", "bold")
    return Page(headline, [*_contents(report), *_readers(report), *_warnings(report.warnings)])


def decompress(report: DecompressReport) -> Page:
    sizes = text(f"{size(report.source_bytes)} -> {size(report.bytes)}, {count(report.layers, 'layer')} expanded")
    return Page(_wrote(report.output, report.dry_run), [("Size", [sizes]), *_warnings(report.warnings)])


def evaluate(report: EvaluateReport) -> Page:
    headline = text(f"KL {report.kl:.4f}", "bold" if report.ok else "bold red")
    if report.max_kl is not None:
        headline.append(f" is {'within' if report.ok else 'past'} the limit of {report.max_kl:g}")
    worst = _errors(report.output_errors, "output")
    return Page(headline, [("Quality", [*map(text, report.lines())]), ("Worst", worst), *_warnings(report.warnings)])


def bench(report: BenchReport) -> Page:
    def rows() -> Rows:
        models = {"packed": report.compressed} | ({"dense": report.dense} if report.dense else {})
        yield (
            "Weights",
            [text(f"{name:6} {size(m.weight_bytes):>9} on the GPU, {m.path} path") for name, m in models.items()],
        )
        for timings in zip(*(model.timings for model in models.values()), strict=True):
            lines = [
                f"{name:6} {t.seconds:7.3f} s {t.tokens_per_second:9,.0f} tokens/s {size(t.peak_bytes):>9} peak"
                for name, t in zip(models, timings, strict=True)
            ]
            lines[0] += f"  {timings[-1].seconds / timings[0].seconds:.2f}x" * bool(report.dense)
            yield f"Batch {timings[0].batch}", [*map(text, lines)]
        yield from _warnings(report.warnings)

    return Page(text(f"{report.device}: {report.input_len} tokens in, {report.output_len} out", "bold"), rows())


def push(report: PushReport) -> Page:
    rows = [*_pushed(report), *_checks(report.verification), *_warnings(report.warnings)]
    return Page(text(f"Uploaded {report.repo}", "bold"), rows)


def recipe_list(report: RecipesReport) -> Page:
    return Page(text("Bundled recipes", "bold"), ((r.name, [text(r.description)]) for r in report.recipes))


def _pushed(report: PushReport) -> Rows:
    yield (
        "Hub",
        [text(report.url), text(f"{count(len(report.files), 'file')} in {report.commit:.8} on {report.branch}")],
    )
    yield "Removed", [text(some(report.removed))] * bool(report.removed)


def _wrote(output: str, dry_run: bool) -> Text:
    shown = os.path.relpath(output) if Path(output).is_relative_to(Path.cwd()) else output
    return text(f"Dry run: would write {shown}" if dry_run else f"Wrote {shown}", "bold")


def _bits(report: InspectReport) -> str:
    return f"{report.bits_per_parameter:.2f} bits per parameter in all"


def _contents(report: InspectReport) -> Rows:
    yield "Compressed", [text(str(use)) for use in report.schemes] or [text("nothing")]
    yield "Worst", _errors({layer.name: layer.error or 0 for layer in report.worst_layers}, "weight")
    dense = []
    for group in report.dense:
        names = condensed(name.removesuffix(".weight") for name in group.names)
        dense.append(text(f"{size(group.bytes)}, {group.reason}: ").append(text(some(names, 1), "dim")))
    yield "Dense", dense


def _errors(errors: dict[str, float], kind: str) -> list[Text]:
    return [text(f"{errors[name]:.2%} {kind} error in {name}") for name in sorted(errors, key=lambda n: -errors[n])[:3]]


def _checks(report: VerifyReport) -> Rows:
    for label, check in (("Files", report.files), ("Kernels", report.kernels), ("Source", report.source)):
        yield label, [text(check.status, _COLOURS[check.status]).append(text(f": {check.detail}"))]


def _readers(report: InspectReport) -> Rows:
    for label, loads, style in (("Loads in", True, ""), ("Not in", False, "yellow")):
        readers = (reader for reader in report.readers if reader.loads == loads)
        yield label, [text(str(reader), style) for reader in readers]
    counts = ", ".join(map(str, report.tensor_parallel))
    yield "GPU splits", [text(f"tensor-parallel sizes that cut no group: {counts}")] * bool(report.layers)


def _warnings(warnings: list[str]) -> Rows:
    yield "Warning", [text(warning, "bold yellow") for warning in warnings]
