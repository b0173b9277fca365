"""The hub's refusals and limits, with the real clients against a loopback server."""

import hashlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import lowbit
import tiny
from fake_hub import WRITER, Refusal, rate_limit
from lowbit.checkpoint import staging
from lowbit.hub import download

FULL = "Private repository storage limit reached, please upgrade your plan"


def failing(hub, step, *faults):
    remaining = list(faults)
    hub.fault = lambda request: remaining.pop() if step in request and remaining else None
    return remaining


@pytest.mark.parametrize("step", ["repos/create", "objects/batch", "/commit/"])
@pytest.mark.parametrize(("status", "message"), [(403, FULL), (402, "Payment is required for this")])
def test_a_full_quota_is_not_a_lack_of_access(cli, hub, packed, step, status, message):
    failing(hub, step, Refusal(status, message=message))
    result = cli("push", packed, "me/small")
    assert result.status == 3 and message in result.err and "token" not in result.err and not hub.slept


@pytest.mark.parametrize("step", ["whoami", "validate-yaml", "repos/create", "preupload", "/tree/", "/commit/"])
def test_an_upload_waits_out_a_rate_limit(hub, packed, step):
    hub.fault = lambda request: rate_limit(290) if step in request and sum(hub.slept) < 290 else None
    lowbit.push(packed, "me/small")
    assert hub.slept == [291] and "config.json" in hub.repos["me/small"].files()


@pytest.mark.parametrize("step", ["HEAD /lab/base/resolve/main", "GET /api/models/lab/base", "model.safetensors"])
def test_a_download_waits_out_a_rate_limit(hub, out, step):
    hub.fault = lambda request: rate_limit(290) if step in request and sum(hub.slept) < 290 else None
    assert lowbit.compress("lab/base", "rtn4", out).ok and hub.slept == [291]


def test_a_rate_limit_that_names_no_time_is_outlasted_and_an_endless_one_ends(cli, hub, packed):
    hub.fault = lambda request: 429 if "whoami" in request else None
    result = cli("push", packed, "me/small")
    assert result.status == 3 and "limits the rate" in result.err and 300 < sum(hub.slept) < 330


def test_a_proxys_error_page_is_retried(hub, packed):
    page = Refusal(502, body=b"<html>Bad gateway</html>")
    hub.fault = lambda request: page if "validate" in request and hub.objects and not hub.slept else None
    assert lowbit.push(packed, "me/small").ok and hub.slept == [2]


def test_no_gitignore_leaves_a_model_without_its_weights(cli, hub, source, out):
    (source / ".gitignore").write_text("*.safetensors")
    lowbit.compress(source, "rtn4", out)
    assert lowbit.push(out, "me/small").ok and lowbit.verify("me/small").ok
    repo = hub.add("me/other", {".gitignore": b"*.safetensors"})
    result = cli("push", out, "me/other")
    assert result.status == 2 and "would leave out model.safetensors" in result.err and len(repo.commits) == 1


@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_the_same_command_resumes_a_failed_upload(cli, hub, llama, tmp_path, out, monkeypatch, more):
    command = ["compress", llama, "-r", "rtn4", "-o", out, "--max-shard-size", "50kB", "--push-to-hub", "me/a", *more]
    hub.fault = lambda request: 503 if request.startswith("PUT") and len(hub.objects) == 1 else None
    assert cli(*command, "--max-kl", 1).status == 3
    (sent,), hub.fault = hub.objects, lambda request: None
    if not more:  # another job is not taken for it
        assert cli(*command, "--max-kl", 1, "-r", "rtn8").status == cli(*command, "--max-kl", 1e-9).status == 2
    hub.log.clear()
    with monkeypatch.context() as patch:  # there is no room for a second copy
        patch.setattr(staging.shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        result = cli(*command, "--max-kl", 1, "--json")
    assert result.status == 0 and "Compressing" not in result.err and not any(sent in request for request in hub.log)
    assert result.json["resumed"] and result.json["quality"] and not result.json["dry_run"]
    assert lowbit.verify("me/a", source=llama).ok and {path.name for path in tmp_path.iterdir()} == {"cache", "out"}


def test_a_failed_upload_is_resumed_after_a_search_for_a_kl(hub, talker, out):
    recipe = {"quantize": {"group_size": 32}, "calibration": {"samples": 2, "length": 16}, "budget": {"kl": 0.002}}
    hub.fault = lambda request: 503 if request.startswith("PUT") else None
    with pytest.raises(lowbit.ResourceError, match="The same command"):
        lowbit.compress(talker, recipe, out, push_to_hub="me/a")
    hub.fault = lambda request: None
    assert lowbit.compress(talker, recipe, out, push_to_hub="me/a").resumed == "the finished output"


@pytest.mark.parametrize(
    ("step", "words"),
    [("preupload_lfs_files", "was not uploaded"), ("create_commit", "either all of the model or none")],
)
def test_an_interrupted_upload_says_what_is_published(cli, hub, llama, out, monkeypatch, step, words):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"huggingface_hub.HfApi.{step}", interrupted)
    result = cli("compress", llama, "-r", "rtn4", "-o", out, "--push-to-hub", "me/small")
    assert result.status == 130 and words in result.err


def test_an_adapter_on_the_hub_is_noticed(hub, packed):
    hub.add("me/small", tiny.contents(packed) | {"adapter_config.json": b"{}"})
    assert "adapter" in lowbit.verify("me/small").problems[0]


def test_a_xet_download_is_counted_once():
    counted = []
    bar = download._tqdm_class(SimpleNamespace(advance=counted.append))
    with XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=bar) as reporter:
        rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1, "total_bytes": 100}
        reporter.update_progress(SimpleNamespace(total_bytes_completed=100, total_transfer_bytes_completed=90, **rates))
    assert sum(counted) == 100


@pytest.fixture
def child(hub, tmp_path, environment):
    """Runs Python in a process of its own, for the libraries that read their settings only once."""
    outside = {
        key: value for key, value in environment.items() if not key.startswith("HF_") and "proxy" not in key.lower()
    }
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": WRITER}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=outside | settings, capture_output=True, text=True, timeout=100)

    return run


COUNTED = """
import sys, time, lowbit
time.sleep = lambda seconds: None
class Counter(lowbit.Progress):
    def start(self, stage, total=None, unit="bytes"):
        self.total, self.done = total, 0
    def advance(self, done):
        self.done += done
    def warn(self, message):
        print(message)
try:
    lowbit.push(sys.argv[1], "me/small", progress=(counter := Counter()))
    print("counted", counter.done / counter.total)
except lowbit.LowbitError as error:
    print("status", error.exit_status, error)
"""


def test_a_xet_upload_is_counted_once_though_it_is_retried(hub, packed, child):
    pytest.importorskip("hf_xet")
    remaining = failing(hub, "/commit/", 500)
    result = child("-c", COUNTED, packed)
    assert "counted 1.0" in result.stdout and not remaining and any("/xorbs/" in request for request in hub.log), result
    for path in packed.glob("*.safetensors"):
        assert hub.repos["me/small"].files()[path.name].decode() == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_full_quota_on_xet(hub, packed, child):
    pytest.importorskip("hf_xet")
    hub.fault = lambda request: Refusal(403, message=FULL) if "xet-write-token" in request else None
    result = child("-c", COUNTED, packed)
    assert "status 3" in result.stdout and "storage" in result.stdout and "Trying again" not in result.stdout, result


DATA_CARD = b"""---
configs:
- {config_name: short, data_files: [{split: train, path: short/train*}, {split: test, path: short/test*}]}
- {config_name: long, data_files: [{split: train, path: long/train*}]}
---
"""
STREAMED = """
import json, lowbit
from lowbit.data.text import read_documents
def first(*arguments):
    try:
        return next(iter(read_documents(*arguments)))
    except lowbit.InputError as error:
        return str(error)
asked = [(), ("short",), ("short", "test"), ("short", "test", "body"), ("long", None, "body")]
print(json.dumps([*(first("lab/stories", *parts) for parts in asked), first("lab/absent")]))
"""


def test_a_hub_data_set_is_streamed(hub, tmp_path, child):
    import pyarrow.parquet

    files = {"README.md": DATA_CARD}
    for name in ("short/train", "short/test", "long/train-0", "long/train-1"):
        pyarrow.parquet.write_table(pyarrow.table({"title": ["a"], "body": [name]}), tmp_path / "a.parquet")
        files[f"{name}.parquet"] = (tmp_path / "a.parquet").read_bytes()
    hub.add("datasets/lab/stories", files)
    result = child("-c", STREAMED)
    assert result.returncode == 0, result.stderr
    *hints, test, only, absent = json.loads(result.stdout)
    assert [hint.rpartition("--")[2] for hint in hints] == [
        "subset: short, long.",
        "split: train, test.",
        "column: title, body.",
    ]
    assert (test, only) == ("short/test", "long/train-0") and "no data set on the hub" in absent
    assert not any(request.startswith("GET") and "train-1" in request for request in hub.log)
