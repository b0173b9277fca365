"""Folding alone must keep the logits of stock transformers, and rounding must then cost less."""

import shutil

import pytest
import torch

import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.equalize import balance
from lowbit.equalize.balance import EqualizedModel
from lowbit.job.calibrated import CalibratedRun
from lowbit.plan import make_plan
from lowbit.plan.source import measure
from lowbit.recipe.load import load_recipe
from lowbit.sources import open_model
from lowbit.targets import DEFAULT

NORM = "model.layers.0.input_layernorm"
VARIANTS = [
    *((kind, {}) for kind in tiny.FAMILIES),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"activation_function": "gelu"}),
    ("deepseek_v3", {"q_lora_rank": None}),
]


def uneven(folder, kind="llama", **settings):
    """A model whose columns differ in size, as trained ones do."""
    model = tiny.build(kind, **tiny.FAMILIES[kind] | {"initializer_range": 0.05} | settings)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "embed" not in name:
            parameter.data *= (torch.randn(parameter.shape[-1]) * 0.7).exp().to(parameter.dtype)
    model.save_pretrained(folder)
    return folder


def balanced(folder):
    source = open_model(open_checkpoint(folder))
    survey, recipe = source.survey(), load_recipe("rtn4-hq")[1]
    model = EqualizedModel.of(
        source, make_plan(DEFAULT, source, survey, recipe, measure(DEFAULT, source, survey, recipe)).folds
    )
    model.balance(CPU, lowbit.Progress())
    return model


@pytest.mark.parametrize(("kind", "settings"), VARIANTS, ids=str)
def test_folding_alone_keeps_the_logits(tmp_path, kind, settings):
    source = uneven(tmp_path / "source", kind, dtype=torch.float32, **settings)
    model, folded = balanced(source), shutil.copytree(source, tmp_path / "folded")
    tiny.edit_tensors(folded, lambda tensors: tensors.update({name: model.tensor(name, CPU) for name in tensors}))
    assert model.columns and all(factors.max() > 2 * factors.min() for factors in model.columns.values())
    before, after = (tiny.logits(tiny.load(folder, tiny.auto_class(kind))) for folder in (source, folded))
    assert tiny.distance(after, before) < 2e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_rounding_a_norm_to_16_bits_costs_nothing(tmp_path, kind, dtype):
    source = uneven(tmp_path / "source", kind, dtype=dtype)
    tiny.edit_tensors(source, lambda t: t["model.layers.0.input_layernorm.weight"][:2].copy_(torch.tensor([0, -1])))
    model, loaded = balanced(source), tiny.load(source, dtype=torch.float32)
    before = tiny.logits(loaded)
    loaded.load_state_dict({name: model.tensor(name, CPU) for name in model.specs()}, strict=False)
    assert all(vector.dtype == dtype for vector in model.vectors.values())
    assert tiny.distance(tiny.logits(loaded), before) < 2e-5
    if dtype == torch.float16:  # no activation grows
        assert max(factors.max() for factors in model.rows.values()) <= 1


def test_dead_rows_and_columns_get_ordinary_factors():
    matrix = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    matrix[2] = matrix[:, 5] = 0
    for weights in (matrix, torch.zeros(8, 16)):
        factors = balance.balancing_factors(balance.column_levels([weights], 1, 1), [], narrow_range=False)
        assert 0.3 < factors.min() <= factors.max() < 3


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mixtral", "deepseek_v3"])
def test_rtn4_hq_beats_rtn4_in_stock_transformers(tmp_path, kind):
    def unbalance(tensors):
        for down in [name for name in tensors if name.endswith(("down_proj.weight", "w2.weight"))]:
            sizes = torch.randn(tensors[down].shape[1]).exp()
            tensors[down] /= sizes
            tensors[down.replace("down_proj", "up_proj").replace("w2", "w3")] *= sizes[:, None]

    source = tiny.save_family(tmp_path / "source", kind)
    tiny.edit_tensors(source, unbalance)
    expected, distances = tiny.logits(tiny.load(source)), []
    for recipe in ("rtn4", "rtn4-hq"):
        report = lowbit.compress(source, recipe, tmp_path / recipe)
        distances.append(tiny.distance(tiny.logits(tiny.load(tmp_path / recipe)), expected))
    assert distances[1] < distances[0]
    assert not any("Not equalized" in warning for warning in report.warnings)


def test_a_large_column_with_a_large_gain_is_not_shrunk(tmp_path):
    def amplify(tensors):
        for name in [
            name for name in tensors if name.endswith(("layernorm.weight", "v_proj.weight", "up_proj.weight"))
        ]:
            tensors[name][..., ::16] *= 6

    source = tiny.save(tmp_path / "source")
    tiny.edit_tensors(source, amplify)
    divisors = balanced(source).columns
    for name in ("model.layers.0.self_attn.v_proj", "model.layers.1.mlp.up_proj"):
        assert divisors[name][::16].max() < divisors[name].median()


def test_verify_compares_with_the_balanced_source(tmp_path, out, device):
    source = uneven(tmp_path / "source")
    lowbit.compress(source, "rtn4-hq", out, device=device)
    lowbit.compress(source, "rtn4-hq", tmp_path / "again", device="cpu")
    assert tiny.contents(out) == tiny.contents(tmp_path / "again")
    report = lowbit.verify(out, source=source)
    assert report.ok and report.source.mean_error < 0.1
    tiny.edit_tensors(source, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].mul_(1.1))
    assert "layers.1.input_layernorm" in lowbit.verify(out, source=source).source.problems[-1]


def test_dense_layers_keep_their_bytes(tmp_path, out):
    source = uneven(tmp_path / "source")
    report = lowbit.compress(source, {"quantize": {}, "equalize": True, "ignore": ["*.v_proj", "*.[qk]_proj"]}, out)
    before, after = tiny.tensors(source), tiny.tensors(out)
    changed = {name.split(".")[3] for name in after.keys() & before.keys() if not after[name].equal(before[name])}
    assert changed == {"post_attention_layernorm"} and "o_proj" in report.warnings[0]


def test_a_config_that_leaves_the_heads_to_its_defaults(tmp_path, out):
    source = tiny.save(tmp_path / "source", "mistral", hidden_size=128, num_attention_heads=16, num_key_value_heads=8)
    tiny.edit_json(source / "config.json", lambda config: config.pop("num_key_value_heads"))
    assert not lowbit.compress(source, "rtn4-hq", out).warnings
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.2


def test_equalized_gptq_resumes_to_the_same_bytes(talker, tmp_path):
    class Interrupting(lowbit.Progress):
        def start(self, stage, *_):
            self.stage = stage

        def advance(self, done):
            if self.stage == "Calibrating":
                raise KeyboardInterrupt

    recipe = {"equalize": True, "quantize": {"method": "gptq"}, "calibration": {"samples": 4, "length": 32}}
    lowbit.compress(talker, recipe, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        lowbit.compress(talker, recipe, tmp_path / "broken", progress=Interrupting())
    assert lowbit.compress(talker, recipe, tmp_path / "broken").resumed == "1 finished block"
    assert tiny.contents(tmp_path / "broken") == tiny.contents(tmp_path / "whole")


def test_layers_that_read_the_residual_stream_are_skipped_with_a_warning(tmp_path, out):
    report = lowbit.compress(tiny.save(tmp_path / "source", "olmo2"), "rtn4-hq", out)
    assert "Not equalized: 10 layers" in report.warnings[0]


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A model with a few very large inputs, which no matrix's weights give away."""

    def amplify(tensors):
        for name in [name for name in tensors if name.endswith("layernorm.weight")]:
            tensors[name][::16] *= 30

    folder = tiny.save(tmp_path_factory.mktemp("loud") / "model")
    tiny.edit_tensors(folder, amplify)
    return folder


@pytest.mark.parametrize("quantize", [{"method": "imatrix"}, {"method": "gptq"}, {"activations": "tensor"}], ids=str)
def test_measured_inputs_make_a_better_model(loud, tmp_path, monkeypatch, quantize):
    def distance(name):
        recipe = {"equalize": True, "quantize": quantize, "calibration": {"samples": 8, "length": 32}}
        lowbit.compress(loud, recipe, tmp_path / name)
        ids = tiny.random_ids(2048).view(64, 32)
        with torch.no_grad():
            return tiny.distance(*(tiny.load(folder)(ids).logits.float() for folder in (tmp_path / name, loud)))

    measured = distance("measured")
    monkeypatch.setattr(CalibratedRun, "input_levels", lambda *_: {})
    monkeypatch.setattr(balance, "_UNEVEN_GAINS", torch.inf)  # the gains would give these inputs away too
    assert measured < 0.92 * distance("unmeasured")


def test_verify_balances_by_the_recorded_inputs(loud, out):
    recipe = {"equalize": True, "quantize": {"method": "gptq"}, "calibration": {"samples": 2, "length": 16}}
    lowbit.compress(loud, recipe, out)
    assert lowbit.verify(out, source=loud).ok
    for damaged in ("AAAA", "not base64"):
        tiny.edit_json(out / "lowbit.json", lambda m, x=damaged: m["input_levels"].update({NORM: x}))
        with pytest.raises(lowbit.InputError, match=r"lowbit\.json is damaged"):
            lowbit.verify(out, source=loud)


@pytest.mark.parametrize(
    ("quantize", "is_folded"),
    [
        ({"type": "mxfp4"}, True),
        ({"bits": 4, "activations": "token"}, True),
        ({"type": "mxfp4", "activations": "group"}, False),
        ({"type": "mxfp8", "activations": "group"}, False),
        ({"type": "mxfp4", "activations": "group", "method": "imatrix"}, True),
    ],
    ids=str,
)
def test_activations_as_narrow_as_the_weights_are_rescaled_only_when_measured(llama, out, quantize, is_folded):
    lowbit.compress(llama, {"equalize": True, "quantize": quantize, "calibration": {"samples": 2, "length": 16}}, out)
    before, after = (tiny.tensors(folder)[f"{NORM}.weight"] for folder in (llama, out))
    assert torch.equal(before, after) != is_folded


def test_a_packed_embedding_and_head_give_no_warning(llama, out):
    recipe = {"equalize": True, "quantize": {"bits": 4}, "head": {"bits": 8}, "embeddings": {"bits": 8}}
    assert not lowbit.compress(llama, recipe, out).warnings
