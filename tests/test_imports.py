"""Imports point the way that data flows."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import only from the rows above its own.
ORDER = [
    "version errors quant",
    "reporting",
    "checkpoint methods",
    "recipe models",
    "formats",
    "targets",
    "sources",
    "plan runtime",
    "calibration",
    "training",
    "run hub",
    "verification",
    "api",
    "cli",
    "__init__ __main__",
]
RANK = {part: rank for rank, row in enumerate(ORDER) for part in row.split()}


def imports(package):
    for path in package.rglob("*.py"):
        part = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_each_part_imports_only_earlier_ones():
    found = {(part, name[1]) for part, name in imports(ROOT / "compressor/lowbit") if name[0] == "lowbit" and name[1:]}
    assert not {(part, other) for part, other in found if other != part and RANK[other] >= RANK[part]}
    assert ("formats", "methods") not in found


def test_only_the_command_line_knows_the_terminal():
    assert {part for part, name in imports(ROOT / "compressor/lowbit") if name[0] in ("typer", "rich")} == {"cli"}


def test_the_kernels_know_nothing_of_the_compressor():
    assert not {name[0] for _, name in imports(ROOT / "kernels/lowbit_kernels")} & {"lowbit", "transformers"}
