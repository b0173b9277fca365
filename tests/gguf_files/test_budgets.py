"""Budgets among llama.cpp's types, and the recipes under 4 bits."""

import gguf
import pytest
import torch

import llama_cpp
import lowbit
import tiny
from lowbit.job.budget import sampled_rows
from lowbit.recipe.load import load_recipe
from lowbit.recipe.schema import Calibration

SHORT = {"samples": 8, "length": 32}


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.06}
    return llama_cpp.save(tmp_path_factory.mktemp("block") / "model", **sizes)


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    (path := tmp_path_factory.mktemp("prose") / "text.txt").write_text("\n".join(llama_cpp.CORPUS[:400]))
    return path


def matrices(folder):
    return {x.name: x for x in gguf.GGUFReader(llama_cpp.gguf_in(folder)).tensors if len(x.shape) > 1}


def shortened(name):
    return load_recipe(name)[1].model_copy(update={"calibration": Calibration(**SHORT)})


def test_a_sample_of_rows_gives_the_loss_of_them_all():
    generator = torch.Generator().manual_seed(0)
    matrix, fisher = (torch.randn(2000, n, generator=generator) for n in (256, 1))
    fisher = (2 * fisher).exp().expand(-1, 8)  # a few rows hold most of the loss

    def loss(matrix, fisher):
        return float(((matrix.round() - matrix).square().view(-1, 8, 32).sum(2) * fisher).sum())

    rows, weighing = sampled_rows(matrix, fisher, 64)
    assert len(rows) == 64 and loss(rows, weighing) == pytest.approx(loss(matrix, fisher), rel=0.05)
    assert loss(*sampled_rows(matrix, 0 * fisher, 64)) == 0


@pytest.mark.parametrize(("recipe", "bits"), [("gguf-q3", 3.3), ("gguf-q2", 2.5)])
def test_a_recipe_takes_the_bits_that_it_says(block, prose, out, recipe, bits, device):
    lowbit.compress(block, shortened(recipe), out, calibration=prose, max_kl="none", device=device)
    found = [tensor for name, tensor in matrices(out).items() if name.startswith("blk.")]
    assert 0.97 * bits < 8 * sum(x.n_bytes for x in found) / sum(x.n_elements for x in found) <= bits
    assert len({x.tensor_type for x in found}) > 1 and lowbit.verify(out, source=block).ok


def test_a_mean_leaves_out_the_widths_that_take_no_narrow_type(narrow, prose, out):
    report = lowbit.compress(narrow, shortened("gguf-q2"), out, calibration=prose, dry_run=True)
    found = {layer.name: layer.bits for layer in report.layers if "proj" in layer.name}
    assert {bits for name, bits in found.items() if "down" not in name} == {4} and found[tiny.DOWN_PROJ] == 2


@pytest.mark.parametrize("stated", [{}, {"head": {"bits": 8}}])
def test_a_size_chooses_for_the_embedding_and_head_unless_the_recipe_does(block, prose, out, stated):
    recipe = {"quantize": {"type": "iq2_xs"}, "calibration": SHORT} | stated
    usual = lowbit.compress(block, recipe, out, dry_run=True)
    size = 5 * usual.bytes // 2
    report = lowbit.compress(block, recipe, out, size=size, calibration=prose, dry_run=True)
    tables = {layer.name: layer.bits for layer in report.layers if "proj" not in layer.name}
    if stated:
        assert tables == {"model.embed_tokens": 3, "lm_head": 8}
    else:
        assert min(tables.values()) > 4 and report.bytes <= size and not any("budget" in x for x in report.warnings)


@pytest.mark.parametrize("type", ["q2_k", "q3_k", "iq4_xs", "iq3_xxs", "iq2_xxs"])
def test_distillation_improves_each_kind_of_type(block, prose, out, type, device):
    recipe = {"quantize": {"type": type}, "calibration": SHORT, "distill": {"steps": 8, "batch": 4, "rate": 4}}
    recipe |= {"embeddings": {"bits": 8}, "head": {"bits": 8}}
    assert lowbit.compress(block, recipe, out, calibration=prose, max_kl="none", device=device).distillation.best_step
    assert lowbit.verify(out, source=block).ok
