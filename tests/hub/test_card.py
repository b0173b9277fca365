"""The card in an output folder, and the figures that `eval --save` adds to it."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import lowbit
import tiny

THEIRS = "---\nlicense: mit\nmodel-index: []\n---\n# Base\n\nCite us.\n"


@pytest.fixture
def described(talker, tmp_path):
    source = shutil.copytree(talker, tmp_path / "private-name")
    (source / "README.md").write_text(THEIRS)
    return source


def test_the_folder_has_our_card_above_the_sources_text(described, tmp_path, out):
    lowbit.compress(described, "rtn4", out)
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {"license": "mit", "tags": ["lowbit", "pack-quantized"]}
    assert card.text.index("bits: 4") < card.text.index("# Base\n\nCite us.") and "private-name" not in card.text
    lowbit.compress(described.rename(tmp_path / "moved"), "rtn4", tmp_path / "again")
    assert tiny.contents(tmp_path / "again") == tiny.contents(out) and not lowbit.verify(out).warnings


def test_cards_do_not_pile_up(described, tmp_path, out):
    lowbit.compress(described, "rtn8", tmp_path / "packed")
    lowbit.decompress(tmp_path / "packed", tmp_path / "dense")
    dense = (tmp_path / "dense/README.md").read_text()
    assert "decompressed" in dense and "bits" not in dense and "license: mit" in dense
    lowbit.compress(tmp_path / "dense", "rtn4", out)
    card = (out / "README.md").read_text()
    assert card.count("with lowbit") == card.count("Cite us.") == card.count("license: mit") == 1


def test_a_card_with_broken_metadata_stops_only_an_upload(cli, hub, described, out):
    (described / "README.md").write_text("---\nlicense: [mit\n---\nCite us.")
    assert cli("compress", described, "-r", "rtn4", "-o", out, "--push-to-hub", "me/small").status == 2
    assert "leaves out its licence" in lowbit.compress(described, "rtn4", out).warnings[0]
    assert "Cite us." in ModelCard.load(out / "README.md").text


def test_saved_figures_reach_the_card_and_the_hub(cli, hub, described, text, out):
    lowbit.compress(described, "rtn4", out)
    before = tiny.contents(out)
    lowbit.evaluate(out, described)
    assert tiny.contents(out) == before
    for windows in (2, 3):
        saved = cli("eval", out, "--source", described, "--text", text, "--windows", windows, "--save", "--json").json
    verified = lowbit.verify(out, source=described)
    assert saved["saved"] and verified.ok and not verified.warnings and tiny.contents(out).keys() == before.keys()
    lowbit.push(out, "me/small")
    for card in ((out / "README.md").read_text(), hub.repos["me/small"].files()["README.md"].decode()):
        assert f"KL {saved['kl']:.4f}" in card and "3 x 128 tokens (text.txt)" in card and str(text.parent) not in card
        assert card.count("Cite us.") == card.count("perplexity") == 1


def test_saving_leaves_an_edited_card_alone(talker, out):
    lowbit.compress(talker, "rtn4", out)
    (out / "README.md").write_text("mine")
    report = lowbit.evaluate(out, talker, save=True)
    assert (out / "README.md").read_text() == "mine" and "was edited" in report.warnings[0]
    assert json.loads((out / "lowbit.json").read_text())["quality"]["kl"] == report.kl


def test_only_figures_against_the_true_source_are_saved(cli, talker, llama, out):
    lowbit.compress(talker, "rtn4", out)
    before = tiny.contents(out)
    assert cli("eval", out, "--source", llama, "--save").status == 1 and tiny.contents(out) == before
    assert [cli("eval", model, "--source", talker, "--save").status for model in (talker, "lab/base")] == [2, 2]


def test_a_released_output_takes_saved_figures(out):
    release = Path(__file__).parents[1] / "released/0.1.0"
    shutil.copytree(release / "pack-quantized", out)
    report = lowbit.evaluate(out, release / "source", save=True)
    assert f"KL {report.kl:.4f}" in (out / "README.md").read_text() and lowbit.verify(out).ok
