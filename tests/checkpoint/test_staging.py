"""An output appears whole or not at all."""

import errno
import shutil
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
    monkeypatch.setattr(staging, "exchange", lambda first, second: False)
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


KILLED_WHILE_REPLACING = """
import os, pathlib, sys
from lowbit.checkpoint import staging
from lowbit.cli import main
exchange, rename, has_exchange = staging.exchange, pathlib.Path.rename, sys.argv.pop(1) == "exchange"
staging.exchange = lambda *folders: has_exchange and exchange(*folders) and os._exit(9)
pathlib.Path.rename = lambda path, target: rename(path, target) and path.name == "out" and os._exit(9)
main()
"""


@pytest.mark.parametrize("system", ["exchange", "renames"])
def test_a_kill_while_overwriting_leaves_a_whole_model_outside_the_work_folder(
    llama, tmp_path, out, environment, system
):
    lowbit.compress(llama, "rtn8", out, max_shard_size="30kB")
    old = tiny.contents(out)
    if system == "exchange" and not staging.exchange(out, out):
        pytest.skip("this system cannot exchange folders")
    command = [sys.executable, "-c", KILLED_WHILE_REPLACING, system, "compress", llama, "-r", "rtn4", "-o", out]
    assert subprocess.run([*command, "--overwrite"], env=environment, capture_output=True).returncode == 9
    if system == "exchange":
        assert lowbit.verify(out).ok and "bits: 4" in (out / "recipe.yaml").read_text()
    else:
        shutil.rmtree(tmp_path / ".out.lowbit-partial")
        out.mkdir()
        with pytest.raises(lowbit.InputError, match="already exists"):
            lowbit.compress(llama, "rtn4", out)
        assert tiny.contents(out) == old
    lowbit.compress(llama, "rtn4", out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out] and [path.name for path in out.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("has_exchange", [True, False])
def test_overwrite_sets_edits_aside_by_name(llama, tmp_path, out, monkeypatch, has_exchange):
    if not has_exchange:
        monkeypatch.setattr(staging, "exchange", lambda first, second: False)
    lowbit.compress(llama, "rtn8", out)
    edits = dict.fromkeys(["README.md", "generation_config.json", "model.safetensors"], b"mine")
    for aside in ("out.edits", "out.edits-2"):
        edits["recipe.yaml"] = f"quantize: {{bits: 4}}  # {aside}".encode()
        for name, content in edits.items():
            (out / name).write_bytes(content)
        (warning,) = lowbit.compress(llama, out / "recipe.yaml", out, overwrite=True).warnings
        assert tiny.contents(tmp_path / aside) == edits and all(name in warning for name in (*edits, aside))
    assert not lowbit.compress(llama, "rtn4", out, overwrite=True).warnings and lowbit.verify(out).ok
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.edits", "out.edits-2"]


def test_a_full_disk_is_named_and_not_the_file_that_was_copied(cli, llama, out, monkeypatch):
    def full(source, target):
        raise OSError(errno.ENOSPC, "No space left on device", str(source), None, str(target))

    monkeypatch.setattr(shutil, "copyfile", full)
    result = cli("compress", llama, "-r", "rtn4", "-o", out)
    assert result.status == 3 and f"the disk of {out}" in result.err and str(llama) not in result.err


@pytest.mark.parametrize("stage", ["Compressing", "Verifying", "Decompressing"])
@pytest.mark.parametrize("how", ["in place", "by renaming", "shorter"])
def test_a_source_that_is_saved_again_meanwhile(source, tmp_path, out, stage, how):
    if stage == "Decompressing":
        source = Path(lowbit.compress(source, "rtn4", tmp_path / "packed").output)
    shard, before = source / "model.safetensors", set(tmp_path.iterdir())

    class Trainer(lowbit.Progress):
        def start(self, name, total=None, unit="bytes"):
            if name == stage:
                content = shard.read_bytes()
                if how == "by renaming":
                    shard.unlink()
                shard.write_bytes(content[:9000] if how == "shorter" else content[:-2000] + bytes(2000))

    with pytest.raises(lowbit.InputError, match=r"model\.safetensors changed while"):
        if stage == "Decompressing":
            lowbit.decompress(source, out, progress=Trainer())
        else:
            lowbit.compress(source, "rtn4", out, progress=Trainer())
    assert set(tmp_path.iterdir()) == before
