"""A run that is killed, and started again, ends with the bytes of one that was not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import llama_cpp
import lowbit
import media_models
import tiny
from lowbit.checkpoint import data
from lowbit.checkpoint.journal import Journal
from lowbit.checkpoint.shards import Shard

# For each of `points` moments at which a run opens, renames or removes one of its files, a forked child is
# killed there, and another finishes the job. Forking spares each child the imports.
KILLER = """
import json, os, shutil, signal, sys
from pathlib import Path
import lowbit, lowbit.api.compress
source, recipe, folder, points, renames, overwrite, options = json.loads(sys.argv[1])
if isinstance(recipe, dict):
    import lowbit.job.calibrated, lowbit.verification.quality, transformers.models.llama.modeling_llama, torch._dynamo
    import exl3_models, lowbit_kernels.viterbi
    lowbit_kernels.viterbi.encode = exl3_models.greedy_search
    options["verify"] = False

def run(place, kill_at=None):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    events = []
    def watch(event, arguments):
        if event in ("open", "os.rename", "os.remove", "os.rmdir") and ".lowbit-partial" in str(arguments[0]):
            events.append(event)
            if len(events) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(watch)
    report = lowbit.compress(source, recipe, place / "out", device="cpu", overwrite=True, **options)
    place.with_suffix(".json").write_text(json.dumps({"events": events, "resumed": report.resumed}))
    os._exit(0)

def prepare(name):
    place = Path(folder, name)
    shutil.copytree(overwrite, place / "out") if overwrite else place.mkdir()
    return place

assert run(prepare("whole")) == 0
events = json.loads(Path(folder, "whole.json").read_text())["events"]
moments = {1 + int((i + 0.5) * len(events) / points) for i in range(points)}
moments |= {i + 1 for i, event in enumerate(events) if event != "open" and i > len(events) - renames}
for moment in moments:
    assert run(place := prepare(f"resumed-{moment}"), moment) == -signal.SIGKILL
    shutil.copytree(place, Path(folder, f"killed-{moment}"))
    assert run(place) == 0
"""
CALIBRATED = {"prune": {"refine": 1}, "calibration": {"samples": 4, "length": 16}}


def killed_and_finished(environment, folder, job):
    """For each kill, whether the next run reused work. All must end with the bytes of a run that was not killed."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    command = [sys.executable, "-c", KILLER, json.dumps(job, default=str)]
    subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, cwd=Path(tiny.__file__).parent, check=True)
    expected, places = tiny.contents(folder / "whole"), [place for place in folder.glob("resumed-*") if place.is_dir()]
    assert all(tiny.contents(place) == expected for place in places)
    return [bool(json.loads(place.with_suffix(".json").read_text())["resumed"]) for place in places]


@pytest.mark.parametrize(
    ("recipe", "replacing"),
    [("rtn4", False), ("rtn4", True), (CALIBRATED, False)],
    ids=["rtn", "overwrite", "calibrated"],
)
def test_kills_at_twenty_points(tmp_path, environment, recipe, replacing):
    source, earlier = tiny.save(tmp_path / "source", num_hidden_layers=3), tmp_path / "earlier"
    lowbit.compress(source, "rtn8", earlier)
    job = [source, recipe, tmp_path, 20, 25, replacing and earlier, {"max_shard_size": "30kB"}]
    resumed = killed_and_finished(environment, tmp_path, job)
    assert len(resumed) >= 20 and sum(resumed) >= 5
    whole = tiny.contents(tmp_path / "whole" / "out"), tiny.contents(earlier)
    for place in tmp_path.glob("killed-*"):
        loadable = [tiny.contents(config.parent) for config in place.rglob("config.json")]
        assert all(contents in whole for contents in loadable) and (loadable or not replacing)


GPTQ = {"quantize": {"method": "gptq"}, "calibration": {"samples": 4, "length": 16}}
ONE_BLOCK = {"num_hidden_layers": 1, "initializer_range": 0.06}
KINDS = {
    "mlx": GPTQ | {"format": "mlx", "equalize": True, "distill": {"steps": 2, "batch": 2}},
    "gguf": GPTQ | {"format": "gguf", "budget": {"bits": 3}},
    "exl3": GPTQ | {"quantize": {"type": "trellis", "method": "gptq", "bits": 8}},
    "target": {"quantize": {}, "budget": {"kl": 0.01}, "calibration": GPTQ["calibration"]},
    "pictures": GPTQ | {"towers": {"method": "gptq", "bits": 8}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_run_survives_a_kill(tmp_path, environment, kind):
    options = {} if kind == "target" else {"max_kl": "none"}
    if kind == "pictures":
        source, options["calibration"] = media_models.save_llava(tmp_path / "source"), tmp_path / "pictures"
        for seed in range(3):
            media_models.picture(tmp_path / "pictures" / f"{seed}.png", seed)
    else:
        width = 256 if kind == "gguf" else 128
        source = llama_cpp.save(tmp_path / "source", hidden_size=128, intermediate_size=width, **ONE_BLOCK)
    resumed = killed_and_finished(environment, tmp_path, [source, KINDS[kind], tmp_path, 2, 0, None, options])
    assert len(resumed) == 2 and (any(resumed) or kind == "target")  # which rounds too quickly to save a shard


def zero_half(path):
    """As a power cut does, which keeps the file's size and times."""
    content, before = path.read_bytes(), path.stat()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def interrupted(source, out, monkeypatch):
    """Leaves a run that has finished two of its shards."""
    seal, sealed = Shard.seal, []

    def stop_at_third(shard, folder):
        sealed.append(shard)
        if len(sealed) == 3:
            raise KeyboardInterrupt
        seal(shard, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shard, "seal", stop_at_third)
        lowbit.compress(source, "rtn4", out, max_shard_size="20kB")
    return out.with_name(".out.lowbit-partial") / "new"


def test_finished_shards_are_not_written_again(source, out, interrupted, monkeypatch):
    write, written = data.write, set()
    monkeypatch.setattr(data, "write", lambda place, tensor: (written.add(place.path.name[:11]), write(place, tensor)))
    assert lowbit.compress(source, "rtn4", out, max_shard_size="20kB").resumed == "2 finished shards"
    assert min(written) == "model-00003"


@pytest.mark.parametrize("change", ["recipe", "source", "shard"])
def test_whatever_changed_is_done_afresh(source, tmp_path, out, interrupted, change):
    recipe, weights = "rtn8" if change == "recipe" else "rtn4", source / "model.safetensors"
    if change == "source":  # to the same size, and with its old time
        before = weights.stat()
        tiny.edit_tensors(source, lambda tensors: tensors["lm_head.weight"].neg_())
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    if change == "shard":
        zero_half(min(interrupted.glob("*.safetensors")))
    resumed = lowbit.compress(source, recipe, out, max_shard_size="20kB").resumed
    assert resumed == ("1 finished shard" if change == "shard" else None)
    lowbit.compress(source, recipe, tmp_path / "whole", max_shard_size="20kB")
    assert tiny.contents(out) == tiny.contents(tmp_path / "whole")


@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["cut", "zeroed", "changed"]))
def test_a_damaged_entry_counts_as_absent(tmp_path_factory, share, damage):
    journal = Journal(tmp_path_factory.getbasetemp() / "journal")
    journal.put("a", {"steps": [1, 2]})
    journal.put_tensors("b", {"x": torch.arange(1, 99, dtype=torch.uint8), "step": torch.tensor(-1)}, [3])
    assert journal.get("a") == {"steps": [1, 2]} and journal.get_tensors("b")[1] == [3]
    for path in journal.folder.iterdir():
        content = path.read_bytes()
        at = int(share * len(content))
        rest = {"cut": b"", "zeroed": bytes(len(content) - at), "changed": bytes([content[at] ^ 1]) + content[at + 1 :]}
        path.write_bytes(content[:at] + rest[damage])
    assert journal.get("a") is None and journal.get_tensors("b") is None


@pytest.mark.parametrize("damaged", [None, "journal/calibration.safetensors", "new/model.safetensors"])
def test_a_calibration_trusts_no_damaged_work(talker, text, tmp_path, out, monkeypatch, damaged):
    def stop(shard, folder):
        raise KeyboardInterrupt

    recipe = {"quantize": {"method": "gptq"}, "kv_cache": "fp8", "calibration": {"samples": 4, "length": 16}}
    options = {"calibration": text, "device": "cpu", "verify": False}
    lowbit.compress(talker, recipe, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shard, "seal", stop)
        lowbit.compress(talker, recipe, out, **options)
    if damaged:
        zero_half(out.with_name(".out.lowbit-partial") / damaged)
    assert bool(lowbit.compress(talker, recipe, out, **options).resumed) == (damaged is None)
    assert tiny.contents(out) == tiny.contents(tmp_path / "whole")
