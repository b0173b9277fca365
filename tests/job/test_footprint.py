"""What a job costs its process: peak memory, and the libraries that it imports."""

import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import llama_cpp
import lowbit
import tiny
from lowbit.formats.gguf import GGUFBlocks
from lowbit.models.stored import StoredModel

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")

# VmHWM is this program's own peak. ru_maxrss would start at that of the process that started it.
COMMAND = """
import json, re, sys
from lowbit.cli import run
assert run(sys.argv[2:]) == 0
peak = int(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1]) * 1024
with open(sys.argv[1], "w") as file:
    json.dump({"peak": peak, "modules": list(sys.modules)}, file)
"""
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 8}
CALIBRATED = {  # with no own text, for which up to 1 GiB of blocks would stay loaded
    "quantize": {"method": "imatrix", "bits": 8, "clip": False, "activations": "tensor"},
    "calibration": {"samples": 2, "length": 16, "own": 0},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A shallow Llama and a deep one, with blocks of 8 MB."""
    root = tmp_path_factory.mktemp("depths")
    return [tiny.add_tokenizer(tiny.save(root / str(n), num_hidden_layers=n, **SIZES)) for n in (2, 20)]


@pytest.fixture
def footprint(environment, tmp_path):
    def compress(model, recipe, *options):
        record, out = tmp_path / "footprint.json", tmp_path / f"out-{model.name}"
        arguments = ["compress", model, "-r", recipe, "-o", out, "--device", "cpu", *options]
        command = [sys.executable, "-c", COMMAND, record, *arguments]
        subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, check=True)
        return json.loads(record.read_text())

    return compress


def growth(models, runs):
    """Of the peak, as a share of the bytes that the deep model adds."""
    shallow, deep = ((model / "model.safetensors").stat().st_size for model in models)
    return (runs[1]["peak"] - runs[0]["peak"]) / (deep - shallow)


def test_rtn4_holds_no_more_for_more_layers_and_imports_no_heavy_library(models, footprint):
    runs = [footprint(model, "rtn4") for model in models]
    assert growth(models, runs) < 0.2  # the packed weights alone would give 0.26
    imported = set(runs[1]["modules"])
    assert "torch" in imported and not imported & {"transformers", "huggingface_hub", "pyarrow", "matplotlib"}


def test_a_matrix_is_let_go_before_its_codes_are_packed(tmp_path, out, monkeypatch):
    matrices, held, read, encode = {}, {}, StoredModel.matrix, GGUFBlocks.encode

    def watched_read(model, name, device):
        matrices[name] = weakref.ref(matrix := read(model, name, device))
        return matrix

    def watched_encode(format, weights, layer):
        held[layer.name] = matrices[layer.name]() is not None
        return encode(format, weights, layer)

    monkeypatch.setattr(StoredModel, "matrix", watched_read)
    monkeypatch.setattr(GGUFBlocks, "encode", watched_encode)
    lowbit.compress(llama_cpp.save(tmp_path / "source"), "gguf-q8", out)
    assert "model.embed_tokens" in held and not any(held.values())


def test_a_calibrated_job_holds_no_more_for_more_layers(models, footprint, text, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps(CALIBRATED))
    runs = [footprint(model, recipe, "--calibration", text) for model in models]
    assert growth(models, runs) < 0.4  # the packed weights alone would give 0.5
