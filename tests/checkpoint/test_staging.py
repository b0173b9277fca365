"""An output appears whole or not at all."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import lowbit
import tiny
from lowbit.checkpoint import data, staging
from lowbit.formats import pack_quantized

# Runs a command line, and signals itself at the first call of one function.
SIGNALLED = """
import os, pkgutil, sys
from lowbit.cli import main
owner, name, number = pkgutil.resolve_name(sys.argv.pop(1)), sys.argv.pop(1), int(sys.argv.pop(1))
original = getattr(owner, name)
def signalled(*arguments):
    setattr(owner, name, original)
    os.kill(os.getpid(), number)
    return original(*arguments)
setattr(owner, name, signalled)
main()
"""


def signalled(environment, owner, name, number, *arguments):
    command = [sys.executable, "-c", SIGNALLED, owner, name, int(number), *arguments]
    return subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "point", [("lowbit.checkpoint.data", "write"), ("lowbit.checkpoint.staging:Staging", "publish")], ids=str
)
def test_a_kill_leaves_nothing_that_loads_and_a_rerun_works(llama, tmp_path, out, environment, point):
    result = signalled(environment, *point, signal.SIGKILL, "compress", llama, "-r", "rtn4", "-o", out)
    assert result.returncode == -signal.SIGKILL and not out.exists()
    folders = [path for path in tmp_path.rglob("*") if path.is_dir()]
    assert folders
    for folder in folders:
        with pytest.raises((OSError, ValueError)):
            transformers.AutoModelForCausalLM.from_pretrained(folder)
    lowbit.compress(llama, "rtn4", out)
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_is_status_130(llama, out, environment, number):
    result = signalled(
        environment, "lowbit.checkpoint.data", "write", number, "compress", llama, "-r", "rtn4", "-o", out
    )
    assert result.returncode == 130 and "Traceback" not in result.stderr and not out.exists()


def test_a_disk_that_fills_up(cli, llama, tmp_path, out, monkeypatch):
    def full(location, tensor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(data, "write", full)
    result = cli("compress", llama, "-r", "rtn4", "-o", out)
    assert result.status == 3 and "Free some space" in result.err and not out.exists()
    assert not list(tmp_path.rglob("config.json"))


def test_a_disk_that_is_too_small_is_noticed_first(llama, out, monkeypatch):
    usage = staging.shutil.disk_usage(llama)._replace(free=1000)
    monkeypatch.setattr(staging.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(lowbit.ResourceError, match=r"1\.0 kB free"):
        lowbit.compress(llama, "rtn4", out, dry_run=True)


def test_overwrite_replaces_the_whole_folder_but_only_once_the_new_one_is_verified(llama, tmp_path, out, monkeypatch):
    lowbit.compress(llama, "rtn8", out, max_shard_size="30kB")
    before, pack = tiny.contents(out), pack_quantized.pack_rows
    with monkeypatch.context() as patch, pytest.raises(lowbit.CheckError):
        patch.setattr(pack_quantized, "pack_rows", lambda codes, bits: pack(codes.flip(1), bits))
        lowbit.compress(llama, "rtn4", out, overwrite=True)
    assert tiny.contents(out) == before
    lowbit.compress(llama, "rtn4", out, overwrite=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert list(tmp_path.iterdir()) == [out]


def test_the_old_output_comes_back_if_the_last_rename_fails(llama, out, monkeypatch):
    lowbit.compress(llama, "rtn8", out)
    before, rename = tiny.contents(out), Path.rename

    def failing(path, target):
        if path.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(lowbit.ResourceError):
        lowbit.compress(llama, "rtn4", out, overwrite=True)
    assert tiny.contents(out) == before


def test_two_runs_on_one_output_cannot_mix(llama, tmp_path, out, environment):
    """A second process is started while the first has its shards staged. It must leave them alone."""
    work, rivals = tmp_path / ".out.lowbit-partial", []

    class Rival(lowbit.Progress):
        def start(self, stage, total=None, unit="bytes"):
            if (work / "new/model.safetensors").exists() and not rivals:
                before = tiny.contents(work / "new")
                command = [sys.executable, "-m", "lowbit", "compress", llama, "-r", "rtn8", "-o", out, "--overwrite"]
                rivals.append(subprocess.run(command, env=environment, capture_output=True, text=True))
                assert tiny.contents(work / "new") == before and not out.exists()

    lowbit.compress(llama, "rtn4", out, progress=Rival())
    (rival,) = rivals
    assert rival.returncode == 2 and "Another lowbit is writing" in rival.stderr
    lowbit.compress(llama, "rtn4", tmp_path / "alone")
    assert tiny.contents(out) == tiny.contents(tmp_path / "alone")


def test_an_empty_folder_may_be_the_output(llama, out):
    out.mkdir()
    assert lowbit.compress(llama, "rtn4", out).ok and (out / "config.json").exists()


def test_an_output_inside_the_source_is_not_copied_into_the_next(source, monkeypatch):
    monkeypatch.chdir(source)
    lowbit.compress(".", "rtn8")
    lowbit.compress(".", "rtn4")
    assert tiny.contents(source / "source-rtn4").keys() == tiny.contents(source / "source-rtn8").keys()
