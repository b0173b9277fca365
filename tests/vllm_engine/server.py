"""`vllm serve` in its own processes, as a user starts it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import requests

from vllm_engine.harness import PATIENCE, Served

FLAGS = [
    *("--host=127.0.0.1", "--served-model-name=tiny", "--max-model-len=64", "--max-num-seqs=4"),
    *(f"--kv-cache-memory-bytes={2**24}", '--kernel-config={"enable_jit_warmup": false}'),
]


@contextlib.contextmanager
def serving(folder, flags, environment=None):
    """The server's address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, f"--port={port}", *FLAGS, *flags]
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not is_healthy(port):
                assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)


def is_healthy(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
    except requests.RequestException:
        return False


def complete(url, prompt):
    request = {"prompt": " ".join(f"w{i}" for i in prompt), "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    request |= {"logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
    (choice,) = requests.post(f"{url}/v1/completions", json=request, timeout=PATIENCE).json()["choices"]
    assert choice["prompt_token_ids"] == prompt and len(choice["token_ids"]) == 24 and choice["text"]
    logprobs = [at[str(i)]["logprob"] for i, at in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)]
    return Served([prompt + choice["token_ids"]], logprobs + choice["logprobs"]["token_logprobs"])
