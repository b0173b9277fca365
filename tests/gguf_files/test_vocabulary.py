"""llama.cpp's token ids, against those of the source's own tokenizer."""

import json

import gguf
import pytest
import transformers
from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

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
    return llama_cpp.token_ids(llama_cpp.gguf_in(out), text)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("rule", "name"), SPLITTING_RULES.items(), ids=SPLITTING_RULES.values())
def test_each_splitting_rule(model, out, rule, name):
    llama_cpp.add_tokenizer(model, llama_cpp.byte_level(*rule, adds_start=name == "llama-bpe"))
    text = "\n".join([AWKWARD, SPECIAL, *llama_cpp.CORPUS[:100]])
    assert ids_in_llama_cpp(model, out, text) == transformers.AutoTokenizer.from_pretrained(model)(text).input_ids


def of_class(name):
    """As one of transformers' tokenizer classes builds it around a vocabulary."""
    special = {f"{role}_token": "</s>" for role in ("unk", "pad", "bos", "eos", "cls", "sep", "mask")}
    return lambda vocab, merges: getattr(transformers, name)(vocab=vocab, merges=merges, **special).backend_tokenizer


def of_tiktoken(whole_words=True, **options):
    """As transformers converts a tiktoken file. Its default pattern is Llama 3's."""

    def build(vocab, merges):
        converter = TikTokenConverter(**options)
        converter.extract_vocab_merges_from_model = lambda file: (vocab, merges)  # reading one needs tiktoken
        tokenizer = converter.converted()
        tokenizer.model.ignore_merges = whole_words
        return tokenizer

    return build


# llama.cpp's name -> a tokenizer that transformers builds, with transformers' own pattern.
THEIRS = {
    "gpt-2": of_class("GPT2Tokenizer"),
    "smollm": of_class("CohereTokenizer"),  # single digits, and then as GPT-2
    "qwen2": of_class("Qwen2Tokenizer"),
    "llama-bpe": of_tiktoken(),
    "dbrx": of_tiktoken(whole_words=False, pattern=GGUF_PRE_TOKENIZER_SPLITS["dbrx"]),
    "tekken": of_tiktoken(pattern=GGUF_PRE_TOKENIZER_SPLITS["tekken"]),
    "gpt-4o": of_tiktoken(whole_words=False, pattern=GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"]),
}


def add_theirs(model, build):
    trained = json.loads(llama_cpp.byte_level())["model"]
    return llama_cpp.add_tokenizer(model, build(trained["vocab"], [*map(tuple, trained["merges"])]).to_str())


@pytest.mark.parametrize("name", SPLITTING_RULES.values())
def test_a_tokenizer_that_transformers_builds_is_recognised(model, out, name):
    lowbit.compress(add_theirs(model, THEIRS[name]), "gguf-q8", out, verify=False)
    assert gguf.GGUFReader(llama_cpp.gguf_in(out)).fields["tokenizer.ggml.pre"].contents() == name


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", THEIRS)
def test_a_tokenizer_that_transformers_builds_keeps_its_ids(model, out, name):
    text = "\n".join([AWKWARD.replace("e\u0301", ""), *llama_cpp.CORPUS[:100]])  # llama.cpp applies no NFC
    expected = Tokenizer.from_file(str(add_theirs(model, THEIRS[name]) / "tokenizer.json")).encode(text).ids
    assert ids_in_llama_cpp(model, out, text) == expected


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
