"""Streams that fail, interruptions, and systems without POSIX's calls."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lowbit

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")


@pytest.fixture
def shell(environment):
    def run(redirection, *arguments, script="from lowbit.cli import main; main()"):
        command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", script, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "Traceback" not in result.stderr and "Exception" not in result.stderr
        return result

    return run


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["recipes"], ["recipes", "--json"]], ids=str)
def test_standard_output_that_fails_is_status_3(shell, redirection, arguments):
    result = shell(redirection, *arguments)
    assert result.returncode == 3 and "Cannot write to standard output" in result.stderr


def test_a_lost_result_says_that_the_model_was_written(shell, llama, out):
    result = shell(">/dev/full", "compress", llama, "-r", "rtn4", "-o", out)
    assert result.returncode == 3 and f"was written to {out}" in result.stderr and lowbit.verify(out).ok


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_lost_progress_stops_no_job(shell, llama, out, redirection):
    result = shell(redirection, "compress", llama, "-r", "rtn4", "-o", out, "--json")
    assert result.returncode == 0 and json.loads(result.stdout)["ok"] and lowbit.verify(out).ok


def test_a_reader_that_leaves_is_no_error_to_report(environment):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lowbit", "--help"]
    result = subprocess.run(command, env=environment, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


AT_IMPORT = """
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "{}" and signal.raise_signal(signal.SIGINT))
from lowbit.cli import main; main()
"""
AT_CALLS = """
import signal
from lowbit.checkpoint.staging import Staging
def interrupting(name):
    original = getattr(Staging, name)
    def call(*arguments):
        original(*arguments)
        if arguments[0].journal.has_work():
            signal.raise_signal(signal.SIGINT)
    setattr(Staging, name, call)
interrupting("{}"), interrupting("rewind")
from lowbit.cli import main; main()
"""


@pytest.mark.parametrize(
    ("script", "is_published"),
    [
        (AT_IMPORT.format("typer"), False),
        (AT_IMPORT.format("torch.nn"), False),
        (AT_CALLS.format("add"), False),
        (AT_CALLS.format("publish"), True),
    ],
    ids=["at once", "importing torch", "twice", "twice once published"],
)
def test_an_interruption_is_status_130_with_a_true_word(shell, llama, out, script, is_published):
    result = shell("", "compress", llama, "-r", "rtn4", "-o", out, "--json", script=script)
    message = json.loads(result.stdout)["error"]["message"]
    assert result.returncode == 130 and message in result.stderr and out.exists() == is_published
    assert ("was written to" if is_published else "Nothing was published") in message


def test_a_summary_on_a_full_disk(cli, llama, out):
    command = ["compress", llama, "-r", "rtn4", "-o", out, "--summary", "/dev/full", "--json"]
    result = cli(*command)
    assert result.status == 3 and f"was written to {out}" in result.err and result.json["report"]["verification"]["ok"]
    again = cli(*command)
    assert again.status == 2 and "already exists" in again.err and "Cannot write the summary" in again.err


def test_a_summary_in_the_output_or_the_source(cli, source, out):
    command = ["compress", source, "-r", "rtn4", "-o", out, "--overwrite", "--summary"]
    assert cli(*command, out / "s.md", "--dry-run").status == 0 and not out.exists()
    for place in (out / "s.md", source / "log.md", source / "log.md", out / "s.md"):
        assert cli(*command, place).status == 0
    assert (out / "s.md").read_text().count("### lowbit: Wrote") == 2 and not (out / "log.md").exists()
    assert lowbit.verify(out).ok and "s.md" not in (out / "lowbit.json").read_text()
    assert [cli(*command, place).status for place in (out / "config.json", out / "a/s.md", source)] == [2, 2, 2]


WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys
import torch, transformers, filelock, psutil
for name in "SIGPIPE SIGKILL SIGHUP SIGALRM".split():
    delattr(signal, name)
for name in "symlink link sched_getaffinity pread pwrite posix_fadvise".split():
    delattr(os, name)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios"]))
for package in map(importlib.import_module, ["lowbit", "lowbit_kernels"]):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
from lowbit.cli import main; main()
"""


def test_every_module_imports_and_compress_runs_without_what_windows_lacks(shell, llama, out):
    result = shell("", "compress", llama, "-r", "rtn4", "-o", out, "--device", "cpu", script=WITHOUT_POSIX)
    assert result.returncode == 0 and lowbit.verify(out).ok
