import json
import tempfile

import pytest
from filelock import FileLock

import lowbit
import tiny
from lowbit.runtime.readouts import Readout

WINDOWS = {"context": 32, "windows": 4}


def test_each_row_is_what_eval_gives_and_the_source_runs_once(talker, text, tmp_path, out, device, monkeypatch):
    lowbit.compress(talker, {"quantize": {"bits": 3}}, out)
    runs, outputs = [], Readout.outputs
    monkeypatch.setattr(Readout, "outputs", lambda *given: runs.append(not given[1].stored.layers) or outputs(*given))
    kept = tmp_path / "kept"
    report = lowbit.compare(talker, ["rtn8", "rtn4", "rtn4"], [out], text=text, output=kept, device=device, **WINDOWS)
    assert runs == [True, False, False, False, False]  # whether it is the source
    assert [(one.name, one.seconds is None) for one in report.contenders] == [
        ("rtn8", False),
        ("rtn4", False),
        ("rtn4-2", False),
        ("out", True),
    ]
    for one in report.contenders:
        alone = lowbit.evaluate(one.output, talker, text=text, device=device, **WINDOWS)
        assert (one.kl, one.perplexity, one.bytes) == (alone.kl, alone.perplexity, lowbit.inspect(one.output).bytes)


def test_the_command_prints_a_table_draws_it_and_leaves_nothing_behind(talker, text, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("compare", talker, "-r", "rtn4", "-r", "nvfp4", "--text", text, "--windows", 2, "--plot", "p.svg")
    assert [line.split()[0] for line in result.out.splitlines()] == ["On", "size", "source", "rtn4", "nvfp4"]
    assert [path.name for path in tmp_path.iterdir()] == ["p.svg"]
    assert "nvfp4" in (tmp_path / "p.svg").read_text()


def test_what_cannot_be_compared_is_refused_before_any_recipe_runs(talker, tmp_path, out):
    with pytest.raises(lowbit.InputError, match="Give one --recipe"):
        lowbit.compare(talker)
    with pytest.raises(lowbit.InputError, match="does not divide"):
        lowbit.compare(talker, ["rtn4", {"quantize": {"group_size": 256}}], output=out)
    with pytest.raises(lowbit.InputError, match="another model"):
        lowbit.compare(talker, ["rtn4"], [tiny.save(tmp_path / "other", hidden_size=128)], output=out)
    assert not out.exists()


def test_a_given_model_is_never_replaced(cli, talker, tmp_path):
    lowbit.compress(talker, "rtn8", tmp_path / "k/rtn4")
    before = tiny.contents(tmp_path)
    result = cli("compare", talker, "-r", "rtn4", tmp_path / "k/rtn4", "-o", tmp_path / "k", "--overwrite")
    assert (result.status, tiny.contents(tmp_path)) == (2, before) and "a model to compare" in result.err


def test_a_stopped_comparison_reuses_its_outputs(talker, text, out):
    class Stopping(lowbit.Progress):
        def start(self, stage, *_):
            if stage == "rtn8: Compressing":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lowbit.compare(talker, ["rtn4", "rtn8"], text=text, output=out, progress=Stopping(), **WINDOWS)
    report = lowbit.compare(talker, ["rtn4", "rtn8"], text=text, output=out, **WINDOWS)
    assert [one.seconds is None for one in report.contenders] == [True, False]
    assert sorted(path.name for path in out.iterdir()) == ["rtn4", "rtn8"]
    with pytest.raises(lowbit.InputError, match="already exists"):
        lowbit.compare(talker, ["rtn4"], text=text, output=out)


def test_what_a_killed_comparison_left_is_removed_and_a_running_one_is_not(talker, text, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("killed", "running"):
        (tmp_path / f"lowbit-compare-{name}").mkdir()
        (tmp_path / f"lowbit-compare-{name}/lock").touch()
    with FileLock(tmp_path / "lowbit-compare-running/lock"):
        lowbit.compare(talker, ["rtn4"], text=text, **WINDOWS)
    assert [path.name for path in tmp_path.glob("lowbit*")] == ["lowbit-compare-running"]


def test_names_stay_text_and_advice_on_a_column_works(cli, talker, text, tmp_path):
    lowbit.compress(talker, "rtn4", tmp_path / "m[awq]")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"first": text.read_text(), "second": text.read_text()}))
    (tmp_path / "gptq.yaml").write_text("quantize: {method: gptq}\ncalibration: {samples: 2, length: 32}")
    command = "compare", talker, tmp_path / "m[awq]", "-r", tmp_path / "gptq.yaml", "--windows", 1
    command += "--calibration", tmp_path / "rows.jsonl"
    assert "--calibration-column" in cli(*command, "--text", text).err
    assert "m[awq]" in cli(*command, "--text", text, "--calibration-column", "first").out
    assert cli(*command, "--column", "first", "--context", 8).status == 0


@pytest.mark.parametrize("column", ["first", "second"])
def test_another_column_of_the_calibration_data_is_not_the_same_text(talker, text, tmp_path, column):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"first": text.read_text(), "second": " ".join(text.read_text().split()[::-1])}))
    data = {"calibration": rows, "calibration_column": "first", "text": rows, "column": column}
    report = lowbit.compare(talker, ["rtn4"], **data, **WINDOWS)
    assert any("The same text" in warning for warning in report.warnings) == (column == "first")
