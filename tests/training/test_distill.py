import json
import math
import os
import shutil

import psutil
import pytest
import torch

import lowbit
import tiny
from lowbit.checkpoint.data import CPU

SHORT = {"calibration": {"samples": 4, "length": 32, "own": 0}}
INT3 = {"quantize": {"bits": 3, "group_size": 32}}


def recipe(keys=INT3, **settings):
    return SHORT | keys | {"distill": {"steps": 16, "batch": 4} | settings}


def held_out_kl(source, folder, windows):
    """By stock transformers, in float64."""
    with torch.no_grad():
        p, q = (tiny.load(x, dtype=torch.float32)(windows).logits.double().log_softmax(-1) for x in (source, folder))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("train", ["scales", "all"])
def test_the_written_model_has_the_kl_that_the_report_gives(talker, text, tmp_path, device, train):
    plain, out = tmp_path / "plain", tmp_path / "out"
    lowbit.compress(talker, INT3, plain)
    outcome = lowbit.compress(talker, recipe(train=train, steps=20), out, calibration=text, device=device).distillation
    windows = tiny.random_ids(3000)[: 93 * 32].view(93, 32)[-16:]
    assert outcome.kl_before == pytest.approx(held_out_kl(talker, plain, windows), rel=0.03)
    assert outcome.kl_after == pytest.approx(held_out_kl(talker, out, windows), rel=0.03)
    assert outcome.kl_after < outcome.kl_before
    before, after = tiny.tensors(plain), tiny.tensors(out)
    changed = {name.split(".")[-1] for name in before if not torch.equal(before[name], after[name])}
    assert changed - {"weight_packed"} == {"weight", "weight_scale"}
    assert train == "all" or "weight_packed" not in changed
    assert lowbit.verify(out, source=talker).ok
    assert "held-out KL" in (out / "README.md").read_text().replace("\\", "")


SCHEMES = {
    "gptq": {"equalize": True, "quantize": {"method": "gptq", "bits": 2, "group_size": 32, "symmetric": False}},
    "nvfp4": {"quantize": {"type": "nvfp4", "activations": "group"}},
    "mxfp4": {"quantize": {"type": "mxfp4"}},
    "fp8": {"quantize": {"type": "fp8", "group_size": "32x32"}},
    "sparse": {"prune": {"method": "magnitude"}},
    "sparse-int8": {"prune": {"method": "magnitude"}, "quantize": {"activations": "token"}},
    "sparse-int4": {"prune": {"method": "magnitude"}, "quantize": {"symmetric": False}, "format": "dense"},
    "bitnet": {"quantize": {"method": "ternary"}},
    "ternary": {"quantize": {"method": "ternary", "group_size": 32}},
    "head": INT3 | {"head": INT3["quantize"], "embeddings": INT3["quantize"]},
}


@pytest.fixture(scope="module")
def one_window(tmp_path_factory):
    """The held-out windows are the trained ones, so that a few steps gain much more than rounding does by chance."""
    path = tmp_path_factory.mktemp("repeated") / "text.txt"
    path.write_text(tiny.as_words(tiny.random_ids(32).repeat(94)))
    return path


@pytest.mark.parametrize("train", ["scales", "all"])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_learns_and_keeps_its_form(talker, one_window, out, device, name, train):
    keys = recipe(SCHEMES[name], train=train, steps=4, rate=20)
    outcome = lowbit.compress(talker, keys, out, calibration=one_window, device=device).distillation
    assert outcome.kl_after < 0.97 * outcome.kl_before
    for matrix in tiny.decoded(out).values():
        if "sparse" in name:
            assert (matrix.view(-1, 4) != 0).sum(1).max() == 2
        if name == "ternary":
            groups = matrix.view(-1, 32).abs()
            assert ((groups == 0) | (groups == groups.amax(1, keepdim=True))).all()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma2"])
def test_experts_and_capped_logits_on_the_sources_own_text(tmp_path, out, device, kind):
    source = tiny.save(tmp_path / "source", kind, initializer_range=0.1, **tiny.FAMILIES[kind])
    report = lowbit.compress(source, recipe(steps=8, rate=10), out, device=device)
    assert report.distillation.kl_after < report.distillation.kl_before
    assert any("on this CPU takes about" in warning for warning in report.warnings) == (device == "cpu")
    assert tiny.distance(tiny.logits(tiny.load(out)), tiny.logits(tiny.load(source))) < 0.65  # 3 bits give 0.5


def test_training_that_only_harms_leaves_the_model_as_it_was(talker, text, tmp_path):
    lowbit.compress(talker, INT3, tmp_path / "plain")
    outcome = lowbit.compress(talker, recipe(steps=4, rate=1000), tmp_path / "out", calibration=text).distillation
    assert (outcome.best_step, outcome.kl_after, outcome.norms) == (0, outcome.kl_before, [])
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "out")}) == 1


class Stop(lowbit.Progress):
    def __init__(self, stage, after):
        self.stage, self.left, self.counting = stage, after, False

    def start(self, stage, total=None, unit="bytes"):
        self.counting = stage.startswith(self.stage)

    def advance(self, done):
        self.left -= self.counting
        if self.left == 0:
            raise KeyboardInterrupt


SIX_STEPS = recipe(steps=6, rate=10)


@pytest.fixture(scope="module")
def whole(talker, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "out"
    lowbit.compress(talker, SIX_STEPS, folder, calibration=text, device="cpu")
    return folder


@pytest.mark.parametrize(("stage", "after"), [("Distilling", 4), ("Writing the student", 5), ("Verifying", 1)])
def test_a_stopped_run_resumes_to_the_same_bytes(talker, text, whole, out, stage, after):
    with pytest.raises(KeyboardInterrupt):
        lowbit.compress(talker, SIX_STEPS, out, calibration=text, device="cpu", progress=Stop(stage, after))
    assert "training step" in lowbit.compress(talker, SIX_STEPS, out, calibration=text, device="cpu").resumed
    assert tiny.contents(out) == tiny.contents(whole)


@pytest.mark.parametrize(("stage", "after"), [("Distilling", 4), ("Verifying", 1)])
def test_damaged_work_is_done_again(talker, text, whole, tmp_path, out, stage, after):
    options = {"calibration": text, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        lowbit.compress(talker, SIX_STEPS, out, progress=Stop(stage, after), **options)
    work = out.with_name(".out.lowbit-partial")
    kept = shutil.copytree(work, tmp_path / "kept")
    names = ["tokens.safetensors", "predictions-0.safetensors", "training.safetensors", "compressed.json"]
    files = [f"journal/{name}" for name in (names if stage == "Distilling" else ["distilled.json"])]
    for name in [*files, "new/model.safetensors"]:
        shutil.copytree(kept, work, dirs_exist_ok=True)
        content = (work / name).read_bytes()
        (work / name).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
        lowbit.compress(talker, SIX_STEPS, out, **options)
        assert tiny.contents(out) == tiny.contents(whole), name
        shutil.rmtree(out)


def listening():
    processes = [psutil.Process(), *psutil.Process().children()]
    return {c.laddr for process in processes for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}


@pytest.fixture
def callers_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_two_processes_train_as_one_does_on_loopback(talker, text, whole, out, monkeypatch, callers_group):
    monkeypatch.setattr("lowbit.api.compress.choose_devices", lambda name: [CPU, CPU])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")  # a group that obeyed it would fail
    before, during, environment = listening(), set(), dict(os.environ)

    class Watching(lowbit.Progress):
        def start(self, stage, total=None, unit="bytes"):
            during.update(listening() - before)

    outcome = lowbit.compress(talker, SIX_STEPS, out, calibration=text, device="cpu", progress=Watching()).distillation
    assert [address.ip for address in during] == ["127.0.0.1"] * 2 and not listening() - before
    assert torch.distributed.group.WORLD is callers_group and os.environ == environment
    torch.distributed.barrier()
    alone = json.loads((whole / "lowbit.json").read_text())["distillation"]
    assert outcome.kl_before == pytest.approx(alone["kl_before"], rel=1e-3)
    assert math.isclose(outcome.kl_before - outcome.kl_after, alone["kl_before"] - alone["kl_after"], rel_tol=0.1)


def test_a_model_too_large_to_train_whole_trains_its_scales_block_by_block(talker, text, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", bool)  # in bf16, smaller passes round differently
    lowbit.compress(
        talker, recipe(steps=3, rate=20, train="scales"), tmp_path / "roomy", calibration=text, device="cpu"
    )
    for module in ("lowbit.training.distill", "lowbit.job.distilled"):
        monkeypatch.setattr(f"{module}.free_memory", lambda device: 1 << 20)
    outcome = lowbit.compress(
        talker, recipe(steps=3, rate=20), tmp_path / "tight", calibration=text, device="cpu"
    ).distillation
    assert outcome.train == "scales"
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("roomy", "tight")}) == 1


def test_a_model_that_predicts_no_text_is_refused(tmp_path, out):
    with pytest.raises(lowbit.InputError, match="does not predict text"):
        lowbit.compress(tiny.save_family(tmp_path / "bert", "bert"), recipe(), out)


def test_with_no_text_the_source_writes_a_window_for_each_use(talker, out):
    stages = {}

    class Noting(lowbit.Progress):
        def start(self, stage, total=None, unit="bytes"):
            stages[stage] = total

    keys = INT3 | {"calibration": {"length": 16}}
    lowbit.compress(talker, recipe(keys, steps=6, batch=2), out, verify=False, progress=Noting())
    assert stages["Running the source"] == (6 * 2 + 16) * 16  # 16 windows are held out


def test_a_tied_table_is_trained_for_both_its_uses(tmp_path, one_window, out, device):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", tie_word_embeddings=True, initializer_range=0.1))
    keys = {"format": "mlx", "quantize": {"bits": 8}, "embeddings": {"bits": 2}}
    lowbit.compress(source, keys, tmp_path / "plain", max_kl="none")
    distilled = recipe(keys, steps=4, rate=20)
    outcome = lowbit.compress(source, distilled, out, calibration=one_window, device=device, max_kl="none").distillation
    before, after = (tiny.tensors(folder)["model.embed_tokens.scales"] for folder in (tmp_path / "plain", out))
    lowbit.decompress(out, tmp_path / "dense")
    assert outcome.kl_after < 0.97 * outcome.kl_before and not before.equal(after)
    written = held_out_kl(source, tmp_path / "dense", tiny.random_ids(32)[None])
    assert outcome.kl_after == pytest.approx(written, rel=0.03)
