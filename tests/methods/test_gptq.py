from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention

import lowbit
import tiny
from lowbit.calibration.blocks import OutputCache
from lowbit.methods import gptq as gptq_module
from lowbit.methods.gptq import Statistics, gptq
from lowbit.methods.rtn import round_to_nearest
from lowbit.quant.grid import CHANNEL, TENSOR, Block, FP8Grid, IntGrid
from lowbit_kernels import KernelError, feedback

SMALL = {"samples": 24, "length": 64}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def problem(grid, device="cpu", columns=192):
    x = (random(900, 40) @ random(40, columns, seed=1) + random(900, columns, seed=2)) * random(columns, seed=3).exp()
    return x.to(device), random(70, columns, seed=4).to(device), replace(grid, scale_dtype=torch.bfloat16)


def statistics(x, dense=None):
    gathered = Statistics.empty(x.shape[1], x.device, with_hessian=True)
    gathered.add(x, dense)
    return gathered


@pytest.mark.parametrize("symmetric", [True, False])
def test_it_is_the_papers_algorithm_in_float64(symmetric, device):
    x, matrix, grid = problem(IntGrid(3, Block(1, 32), zero_points=not symmetric), device)
    found = gptq(matrix, grid, statistics(x), None, False)
    hessian, weights = x.double().t() @ x.double(), matrix.double()
    inverse = torch.linalg.inv(
        hessian + gptq_module.DAMPING * hessian.diagonal().mean() * torch.eye(192, device=device)
    )
    codes = torch.empty_like(found.codes)
    for i in hessian.diagonal().argsort(descending=True).tolist():
        scale, zero = found.scales[:, i // 32].double(), 0 if symmetric else found.zeros[:, i // 32]
        codes[:, i] = ((weights[:, i] / scale).round() + zero).clamp(-4, 3)
        weights -= torch.outer(weights[:, i] - (codes[:, i] - zero) * scale, inverse[i] / inverse[i, i])
        inverse -= torch.outer(inverse[:, i], inverse[i] / inverse[i, i])
    assert (codes == found.codes).all(1).float().mean() > 0.9  # a near-tie changes the rest of its row


@pytest.mark.parametrize(
    "grid",
    [IntGrid(4, Block(1, 64)), IntGrid(8, TENSOR), FP8Grid(8, CHANNEL)],
    ids=lambda grid: grid.name,
)
def test_it_beats_rounding_to_nearest(grid, device):
    x, matrix, grid = problem(grid, device, columns=1216)
    results = gptq(matrix, grid, statistics(x), None, True), round_to_nearest(matrix, grid)
    ours, plain = ((x @ (weights.dense() - matrix).t()).norm() for weights in results)
    assert ours < 0.6 * plain


def test_it_makes_up_for_inputs_that_have_drifted():
    dense, matrix, grid = problem(IntGrid(8, Block(1, 32)))
    x = dense * 0.8
    aimed, plain = (gptq(matrix, grid, statistics(x, target), None, False).dense() for target in (dense, None))
    assert (x @ aimed.t() - dense @ matrix.t()).norm() < 0.6 * (x @ plain.t() - dense @ matrix.t()).norm()


def test_singular_inputs():
    _, matrix, grid = problem(IntGrid(4, Block(1, 32)))
    for x in (torch.zeros(9, 192), random(1, 192), random(50, 192) * (torch.arange(192) < 5)):
        assert gptq(matrix, grid, statistics(x, x), None, False).error(matrix) < 0.2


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


def test_caching_finished_parts_saves_their_work_and_changes_nothing(talker, text, tmp_path, monkeypatch):
    def attention_runs(name):
        runs.clear()
        recipe = {"quantize": {"method": "gptq"}, "calibration": SMALL}
        lowbit.compress(talker, recipe, tmp_path / name, calibration=text)
        return len(runs)

    monkeypatch.setattr("lowbit.calibration.walks._BATCH_VALUES", {"cpu": 1, "cuda": 1})
    runs, forward = [], LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", lambda *args, **kwargs: runs.append(1) or forward(*args, **kwargs))
    cached = attention_runs("cached")
    monkeypatch.setattr(OutputCache, "cache_finished", lambda *_: None)
    assert attention_runs("plain") - cached == 2 * SMALL["samples"] * 2  # two passes over the samples, in two blocks
    assert tiny.contents(tmp_path / "cached") == tiny.contents(tmp_path / "plain")


def test_a_failing_kernel_is_not_hidden(monkeypatch):
    def fail(*_):
        raise KernelError("it does not compile")

    monkeypatch.setattr(feedback, "runs_on", lambda device: True)
    monkeypatch.setattr(feedback, "launch", fail)
    x, matrix, grid = problem(IntGrid(4, Block(1, 32)))
    with pytest.raises(KernelError, match="does not compile"):
        gptq(matrix, grid, statistics(x), None, False)


def test_noise_in_a_few_tokens_does_not_move_the_weights():
    generator = torch.Generator().manual_seed(0)
    x, noise, matrix = (torch.randn(64, 64, generator=generator) for _ in range(3))
    inputs = Statistics.empty(64, x.device, with_hessian=True)
    inputs.add(x, dense=x + 0.1 * noise)
    assert torch.equal(inputs.target(matrix), matrix)
