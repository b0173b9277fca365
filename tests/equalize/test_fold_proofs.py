"""What tracing must find, and what it must refuse, on models that have no weights."""

import re

import pytest
import torch
import transformers
from torch import nn

import tiny
from lowbit.equalize.proofs import prove_folds
from lowbit.equalize.tracing import Untraceable


def on_meta(kind, **settings):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))


def producers(model):
    return {fold.producer.split(".")[-2] for fold in prove_folds(model)}


class Probe(nn.Module):
    """A block whose `up` reaches `down` through `between`."""

    config = transformers.PreTrainedConfig()
    all_tied_weights_keys = {}  # noqa: RUF012

    def __init__(self, between):
        super().__init__()
        with torch.device("meta"):
            self.embed = nn.Embedding(16, 24)
            self.layers = nn.ModuleList([nn.ModuleDict({"up": nn.Linear(24, 32), "down": nn.Linear(32, 24)})])
        self.between = between

    def forward(self, input_ids, use_cache):
        return self.layers[0].down(self.between(self.layers[0].up(self.embed(input_ids))))


BETWEEN = {
    "nothing": (lambda x: x, 1),
    "relu": (torch.relu, 1),
    "relu squared": (lambda x: x.relu().square(), 2),
    "a sum over tokens": (lambda x: x.cumsum(1), 1),
    "a clamp that ordinary values miss": (lambda x: x.clamp(-500, 500), None),
    "a soft cap that no list names": (lambda x: 300 * torch.atan(x / 300), None),
    "a bend that large values miss": (lambda x: nn.functional.elu(x / 100), None),
    "a shift": (lambda x: x + 1e-3, None),
    "a small leak between channels": (lambda x: x + 1e-4 * x.roll(1, -1), None),
    "another order": (lambda x: x.flip(-1), None),
    "a choice that few tokens do not show": (lambda x: x * (x.sum(-1).argsort() < 100)[..., None], None),
    "a branch on a value": (lambda x: x if x.max().item() < 1e9 else 0 * x, None),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_only_what_commutes_with_scaling_is_proven(case):
    between, power = BETWEEN[case]
    assert [fold.power for fold in prove_folds(Probe(between))] == ([power] if power else [])


def test_code_that_fails_on_stand_ins_is_reported():
    with pytest.raises(Untraceable, match="fails on stand-in weights"):
        prove_folds(Probe(lambda x: x.view(5, 7)))


def test_a_matrix_that_text_does_not_reach_may_be_a_consumer_too():
    model = Probe(lambda x: x)
    model.layers[0]["for_images"] = nn.Linear(32, 8, device="meta")
    assert not prove_folds(model)


NORMS = {"input_layernorm", "post_attention_layernorm"}
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["full_attention"] * 4, "head_dim": 16}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("olmo", {}, {"v_proj", "up_proj"}),
        ("olmo", {"clip_qkv": 100.0}, {"up_proj"}),
        ("olmo2", {}, {"v_proj", "up_proj"}),  # its norms feed the residual stream, and q and k
        ("gpt_oss", {"num_local_experts": 4}, {*NORMS, "v_proj"}),  # its experts clamp
        ("gemma4_text", SHARED_KV, {"input_layernorm", "pre_feedforward_layernorm", "up_proj"}),
        ("opt", {"do_layer_norm_before": False, "activation_function": "gelu"}, {"v_proj"}),
    ],
)
def test_clamps_norms_and_shared_values_stop_a_fold(kind, settings, expected):
    assert producers(on_meta(kind, **tiny.SIZES | settings)) == expected


def test_blocks_of_a_671b_model_are_traced_at_their_real_size():
    folds = prove_folds(on_meta("deepseek_v3", num_hidden_layers=4))
    last = {re.sub(r".*\.3\.|\.weight", "", fold.producer): fold for fold in folds if ".3." in fold.producer}
    values, experts = last["self_attn.kv_b_proj"], last["mlp.experts.gate_up_proj"]
    assert (values.first, values.head, values.stride, experts.first) == (128, 128, 256, 2048)
    assert "model.layers.3.mlp.gate.weight" in last["post_attention_layernorm"].consumers
