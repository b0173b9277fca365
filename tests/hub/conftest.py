import time

import pytest
from huggingface_hub import constants

import lowbit
import tiny
from fake_hub import WRITER, Hub

CARD = b"---\nlicense: apache-2.0\nlanguage: [en]\nmodel-index: []\n---\n# Base\n\nCite us.\n"


@pytest.fixture(scope="module")
def server():
    with Hub() as running:
        yield running
        running.shutdown()


@pytest.fixture
def hub(server, llama, tmp_path, monkeypatch):
    server.reset()
    extras = {
        "README.md": CARD,
        "pytorch_model.bin": b"old",
        "onnx/model.onnx": b"x",
        "additional_chat_templates/a.jinja": b"t",
    }
    server.add("lab/base", tiny.contents(llama) | extras)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", WRITER)
    monkeypatch.setattr(time, "sleep", server.slept.append)
    return server


@pytest.fixture
def packed(hub, out):
    lowbit.compress("lab/base", "rtn4", out, max_shard_size="50kB")
    hub.log.clear()
    return out
