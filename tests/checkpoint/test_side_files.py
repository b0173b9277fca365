"""What is copied from a source's folder, and what could be private."""

import json
import os
import shutil

import pytest

import lowbit
import tiny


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
    (source / "notes.txt").symlink_to(write(tmp_path / target))
    with pytest.raises(lowbit.InputError, match=r"notes\.txt links to"):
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
    (source / "notes.txt").symlink_to("notes.txt")
    result = cli("compress", source, "-r", "rtn4", "-o", out)
    assert result.status == 2 and "notes.txt is a link to nothing, or to itself" in result.err


def test_odd_names_are_copied_and_verify(source, tmp_path, out):
    names = ["a:b.txt", "\\a.txt", "a\\..\\b.txt", "two\nlines", "é [1].txt"]
    for name in names:
        write(source / name)
    lowbit.compress(source, "rtn4", out)
    lowbit.compress(source, "rtn4", out, overwrite=True)
    assert lowbit.verify(out).ok and tiny.contents(out).keys() >= set(names)


@pytest.mark.parametrize(("name", "message"), [("caf\udce9.txt", "not UTF-8"), ("README.md/a", "folder README.md")])
def test_names_that_cannot_be_copied_are_refused_in_the_plan(source, out, name, message):
    write(source / name)
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(source, "rtn4", out, dry_run=True)


@pytest.mark.parametrize("path", ["/home/me/run", "./run", "C:\\me\\run", "runs/7/last", "~/run"])
def test_a_local_path_is_left_out_of_the_config(source, out, path):
    paths = {"_name_or_path": path, "vision_config": {"_name_or_path": path}, "audio_config": {"_name_or_path": "a/b"}}
    tiny.edit_json(source / "config.json", lambda config: config.update(paths))
    assert not lowbit.compress(source, "rtn4", out).warnings
    config = json.loads((out / "config.json").read_text())
    assert [config.get(key) for key in paths] == [None, {}, {"_name_or_path": "a/b"}]


def test_other_local_paths_are_warned_of(source, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "runs/last/log")
    tiny.edit_json(source / "config.json", lambda config: config.update(_name_or_path="runs/last"))
    write(source / "tokenizer_config.json", '{"tokenizer_file": "/home/me/tokenizer.json"}')
    assert sorted(warning.split(", which")[0] for warning in lowbit.compress(source, "rtn4", out).warnings) == [
        "config.json holds a local path in '_name_or_path'",
        "tokenizer_config.json holds a local path in 'tokenizer_file'",
    ]
