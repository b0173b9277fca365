import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import tiny
from lowbit.cli import run

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # transformers' BitNet layers would compile themselves
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would our children

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("llama_cpp") and not shutil.which("llama-perplexity"):
        pytest.skip("needs llama.cpp; 'make test-llama-cpp' installs it and runs these")


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Other processes of a parallel run share the GPU."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny bf16 Llama. Do not change it: `source` is a copy to damage."""
    return tiny.save(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny Llama with a tokenizer, and with weights large enough for its layers to matter."""
    return tiny.add_tokenizer(tiny.save(tmp_path_factory.mktemp("models") / "talker", initializer_range=0.1))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(tiny.as_words(tiny.random_ids(3000)))
    return path


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, where a traceback would fail the test."""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        document = json.loads(printed.out) if "--json" in arguments else None
        return SimpleNamespace(status=status, out=printed.out, err=printed.err, json=document)

    return call


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="session")
def environment():
    """For child processes, which must find the packages even where they are not installed."""
    root = Path(__file__).parents[1]
    paths = [str(root / "compressor"), str(root / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
