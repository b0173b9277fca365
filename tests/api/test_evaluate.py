"""`lowbit eval`, judged by stock transformers."""

import pytest
import torch

import lowbit
import tiny

STATIC = {"quantize": {"type": "fp8", "activations": "tensor"}, "calibration": {"samples": 4, "length": 32}}


@pytest.mark.parametrize("recipe", ["rtn4", "w8a8-fp8", STATIC, "ternary"], ids=["rtn4", "fp8", "static", "ternary"])
def test_the_figures_are_those_of_transformers(talker, text, out, recipe, device):
    lowbit.compress(talker, recipe, out)
    report = lowbit.evaluate(out, talker, text=text, context=100, windows=12, device=device)
    ids = tiny.random_ids(3000)[:1200].view(12, 100)
    with torch.no_grad():
        source, model = (tiny.load(folder, dtype=torch.float32)(ids, labels=ids) for folder in (talker, out))
    p, q = (output.logits[:, :-1].double().log_softmax(-1) for output in (source, model))
    assert report.source_perplexity == pytest.approx(float(source.loss.exp()), rel=1e-4)
    assert report.perplexity == pytest.approx(float(model.loss.exp()), rel=2e-3)
    assert report.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.03)
    assert report.top1_agreement == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()), abs=0.02)


def test_a_model_equals_itself(talker):
    report = lowbit.evaluate(talker, talker)
    assert (report.kl, report.top1_agreement, report.perplexity) == (0, 1, report.source_perplexity)


def test_activation_rounding_counts(talker, tmp_path, out):
    lowbit.compress(talker, "w8a8-fp8", out)
    lowbit.decompress(out, tmp_path / "dense")
    assert lowbit.evaluate(out, talker).kl > 1.3 * lowbit.evaluate(tmp_path / "dense", talker).kl


def test_max_kl_sets_the_status(cli, talker, out):
    lowbit.compress(talker, "rtn4", out)
    result = cli("eval", out, "--source", talker, "--json")
    assert result.status == 0 and result.json.keys() >= {"perplexity", "source_perplexity", "kl", "top1_agreement"}
    assert cli("eval", out, "--source", talker, "--max-kl", result.json["kl"]).status == 0
    failed = cli("eval", out, "--source", talker, "--max-kl", result.json["kl"] / 2)
    assert failed.status == 1 and "past the limit" in failed.out


def test_max_kl_gates_publishing(cli, talker, tmp_path, out):
    result = cli("compress", talker, "-r", "rtn4", "-o", out, "--max-kl", "1e-4", "--json")
    assert (result.status, result.json["ok"]) == (1, False) and not out.exists()
    assert result.json["report"]["quality"]["kl"] > 1e-4
    assert cli("compress", talker, "-r", "rtn4", "-o", out, "--max-kl", "1").status == 0
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--context", "999"], "128 positions"),
        (["--windows", "0"], "at least 1"),
        (["--max-kl", "nan"], "--max-kl"),
        (["--text", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_options(cli, talker, options, message):
    result = cli("eval", talker, "--source", talker, *options)
    assert result.status == 2 and message in result.err


def test_text_needs_a_tokenizer(llama, text):
    with pytest.raises(lowbit.InputError, match="has no tokenizer"):
        lowbit.evaluate(llama, llama, text=text)


@pytest.mark.parametrize("equalize", [False, True])
def test_the_plot_shows_where_an_override_is_needed(cli, talker, text, tmp_path, out, equalize):
    overrides = [{"match": tiny.DOWN_PROJ, "quantize": {"bits": 3}}]
    lowbit.compress(talker, {"quantize": {"bits": 8}, "equalize": equalize, "overrides": overrides}, out)
    command = ["eval", out, "--source", talker, "--text", text, "--json", "--plot"]
    errors = cli(*command, tmp_path / "errors.svg").json["output_errors"]
    assert len(errors) == 14 and 0.1 < errors.pop(tiny.DOWN_PROJ) < 0.3 and max(errors.values()) < 0.01
    assert f"Worst: {tiny.DOWN_PROJ}" in (tmp_path / "errors.svg").read_text()
    assert [cli(*command, tmp_path / name).status for name in ("errors.txt", "absent/errors.png")] == [2, 2]
