import errno
import shutil
import subprocess
import sys
import tempfile

import pytest
from markdown_it import MarkdownIt

import lowbit
import tiny
from lowbit.cli import terminal


def test_the_summary_tells_the_whole_story(cli, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("compress", llama, "--recipe", "rtn4.yaml")
    assert result.status == 0 and (tmp_path / "llama-rtn4" / "config.json").exists()
    for phrase in ("Wrote llama-rtn4", "kB -> ", "4.27 bits per weight", "Worst", "embedding", "Kernels", "vLLM"):
        assert phrase in result.out
    assert "Compressing: " in result.err and "\x1b" not in result.out + result.err


def test_every_command_prints_one_json_document_with_ok_first(cli, llama, tmp_path, out):
    for command in (
        ["compress", llama, "-r", "rtn4", "-o", out, "--dry-run"],
        ["compress", llama, "-r", "rtn4", "-o", out],
        ["verify", out, "--source", llama],
        ["inspect", out],
        ["decompress", out, "-o", tmp_path / "dense", "--overwrite"],
        ["recipes"],
    ):
        result = cli(*command, "--json")
        assert (result.status, next(iter(result.json.items()))) == (0, ("ok", True))
        if command[0] == "compress":
            command.append("--overwrite")
        assert cli(*command).out


@pytest.mark.parametrize("arguments", [["compress"], ["frobnicate"], ["recipes", "rtn5"], ["decompress", "x"]])
def test_usage_errors_are_json_too(cli, arguments):
    result = cli(*arguments, "--json")
    assert (result.status, result.json["ok"], result.json["error"]["status"]) == (2, False, 2)


@pytest.mark.parametrize("command", ["recipes", "compare"])
def test_an_optional_argument_has_one_pair_of_brackets(cli, command):
    page = cli(command, "--help").out
    assert "Usage:" in page and "[[" not in page


def test_a_printed_recipe_is_the_file(cli):
    assert cli("recipes", "rtn4.yaml").out == lowbit.recipes("rtn4").recipes[0].text


def test_recipes_are_listed_under_the_place_where_they_run(cli):
    sections = cli("recipes").out.split("\n\n")
    for recipe in lowbit.recipes().recipes:
        (section,) = [section for section in sections if f"\n{recipe.name} " in section]
        assert section.strip().startswith(f"For {recipe.runs_in}\n")


def test_names_from_a_checkpoint_stay_text(cli, source):
    tiny.edit_tensors(source, lambda t: t.update({"[red]\x1b]0;x\x07.weight": t["lm_head.weight"].clone()}))
    result = cli("inspect", source)
    assert r"[red]\x1b]0;x\x07" in result.out and "\x1b" not in result.out


def test_progress_lines_give_bytes_and_time_left(cli, llama, out, monkeypatch):
    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_LINES", 0)
    assert "Compressing: 221.8 kB of 221.8 kB, 0:00 left" in cli("compress", llama, "-r", "rtn4", "-o", out).err


def imported_by(environment, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lowbit", *map(str, arguments)]
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_slow_imports_wait_until_they_are_needed(environment, llama, out):
    assert not imported_by(environment, "--help") & {"torch", "pydantic", "gguf"}
    imported = imported_by(environment, "compress", llama, "-r", "rtn4-hq", "-o", out)
    assert "torch" in imported and not imported & {"transformers", "torch._dynamo", "gguf"}


def test_the_markdown_summary_is_appended_for_success_and_failure(cli, source, tmp_path, out):
    tiny.edit_tensors(source, lambda t: t.update({"<img>|[a](b).weight": t["lm_head.weight"].clone()}))
    for status in (0, 2):
        assert cli("compress", source, "-r", "rtn4", "-o", out, "--summary", tmp_path / "page.md").status == status
    page = MarkdownIt().enable("table").render((tmp_path / "page.md").read_text())
    assert page.count("<table>") == 2 and "Failed with status 2" in page and "4.27 bits per weight" in page
    assert "&lt;img&gt;|[a](b)" in page and "<img" not in page and "<a " not in page


def test_a_warning_prints_once_on_standard_error(cli, talker, text, tmp_path, out):
    result = cli("compress", talker, "-r", "rtn4", "-o", out, "--calibration", text, "--summary", tmp_path / "a.md")
    assert (result.err.count("was not used"), result.out.count("was not used")) == (1, 0)
    assert "was not used" in (tmp_path / "a.md").read_text()
    result = cli("eval", out, "--source", talker, "--text", text, "--windows", 99)
    assert (result.err.count("has only"), result.out.count("has only")) == (1, 0)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_how_the_first_sample_begins(cli, talker, text, tmp_path, out, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    opening, options = text.read_text()[:40], ("--calibration", text, "--summary", tmp_path / "a.md", "--json")
    result = cli("compress", talker, "-r", "gptq4", "-o", out, "--dry-run", *options)
    assert (opening in result.err) == is_terminal and opening not in result.out + (tmp_path / "a.md").read_text()


def test_no_command_writes_over_its_inputs(cli, talker, text, tmp_path, out):
    source = shutil.copytree(talker, tmp_path / "source")
    (source / "README.md").write_text("Cite us.")
    (source / "figure.png").write_text("drawn")
    data = shutil.copy(text, source)
    lowbit.compress(source, "rtn4", out, include=["text.txt", "figure.png"])
    before = tiny.contents(tmp_path)
    for command in (
        ["compress", source, "-r", "gptq4", "-o", out, "--overwrite", "--calibration", out / "text.txt"],
        ["compress", source, "-r", "rtn4", "-o", out, "--overwrite", "--eval-data", out / "text.txt"],
        ["compress", source, "-r", "rtn4", "-o", tmp_path / "new", "--summary", source / "README.md"],
        ["verify", out, "--summary", out / "config.json"],
        ["eval", out, "--source", talker, "--text", data, "--summary", data],
        ["eval", out, "--source", source, "--plot", out / "figure.png"],
        ["decompress", out, "-o", out, "--overwrite"],
    ):
        assert (cli(*command).status, tiny.contents(tmp_path)) == (2, before), command


def test_a_full_temporary_folder_is_named(cli, talker, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("lowbit.checkpoint.data.write", full)
    result = cli("compare", talker, "-r", "rtn4", "--context", 4)
    assert result.status == 3 and tempfile.gettempdir() in result.err and "TMPDIR" in result.err
