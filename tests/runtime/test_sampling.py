"""Sampling, judged by transformers' own warpers."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import lowbit
import tiny
from lowbit.runtime.decoding import GraphDecoder, PlainDecoder, Sampling


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(1.0, 1.0, 0), (0.6, 0.9, 0), (2.0, 0.8, 7), (1.0, 1e-9, 0), (1e-6, 1.0, 99)]
)
def test_tokens_come_as_often_as_transformers_would_draw_them(device, temperature, top_p, top_k):
    logits, count = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2, 2000
    draws = torch.arange(count, device=device) / count
    tokens = Sampling(temperature, top_p, top_k).pick(logits.to(device).expand(count, -1), draws)
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        logits = warper(None, logits)
    shares = tokens.flatten().cpu().bincount(minlength=30) / count
    torch.testing.assert_close(shares, logits[0].softmax(0), atol=1.1 / count, rtol=0)
    assert not shares[logits[0].isinf()].any()


def test_a_seed_draws_the_same_on_both_paths(talker, device):
    model, sampling = lowbit.load(talker, device=device), Sampling(1e3, top_k=2, seed=3)
    if device == "cpu":
        model.float()  # in bfloat16, a tie may fall either way
    ids, found = tiny.IDS[:1].to(device), []
    for build in (lambda: PlainDecoder(model, sampling), lambda: GraphDecoder(model, 1, 32, sampling)):
        build().run(ids, torch.ones_like(ids), 5, lambda step: bool(found.append(int(step))))
    assert found[:5] == found[5:]


def test_generate_samples_by_its_options_and_the_generation_config(cli, talker, out, device):
    lowbit.compress(talker, "rtn8", out, verify=False)
    settings = {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "top_k": 20}
    tiny.edit_json(out / "generation_config.json", lambda config: config.update(settings))

    def generate(*options):
        report = cli("generate", out, "--prompt", "w10", "--max-new-tokens", 8, "--device", device, "--json", *options)
        return report.json["token_ids"], report.json["sampling"]

    greedy, drawn = generate(), generate("--sample", "--top-p", 0.95)
    seed = drawn[1]["seed"]
    assert greedy[1] is None and generate("--sample", "--temperature", 0) == greedy
    assert drawn[1] == {"temperature": 3, "top_p": 0.95, "top_k": 20, "seed": seed}
    assert generate("--temperature", 3, "--top-p", 0.95, "--top-k", 20, "--seed", seed) == drawn
    assert len({tuple(generate("--sample", "--seed", seed)[0]) for seed in (1, 2)} | {tuple(greedy[0])}) == 3


@pytest.mark.parametrize(
    ("option", "value"),
    [("--temperature", "-1"), ("--temperature", "nan"), ("--top-p", "0"), ("--top-k", "-2"), ("--seed", "-1")],
)
def test_a_setting_out_of_range(cli, talker, option, value):
    result = cli("generate", talker, "--prompt", "w5", f"{option}={value}")
    assert result.status == 2 and f"{option} must be" in result.err
