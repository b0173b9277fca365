"""Each kind of model's measure, against stock transformers, sentence-transformers and SciPy."""

import json

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.neighbors import NearestNeighbors

import lowbit
import media_models
import tiny
from media_models import jsonl, words

PASSAGES = [words(4 + i % 9, i) for i in range(32)]
INT4 = {"quantize": {"bits": 4}, "dtype": "float32"}


@pytest.fixture(scope="module")
def passages(tmp_path_factory):
    return jsonl(tmp_path_factory.mktemp("passages") / "a.jsonl", [{"text": passage} for passage in PASSAGES])


def save_encoder(folder, auto, kind="bert", **settings):
    tiny.save(folder, kind, auto=auto, dtype=torch.float32, initializer_range=0.2, **settings)
    tiny.edit_json(tiny.add_tokenizer(folder) / "tokenizer_config.json", lambda c: c.update(pad_token="<pad>"))
    (folder / "chat_template.jinja").unlink()
    return folder


@torch.no_grad()
def test_chats_are_scored_on_the_assistants_tokens(tmp_path, out):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", dtype=torch.float32, initializer_range=0.1))
    (source / "chat_template.jinja").write_text(media_models.TEMPLATE)
    lowbit.compress(source, INT4 | {"quantize": {"bits": 7}}, out)
    models, tokenizer = [tiny.load(x) for x in (source, out)], transformers.AutoTokenizer.from_pretrained(source)
    chats = [[words(3 + (i + j) % 4, 4 * i + j) for j in range(2 + i % 2 * 2)] for i in range(12)]
    chats = [[{"role": ("user", "assistant")[j % 2], "content": x} for j, x in enumerate(chat)] for chat in chats]
    kls, same = [], []
    for chat in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(chat).input_ids])
        scored = [x for turn in chat for x in [False, *[turn["role"] != "user"] * (len(turn["content"].split()) + 1)]]
        p, q = (model(ids).logits[0, :-1][scored[1:]].double().log_softmax(-1) for model in models)
        kls.append((p.exp() * (p - q)).sum(-1))
        prompt = torch.tensor([tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True).input_ids])
        same.append(torch.equal(*(model.generate(prompt, max_new_tokens=32) for model in models)))
    report = lowbit.evaluate(out, source, text=jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats]))
    every = torch.cat(kls)
    assert (report.kl, report.kl_99) == pytest.approx((float(every.mean()), np.percentile(every, 99)), rel=0.01)
    assert report.same_continuations == pytest.approx(np.mean(same), rel=1e-4) and 0 < np.mean(same) < 1
    draws = np.random.default_rng(0).integers(len(kls), size=(2000, len(kls)))
    assert report.kl_error == pytest.approx(np.std([torch.cat([kls[i] for i in x]).mean() for x in draws]), rel=0.15)


@pytest.mark.parametrize(("kind", "pooling"), [("bert", "mean"), ("bert", "cls"), ("qwen3", "lasttoken")])
def test_an_embedder_has_a_cosine_and_keeps_neighbours(tmp_path, passages, out, kind, pooling):
    SentenceTransformer(str(save_encoder(tmp_path / "a", transformers.AutoModel, kind))).save(
        str(source := tmp_path / "b")
    )
    (source / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, "pooling_mode": pooling}))
    report = lowbit.compress(source, INT4, out, eval_data=passages).quality
    vectors = [
        SentenceTransformer(str(x), device="cpu").encode(PASSAGES, normalize_embeddings=True) for x in (source, out)
    ]
    theirs, ours = (NearestNeighbors().fit(x).kneighbors(return_distance=False) for x in vectors)
    assert report.cosine == pytest.approx((vectors[0] * vectors[1]).sum(1).mean(), abs=1e-4) and report.kl is None
    assert report.kept_neighbours == pytest.approx(
        np.mean([np.isin(a, b) for a, b in zip(theirs, ours, strict=True)]), abs=0.007
    )


def test_a_reranker_has_a_rank_correlation(tmp_path, out):
    source = save_encoder(tmp_path / "source", transformers.AutoModelForSequenceClassification, num_labels=1)
    queries = [words(3, 50 + i) for i in range(8)]
    data = jsonl(tmp_path / "a.jsonl", [{"query": q, "passage": p} for q, p in zip(queries, PASSAGES, strict=False)])
    report = lowbit.compress(source, INT4, out, eval_data=data).quality
    models = [CrossEncoder(str(one), device="cpu") for one in (source, out)]
    scores = ([model.predict([(q, p) for p in PASSAGES[:8]]) for model in models] for q in queries[::4])
    assert report.rank_correlation == pytest.approx(np.mean([scipy.stats.spearmanr(*x)[0] for x in scores]), abs=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("auto", ["AutoModelForSequenceClassification", "AutoModelForTokenClassification"])
def test_a_classifier_has_a_kl(tmp_path, passages, out, auto):
    source = save_encoder(tmp_path / "source", auto := getattr(transformers, auto), num_labels=3)
    report = lowbit.compress(source, INT4, out, eval_data=passages).quality
    inputs = transformers.AutoTokenizer.from_pretrained(source)(PASSAGES).input_ids
    models = [tiny.load(one, auto) for one in (source, out)]
    p, q = (torch.cat([x(torch.tensor([ids])).logits.view(-1, 3) for ids in inputs]).log_softmax(-1) for x in models)
    assert report.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.01) and not report.perplexity


def test_the_gate_eval_and_compare_agree_on_an_embedder_and_calibration_helps_it(cli, tmp_path, passages, text, out):
    source = save_encoder(tmp_path / "source", transformers.AutoModel)
    with pytest.raises(lowbit.CheckError, match="The figure for") as refusal:
        lowbit.compress(source, {"quantize": {"bits": 2}}, out, eval_data=passages)
    lowbit.compress(source, {"quantize": {"bits": 2}}, out, max_kl="none")
    gptq = {"quantize": {"bits": 2, "method": "gptq"}, "calibration": {"samples": 32, "length": 16}}
    calibrated, given = lowbit.compare(source, [gptq], [out], calibration=text, text=passages).contenders
    found = cli("eval", out, "--source", source, "--eval-data", passages, "--save", "--json").json
    assert found["cosine"] == given.cosine == refusal.value.report.quality.cosine < calibrated.cosine
    assert f"cosine {given.cosine:.4f}" in (out / "README.md").read_text()
    assert "neighbours kept" in cli("compare", source, out, "--plot", tmp_path / "a.png").out
    assert "has no KL" in cli("eval", out, "--source", source, "--max-kl", 1).err
