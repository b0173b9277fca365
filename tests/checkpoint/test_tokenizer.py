"""The older BitNet's tokenizer becomes a standard one, judged by SentencePiece itself."""

import io
import json
import pydoc_data.topics

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lowbit
import tiny

CORPUS = [line for topic in pydoc_data.topics.topics.values() for line in topic.splitlines() if line][:3000]
AS_LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
PAD = {"content": "<pad>", "special": True, "normalized": False, "lstrip": False, "rstrip": False}


def convert(folder, legacy, options):
    source, model = tiny.save(folder / "source"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=800, byte_fallback=True, minloglevel=2, **options
    )
    (source / "tokenizer.model").write_bytes(model.getvalue())
    (source / "tokenization_bitnet.py").write_text("raise SystemExit")
    settings = {"tokenizer_class": "BitnetTokenizer", "legacy": legacy, "pad_token": "<pad>"}
    settings |= {"added_tokens_decoder": {"800": PAD}, "auto_map": {"AutoTokenizer": ["tokenization_bitnet.X", None]}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    lowbit.compress(source, "ternary", folder / "out")
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return transformers.AutoTokenizer.from_pretrained(folder / "out", trust_remote_code=False), original


@pytest.fixture(scope="module", params=[True, False], ids=["legacy", "current"])
def tokenizers(request, tmp_path_factory):
    return *convert(tmp_path_factory.mktemp("tokenizer"), request.param, AS_LLAMA), request.param


@given(st.sampled_from(CORPUS) | st.text("the a\n\t.é日🙂0", min_size=1))
def test_the_ids_are_sentencepieces(tokenizers, text):
    ours, original, _ = tokenizers
    assert ours(text).input_ids == [1, *original.encode(text)]
    assert ours.decode(ours(text).input_ids, skip_special_tokens=True) == text


def test_special_tokens(tokenizers):
    ours, original, legacy = tokenizers
    after = original.encode("the") if legacy else original.encode("\nthe")[2:]  # less the prefix and the newline
    assert ours("a</s>the<pad>").input_ids == [1, *original.encode("a"), 2, *after, 800]


def test_sentencepieces_default_settings(tmp_path):
    ours, original = convert(tmp_path, True, {"model_type": "bpe"})
    assert [ours(line).input_ids[1:] for line in CORPUS[:200]] == original.encode(CORPUS[:200])


def test_a_damaged_model_file(source, out):
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BitnetTokenizer"}')
    (source / "tokenizer.model").write_text("not a model")
    with pytest.raises(lowbit.InputError, match=r"tokenizer\.model cannot be converted"):
        lowbit.compress(source, "ternary", out)
