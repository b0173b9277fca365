import pytest

import lowbit
import tiny
from lowbit.verification import quality

WINDOWS = {"context": 32, "windows": 4}


def test_each_row_is_what_eval_gives_and_the_source_runs_once(talker, text, tmp_path, out, device, monkeypatch):
    lowbit.compress(talker, {"quantize": {"bits": 3}}, out)
    runs, predictions = [], quality.predictions
    monkeypatch.setattr("lowbit.api.compare.predictions", lambda *given: runs.append(given) or predictions(*given))
    kept = tmp_path / "kept"
    report = lowbit.compare(talker, ["rtn8", "rtn4", "rtn4"], [out], text=text, output=kept, device=device, **WINDOWS)
    assert len(runs) == 1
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
