"""The card in an output folder, and the figures that `eval --save` adds to it."""

import json
import shutil
from pathlib import Path

import peft
import pytest
from huggingface_hub import ModelCard

import llama_cpp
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
    assert card.data.to_dict() == {
        "license": "mit",
        "tags": ["lowbit", "pack-quantized"],
    }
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
        assert (
            f"KL {saved['kl']:.4f}" in card and "3 x 128 tokens (the user's own data)" in card and text.name not in card
        )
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


def test_saving_that_was_cut_short_between_its_two_files_is_completed(talker, text, out):
    lowbit.compress(talker, "rtn4", out)
    manifest = (out / "lowbit.json").read_bytes()
    lowbit.evaluate(out, talker, save=True)
    (out / "lowbit.json").write_bytes(manifest)
    report = lowbit.evaluate(out, talker, text=text, save=True)
    assert not report.warnings and f"KL {report.kl:.4f}" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("base", "adapter", "joint"),
    [
        ("apache-2.0", "cc-by-nc-4.0", "cc-by-nc-4.0"),
        ("llama3", "mit", "llama3"),
        ("llama3", "cc-by-nc-4.0", ["llama3", "cc-by-nc-4.0"]),
        ("null", "mit", "mit"),
    ],
)
def test_an_adapters_licence_counts(source, tmp_path, out, base, adapter, joint):
    peft.get_peft_model(tiny.load(source), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path / "lora"
    )
    for folder, licence in ((source, base), (tmp_path / "lora", adapter)):
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    lowbit.compress(source, "rtn4", out, adapter=tmp_path / "lora")
    assert ModelCard.load(out / "README.md").data.license == joint


@pytest.mark.parametrize(("recipe", "library"), [("rtn4", "transformers"), ("sparse24-magnitude", "lowbit")])
def test_the_library_and_the_snippet_follow_the_verdicts(source, out, recipe, library):
    (source / "README.md").write_text("---\nlibrary_name: transformers\n---\n")
    lowbit.compress(source, recipe, out)
    card = ModelCard.load(out / "README.md")
    assert (card.data.library_name, "from_pretrained" in card.text) == (library, library == "transformers")


def test_half_a_surrogate_pair_in_a_licence_stops_no_gguf(tmp_path, out):
    source = llama_cpp.save(tmp_path / "source")
    (source / "README.md").write_text('---\nlicense: "\\ud83d"\n---\n')
    tiny.edit_json(source / "config.json", lambda config: config.update(base_model_path="/home/secret/base"))
    assert lowbit.compress(source, "gguf-q8", out).ok and b"secret" not in llama_cpp.gguf_in(out).read_bytes()
