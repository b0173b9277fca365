"""Mixtures of experts: their statistics, the fold through their router, and the layers that they share."""

import pytest
import torch

import lowbit
import tiny
from lowbit.api.common import open_output
from lowbit.calibration.blocks import mixtures_of
from lowbit.calibration.experts import BORROWED_WEIGHT, ExpertInputs, Routing
from lowbit.checkpoint.data import CPU
from lowbit.runtime.lazy_model import LazyModel

ROUTER = "model.layers.0.block_sparse_moe.gate"


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.add_tokenizer(tiny.save(tmp_path_factory.mktemp("models") / "mixtral", "mixtral"))


def test_an_expert_sees_its_own_tokens_by_their_weights_and_a_rare_one_borrows_others(mixtral):
    lazy = LazyModel(open_output(mixtral)[0], CPU)
    lazy.load(lazy.contents[0])
    (mixture,) = mixtures_of(lazy, lazy.linears(0, lazy.survey.compressible))
    generator, width = torch.Generator().manual_seed(0), mixture.module.layout.hidden
    x, gains, importance = (torch.rand(3 * width, columns, generator=generator) for columns in (width, 1, 1))
    inputs = ExpertInputs(mixture, Routing(x, torch.zeros_like(gains).long(), gains), None, importance[:, 0])
    (common, down), (rare, _) = mixture.layers[:2]
    seen = dict(inputs.in_turn(dict.fromkeys([*common, down, *rare], True)))
    assert seen[common[0]] is seen[common[1]] and seen[rare[0]].tokens == 2 * width
    inner = mixture.module.inner(0, x)
    assert tiny.distance(seen[common[0]].hessian, (x * gains * importance).t() @ x) < 0.01
    assert tiny.distance(seen[down].hessian, (inner * gains * importance).t() @ inner) < 0.02
    assert tiny.distance(seen[rare[0]].hessian, BORROWED_WEIGHT * 2 / 3 * seen[common[0]].hessian) < 0.2


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_the_experts_inputs_are_equalized_through_the_router(mixtral, text, tmp_path, out, device, method):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", "mixtral"))
    norm = "model.layers.0.post_attention_layernorm.weight"
    tiny.edit_tensors(source, lambda tensors: tensors[norm][:4].mul_(8))
    recipe = {"equalize": True, "quantize": {"method": method, "bits": 8}, "calibration": {"samples": 4, "length": 32}}
    report = lowbit.compress(source, recipe, out, calibration=text, device=device)
    before, after = tiny.tensors(source), tiny.tensors(out)
    assert not any("Not equalized" in warning for warning in report.warnings)
    assert (after[norm] / before[norm])[:4].max() < 0.7 and after[f"{ROUTER}.weight"].dtype == before[norm].dtype
    assert tiny.distance(*(x[f"{ROUTER}.weight"].float() * x[norm].float() for x in (after, before))) < 0.005
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.05
    assert lowbit.verify(out, source=source).ok


def test_a_bundled_recipe_gives_a_mixtures_shared_layers_more_bits(mixtral, talker, out):
    def widths(source):
        layers = lowbit.compress(source, "rtn4-hq", out, dry_run=True).layers
        return {(".experts." in layer.name, layer.scheme[:4]) for layer in layers}

    assert widths(mixtral) == {(True, "int4"), (False, "int8")} and widths(talker) == {(False, "int4")}
