"""llama.cpp's built-in tokenizers, and which of them fits a model's.

llama.cpp takes a vocabulary from the file, and has its ways to normalize, split and merge text in its code.
"""

import base64
import json
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lowbit.checkpoint.tokenizer import SPACE
from lowbit.errors import InputError
from lowbit.reporting.wording import some

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's token types
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# Special tokens of Gemma 4 that llama.cpp must print, since it parses thoughts and tool calls from the text.
_GEMMA4_MARKS = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>')

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return "|".join([_CONTRACTIONS, f"{_LEAD}[{letters}]+", digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES])


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# tokenizer.ggml.pre -> the regexes that split text in turn, and whether a word in the vocabulary skips the merges.
SPLITTING_RULES = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((r"\p{N}", _GPT2), False),
    "qwen2": ((_by_letters(r"\p{N}"),), False),
    "qwen35": ((_by_letters(r"\p{N}", r"\p{L}\p{M}"),), False),
    "llama-bpe": ((_by_letters(r"\p{N}{1,3}"),), True),
    "dbrx": ((_by_letters(r"\p{N}{1,3}"),), False),
    "tekken": ((_by_case(r"\p{N}", ""),), True),
    "gpt-4o": ((_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),), False),
    "deepseek-v3": ((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK), False),
}
# Text on which splitting rules differ: each class of character, drawn at random, and then in long runs.
_PARTS = [
    *("'s", "'T", "'re", "'VE", "'m", "'Ll", "'d", "the", "Word", "123", "  ", "\r\n"),
    *"abdestAZéÉяЯǅʰ日本あカ한कไع\u093f\u0301" + "07²٣Ⅳ" + " \t\n\r\u00a0\u3000\u200b\x01",
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~" + "…。€🙂",
]
_MIXED = "".join(random.Random(0).choices(_PARTS, k=8000)) + "".join(part * 600 for part in "a A1\n.日")


@dataclass
class Tokens:
    """A token and its type for each row of the embedding."""

    texts: list[str]
    types: list[int]


@dataclass(frozen=True)
class BuiltIn:
    """One of llama.cpp's tokenizers, set up for a model."""

    keys: dict[str, Any]  # without the prefix `tokenizer.ggml.`
    encode: Callable[[str], list[int]]  # as llama.cpp does, for text with no added token in it
    warnings: list[str] = field(default_factory=list)


def unsupported(fault: str) -> InputError:
    return InputError(f"No tokenizer of llama.cpp's gives this model's ids: {fault}. Use another format.")


def built_in_for(backend: Any, spec: Mapping[str, Any], tokens: Tokens, family: str) -> BuiltIn:
    """`spec` is `backend`, a `tokenizers.Tokenizer`, as JSON. `tokens` are respelled as llama.cpp wants them."""
    match spec["model"]:
        case {"type": "WordPiece", "continuing_subword_prefix": "##"}:
            return _word_piece(backend, spec, tokens)
        case {"type": "Unigram", "byte_fallback": False}:
            return _unigram(backend, spec, tokens)
        case {"type": "BPE", "continuing_subword_prefix": None | "", "end_of_word_suffix": None | ""} as model:
            if not model["merges"]:
                raise unsupported("it has no merges")
            if not model["byte_fallback"]:
                return _byte_level(backend, spec)
            adds_space = _check_sentencepiece(spec, tokens)
            if family.startswith("gemma4") and not adds_space:
                return _gemma4(backend, spec, tokens)
            return _sentencepiece(spec, tokens, adds_space)
    raise unsupported(f"llama.cpp has no such {spec['model']['type']} model")


def _steps(*parts: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """The steps of normalizers and pre-tokenizers, with sequences flattened."""
    for part in filter(None, parts):
        if part["type"] == "Sequence":
            yield from _steps(*part.get("normalizers", ()), *part.get("pretokenizers", ()))
        else:
            yield part


def _words(pre_tokenizer: Any, text: str) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


def _ids(backend: Any, words: Sequence[str]) -> list[int]:
    return [token.id for word in words for token in backend.model.tokenize(word)]


def _merges(spec: Mapping[str, Any]) -> list[str]:
    return [" ".join(pair) for pair in spec["model"]["merges"]]


def splitter(expressions: Sequence[str]) -> Any:
    from tokenizers import Regex, pre_tokenizers

    steps = [pre_tokenizers.Split(Regex(expression), "isolated") for expression in expressions]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(backend: Any, spec: Mapping[str, Any]) -> BuiltIn:
    """BPE on bytes. Its rule is known by how it splits, since one regex has many spellings."""
    normalizers = [step["type"] for step in _steps(spec["normalizer"])]
    if others := [name for name in normalizers if name != "NFC"]:
        raise unsupported(f"it normalizes text with {some(others)}")
    if all(step["type"] != "ByteLevel" for step in _steps(spec["pre_tokenizer"])):
        raise unsupported("it neither works on bytes nor falls back to them")
    words, skips_merges = _words(backend.pre_tokenizer, _MIXED), spec["model"]["ignore_merges"]
    alike = [name for name, (regexes, _) in SPLITTING_RULES.items() if _words(splitter(regexes), _MIXED) == words]
    if not alike:
        raise unsupported(f"its splitting rule is none of {', '.join(SPLITTING_RULES)}")
    name = min(alike, key=lambda name: SPLITTING_RULES[name][1] != skips_merges)
    keys: dict[str, Any] = {"model": "gpt2", "pre": name, "merges": _merges(spec)}
    warnings = []
    if normalizers:
        keys["normalizer.nfc"] = True
        warnings.append("Older builds of llama.cpp skip this tokenizer's NFC, so decomposed accents get other ids.")
    if name in ("tekken", "gpt-4o"):
        warnings.append(
            "llama.cpp simplifies this tokenizer's splitting rule, so words with combining marks, as in Hindi and "
            "Thai, or with capitals beyond ASCII may get other ids."
        )

    def encode(text: str) -> list[int]:
        backend.model.ignore_merges = SPLITTING_RULES[name][1]
        ids = _ids(backend, _words(backend.pre_tokenizer, text))
        backend.model.ignore_merges = skips_merges
        return ids

    return BuiltIn(keys, encode, warnings)


def _check_sentencepiece(spec: Mapping[str, Any], tokens: Tokens) -> bool:
    """Whether a BPE that falls back to bytes puts a space before a text. Marks its byte and unknown tokens."""
    ids, adds_space, marks_spaces = spec["model"]["vocab"], False, False
    for step in _steps(spec["normalizer"], spec["pre_tokenizer"]):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Metaspace", "split": False}:
                adds_space, marks_spaces = adds_space or step["prepend_scheme"] != "never", True
            case {"type": "Split"} | {"type": "Replace", "content": "\u2581\u2581"}:
                pass  # transformers imitates SentencePiece with these; comparing ids catches any other effect
            case _:
                raise unsupported(f"it prepares text with {json.dumps(step):.200}")
    if not marks_spaces or not all(byte in ids for byte in _BYTES):
        raise unsupported("it is not SentencePiece's BPE with a token for each byte")
    for byte in _BYTES:
        tokens.types[ids[byte]] = BYTE
    if (unknown := spec["model"]["unk_token"]) in ids:
        tokens.types[ids[unknown]] = UNKNOWN
    return adds_space


def _sentencepiece(spec: Mapping[str, Any], tokens: Tokens, adds_space: bool) -> BuiltIn:
    """SentencePiece's BPE, with no list of merges: it joins the neighbours that make the highest-scoring token."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(spec["model"]["merges"]):
        ranks.setdefault("".join(pair), rank)
    scores = [-float(ranks.get(text, 1e9)) for text in tokens.texts]
    for i, type in enumerate(tokens.types):
        if type == USER_DEFINED and not tokens.texts[i].strip(SPACE):  # Gemma's indents, matched as they stand
            tokens.texts[i] = tokens.texts[i].replace(SPACE, " ")
    ids = {text: i for i, text in enumerate(tokens.texts)}

    def encode(text: str) -> list[int]:
        parts = [*(" " * adds_space + text).replace(" ", SPACE)]
        while joins := [(-scores[ids[a + b]], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in ids]:
            i = min(joins)[1]
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        return [ids[x] for part in parts for x in ([part] if part in ids else [_BYTES[b] for b in part.encode()])]

    return BuiltIn({"model": "llama", "pre": "default", "add_space_prefix": adds_space, "scores": scores}, encode)


def _gemma4(backend: Any, spec: Mapping[str, Any], tokens: Tokens) -> BuiltIn:
    """BPE on characters, a line at a time."""
    for i, type in enumerate(tokens.types):
        if type == CONTROL and _GEMMA4_MARKS.fullmatch(tokens.texts[i]):
            tokens.types[i] = USER_DEFINED

    def encode(text: str) -> list[int]:
        return _ids(backend, re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE)))

    return BuiltIn({"model": "gemma4", "add_space_prefix": False, "merges": _merges(spec)}, encode)


def _word_piece(backend: Any, spec: Mapping[str, Any], tokens: Tokens) -> BuiltIn:
    """BERT's WordPiece. llama.cpp marks the pieces that begin a word, where BERT marks the others."""
    from tokenizers import normalizers, pre_tokenizers

    normalizer, by_word = normalizers.BertNormalizer(lowercase=True), pre_tokenizers.BertPreTokenizer()
    if not backend.normalizer or backend.normalizer.normalize_str("Éa") != "ea":
        raise unsupported("it keeps capitals or accents, and llama.cpp's WordPiece drops both")
    for i, (text, type) in enumerate(zip(tokens.texts, tokens.types, strict=True)):
        if type == NORMAL:
            tokens.texts[i] = text[2:] if text.startswith("##") and text[2:] else SPACE + text

    def encode(text: str) -> list[int]:
        return _ids(backend, _words(by_word, normalizer.normalize_str(text)))

    warning = "llama.cpp's WordPiece gives other ids for Korean, and for combining marks such as Arabic's vowels."
    return BuiltIn({"model": "bert", "pre": "default", "add_sep_token": False}, encode, [warning])


def _unigram(backend: Any, spec: Mapping[str, Any], tokens: Tokens) -> BuiltIn:
    """SentencePiece's unigram model, which multilingual embedders have."""
    from tokenizers import normalizers

    maps = (step["precompiled_charsmap"] for step in _steps(spec["normalizer"]) if step["type"] == "Precompiled")
    charsmap = base64.b64decode(next(maps, ""))
    normalizer = normalizers.Precompiled(charsmap) if charsmap else normalizers.Sequence([])
    scores = [float(score) for _, score in spec["model"]["vocab"]]
    keys = {"model": "t5", "pre": "default", "add_space_prefix": True, "remove_extra_whitespaces": True}
    keys["scores"] = scores + [0.0] * (len(tokens.texts) - len(scores))

    def encode(text: str) -> list[int]:
        return _ids(backend, [SPACE + word for word in normalizer.normalize_str(text).split(" ") if word])

    return BuiltIn(keys | ({"precompiled_charsmap": charsmap} if charsmap else {}), encode)
