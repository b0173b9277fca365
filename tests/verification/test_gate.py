"""A ruined model is not published, and accepting it costs no work."""

import json
import re
import shlex
import shutil

import pytest
import tokenizers
import torch
import transformers

import lowbit
import tiny
from lowbit.reporting.reports import BUNDLED_TEXT, Quality
from lowbit.verification import gate, samples

TWO_BITS = {"quantize": {"bits": 2}}
CALIBRATION = {"calibration": {"samples": 4, "length": 32}}


class Stages(lowbit.Progress):
    def __init__(self):
        self.names = set()

    def start(self, stage, total=None, unit="bytes"):
        self.names.add(stage.partition(",")[0])


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """It reads bytes, and is so sure of each that 4 bits give a KL under 2, and 2 bits one far above."""
    folder = tiny.save(tmp_path_factory.mktemp("models") / "sharp", vocab_size=256, initializer_range=0.06)
    tiny.edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].mul_(16))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("recipe", [TWO_BITS, "ternary", "ternary-vllm", "sparse24-magnitude"])
@pytest.mark.parametrize("verify", [True, False])
def test_a_ruined_model_is_refused_with_its_figure_and_a_recipe_that_passes(sharp, out, recipe, verify):
    with pytest.raises(lowbit.CheckError) as refusal:
        lowbit.compress(sharp, recipe, out, verify=verify)
    report = refusal.value.report
    assert report.quality.kl > 2 and report.damaging and not report.ok and not out.exists()
    assert f"KL is {report.quality.kl:.4g} on {BUNDLED_TEXT}" in str(refusal.value) and "rtn4-hq" in str(refusal.value)
    assert not list(out.parent.rglob("config.json"))
    assert lowbit.compress(sharp, "rtn4-hq", out, max_kl=2).quality.kl < 2


def test_a_comparison_scores_a_ruined_model_and_does_not_keep_it(sharp, out):
    report = lowbit.compare(sharp, ["rtn4-hq", "ternary-vllm"], output=out, windows=2, context=32)
    good, ruined = report.contenders
    assert good.kl < 2 < ruined.kl and ruined.output is None and "not kept" in report.warnings[-1]
    assert [path.name for path in out.iterdir()] == ["rtn4-hq"]


def test_the_figure_is_the_kl_that_transformers_gives(sharp, out, device):
    report = lowbit.compress(sharp, TWO_BITS, out, max_kl="none", device=device)
    passages = (samples.resources.files(samples.__package__) / "passages.txt").read_text("utf-8").split("\n%\n")
    ids = torch.tensor([row[:64] for row in transformers.AutoTokenizer.from_pretrained(sharp)(passages).input_ids])
    with torch.no_grad():
        p, q = (tiny.load(one, dtype=torch.float32)(ids).logits[:, :-1].log_softmax(-1) for one in (sharp, out))
    assert report.quality.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "work"),
    [
        (TWO_BITS, "Compressing"),
        ({"equalize": True, "quantize": {"bits": 2, "method": "gptq"}} | CALIBRATION, "Calibrating"),
        (TWO_BITS | {"distill": {"steps": 2, "batch": 2}} | CALIBRATION, "Distilling"),
        ({"quantize": {}, "budget": {"bits": 2.2}} | CALIBRATION, "Measuring sensitivity"),
    ],
    ids=["rounded", "calibrated", "distilled", "budget"],
)
def test_accepting_a_refused_model_repeats_no_work(sharp, tmp_path, out, recipe, work):
    first, second = Stages(), Stages()
    with pytest.raises(lowbit.CheckError) as refusal:
        lowbit.compress(sharp, recipe, out, progress=first)
    quality = refusal.value.report.quality
    lowbit.compress(sharp, recipe, out, max_kl=quality.kl + 1, progress=second)
    assert {work, "Scoring"} <= first.names
    assert second.names <= {"Planning", "Taking checksums", "Balancing", "Verifying"}
    assert lowbit.inspect(out).quality == quality and f"KL {quality.kl:.4f}" in (out / "README.md").read_text()
    lowbit.compress(sharp, recipe, tmp_path / "direct", max_kl="none")
    assert tiny.contents(out) == tiny.contents(tmp_path / "direct")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["direct", "out"]


def test_kept_work_that_was_damaged_is_done_again(sharp, tmp_path, out):
    with pytest.raises(lowbit.CheckError):
        lowbit.compress(sharp, TWO_BITS, out)
    (shard,) = tmp_path.rglob("model.safetensors")
    shard.write_bytes(shard.read_bytes()[:-64] + bytes(64))
    assert lowbit.compress(sharp, TWO_BITS, out, max_kl="none").resumed is None
    assert lowbit.verify(out, source=sharp).ok


def test_a_refusal_replaces_and_uploads_nothing(cli, sharp, out):
    lowbit.compress(sharp, "rtn4", out)
    before = tiny.contents(out)
    assert cli("compress", sharp, "-r", "ternary", "-o", out, "--overwrite").status == 1
    assert tiny.contents(out) == before
    assert cli("compress", sharp, "-r", "ternary", "-o", out, "--overwrite", "--max-kl", "none").status == 0
    assert "KL " in cli("inspect", out).out


def test_a_ruinous_size_names_one_that_passes(cli, sharp, out):
    recipe = {"quantize": {}} | CALIBRATION
    with pytest.raises(lowbit.InputError, match="smallest") as small:
        lowbit.compress(sharp, recipe, out, size=1000)
    with pytest.raises(lowbit.CheckError) as ruined:
        lowbit.compress(sharp, recipe | {"budget": {"bits": 2, "choices": [2, 4]}}, out)
    assert "Raise --bits" in str(ruined.value)
    assert lowbit.compress(sharp, recipe, out, size=re.search(r"--size (\S+)", str(small.value))[1], max_kl=2).ok


def test_plain_rounding_is_not_measured_and_gives_the_command_that_does(cli, sharp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("compress", sharp, "-r", "rtn4", "-o", "my model")
    assert "not measured" in result.out and "Scoring" not in result.err
    assert cli(*shlex.split(re.search("lowbit (eval .*)", result.out)[1]), "--json").json["kl"] > 0


def test_the_users_data_is_scored_and_never_named(cli, talker, text, tmp_path, out):
    data = tmp_path / "acme_layoffs.jsonl"
    data.write_text(json.dumps({"patient_notes": text.read_text(), "other": text.read_text()[:900]}))
    command = "compress", talker, "-r", "rtn4", "-o", out, "--eval-data", data, "--json"
    assert "--eval-column" in cli(*command).err
    report = cli(*command, "--eval-column", "patient_notes").json
    assert report["quality"]["kl"] == lowbit.evaluate(out, talker, text=data, column="patient_notes", save=True).kl
    assert not re.search(b"acme|patient", b"".join(tiny.contents(out).values()))


def test_a_model_with_no_tokenizer_is_scored_on_random_tokens(sharp, tmp_path, out):
    source = shutil.copytree(sharp, tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(lowbit.CheckError, match="on random tokens"):
        lowbit.compress(source, TWO_BITS, out)


def test_a_sparse_source_and_a_bitnet_pass_unmeasured(sharp, tmp_path, out):
    lowbit.compress(sharp, {"prune": {"method": "magnitude"}, "format": "dense"}, tmp_path / "2-4", max_kl="none")
    bitnet = tiny.save(tmp_path / "bitnet", "bitnet", initializer_range=0.5)
    for source, recipe in ((tmp_path / "2-4", "sparse24"), (bitnet, "ternary")):
        report = lowbit.compress(source, recipe, out, overwrite=True)
        assert (report.quality, report.damaging) == (None, False)


@pytest.mark.parametrize(("perplexity", "passes"), [(12, True), (900, False)])
def test_undeclared_master_weights_pass_if_rounding_makes_them_work(perplexity, passes):
    figures = {"source_perplexity": 5000, "kl": 6, "top1_agreement": 0.1, "windows": 1, "context": 9}
    quality = Quality(perplexity=perplexity, text=BUNDLED_TEXT, **figures)
    assert gate.Gate(2, is_ternary=True).finds_ruin(quality, {}) != passes
    assert gate.Gate(2).finds_ruin(quality, {})


@pytest.mark.parametrize(("bits", "method", "passes"), [(2, "rtn", False), (3, "rtn", True), (3, "gptq", True)])
def test_a_classifier_with_no_data_of_its_own_is_also_judged_by_its_layers_errors(
    tmp_path, text, out, bits, method, passes
):
    source = tiny.add_tokenizer(tiny.save_family(tmp_path / "bert", "bert"))
    recipe = {"quantize": {"bits": bits, "method": method}} | CALIBRATION
    if not passes:
        with pytest.raises(lowbit.CheckError, match=r"mean error is \d\d%, past the limit of 30%"):
            lowbit.compress(source, recipe, out)
    report = lowbit.compress(source, recipe, out, calibration=text, max_kl=None if passes else "none")
    assert (report.damaging, report.quality.perplexity, report.quality_command) == (not passes, None, None)


def test_towers_that_text_never_enters_are_judged_by_their_errors(tmp_path, out):
    source = tiny.save_family(tmp_path / "llava", "llava")
    with pytest.raises(lowbit.CheckError, match=r"(?s)that no text scores.*Give the towers 4 bits"):
        lowbit.compress(source, {"quantize": {"bits": 8}, "towers": {"bits": 2}}, out)


@pytest.mark.parametrize("limit", ["-1", "nan", "much"])
def test_a_limit_that_means_nothing_is_refused(cli, llama, out, limit):
    assert cli("compress", llama, "-r", "rtn4", "-o", out, "--max-kl", limit).status == 2
