"""The manual's examples and links are true."""

import re
from pathlib import Path

import pytest
import torch
import yaml

from lowbit.formats import FORMATS
from lowbit.formats.microscaled import pack_fp4
from lowbit.quant.grid import TENSOR, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.recipe.load import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_recipes_parse(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            assert anchor in [line.lower().replace(" ", "-") for line in re.findall("(?m)^#+ (.*)", path.read_text())]
    for block in map(yaml.safe_load, re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())):
        assert "jobs" in block or load_recipe(block)


@pytest.mark.parametrize(
    ("format", "codes", "tensor", "stored"),
    [
        ("pack-quantized", [[1, -2, 0, 7, -8, 3, -1, 2]], "weight_packed", "69 f8 b0 a7"),
        ("sparse-24-bitmask", [[0, 5, 0, 7, 2, 3, 0, 0]], "bitmask", "3a"),
        ("bitnet", [[1], [-1], [0], [1]], "weight", "92"),
        ("bitblas", [[1] * 4 + [0] * 8 + [-1] * 4], "qweight", "6b 6b 6b 6b"),
    ],
)
def test_the_worked_examples_of_the_formats(format, codes, tensor, stored):
    codes = torch.tensor(codes, dtype=torch.int8)
    grid = IntGrid(4, TENSOR)
    layer = Layer("layer", *codes.shape, torch.float32, Scheme(grid), format)
    tensors = FORMATS[format].encode(Weights(codes, grid, torch.ones(1, 1), mask=codes != 0), layer)
    assert tensors[tensor].numpy().tobytes().hex(" ") == stored


def test_the_worked_example_of_fp4():
    assert pack_fp4(torch.tensor([[0.5, -6, 3, 0]], dtype=torch.bfloat16)).numpy().tobytes().hex(" ") == "f1 05"
