"""The backward pass, judged by autograd on the whole model in stock transformers."""

import pytest
import torch

import lowbit
import tiny
from lowbit.api.common import open_output
from lowbit.calibration import gradients
from lowbit.calibration.importance import Importance, measure_importance, output_shapes
from lowbit.checkpoint.data import CPU
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import as_samples
from lowbit.training.sensitivity import fisher_information, in_groups

LABEL = 7
CALIBRATION = {"samples": 64, "length": 32, "own": 0}


@pytest.fixture
def fixed_label(monkeypatch):
    def fill(probe, logits, generator):
        probe.copy_(logits.softmax(-1))[:, LABEL] -= 1

    monkeypatch.setattr(gradients, "_fill_probe_", fill)


def loss_of(model, ids):
    return -model(ids).logits.log_softmax(-1)[..., LABEL].sum()


def test_the_probes_have_the_covariance_of_a_sampled_label():
    logits = torch.tensor([2.0, 0.5, -1, 0, -30]).expand(20_000, -1)
    probes, p = torch.empty(logits.shape), logits[0].softmax(0)
    gradients._fill_probe_(probes, logits, torch.Generator().manual_seed(0))
    torch.testing.assert_close(probes.t() @ probes / len(probes), p.diag() - p.outer(p), atol=0.005, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral"])
def test_weights_and_hessians_are_those_of_autograd_with_one_block_loaded(tmp_path, kind, fixed_label, monkeypatch):
    source, name, seen = tiny.save_family(tmp_path, kind), "model.layers.0.self_attn.o_proj", {}
    model = tiny.load(source, dtype=torch.float32)
    model.get_submodule(name).register_forward_hook(lambda _, x, y: seen.update(x=x[0].detach(), y=y))
    (g,) = torch.autograd.grad(loss_of(model, tiny.IDS), seen["y"])

    loaded, load = [], LazyModel.load

    def counting(lazy, names):
        load(lazy, names)
        loaded.append(sum(any(not p.is_meta for p in block.parameters()) for block in lazy.blocks))

    monkeypatch.setattr(LazyModel, "load", counting)
    monkeypatch.setitem(gradients._MOST_TOKENS, "cpu", 1)
    lazy, half = gradients.differentiable(open_output(source)[0], CPU), g.shape[-1] // 2
    found = measure_importance(
        lazy, as_samples(tiny.IDS), [name], {name: (2, half, half)}, "lm_head", 0, lowbit.Progress()
    )
    found = Importance.from_tensors(found.tensors(), CPU)
    norms = g.norm(dim=-1)
    assert max(loaded) == 1 and found.head.tokens == tiny.IDS.numel()
    assert tiny.distance(found.of([name], slice(1, 2)), norms[1] / norms.mean()) < 0.02
    scaled = (g * (seen["x"].norm(dim=-1) / norms).sqrt()[..., None]).flatten(0, 1)[:, half:]
    assert tiny.distance(found.outputs[name][1], scaled.t() @ scaled) < 0.03


def test_sensitivity_is_the_squared_gradient(talker, fixed_label):
    names = [tiny.DOWN_PROJ, "model.embed_tokens", "lm_head"]
    ids = torch.arange(3, 35).view(2, 16)
    model, source = tiny.load(talker, dtype=torch.float64), open_output(talker)[0]
    for windows, name in ((ids, names[0]), (ids, names[1]), (ids.view(-1, 1), names[2])):
        found = fisher_information(source, set(names), as_samples(windows), 0, CPU, lowbit.Progress())
        weight = model.get_submodule(name).weight
        squares = sum(torch.autograd.grad(loss_of(model, window[None]), weight)[0].square() for window in windows)
        assert tiny.distance(found[name], in_groups(squares).mean(2)) < 0.05


def test_the_outputs_hessians_shrink_to_the_free_memory(monkeypatch):
    shapes = []
    for free in (1 << 40, 1 << 26, 1 << 10):
        monkeypatch.setattr("lowbit.calibration.importance.free_memory", lambda _, free=free: free)
        shapes.append(output_shapes({"a": 3072, "b": 192}, CPU))
    assert shapes == [{"a": (2, 1536, 1536), "b": (1, 192, 192)}, {"a": (6, 512, 512), "b": (1, 192, 192)}, {}]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_is_calibrated_like_the_layers(tmp_path, text, out, device, is_tied):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", tie_word_embeddings=is_tied, initializer_range=0.1))
    gains = torch.tensor([8.0] * 4 + [0.5] * (tiny.tensors(source)["model.norm.weight"].numel() - 4))
    tiny.edit_tensors(source, lambda tensors: tensors["model.norm.weight"].mul_(gains))
    kls = []
    for method in ({"method": "rtn"}, {}):
        head = {"bits": 4, "group_size": 32} | method
        recipe = {"quantize": {"method": "gptq", "bits": 8}, "head": head, "calibration": CALIBRATION}
        report = lowbit.compress(source, recipe, out, calibration=text, eval_data=text, overwrite=True, device=device)
        kls.append(report.quality.kl)
    assert kls[1] < 0.8 * kls[0] and not any("No calibration token" in warning for warning in report.warnings)


def test_a_model_with_no_gradients_is_calibrated_without_them_and_gets_no_budget(talker, text, out, monkeypatch):
    def fail(*_):
        raise RuntimeError("a tensor was changed in place")

    monkeypatch.setattr(torch.autograd, "grad", fail)
    recipe = {"quantize": {"method": "gptq"}, "calibration": CALIBRATION}
    assert "all tokens count alike" in lowbit.compress(talker, recipe, out, calibration=text).warnings[-1]
    with pytest.raises(lowbit.InputError, match=r"changed in place.*set 'bits'"):
        lowbit.compress(talker, recipe, out, calibration=text, bits=5, overwrite=True)
