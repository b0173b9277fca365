"""Programs written against a release keep working, and whatever a release wrote still opens."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import lowbit
import tiny
from released import record, record_folds

RELEASES = [Path(__file__).parent / version for version in record.RELEASES]
CHECKPOINTS = [release / name for release in RELEASES for name in record.RELEASES[release.name]]
FIRST = RELEASES[0]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def lost(then, now, path=""):
    """The entries of a nested record that are gone or changed."""
    if not isinstance(then, dict):
        return [] if then == now else [f"{path}: {then} became {now}"]
    gone = [f"{path}/{key} is gone" for key in then if key not in now]
    return gone + [entry for key in then if key in now for entry in lost(then[key], now[key], f"{path}/{key}")]


def required(entries, path=""):
    if not isinstance(entries, dict):
        return {path} if str(entries).endswith(", required") else set()
    return {found for key, child in entries.items() for found in required(child, f"{path}/{key}")}


@each_release
def test_every_name_argument_flag_and_key_is_still_there(release):
    assert lost(json.loads((release / "interface.json").read_text()), record.interface()) == []


@each_release
def test_no_released_function_needs_a_new_argument(release):
    then, now = required(json.loads((release / "interface.json").read_text())), required(record.interface())
    functions = {path.rpartition("/")[0] for path in then}
    assert {path for path in now if path.rpartition("/")[0] in functions} <= then


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_released_checkpoint_verifies_decompresses_and_loads(folder, out, device):
    release, name = folder.parent, folder.name
    report = lowbit.verify(folder, source=release / "source", backend="reference" if device == "cpu" else "cuda")
    assert (report.ok, report.files.status, report.source.status) == (True, "passed", "passed")

    recorded = json.loads((folder / "lowbit.json").read_text())["layers"]
    assert report.kernels.layers == len(recorded) >= 7
    assert {layer.name: layer.format for layer in lowbit.inspect(folder).layers} == {
        layer: facts["format"] for layer, facts in recorded.items()
    }

    lowbit.decompress(folder, out, device=device)
    checksum = hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()
    if name == "exl3":  # its rotations are sums of floats, whose last bit depends on the machine
        torch.testing.assert_close(tiny.tensors(out), tiny.tensors(release / "decompressed"), rtol=2**-7, atol=1e-6)
    else:
        assert checksum == json.loads((release / "decompressed.json").read_text())[name]

    with torch.no_grad():
        found = lowbit.load(folder, device=device)(tiny.IDS.to(device)).logits.cpu()
    assert tiny.distance(found, tiny.logits(tiny.load(out))) < 0.1  # the dense model does not round activations


@each_release
def test_a_released_decompressed_checkpoint_verifies(release):
    assert lowbit.verify(release / "decompressed").files.status == "passed"


@pytest.mark.parametrize("name", [name for name, recipe in record.FIRST_FORMATS.items() if "calibration" not in recipe])
def test_a_released_recipe_gives_the_same_tensors(name, out):
    lowbit.compress(FIRST / "source", FIRST / name / "recipe.yaml", out, verify=False)
    then, now = tiny.tensors(FIRST / name), tiny.tensors(out)
    assert then.keys() == now.keys()
    assert all(torch.equal(now[key].view(torch.uint8), tensor.view(torch.uint8)) for key, tensor in then.items())


@pytest.mark.parametrize("case", record_folds.CASES)
def test_a_released_equalized_checkpoint_matches_its_source(case):
    report = lowbit.verify(FIRST / "folds" / case / "output", source=FIRST / "folds" / case / "source")
    assert (report.ok, report.source.status) == (True, "passed")


def test_equalizing_qwen2_gives_the_released_bytes(out):
    case = FIRST / "folds" / "qwen2"
    lowbit.compress(case / "source", "rtn4-hq", out, verify=False)
    assert (out / "model.safetensors").read_bytes() == (case / "output" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("version", record.GGUF_TYPES)
def test_a_released_gguf_verifies_and_decompresses(version, out):
    folder = FIRST.with_name(version) / "gguf"
    assert lowbit.verify(folder).files.status == "passed"
    lowbit.decompress(folder, out)
    assert tiny.logits(tiny.load(out)).isfinite().all()
    if recorded := json.loads(folder.with_name("decompressed.json").read_text()).get("gguf"):
        assert hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest() == recorded
