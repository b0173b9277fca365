"""Downloads and uploads, with the real client against a loopback server."""

import json
import re

import pytest
import yaml
from huggingface_hub import ModelCard, constants

import lowbit
import tiny
from fake_hub import READER, WRITER


def cached_weights(tmp_path):
    return [path.name for path in (tmp_path / "cache").rglob("*") if path.suffix in (".safetensors", ".bin", ".onnx")]


def test_only_what_is_needed_is_downloaded_and_all_at_one_commit(hub, llama, tmp_path, out):
    repo = hub.repos["lab/base"]
    pinned = repo.heads["main"]
    hub.fault = lambda request: "/revision/" in request and repo.commit("main", {}) and None  # main moves on
    lowbit.compress("lab/base", "rtn4", out)
    assert cached_weights(tmp_path) == ["model.safetensors"] and (out / "additional_chat_templates/a.jinja").exists()
    assert json.loads((out / "lowbit.json").read_text())["source"] == {"id": "lab/base", "revision": pinned}
    assert lowbit.verify(out, source="lab/base").ok


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_dry_run_and_a_bad_recipe_download_no_weights(hub, llama, tmp_path, out, monkeypatch, lists_sizes):
    def forbidden(*arguments, **options):
        raise OSError("no privilege")  # as on Windows

    hub.repos["lab/base"].lists_sizes = lists_sizes
    monkeypatch.setattr("os.symlink", forbidden)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS_WARNING", True)
    planned, written = lowbit.compress("lab/base", "rtn4", out, dry_run=True), lowbit.compress(llama, "rtn4", out)
    assert (planned.source_bytes, planned.bytes) == (written.source_bytes, written.bytes)
    with pytest.raises(lowbit.InputError, match="does not divide"):
        lowbit.compress("lab/base", {"quantize": {"group_size": 128}}, tmp_path / "other")
    assert not cached_weights(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1000], "is truncated"),
        (lambda data: data.replace(b"{", b"?", 1), "is not valid JSON"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: (7).to_bytes(8, "little") + b'{"a":1}', "shape and offsets of a disagree"),
    ],
)
def test_a_dry_run_names_the_damage_in_a_shard_on_the_hub(hub, llama, out, damage, message):
    files = tiny.contents(llama)
    hub.add("lab/damaged", files | {"model.safetensors": damage(files["model.safetensors"])})
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress("lab/damaged", "rtn4", out, dry_run=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lab/absent"], "no model on the hub"),
        (["lab/gated"], "is gated"),
        (["lab/base", "--revision", "v9"], "no revision 'v9'"),
    ],
)
def test_a_source_that_the_hub_refuses(cli, hub, out, arguments, message):
    hub.add("lab/gated", {}, gated=True)
    result = cli("compress", *arguments, "-r", "rtn4", "-o", out)
    assert result.status == 2 and message in result.err and WRITER not in result.err


def test_offline_uses_the_cache_or_says_why_not(cli, hub, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("compress", "lab/base", "-r", "rtn4", "-o", tmp_path / "again", "--max-shard-size", "50kB").status == 0
    assert tiny.contents(tmp_path / "again") == tiny.contents(packed)
    result = cli("compress", "lab/other", "-r", "rtn4", "-o", tmp_path / "other")
    assert result.status == 3 and "not in the cache" in result.err and not hub.log


def test_compress_and_push(cli, hub, tmp_path, out):
    result = cli(
        "compress", "lab/base", "-r", "rtn4", "-o", out, "--push-to-hub", "small", "--private", "--max-kl", 1, "--json"
    )
    repo = hub.repos["me/small"]
    assert result.status == 0 and repo.private and result.json["pushed"]["commit"] == repo.heads["main"]
    uploaded, local = dict(repo.files()), tiny.contents(out)
    card = ModelCard(uploaded.pop("README.md").decode())
    assert ModelCard(local.pop("README.md").decode()).data.to_dict() == card.data.to_dict()
    assert uploaded == local | {".gitattributes": b""}
    assert len(repo.commits) == 2 and any(request.startswith("POST /store/") for request in hub.log)  # in parts
    expected = {
        "base_model": "lab/base",
        "base_model_relation": "quantized",
        "license": "apache-2.0",
        "language": ["en"],
    }
    assert card.data.to_dict() == expected | {"tags": ["lowbit", "pack-quantized"]}
    for phrase in ("bits: 4", "bits per weight", "KL 0.0", 'from_pretrained("me/small")', "Cite us."):
        assert phrase in card.text
    assert lowbit.verify("me/small", source="lab/base").ok


def test_a_local_source_leaves_no_path_in_the_card(hub, source, tmp_path, out):
    lowbit.compress(source, "sparse24-magnitude", out)
    report = lowbit.push(out, "me/small")
    card = hub.repos["me/small"].files()["README.md"].decode()
    assert "--base-model" in report.warnings[0] and str(tmp_path) not in card and "lowbit decompress me/small" in card
    lowbit.push(out, "me/small", base_model="lab/base")
    assert b"base_model: lab/base" in hub.repos["me/small"].files()["README.md"]


def test_a_new_model_replaces_the_old_in_one_commit(hub, packed, tmp_path):
    mine = dict.fromkeys(["figure.png", "small.gguf", "onnx/model.onnx", "checkpoint-5/model.safetensors"], b"mine")
    repo = hub.add("me/small", mine | {"pytorch_model.bin": b"ancient", "adapter_config.json": b"{}"})
    lowbit.push(packed, "me/small")
    lowbit.compress(tiny.save(tmp_path / "other"), "rtn8", tmp_path / "second")
    lowbit.push(tmp_path / "second", "me/small")
    assert len(repo.commits) == 3
    assert repo.files().keys() == {*mine, "README.md", *tiny.contents(tmp_path / "second")}


def test_a_branch(hub, packed):
    lowbit.push(packed, "me/small", branch="int4/g64")
    assert "config.json" in hub.repos["me/small"].files("int4/g64")
    assert "config.json" not in hub.repos["me/small"].files("main")


@pytest.mark.parametrize("step", ["whoami", "repos/create", "preupload", "objects/batch", "PUT /store", "/commit/"])
def test_server_errors_are_retried(hub, packed, step):
    failures = [500] * (8 if step == "PUT /store" else 2)  # the client has retries of its own there
    hub.fault = lambda request: failures.pop() if step in request and failures else None
    lowbit.push(packed, "me/small")
    assert not failures and lowbit.verify("me/small").ok


def test_a_failed_upload_shows_nothing_and_a_rerun_sends_only_what_is_missing(cli, hub, packed):
    hub.fault = lambda request: 503 if request.startswith("PUT") and len(hub.objects) == 1 else None
    result = cli("push", packed, "me/small", "--json")
    assert result.status == 3 and "only what is missing" in result.err and WRITER not in result.out + result.err
    assert list(hub.repos["me/small"].files()) == [".gitattributes"]
    (sent,), hub.fault = hub.objects, lambda request: None
    hub.log.clear()
    assert cli("push", packed, "me/small").status == 0
    assert len(hub.objects) > 1 and not any(sent in request for request in hub.log)


@pytest.mark.parametrize(
    ("token", "options", "message"),
    [
        ("", ["me/small"], "Set HF_TOKEN"),
        ("hf_wrongSecretToken789", ["me/small"], "rejects the token"),
        (READER, ["me/small"], "may not write"),
        (READER, ["me/public"], "may not write"),
        (WRITER, ["them/small"], "may not write"),
        (WRITER, ["me/public", "--private"], "is public"),
        (WRITER, ["me/public", "--base-model", "me/public"], "would replace the base model"),
        (WRITER, ["a/b/c"], "no repository id"),
        (WRITER, ["me/small", "--no-verify"], "Only a verified model"),
    ],
)
def test_access_is_checked_before_compressing(cli, hub, llama, out, monkeypatch, token, options, message):
    hub.add("me/public", {})
    monkeypatch.setenv("HF_TOKEN", token)
    result = cli("compress", llama, "-r", "rtn4", "-o", out, "--json", "--push-to-hub", *options)
    assert result.status == 2 and message in result.err and "Compressing" not in result.err
    assert not re.search("hf_.*Secret", result.out + result.err) and "me/small" not in hub.repos


def test_a_damaged_model_is_not_uploaded(cli, hub, packed):
    (packed / "generation_config.json").write_text("{}")
    assert cli("push", packed, "me/small").status == 1 and "me/small" not in hub.repos


def test_the_card_is_checked_before_any_weights_are_sent(cli, hub, source, out):
    (source / "README.md").write_text("---\nlicense: nonsense\n---\n")
    lowbit.compress(source, "rtn4", out)
    assert cli("push", out, "me/small").status == 2 and not hub.objects


def pushed_metadata(hub, source, out, card):
    (source / "README.md").write_bytes(card.encode())
    lowbit.compress(source, "rtn4", out)
    lowbit.push(out, "me/small")
    return ModelCard(hub.repos["me/small"].files()["README.md"].decode()).data.to_dict()


def test_the_values_of_the_cards_metadata_are_unchanged(hub, source, out):
    gate = {
        "license": "other",
        "license_name": "1.10",
        "extra_gated_eu_disallowed": True,
        "extra_gated_auto": False,
        "extra_gated_heading": " “Accès”\u00a0",
        "extra_gated_fields": {"I Agree": "checkbox", "Size": {"type": "select", "options": [1, "2", 2.5, "true"]}},
    }
    more = "language: [no, en]\nextra_gated_prompt: |\n  1.\tRead\n  2.\tAgree\n"
    found = pushed_metadata(
        hub, source, out, f"---\n{yaml.safe_dump(gate, allow_unicode=True, sort_keys=False)}{more}---\n"
    )
    expected = gate | {"language": ["no", "en"], "extra_gated_prompt": "1.\tRead\n2.\tAgree\n"}
    assert repr({key: found[key] for key in expected}) == repr(expected)


@pytest.mark.parametrize(
    "card",
    [
        "\ufeff---\r\nlicense: mit\r\nlanguage: [en]\r\n---\r\n",
        "\n--- \nlicense:\tmit\nlanguage:\n\t- en\n---",
        "---\nlicense: gpl\nlicense: mit\nlanguage: [en]\nlicense_name:\n---\n",
    ],
)
def test_a_card_as_people_save_it(hub, source, out, card):
    assert pushed_metadata(hub, source, out, card) == {
        "license": "mit",
        "language": ["en"],
        "tags": ["lowbit", "pack-quantized"],
    }


def test_a_file_past_the_hubs_limit_is_refused_before_anything_is_sent(hub, packed, monkeypatch):
    monkeypatch.setattr("lowbit.hub.upload.LARGEST_FILE", 30_000)
    with pytest.raises(lowbit.InputError, match=r"past the hub's limit .* --max-shard-size"):
        lowbit.push(packed, "me/small")
    assert "me/small" not in hub.repos


def test_eval_finds_a_hub_source_in_the_record_and_asks_for_a_local_one(cli, hub, packed, llama, tmp_path):
    options = ["--windows", 2, "--context", 16, "--json"]
    assert cli("eval", packed, *options).json["kl"] == cli("eval", packed, "--source", llama, *options).json["kl"] > 0
    lowbit.compress(llama, "rtn4", tmp_path / "local")
    assert "Give that with --source" in cli("eval", tmp_path / "local").err
