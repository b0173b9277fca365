"""What is copied from a source's folder, and what could be private."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import transformers

import lowbit
import tiny
from lowbit.checkpoint.names import is_tokenizer

TOKENIZERS = sorted(Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))


def write(path, content="secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


@pytest.mark.parametrize(
    "target",
    [
        "private/notes.txt",
        "blobs/notes.txt",
        "blobs/ab/" + "a" * 64,
        "models--a--b/blobs/" + "a" * 40,
        "source/.env",
        "source/.git/config",
    ],
)
def test_a_link_to_what_could_be_private_is_refused(source, llama, tmp_path, out, target):
    shutil.copytree(llama, tmp_path / "private")
    (source / "NOTICE").symlink_to(write(tmp_path / target))
    with pytest.raises(lowbit.InputError, match=r"NOTICE links to"):
        lowbit.compress(source, "rtn4", out)


def test_a_models_own_links_work(source, tmp_path):
    """Within the folder, in the hub's cache with its shared store, and in folders of links to either."""
    write(source / "LICENSE", "free")
    snapshot = tmp_path / "hub/models--a--b/snapshots/0"
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "blobs").mkdir()
    for i, path in enumerate(sorted(source.iterdir())):
        blob = snapshot.parents[1] / "blobs" / str(i)
        shutil.copy(path, write(tmp_path / f"hub/blobs/0{i}/0{i}") if i % 2 else blob)
        if i % 2:
            blob.symlink_to(f"../../blobs/0{i}/0{i}")
        (snapshot / path.name).symlink_to(f"../../blobs/{i}")
    mirrors = [
        shutil.copytree(home, tmp_path / f"m{home.name}", copy_function=os.symlink) for home in (source, snapshot)
    ]
    (source / "COPYING").symlink_to("LICENSE")
    for i, folder in enumerate([source, snapshot, *mirrors]):
        lowbit.compress(folder, "rtn4", tmp_path / f"out{i}")
        assert (tmp_path / f"out{i}/LICENSE").read_text() == "free"


def test_loops_of_links_are_refused(cli, source, tmp_path, out):
    (tmp_path / "loop").symlink_to("loop")
    for model, output in [(tmp_path / "loop", out), (source, tmp_path / "loop"), (source, tmp_path / "loop/out")]:
        result = cli("compress", model, "-r", "rtn4", "-o", output)
        assert result.status == 2 and "loop of links" in result.err and "Compressing" not in result.err
    (source / "NOTICE").symlink_to("NOTICE")
    result = cli("compress", source, "-r", "rtn4", "-o", out)
    assert result.status == 2 and "NOTICE is a link to nothing, or to itself" in result.err


def test_odd_names_are_copied_and_verify(source, tmp_path, out):
    names = ["a:b.txt", "\\a.txt", "a\\..\\b.txt", "two\nlines", "é [1].txt"]
    for name in names:
        write(source / name)
    lowbit.compress(source, "rtn4", out, include=names)
    lowbit.compress(source, "rtn4", out, include="*", overwrite=True)
    assert lowbit.verify(out).ok and tiny.contents(out).keys() >= set(names)


@pytest.mark.parametrize(("name", "message"), [("caf\udce9.txt", "not UTF-8"), ("README.md/a", "folder README.md")])
def test_names_that_cannot_be_copied_are_refused_in_the_plan(source, out, name, message):
    write(source / name)
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(source, "rtn4", out, include="*", dry_run=True)


@pytest.mark.parametrize("path", ["/home/me/run", "./run", "C:\\me\\run", "runs/7/last", "~/run"])
def test_a_local_path_is_left_out_of_the_config(source, out, path):
    paths = {"_name_or_path": path, "vision_config": {"_name_or_path": path}, "audio_config": {"_name_or_path": "a/b"}}
    tiny.edit_json(source / "config.json", lambda config: config.update(paths))
    assert not lowbit.compress(source, "rtn4", out).warnings
    config = json.loads((out / "config.json").read_text())
    assert [config.get(key) for key in paths] == [None, {}, {"_name_or_path": "a/b"}]


def test_no_local_path_reaches_any_file(source, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "secret/last/log")
    labels = {"0": "/Arts/Music", "1": "/Arts/Film"}
    paths = {"_name_or_path": "secret/last", "base_model_path": "/secret", "teacher": "/mnt/secret/a"}
    tiny.edit_json(
        source / "config.json", lambda config: config.update(paths, id2label=labels, more={"x": ["~/secret"]})
    )
    write(source / "tokenizer_config.json", r'{"vocab_file": "C:\\secret\\v.json", "sep_token": "/a/b"}')
    kept = "POST /v1/chat/completions, and/or </s>, at https://example.com/a/b with ./llama-cli, 1/2/2026."
    links = "".join(f"[{path}](https://huggingface.co/{path}) " for path in ("/secret/a", "./secret", "secret/last"))
    write(source / "README.md", f"Tuned from {links}\n\n```yaml\npath: /home/secret/a.jsonl\n```\n{kept}\n")
    report = lowbit.compress(source, "rtn4", out)
    assert not [name for name, content in tiny.contents(out).items() if b"secret" in content]
    assert "'base_model_path'" in report.warnings[0] and kept in (out / "README.md").read_text()
    assert json.loads((out / "config.json").read_text())["id2label"] == labels
    assert json.loads((out / "tokenizer_config.json").read_text()) == {"sep_token": "/a/b"}


TRAINERS = [
    *("training_args.bin", "trainer_state.json", "ds_config.json", "nohup.out", "token.txt", "license_keys.txt"),
    *("generated_predictions.jsonl", "train.py", "runs/host/events.1", "global_step10/state.pt", ".gitattributes"),
    *("wandb/run/files/config.json", "checkpoint-10/tokenizer.json"),
]


def test_only_what_loaders_need_and_licences_travel(source, out):
    classes = {"AutoConfig": "configuration_x.X", "AutoModel": "lab/base--modeling_x.X"}
    tiny.edit_json(source / "config.json", lambda config: config.update(auto_map=classes))
    modules = [
        {"path": "", "type": "custom_st.Transformer"},
        {"path": "2_Dense", "type": "sentence_transformers.Dense"},
    ]
    needed = {
        "configuration_x.py": "",
        "modeling_x.py": "from .layers.attention import (\n    Attention,\n)\nfrom . import rope\n",
        "layers/attention.py": "from .modeling_x import X",
        "rope.py": "",
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["tokenization_x.X", null]}}',
        "tokenization_x.py": 'VOCAB_FILES_NAMES = {"vocab_file": "words.txt"}\nopen("token.txt")',
        "modules.json": json.dumps(modules),
    }
    others = ["words.txt", "custom_st.py", "2_Dense/config.json", "2_Dense/model.safetensors", "chat_template.jinja"]
    others += [
        "preprocessor_config.json",
        "qformer_tokenizer/vocab.txt",
        "LICENSE-MODEL",
        "Notice.txt",
        "USE_POLICY.md",
    ]
    needed |= dict.fromkeys(others, "{}")
    for name, content in (needed | dict.fromkeys(TRAINERS, "secret")).items():
        write(source / name, content)
    report = lowbit.compress(source, "rtn4", out)
    written = tiny.contents(out)
    assert sorted(report.left_out) == sorted(TRAINERS) and written.keys().isdisjoint(TRAINERS)
    assert {name: written[name].decode() for name in needed} == needed


def test_every_vocabulary_file_of_transformers_travels():
    declared = (re.findall(r"(?m)^VOCAB_FILES_NAMES = \{([^}]*)\}", path.read_text("utf-8")) for path in TOKENIZERS)
    names = {name for blocks in declared for block in blocks for name in re.findall(r': "([^"]+)"', block)}
    assert len(names) > 20 and [name for name in names if not is_tokenizer(name)] == []


def test_data_never_travels_and_include_takes_the_rest(cli, hub, talker, text, tmp_path, out):
    source = shutil.copytree(talker, tmp_path / "source")
    for name in ("data/calib.txt", "held_out.txt"):
        write(source / name, text.read_text())
    write(source / "assets/logo.png"), write(source / "README.md", "Trained on data/calib.txt.")
    (source / "copy.txt").symlink_to("held_out.txt")
    data = "--calibration", source / "data", "--eval-data", source / "held_out.txt"
    command = "compress", source, "-r", "rtn4", "-o", out, *data
    for pattern, message in (("data", "never copied"), ("asset", "matches no side file")):
        result = cli(*command, "--include", pattern)
        assert result.status == 2 and message in result.err
    result = cli(*command, "--include", "*", "--push-to-hub", "me/small")
    assert "Not copied  copy.txt, data/, held_out.txt" in result.out
    for files in (tiny.contents(out), hub.repos["me/small"].files()):
        assert "assets/logo.png" in files and not re.search(b"calib.txt|held_out", b"".join(files.values()))


def test_push_withholds_what_an_earlier_release_copied(hub, tmp_path, out):
    shutil.copytree(Path(__file__).parents[1] / "released/0.1.0/pack-quantized", out)
    added = {"calib.jsonl": "secret", "tokenizer_config.json": '{"vocab_file": "/home/secret/v"}'}
    checksums = {name: hashlib.sha256(write(out / name, text).read_bytes()).hexdigest() for name, text in added.items()}
    figures = dict.fromkeys(("perplexity", "source_perplexity", "kl", "top1_agreement", "windows", "context"), 1)
    tiny.edit_json(
        out / "lowbit.json", lambda m: m.update(files=m["files"] | checksums, quality=figures | {"text": "secret"})
    )
    assert "calib.jsonl" in " ".join(lowbit.push(out, "me/small").warnings)
    for name, content in hub.repos["me/small"].files().items():
        assert b"secret" not in content
        write(tmp_path / "fetched" / name).write_bytes(content)
    assert lowbit.verify(tmp_path / "fetched").ok
