import contextlib

import pytest

from vllm_engine.harness import Engine
from vllm_engine.models import Models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """vLLM without the plugin."""
    with contextlib.closing(Engine(tmp_path_factory.mktemp("stock"), plugins="cpu_shim")) as engine:
        yield engine


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    with contextlib.closing(Engine(tmp_path_factory.mktemp("one-rank"))) as engine:
        yield engine


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with contextlib.closing(Engine(tmp_path_factory.mktemp("two-ranks"), ranks=2)) as engine:
        yield engine


@pytest.fixture(params=["one_rank", "two_ranks"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def in_this_process(monkeypatch, tmp_path):
    """For the tests on a GPU."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
