"""The calibration engine, judged by the whole model in stock transformers."""

import pytest
import torch

import lowbit
import tiny
from lowbit.calibration import sampling, walks
from lowbit.calibration.calibrator import Calibrator
from lowbit.calibration.importance import Importance
from lowbit.calibration.walks import record_calls
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.methods import LayerMethods
from lowbit.quant.grid import Block, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.runtime import lazy_model
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import Sample, as_samples
from lowbit.sources import open_model
from lowbit.verification.samples import SEED

SMALL = {"samples": 8, "length": 32}


def assemble(folder, device=CPU):
    return LazyModel(open_model(open_checkpoint(folder)), torch.device(device))


@pytest.mark.parametrize("kind", [kind for kind in tiny.FAMILIES if kind != "bert"])
def test_a_block_at_a_time_equals_the_whole_model(tmp_path, kind, monkeypatch):
    source = tiny.save_family(tmp_path, kind)
    model = tiny.load(source, tiny.auto_class(kind), dtype=torch.float32)
    with torch.no_grad():
        expected = model(input_ids=tiny.IDS[:1], output_hidden_states=True)
    lazy = assemble(source)
    (hidden,), calls = record_calls(lazy, [(slice(1), Sample(tiny.IDS[:1]))])
    lazy.load(lazy.contents[0])
    torch.testing.assert_close(calls[0][0](hidden), expected.hidden_states[1])
    lazy.unload(lazy.contents[0])
    monkeypatch.setattr(lazy_model, "HOST_RESIDENT_BYTES", 0)
    with lazy_model.streamed(lazy) as streamed:
        torch.testing.assert_close(streamed(input_ids=tiny.IDS[:1]).logits, expected.logits)


def test_only_one_block_is_ever_loaded(tmp_path, out, monkeypatch):
    source, loaded, load = tiny.save(tmp_path / "source", num_hidden_layers=5), [], LazyModel.load

    def counting(lazy, names):
        load(lazy, names)
        loaded.append(sum(any(not p.is_meta for p in block.parameters()) for block in lazy.blocks))

    monkeypatch.setattr(LazyModel, "load", counting)
    monkeypatch.setattr(lazy_model, "HOST_RESIDENT_BYTES", 0)
    lowbit.compress(source, {"prune": {"refine": 1}, "calibration": SMALL}, out, device="cpu", verify=False)
    assert max(loaded) == 1


def test_self_written_text_is_seeded_and_follows_the_model_whatever_fits(talker, monkeypatch, device):
    def write(seed):
        return sampling.sample_windows(assemble(talker, device), None, 16, 40, seed, lowbit.Progress())

    first = write(0)
    assert first.shape == (16, 40) and not torch.equal(first, write(1))
    with torch.no_grad():
        predicted = tiny.load(talker, dtype=torch.float32)(first).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -predicted.gather(2, first[:, 1:, None]).mean(), -(predicted.exp() * predicted).sum(2).mean()
    assert float(surprise) == pytest.approx(float(entropy), abs=0.1)
    monkeypatch.setattr(lazy_model, "HOST_RESIDENT_BYTES", 0)
    monkeypatch.setitem(sampling.CACHE_BYTES, device, 100_000)
    assert torch.equal(write(0), first)


def test_a_calibrated_run_gives_the_same_bytes_twice(talker, tmp_path, device):
    for name in "ab":
        lowbit.compress(talker, {"prune": {"refine": 1}, "calibration": SMALL}, tmp_path / name, device=device)
    assert tiny.contents(tmp_path / "a") == tiny.contents(tmp_path / "b")


@pytest.mark.parametrize(("kind", "largest"), [("int", 127), ("fp8", 448)])
def test_static_scales_cover_the_inputs_that_transformers_sees(talker, text, tmp_path, out, kind, largest):
    calibration = SMALL | {"text": str(text), "own": 0}
    recipe = {"quantize": {"type": kind, "activations": "tensor"}, "calibration": calibration}
    lowbit.compress(talker, recipe, out)
    assert str(text.parent) not in (out / "recipe.yaml").read_text()
    lowbit.decompress(out, tmp_path / "dense")
    model, seen = tiny.load(tmp_path / "dense", dtype=torch.float32), []
    model.get_submodule(tiny.DOWN_PROJ).register_forward_pre_hook(lambda _, x: seen.append(float(x[0].abs().max())))
    with torch.no_grad():
        model(tiny.random_ids(3000)[:256].view(8, 32))
    assert float(tiny.tensors(out)[f"{tiny.DOWN_PROJ}.input_scale"]) * largest == pytest.approx(seen[0], rel=0.03)
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(model)) < 0.2


def test_an_expert_that_no_token_reaches(tmp_path, out):
    source = tiny.save(tmp_path / "source", "mixtral", num_local_experts=16, num_experts_per_tok=1)
    recipe = {"prune": {"refine": 1}, "quantize": {"type": "fp8", "activations": "tensor"}}
    report = lowbit.compress(source, recipe | {"calibration": {"samples": 2, "length": 4}}, out)
    assert "No calibration token reached" in report.warnings[-1] and ".experts." in report.warnings[-1]
    assert max(layer.error for layer in report.layers) < 0.7
    assert all(1e-6 < scale < 1 for name, scale in tiny.tensors(out).items() if name.endswith("input_scale"))


def test_an_encoder_needs_a_text_file(text, tmp_path, out):
    source = tiny.add_tokenizer(tiny.save_family(tmp_path / "source", "bert"))
    recipe = {"prune": {}, "format": "dense", "calibration": SMALL}
    with pytest.raises(lowbit.InputError, match="--calibration"):
        lowbit.compress(source, recipe, out, dry_run=True)
    assert len(lowbit.compress(source, recipe, out, calibration=text).layers) == 12


def test_refinement_that_does_harm_is_undone(talker, tmp_path, monkeypatch):
    monkeypatch.setattr("lowbit.calibration.calibrator.RATE", 50.0)
    monkeypatch.setitem(walks._BATCH_VALUES, "cpu", 1)  # refinement takes windows singly, which rounds differently
    for epochs in (0, 1):
        recipe = {"prune": {"refine": epochs}, "calibration": SMALL}
        lowbit.compress(talker, recipe, tmp_path / str(epochs), verify=False, device="cpu")
    assert tiny.contents(tmp_path / "0")["model.safetensors"] == tiny.contents(tmp_path / "1")["model.safetensors"]


def test_the_dense_stream_goes_through_each_block_once_when_two_methods_need_it(talker):
    lazy, scheme = assemble(talker), Scheme(IntGrid(4, Block(1, 32)))
    methods = {
        tiny.Q_PROJ: LayerMethods(quantize="gptq"),
        "model.layers.0.mlp.up_proj": LayerMethods("magnitude", 1, "rtn"),
    }
    layers = {name: Layer(name, *lazy.specs[f"{name}.weight"].shape, torch.float32, scheme, "") for name in methods}
    calibrator = Calibrator(lazy, as_samples(tiny.IDS), layers, methods, 0, Importance())
    calibrator.compress_block(*next(blocks := calibrator.walk.blocks(0)))
    blocks.close()
    with torch.no_grad():
        expected = tiny.load(talker, dtype=torch.float32)(tiny.IDS, output_hidden_states=True).hidden_states[1]
    assert tiny.distance(torch.cat(calibrator.walk.streams.dense), expected) < 0.02


def test_no_calibration_seed_writes_the_text_that_eval_scores_on(talker):
    def write(seed):
        return sampling.sample_windows(assemble(talker), None, 4, 8, seed, lowbit.Progress())

    assert not torch.equal(write(0), write(SEED)) and 2**31 <= SEED < 2**32


def test_a_short_text_is_filled_up_so_that_gptq_still_beats_rounding(talker, text, tmp_path, out):
    (tmp_path / "short.txt").write_text(tiny.as_words(tiny.random_ids(40, seed=1)))
    kls = []
    for method in ("rtn", "gptq"):
        recipe = {"quantize": {"bits": 3, "method": method}, "calibration": {"samples": 64, "length": 40}}
        report = lowbit.compress(
            talker, recipe, out, calibration=tmp_path / "short.txt", eval_data=text, overwrite=True
        )
        kls.append(report.quality.kl)
    assert kls[1] < 0.8 * kls[0] and "short.txt gives 40 tokens" in report.warnings[0]
