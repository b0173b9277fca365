"""llama.cpp's token ids, against those of the source's own tokenizer."""

import json

import pytest
import transformers
from tokenizers import Tokenizer

import llama_cpp
import lowbit
import tiny
from lowbit.targets.gguf.vocabulary import SPLITTING_RULES

AWKWARD = (
    "I'M sure it's 12345.678, or 1,000,000!  Two  spaces,\ta tab\r\n\n\n  HelloWorld a/b.\n\n  x naïve 日本語 🙂 "
    "don't\u00a0e\u0301 \\n <notatoken> if x: return {'the': [1, 2]}   "
)
SPECIAL = "<|user|>a statement</s> the <think>object"


@pytest.fixture
def model(tmp_path):
    return tiny.save(tmp_path / "source", **llama_cpp.SIZES)


def ids_in_llama_cpp(model, out, text):
    lowbit.compress(model, "gguf-q8", out, verify=False)
    return llama_cpp.token_ids(out / "model.gguf", text)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("rule", "name"), SPLITTING_RULES.items(), ids=SPLITTING_RULES.values())
def test_each_splitting_rule(model, out, rule, name):
    llama_cpp.add_tokenizer(model, llama_cpp.byte_level(*rule, adds_start=name == "llama-bpe"))
    text = "\n".join([AWKWARD, SPECIAL, *llama_cpp.CORPUS[:100]])
    assert ids_in_llama_cpp(model, out, text) == transformers.AutoTokenizer.from_pretrained(model)(text).input_ids


@pytest.mark.llama_cpp
@pytest.mark.parametrize("files", ["tokenizer.model", "tokenizer.json", "both"])
@pytest.mark.parametrize("kind", ["Llama", "Gemma"])
def test_sentencepiece(model, out, kind, files):
    original = llama_cpp.add_sentencepiece(model, add_dummy_prefix=kind == "Llama")
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": "<unk>",
        "mask_token": "<unk>",
    }
    settings = {"tokenizer_class": f"{kind}Tokenizer", "add_bos_token": True, "legacy": True, **special}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    if files != "tokenizer.model":
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(model)
    if files == "tokenizer.json":
        (model / "tokenizer.model").unlink()
    text = "\n".join([AWKWARD, *llama_cpp.CORPUS[:100]])
    assert ids_in_llama_cpp(model, out, text) == [1, *original.encode(text)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec.update(normalizer={"type": "Lowercase"}), "normalizes text with Lowercase"),
        (lambda spec: spec.update(json.loads(llama_cpp.byte_level(("[aeiou]",)))), "its splitting rule is none of"),
        (lambda spec: spec.update(pre_tokenizer=None), "neither works on bytes"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(model, out, change, message):
    tiny.edit_json(llama_cpp.add_tokenizer(model) / "tokenizer.json", change)
    assert Tokenizer.from_file(str(model / "tokenizer.json"))
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(model, "gguf-q8", out, dry_run=True)


def test_a_model_with_no_tokenizer_or_one_of_words(llama, talker, out):
    for source, message in ((llama, "has no tokenizer.json"), (talker, "WordLevel")):
        with pytest.raises(lowbit.InputError, match=message):
            lowbit.compress(source, "gguf-q8", out, dry_run=True)
