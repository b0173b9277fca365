"""Every executor writes the bytes of a plain local run."""

import importlib.util
import os
import signal

import psutil
import pytest
import torch

import lowbit
import tiny
from lowbit.api import compress

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


def test_shards_spread_over_several_devices(llama, tmp_path, out, monkeypatch, device):
    lowbit.compress(llama, "rtn4", tmp_path / "plain", max_shard_size="10kB", device="cpu")
    twice = [torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")] * 2
    monkeypatch.setattr(compress, "choose_devices", lambda name: twice)
    lowbit.compress(llama, "rtn4", out, max_shard_size="10kB")
    assert tiny.contents(out) == tiny.contents(tmp_path / "plain")


@needs_ray
def test_a_local_ray_cluster_survives_a_killed_worker_and_stays_private(tmp_path, out, environment, monkeypatch):
    source = tiny.save(tmp_path / "source", hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    lowbit.compress(source, "rtn4", tmp_path / "plain", max_shard_size="1MB")
    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])
    monkeypatch.setattr("lowbit.job.ray_cluster.usable_cores", lambda: 2)
    killed, commands, addresses = [], [], set()

    class Saboteur(lowbit.Progress):
        def advance(self, done):
            if killed:
                return
            processes = {process: " ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)}
            if busy := [process for process, command in processes.items() if command.startswith("ray::_work")]:
                commands.extend(processes.values())
                addresses.update(c.laddr.ip for process in processes for c in process.net_connections())
                killed.append(busy[0].pid)
                os.kill(busy[0].pid, signal.SIGKILL)

    lowbit.compress(source, "rtn4", out, max_shard_size="1MB", ray="local", device="cpu", progress=Saboteur())
    assert killed and tiny.contents(out) == tiny.contents(tmp_path / "plain")
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard/dashboard.py" in command for command in commands)


@needs_ray
def test_a_workers_error_is_ours(cli, source, out, environment, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])
    tiny.edit_tensors(source, lambda tensors: tensors[f"{tiny.DOWN_PROJ}.weight"][0].fill_(torch.nan))
    result = cli("compress", source, "-r", "rtn4", "-o", out, "--ray", "local")
    assert result.status == 2 and f"{tiny.DOWN_PROJ}.weight holds NaN" in result.err
    assert "Leave out --ray" in cli("compress", source, "-r", "sparse24", "-o", out, "--ray", "local").err
