"""The forms in which loaded experts run, judged by transformers' own modules."""

import pytest
import torch
from torch import nn

import any_family
import lowbit
import tiny
from lowbit.models.families import EXPERT_SPELLINGS
from lowbit.models.matrix import ExpertLayout, takes_equal_batches
from lowbit.runtime.experts import GroupedExperts, SeparateExperts, group_experts, separate
from lowbit_kernels import WeightOnlyLinear

# Plain; transposed and interleaved, with biases and a gate of its own; no gate; no routing.
CASES = ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4_text"]


def stock_experts(case, device):
    config_class = any_family.transformers.CONFIG_MAPPING[case]
    with torch.device("meta"):
        model = any_family.model_class(case)(config_class.from_dict(any_family.shrink(config_class(), {})))
    module = next(module for module in model.modules() if ExpertLayout.of(module))
    module.to_empty(device=device).bfloat16().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in module.parameters():  # int8 holds these exactly
        parameter.copy_(torch.randint(-100, 100, parameter.shape) / 512)
    return module


def packed(weight):
    scales = torch.full_like(weight[:, :1], 1 / 512)
    return WeightOnlyLinear((weight * 512).to(torch.int8), scales, bits=8)


def dense(weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, False)
    return layer


def loaded(stock, build):
    layout = ExpertLayout.of(stock)
    loop = separate(stock, layout, EXPERT_SPELLINGS[0])
    for parameter, names in layout.leaves(EXPERT_SPELLINGS[0]).items():
        for index, matrix in enumerate(getattr(stock, parameter)):
            matrix = matrix.mT if layout.transposed else matrix
            parts = [matrix[i :: len(names)] for i in range(len(names))]
            for name, part in zip(names, parts if layout.interleaved else matrix.chunk(len(names)), strict=True):
                loop.set_submodule(f"{index}.{name}", build(part.contiguous()))
    return nn.Sequential(loop)


def inputs(stock, tokens, device):
    layout = ExpertLayout.of(stock)
    x = torch.randn(tokens, layout.hidden, device=device).bfloat16()
    weights, choices = torch.rand(tokens, layout.count, device=device).bfloat16().topk(2)
    if not takes_equal_batches(stock):
        return x, choices, weights
    scores = weights.new_zeros(tokens, layout.count).scatter(1, choices, weights)
    return (x.repeat(layout.count, 1) * scores.t().reshape(-1, 1),)


@pytest.mark.parametrize("build", [packed, dense])
@pytest.mark.parametrize("case", CASES)
def test_every_layout_computes_what_transformers_does(case, build, device):
    stock, holder = stock_experts(case, device), loaded(stock_experts(case, device), build)
    group_experts(holder)
    assert isinstance(holder[0], GroupedExperts if build is packed else type(stock))
    for tokens in (1, 5, 70):
        given = inputs(stock, tokens, device)
        assert tiny.distance(holder[0](*given), stock(*given)) < 0.01


def test_the_loop_stays_for_experts_of_two_kinds(device):
    builds = iter([dense] + [packed] * 99)
    stock = stock_experts("qwen3_moe", device)
    holder, given = loaded(stock, lambda weight: next(builds)(weight)), inputs(stock, 9, device)
    group_experts(holder)
    assert isinstance(holder[0], SeparateExperts) and tiny.distance(holder[0](*given), stock(*given)) < 0.01


@pytest.mark.parametrize("recipe", ["rtn4", "w8a8-fp8", "sparse24-magnitude"])
def test_load_runs_experts_on_the_expert_kernel(tmp_path, out, recipe, device):
    lowbit.compress(tiny.save_family(tmp_path / "source", "qwen3_moe"), recipe, out, verify=False)
    lowbit.decompress(out, tmp_path / "dense")
    model = lowbit.load(out, device=device)
    assert all(isinstance(block.mlp.experts, GroupedExperts) for block in model.model.layers)
    assert tiny.distance(model(tiny.IDS.to(device)).logits.cpu(), tiny.logits(tiny.load(tmp_path / "dense"))) < 0.06
