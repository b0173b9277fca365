"""llama.cpp's token ids, against those of the source's own tokenizer."""

import json

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

import llama_cpp
import lowbit
import tiny
from lowbit.checkpoint.folder import list_files
from lowbit.checkpoint.gguf import lay_out_gguf
from lowbit.targets.gguf.tokenizers import SPLITTING_RULES
from lowbit.targets.gguf.vocabulary import read_vocabulary

AWKWARD = (
    "I'M sure it's 12345.678, or 1,000,000!  Two  spaces,\ta tab\r\n\n\n  HelloWorld a/b.\n\n  x naïve 日本語 🙂 "
    "don't\u00a0e \\n <notatoken> if x: return {'the': [1, 2]}   "
)
TEXT = "\n".join([AWKWARD, *llama_cpp.CORPUS[:100]])
SPECIAL = "<|user|>a statement</s> the <think>object"


@pytest.fixture
def model(tmp_path):
    return tiny.save(tmp_path / "source", **llama_cpp.SIZES)


def convert(model, out):
    """The warnings."""
    return " ".join(lowbit.compress(model, "gguf-q8", out, verify=False).warnings)


def assert_same_ids(model, out, text):
    expected = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    assert llama_cpp.token_ids(llama_cpp.gguf_in(out), text) == expected


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", SPLITTING_RULES)
def test_each_splitting_rule(model, out, name):
    convert(llama_cpp.add_tokenizer(model, llama_cpp.byte_level(*SPLITTING_RULES[name], name == "llama-bpe")), out)
    assert llama_cpp.keys(out)["tokenizer.ggml.pre"] == name
    assert_same_ids(model, out, f"{TEXT}{SPECIAL} e\u0301")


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
    "qwen35": of_class("Qwen3_5Tokenizer"),
    "llama-bpe": of_tiktoken(),
    "dbrx": of_tiktoken(whole_words=False, pattern=GGUF_PRE_TOKENIZER_SPLITS["dbrx"]),
    "tekken": of_tiktoken(pattern=GGUF_PRE_TOKENIZER_SPLITS["tekken"]),
    "gpt-4o": of_tiktoken(whole_words=False, pattern=GGUF_PRE_TOKENIZER_SPLITS["gpt-4o"]),
}


def add_theirs(model, build):
    trained = json.loads(llama_cpp.byte_level())["model"]
    return llama_cpp.add_tokenizer(model, build(trained["vocab"], [*map(tuple, trained["merges"])]).to_str())


@pytest.mark.parametrize("name", THEIRS)
def test_a_tokenizer_that_transformers_builds_is_recognised(model, out, name):
    warnings, keys = convert(add_theirs(model, THEIRS[name]), out), llama_cpp.keys(out)
    assert keys["tokenizer.ggml.pre"] == name and "than transformers" not in warnings
    assert ("tokenizer.ggml.normalizer.nfc" in keys) == ("NFC" in warnings) == name.startswith(("qwen", "smollm"))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", THEIRS)
def test_a_tokenizer_that_transformers_builds_keeps_its_ids(model, out, name):
    convert(add_theirs(model, THEIRS[name]), out)
    assert_same_ids(model, out, TEXT)


def add_sentencepiece(model, kind, **settings):
    llama_cpp.add_sentencepiece(model, add_dummy_prefix=kind == "Llama")
    special = {"bos_token": "<s>", "eos_token": "</s>"} | dict.fromkeys(
        ["unk_token", "pad_token", "mask_token"], "<unk>"
    )
    settings = {"tokenizer_class": f"{kind}Tokenizer", "add_bos_token": True, **special, **settings}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


@pytest.mark.llama_cpp
@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("kind", ["Llama", "Gemma"])
def test_sentencepiece(model, out, kind, file):
    add_sentencepiece(model, kind)
    if file == "tokenizer.json":
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(model)
        (model / "tokenizer.model").unlink()
    assert ("beside '<unk>', '<s>', '</s>'" in convert(model, out)) == (kind == "Llama")
    assert_same_ids(model, out, TEXT)


@pytest.mark.llama_cpp
def test_sentencepiece_with_no_settings_and_with_symbols_of_its_own(model, out):
    llama_cpp.add_sentencepiece(model, user_defined_symbols=["<think>"])
    convert(model, out)
    assert_same_ids(model, out, TEXT)


@pytest.mark.llama_cpp
def test_phi_3s_tokens_strip_the_spaces_after_them(model, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(add_sentencepiece(model, "Gemma"))
    tokenizer.add_tokens(["<|endoftext|>", "<|user|>"], special_tokens=True)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in spec["added_tokens"]:
        token["rstrip"] = token["content"] in ("</s>", "<|user|>")
    assert "beside" not in convert(llama_cpp.add_tokenizer(model, json.dumps(spec)), out)
    assert_same_ids(model, out, "<|user|>\n the</s> object<|endoftext|> a")


def add_unigram(model):
    """As XLM-RoBERTa's, with SentencePiece's own normalization."""
    with (model / "sentencepiece.bpe.model").open("wb") as file:
        options = {"vocab_size": 500, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(llama_cpp.CORPUS), model_writer=file, **options)
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("family", "add", "name"),
    [
        ("bert", llama_cpp.add_word_piece, "bert"),
        ("bert", add_unigram, "t5"),
        ("gemma4_text", lambda model: add_sentencepiece(model, "Gemma"), "gemma4"),
    ],
)
def test_the_tokenizers_of_embedders_and_of_gemma_4(model, out, family, add, name):
    add(model)
    vocabulary = read_vocabulary(list_files(model), [{"model_type": family}], llama_cpp.ROWS)
    keys = {"general.architecture": "llama"} | {f"tokenizer.{key}": value for key, value in vocabulary.keys.items()}
    out.mkdir()
    (out / "vocabulary.gguf").write_bytes(lay_out_gguf("", keys, {}, [{}])[0].header)
    assert keys["tokenizer.ggml.model"] == name and "than transformers" not in str(vocabulary.warnings)
    assert_same_ids(model, out, f"ＷＩＤＥ {TEXT}")  # noqa: RUF001


def edit_settings(model, **settings):
    tiny.edit_json(model / "tokenizer_config.json", lambda stated: stated.update(settings))


def add_only_in_settings(model):
    edit_settings(model, added_tokens_decoder={"601": {"content": "<tool_call>", "special": False}})


def keep_only_merges(model):
    Tokenizer.from_file(str(model / "tokenizer.json")).model.save(str(model))
    (model / "tokenizer.json").unlink()
    edit_settings(model, tokenizer_class="Qwen2Tokenizer")


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "change",
    [
        add_only_in_settings,
        keep_only_merges,
        lambda model: edit_settings(model, add_bos_token=True, add_eos_token=True),
        lambda model: edit_settings(model, extra_special_tokens=["<tool_call>"]),
    ],
)
def test_the_files_are_combined_as_transformers_combines_them(model, out, change):
    change(llama_cpp.add_tokenizer(model))
    convert(model, out)
    assert_same_ids(model, out, f"{AWKWARD}<tool_call>{SPECIAL}")


def edit_spec(change):
    return lambda model: tiny.edit_json(model / "tokenizer.json", change)


def end_each_text(spec):
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    spec.update(json.loads(tokenizer.to_str()))


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (edit_spec(lambda spec: spec["added_tokens"][-1].update(lstrip=True)), "beside '<think>'."),
        (edit_spec(lambda spec: spec["added_tokens"][-1].update(single_word=True)), "beside '<think>'."),
        (lambda model: edit_settings(model, split_special_tokens=True), "beside '<pad>', '<s>'"),
        (edit_spec(end_each_text), "ends every text with '</s>'"),
        (
            edit_spec(lambda spec: spec.update(json.loads(llama_cpp.byte_level(adds_start=True)))),
            "every chat with '<s>'",
        ),
        (lambda model: (model / "chat_template.jinja").write_text("{{ messages[-1].content }}"), "Add a TEMPLATE"),
    ],
)
def test_what_the_file_cannot_carry_is_named(model, out, change, warning):
    change(llama_cpp.add_tokenizer(model))
    assert warning in convert(model, out)


def replace_with(add, *arguments, **settings):
    def change(model):
        (model / "tokenizer.json").unlink()
        add(model, *arguments, **settings)

    return change


def drop_merges_of_sentencepiece(model):
    replace_with(add_sentencepiece, "Gemma")(model)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(model)
    edit_spec(lambda spec: spec["model"].update(merges=spec["model"]["merges"][:50]))(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edit_spec(lambda spec: spec.update(normalizer={"type": "Lowercase"})), "normalizes text with Lowercase"),
        (edit_spec(lambda spec: spec.update(json.loads(llama_cpp.byte_level(("[aeiou]",))))), "rule is none of"),
        (edit_spec(lambda spec: spec.update(pre_tokenizer=None)), "neither works on bytes"),
        (edit_spec(lambda spec: spec.update(model=3)), "transformers cannot load"),
        (replace_with(llama_cpp.add_word_piece, do_lower_case=False), "keeps capitals"),
        (drop_merges_of_sentencepiece, r"differs on \d+ of"),
        (lambda model: edit_settings(model, tokenizer_class="A", auto_map={"AutoTokenizer": [None, "a.A"]}), "its own"),
        (tiny.add_tokenizer, "WordLevel"),
        (lambda model: (model / "tokenizer.json").unlink(), "has no tokenizer"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(model, out, change, message):
    change(llama_cpp.add_tokenizer(model))
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(model, "gguf-q8", out, dry_run=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_keys(model, encoding):
    clean = read_vocabulary(list_files(llama_cpp.add_tokenizer(model)), [{}], llama_cpp.ROWS)
    for path in (*model.glob("*.json"), *model.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert read_vocabulary(list_files(model), [{}], llama_cpp.ROWS) == clean


def test_named_chat_templates(model, out):
    convert(llama_cpp.add_tokenizer(model, chat_template={"default": llama_cpp.TEMPLATE, "tool_use": "tools"}), out)
    keys = llama_cpp.keys(out)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == (llama_cpp.TEMPLATE, "tools")
