"""`eval --tasks` on a local task, judged by stock transformers."""

import json
import sys

import pytest
import torch

import lowbit
import tiny
from media_models import jsonl, words

QUESTIONS = [{"question": words(5, i), "choices": words(4, 50 + i).split(), "label": i // 6} for i in range(24)]


@pytest.fixture
def task(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    config = {
        "task": "next_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(jsonl(tmp_path / "a.jsonl", QUESTIONS))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{f"doc_to_{part}": key for part, key in (("text", "question"), ("choice", "choices"), ("target", "label"))},
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(config))
    return tmp_path / "task.yaml"


@torch.no_grad()
def accuracy(folder):
    def ids(text):
        return [int(word[1:]) for word in text.split()]

    logits = tiny.load(folder, dtype=torch.float32)(torch.tensor([ids(x["question"]) for x in QUESTIONS])).logits[:, -1]
    chosen = [int(row[ids(" ".join(x["choices"]))].argmax()) for row, x in zip(logits, QUESTIONS, strict=True)]
    return sum(choice == x["label"] for choice, x in zip(chosen, QUESTIONS, strict=True)) / len(QUESTIONS)


def test_both_models_are_scored_and_the_table_goes_on_the_card(cli, talker, text, task, out):
    lowbit.compress(talker, {"quantize": {"bits": 2}}, out, max_kl="none")
    command = "eval", out, "--source", talker, "--eval-data", text, "--windows", 1, "--save"
    (score,) = cli(*command, "--tasks", task, "--json").json["tasks"]
    assert (score["source_value"], score["value"]) == pytest.approx((accuracy(talker), accuracy(out)))
    assert score["source_value"] != score["value"] and score["examples"] == 24
    assert "edited" not in cli(*command).err and lowbit.verify(out).warnings == []
    assert f"| next\\_word | acc | 24 | {score['source_value']:.4g} |" in (out / "README.md").read_text()
    task.write_text(task.read_text().replace("a.jsonl", "absent.jsonl"))
    assert cli(*command, "--tasks", task).status == 2


def test_tasks_need_their_extra(cli, talker, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "lowbit[tasks]" in cli("eval", talker, "--source", talker, "--tasks", "arc_easy").err
    assert cli("eval", talker, "--source", talker, "--limit", 5).status == 2
