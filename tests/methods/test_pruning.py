import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit.formats import FORMATS
from lowbit.methods import PRUNERS
from lowbit.methods import gptq as gptq_module
from lowbit.methods.gptq import Statistics
from lowbit.quant.scheme import PRUNED, Layer
from lowbit.quant.weights import Weights, keep_largest


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def statistics(x):
    gathered = Statistics.empty(x.shape[1], x.device, with_hessian=True)
    for part in x.split(100):
        gathered.add(part)
    return gathered


@given(st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_ties_go_to_the_earlier_column(scores):
    kept = sorted(range(4), key=lambda i: -scores[i])[:2]
    assert keep_largest(torch.tensor([scores])).tolist() == [[i in kept for i in range(4)]]


@given(st.integers(1, 5), st.integers(1, 9), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_the_bitmask_is_lowest_bit_first_and_round_trips(rows, groups, dtype):
    matrix, mask = PRUNERS["magnitude"].run(random(rows, 4 * groups, seed=groups).round().to(dtype), None)
    format, layer = FORMATS["sparse-24-bitmask"], Layer("layer", *matrix.shape, dtype, PRUNED, "")
    tensors = format.encode(Weights(matrix, mask=mask), layer)
    for row, stored in zip(mask.tolist(), tensors["bitmask"], strict=True):
        assert int.from_bytes(stored.numpy().tobytes(), "little") == sum(bit << i for i, bit in enumerate(row))
    assert torch.equal(tensors["compressed"].flatten(), matrix[mask])
    assert torch.equal(format.decode(tensors, layer).codes, matrix)


def test_each_method_beats_the_simpler_one_on_output_error(device):
    x = (random(2000, 40) @ random(40, 160, seed=1) + random(2000, 160, seed=2)) * random(160, seed=3).exp()
    x, matrix = x.to(device), random(24, 160, seed=4).to(device)
    errors = []
    for method in ("magnitude", "wanda", "sparsegpt"):
        pruned, mask = PRUNERS[method].run(matrix, statistics(x))
        assert (mask.view(-1, 4).sum(1) == 2).all() and not pruned[~mask].any()
        errors.append(float((x @ (pruned - matrix).t()).norm()))
    assert errors[0] > 1.5 * errors[1] > 2 * errors[2]


def test_sparsegpt_finds_the_best_pair_and_the_best_values_for_one_group(monkeypatch):
    monkeypatch.setattr(gptq_module, "DAMPING", 1e-7)
    x, matrix = random(200, 4) @ random(4, 4, seed=1), random(30, 4, seed=2)
    pruned, _ = PRUNERS["sparsegpt"].run(matrix, statistics(x))
    x, wanted = x.double(), x.double() @ matrix.double().t()
    fits = (
        x[:, pair] @ torch.linalg.lstsq(x[:, pair], wanted).solution for pair in itertools.combinations(range(4), 2)
    )
    best = torch.stack([(fit - wanted).norm(dim=0) for fit in fits]).amin(0)
    torch.testing.assert_close((x @ pruned.double().t() - wanted).norm(dim=0), best, rtol=1e-2, atol=0)


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_singular_inputs(method):
    matrix = random(8, 64)
    for x in (random(1, 64), random(50, 1).expand(50, 64), random(50, 64) * (torch.arange(64) < 5)):
        pruned, mask = PRUNERS[method].run(matrix, statistics(x))
        assert pruned.abs().max() < 100 and (mask.view(-1, 4).sum(1) == 2).all()
    assert torch.equal(
        PRUNERS[method].run(matrix, statistics(torch.zeros(9, 64)))[0], PRUNERS["magnitude"].run(matrix, None)[0]
    )
