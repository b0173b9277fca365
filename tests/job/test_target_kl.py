"""`--target-kl`, judged by stock transformers on text that the job never saw."""

import pytest
import torch

import lowbit
import tiny
from lowbit.data.text import read_documents
from lowbit.training.sensitivity import fisher_information

RECIPE = {"quantize": {"group_size": 32}, "calibration": {"samples": 8, "length": 64, "own": 0}}


class Checks(lowbit.Progress):
    def __init__(self, most=99):
        self.count, self.most = 0, most

    def start(self, stage, total=None, unit="bytes"):
        self.count += stage == "Scoring"
        if self.count > self.most:
            raise KeyboardInterrupt


def test_the_output_is_within_the_target_and_a_smaller_one_is_not(talker, text, tmp_path, out):
    checks = Checks()
    report = lowbit.compress(talker, RECIPE, out, target_kl=0.02, calibration=text, progress=checks)
    ids = tiny.random_ids(1024, seed=1).view(8, 128)
    with torch.no_grad():
        p, q = (tiny.load(one, dtype=torch.float32)(ids).logits.log_softmax(-1) for one in (talker, out))
    assert report.quality.kl <= 0.02 and float((p.exp() * (p - q)).sum(-1).mean()) < 1.2 * 0.02 and checks.count <= 5
    size = report.folder_bytes - int(0.03 * report.bytes)
    smaller = lowbit.compress(talker, RECIPE, tmp_path / "b", size=size, calibration=text, eval_data=text)
    assert smaller.quality.kl > 0.02 and sorted(path.name for path in tmp_path.iterdir()) == ["b", "out"]


def test_an_unreachable_target_is_refused_and_a_rerun_measures_no_sensitivity_again(talker, text, out, monkeypatch):
    seen = []
    monkeypatch.setattr("lowbit.job.budget.fisher_information", lambda *a: seen.append(1) or fisher_information(*a))
    options = {"target_kl": 1e-7, "calibration": text}
    with pytest.raises(KeyboardInterrupt):
        lowbit.compress(talker, RECIPE, out, progress=Checks(0), **options)
    with pytest.raises(lowbit.CheckError, match="Even the widest choice"):
        lowbit.compress(talker, RECIPE, out, **options)
    report = lowbit.compress(talker, RECIPE, out, max_kl="none", **options)
    assert {layer.bits for layer in report.layers} == {8} and len(seen) == 1


def test_what_is_held_out_is_not_calibrated_on(text):
    whole = read_documents(text)
    rest, held_out = ([*whole.divided(is_held_out)] for is_held_out in (False, True))
    assert "".join(map(str.__add__, rest, held_out)) == text.read_text()
    assert sum(map(len, held_out)) == pytest.approx(len(text.read_text()) / 4, abs=2)
