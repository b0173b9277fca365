"""The wheel carries everything that the checkout has."""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_the_main_job_away_from_the_checkout(llama, tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("lowbit-*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if "-" not in path.name} == {"lowbit", "lowbit_kernels", "lowbit_vllm"}
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert installed.entry_points.select(group="vllm.general_plugins")["lowbit"].value == "lowbit_vllm:register"
    script = f"""
import lowbit, lowbit.recipe.bundled, lowbit_kernels.compiler
assert lowbit.compress({str(llama)!r}, "rtn4.yaml").ok
print(*lowbit.recipe.bundled.bundled_recipes().values(), *lowbit_kernels.compiler.SOURCE_FOLDER.iterdir(), sep="\\n")
"""
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}
    )
    found = [Path(line) for line in printed.decode().splitlines()]
    assert all(path.is_relative_to(site) for path in found)
    assert {path.name for path in found} == {p.name for p in (*ROOT.glob("recipes/*"), *ROOT.glob("kernels/*/cuda/*"))}
