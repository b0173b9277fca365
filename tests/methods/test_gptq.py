import pytest
import torch

import lowbit
import tiny
from lowbit.methods import solver
from lowbit.methods.gptq import gptq
from lowbit.methods.rtn import round_to_nearest
from lowbit.methods.statistics import Statistics
from lowbit.quant.scheme import Layer, Scheme

SMALL = {"samples": 24, "length": 64}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def problem(scheme, device="cpu", columns=192):
    x = (random(900, 40) @ random(40, columns, seed=1) + random(900, columns, seed=2)) * random(columns, seed=3).exp()
    layer = Layer("layer", 70, columns, torch.bfloat16, scheme, "", torch.bfloat16)
    return x.to(device), random(70, columns, seed=4).to(device), layer


def statistics(x, dense=None):
    gathered = Statistics.empty(x.shape[1], x.device, with_hessian=True)
    gathered.add(x, dense)
    return gathered


@pytest.mark.parametrize("symmetric", [True, False])
def test_it_is_the_papers_algorithm_in_float64(symmetric, device):
    x, matrix, layer = problem(Scheme("int", 3, 32, symmetric), device)
    found = gptq(matrix, layer, statistics(x), None, False)
    hessian, weights = x.double().t() @ x.double(), matrix.double()
    inverse = torch.linalg.inv(hessian + solver.DAMPING * hessian.diagonal().mean() * torch.eye(192, device=device))
    codes = torch.empty_like(found.codes)
    for i in hessian.diagonal().argsort(descending=True).tolist():
        scale, zero = found.scales[:, i // 32].double(), 0 if symmetric else found.zeros[:, i // 32]
        codes[:, i] = ((weights[:, i] / scale).round() + zero).clamp(-4, 3)
        weights -= torch.outer(weights[:, i] - (codes[:, i] - zero) * scale, inverse[i] / inverse[i, i])
        inverse -= torch.outer(inverse[:, i], inverse[i] / inverse[i, i])
    assert (codes == found.codes).all(1).float().mean() > 0.9  # a near-tie changes the rest of its row


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int", 4, 64), Scheme("int", 8, "tensor", activations="token"), Scheme("fp8", 8, "channel")],
    ids=str,
)
def test_it_beats_rounding_to_nearest(scheme, device):
    x, matrix, layer = problem(scheme, device, columns=1216)
    results = gptq(matrix, layer, statistics(x), None, True), round_to_nearest(matrix, layer)
    ours, plain = ((x @ (weights.dense() - matrix).t()).norm() for weights in results)
    assert ours < 0.6 * plain


def test_aiming_makes_up_for_inputs_that_have_drifted():
    dense, matrix, layer = problem(Scheme("int", 8, 32))
    x = dense * 0.8
    aimed, plain = (gptq(matrix, layer, statistics(x, target), None, False).dense() for target in (dense, None))
    assert (x @ aimed.t() - dense @ matrix.t()).norm() < 0.6 * (x @ plain.t() - dense @ matrix.t()).norm()


def test_singular_inputs():
    _, matrix, layer = problem(Scheme("int", 4, 32))
    for x in (torch.zeros(9, 192), random(1, 192), random(50, 192) * (torch.arange(192) < 5)):
        assert gptq(matrix, layer, statistics(x, x), None, False).error(matrix) < 0.2


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3", "opt", "qwen3_moe"])
def test_stock_transformers_finds_it_closer_than_rtn(tmp_path, kind, device):
    source = tiny.save(tmp_path / "source", kind, **tiny.FAMILIES[kind] | {"initializer_range": 0.1, "init_std": 0.1})
    expected, distances = tiny.logits(tiny.load(source)), {}
    for method in ("rtn", "gptq"):
        recipe = {"equalize": True, "quantize": {"method": method, "bits": 3}, "calibration": SMALL}
        lowbit.compress(source, recipe, tmp_path / method, device=device)
        distances[method] = tiny.distance(tiny.logits(tiny.load(tmp_path / method)), expected)
    assert distances["gptq"] < distances["rtn"]
    assert lowbit.verify(tmp_path / "gptq", source=source).ok
    assert not any("g_idx" in name for name in tiny.tensors(tmp_path / "gptq"))


@pytest.mark.parametrize("quantize", [{"symmetric": False}, {"type": "fp8", "activations": "tensor"}])
def test_pruned_weights_stay_zero(talker, out, quantize, device):
    recipe = {"prune": {"refine": 1}, "equalize": True, "quantize": quantize | {"method": "gptq"}}
    lowbit.compress(talker, recipe | {"calibration": SMALL}, out, device=device)
    assert all((matrix.view(-1, 4) == 0).sum(1).min() >= 2 for matrix in tiny.decoded(out).values())


def test_remembering_finished_parts_changes_nothing(talker, tmp_path, monkeypatch):
    recipe = {"quantize": {"method": "gptq"}, "calibration": SMALL}
    lowbit.compress(talker, recipe, tmp_path / "a")
    monkeypatch.setattr("lowbit.calibration.blocks.OutputCache.remember", lambda *_: None)
    lowbit.compress(talker, recipe, tmp_path / "b")
    assert tiny.contents(tmp_path / "a") == tiny.contents(tmp_path / "b")


def test_an_expert_that_no_token_reaches_is_rounded_to_nearest(tmp_path, out):
    source = tiny.save(tmp_path / "source", "mixtral", num_local_experts=16, num_experts_per_tok=1)
    report = lowbit.compress(source, {"quantize": {"method": "gptq"}, "calibration": {"samples": 2, "length": 4}}, out)
    assert "No calibration token reached" in report.warnings[-1]
