"""Compress a tiny model of every family, and hold each claim of the report against stock transformers.

`python tests/sweep.py [TYPE...]` prints a line for each. With no type, it also writes docs/families.md.
"""

import argparse
import re
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import transformers

import any_family
import lowbit
from any_family import drift, logits, stock

PAGE = Path(__file__).parents[1] / "docs/families.md"
INTRODUCTION = """\
# Families

`make sweep` writes this page. It compresses a tiny random model of each type in transformers {version} with `rtn8`.
For every type below, `lowbit.load` then agrees with transformers on the decompressed model, and the report's verdict on
transformers is what transformers really does. The verdict on vLLM 0.35 is read from its source.
[Sources](sources.md#families) says what happens to a type that is not here.
"""
BESIDE_THE_BLOCKS = re.compile("embedding|head|tower|norms")


@dataclass
class Outcome:
    share: float = 0  # of the weights in the language model's blocks that are compressed
    transformers: bool = False
    vllm: bool = False
    refused: bool = False

    @property
    def heading(self):
        if self.refused:
            return "Refused, with the reason"
        readers = [name for name, loads in (("transformers", self.transformers), ("vLLM", self.vllm)) if loads]
        extent = "Compressed" if self.share >= 0.6 else "Partly compressed"
        return f"{extent}, and loads in {' and '.join(readers) or 'lowbit alone'}"


def judge(case, source, scratch, recipe="rtn8", **options):
    """Raises if a claim is false, or if lowbit's own model or its decompressed copy is wrong."""
    output, expanded = scratch / "output", scratch / "dense"
    try:
        report = lowbit.compress(source, recipe, output, device="cpu", **options)
    except lowbit.InputError:
        return Outcome(refused=True)
    lowbit.decompress(output, expanded, device="cpu")
    expected = logits(stock(case, expanded))
    from_weights = drift(expected, logits(stock(case, source)))
    if report.bits_per_weight >= 8 and "fp8" not in report.schemes[0].scheme:
        assert from_weights < 0.15
    else:
        any_family.assert_follows_source(expected, case, source, report.schemes)
    from_inputs = max(0.3, 1.5 * from_weights) if report.bits_per_weight >= 8 else 0.3  # `expected` rounds none
    limit = from_inputs if "activations" in report.schemes[0].scheme else 0.1
    assert drift(logits(lowbit.load(output, device="cpu")), expected) < limit

    verdicts = {reader.name: reader for reader in report.readers}
    try:
        found = logits(stock(case, output))
    except Exception:  # `stock` raises too where it leaves weights random, which no output may let it do
        if verdicts["transformers"].loads:
            raise
    else:
        assert verdicts["transformers"].loads, f"it loads, and the report says: {verdicts['transformers']}"
        assert drift(found, expected) < limit
    assert not any(reader.silently_wrong for reader in report.readers)
    assert verdicts["transformers"].evidence != "untested" or "bitmask" in report.schemes[0].format

    compressed = sum(layer.shape[0] * layer.shape[1] for layer in report.layers)
    dense = sum(group.bytes // 2 for group in report.dense if not BESIDE_THE_BLOCKS.search(group.reason))
    return Outcome(compressed / (compressed + dense), verdicts["transformers"].loads, verdicts["vLLM"].loads)


def page(outcomes):
    sections = [INTRODUCTION.format(version=transformers.__version__.rpartition(".")[0])]
    for heading in sorted({outcome.heading for outcome in outcomes.values()}, key=lambda text: (text[0], -len(text))):
        cases = [case for case, outcome in outcomes.items() if outcome.heading == heading]
        names = textwrap.fill(", ".join(cases), 120, break_on_hyphens=False)
        sections.append(f"## {heading} ({len(cases)})\n\n{names}\n")
    return "\n".join(sections)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="TYPE")
    parser.add_argument("--recipe", default="rtn8")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes, wrong = {}, []
    for case in options.cases or any_family.CASES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                source = any_family.save(Path(scratch, "source"), case)
                assert drift(logits(stock(case, source)), logits(stock(case, source))) == 0
            except Exception:
                print(f"{case:32} no tiny model of it runs", flush=True)
                continue
            try:
                outcomes[case] = judge(case, source, Path(scratch), options.recipe)
                print(f"{case:32} {outcomes[case].heading}", flush=True)
            except Exception as error:
                wrong.append(case)
                print(f"{case:32} WRONG: {error!r:.200}", flush=True)
    print(f"{len(outcomes)} right, {len(wrong)} wrong", *wrong)
    if not (options.cases or wrong) and options.recipe == "rtn8":
        PAGE.write_text(page(outcomes))
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
