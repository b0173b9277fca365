"""Imports point the way that data flows."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from lowbit.sources import CONTAINERS

ROOT = Path(__file__).parents[1]
# A part may import only from the rows above its own.
ORDER = [
    "version errors",
    "quant reporting",
    "checkpoint methods",
    "workers recipe formats",
    "models",
    "readers equalize",
    "targets",
    "sources",
    "plan runtime hub",
    "data",
    "calibration",
    "training verification",
    "job",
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


def test_no_modules_import_one_another_in_a_circle():
    """An import inside a function counts too. The package's own `__init__` only lists the public names."""
    files = {
        ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): path
        for top, package in [("compressor", "lowbit"), ("kernels", "lowbit_vllm"), ("kernels", "lowbit_kernels")]
        for path in (ROOT / top / package).rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in files:
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in files else node.module for name in inner}
    graphlib.TopologicalSorter(graph | {"lowbit": set()}).prepare()


def names_in(node):
    """The identifiers and strings of a piece of code, as lower-case letters alone."""
    for part in ast.walk(node):
        for field in ("id", "attr", "value", "name", "module"):
            if isinstance(text := getattr(part, field, None), str):
                yield re.sub("[^a-z0-9]", "", text.lower())


def decisions(tree):
    """Every piece of code that could choose a path: a condition, a comparison, a lookup or an import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
            yield node.test
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.Dict):
            yield from filter(None, node.keys)
        elif isinstance(node, ast.Compare | ast.BoolOp | ast.MatchValue | ast.MatchClass | ast.Attribute) or (
            isinstance(node, ast.ImportFrom) and node.module.startswith(("lowbit.targets.", "lowbit.formats."))
        ):
            yield node


@pytest.mark.parametrize("part", ["recipe", "plan", "job", "api", "methods", "hub"])
def test_only_a_container_s_own_code_branches_on_its_name(part):
    """Those are left out whose name is also that of a number type or a method."""
    containers = {container.name.replace("-", "") for container in CONTAINERS} - {"mxfp4", "fp8", "gptq"}
    assert {"gguf", "bitnet", "bitblas", "compressedtensors"} <= containers
    found = {
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "compressor/lowbit" / part).rglob("*.py")
        for node in decisions(ast.parse(path.read_text()))
        if any(container in name for name in names_in(node) for container in containers)
    }
    assert not found
