"""The plugin beside a vLLM that it does not fit. `make test-vllm` runs it in the real one."""

import sys

import lowbit_vllm


def test_registering_warns_and_never_raises(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", None)
    lowbit_vllm.register()
    (message,) = caplog.messages
    assert "does not fit this vLLM" in message and "Other models are not affected" in message
