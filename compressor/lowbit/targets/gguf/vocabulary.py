"""The tokenizer that transformers loads for a model, as GGUF keys. Both are tried on awkward text."""

import functools
import json
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import stamps_of
from lowbit.checkpoint.tokenizer import SETTINGS, load_tokenizer
from lowbit.errors import InputError
from lowbit.reporting.wording import some
from lowbit.targets.gguf.ollama import ChatFormat, chat_format
from lowbit.targets.gguf.tokenizers import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    BuiltIn,
    Tokens,
    built_in_for,
    unsupported,
)

# llama.cpp stops at these tokens whatever the file says.
_KNOWN_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
}
PHI3_KEEPS_SPACES = {"<unk>", "<s>", "<|endoftext|>"}
_AWKWARD = (
    "I'M sure it's 12345.678, or 1,000,000!",
    "Two  spaces,\ta tab\r\n\n\n  and an indent",
    "def f(x):\n        return {'a/b': [x ** 2]}  # HelloWorld",
    "naïve Straße ПРИВЕТ, 日本語 हिन्दी 🙂",
    " a space first",
    "a space last ",
)
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell these, and UTF-8 cannot
_DRAWN_TEXTS = 300  # of a few random tokens each
_MOST_TRIED = 300  # added tokens, of which some vocabularies have thousands
_MOST_DIFFERING = 0.1  # of the texts tried; past this share, llama.cpp's is another tokenizer


@dataclass
class Vocabulary:
    keys: dict[str, Any]  # GGUF keys, without the prefix `tokenizer.`
    warnings: list[str]
    strips_as_phi3: bool = False  # its special tokens strip the spaces after them (rstrip)
    ends: list[str] = field(default_factory=list)  # the tokens that stop generation
    chat: ChatFormat | None = None  # for Ollama; without the first token, if llama.cpp adds that


def read_vocabulary(files: Mapping[str, Path], configs: Sequence[Mapping[str, Any]], rows: int) -> Vocabulary:
    """One token for each of the embedding's `rows`. `configs` are the model's and its generation config."""
    return _read_once(tuple(files.items()), json.dumps(configs), rows, tuple(stamps_of(files).values()))


@functools.lru_cache(1)  # a budget plans one output many times
def _read_once(named: tuple[tuple[str, Path], ...], configs: str, rows: int, stamps: object) -> Vocabulary:
    from lowbit.models.skeleton import quietly

    files = dict(named)
    if "tokenizer.json" in files:  # for tekken.json, transformers prefers Mistral's own library if that is installed
        files.pop("tekken.json", None)
    with quietly():
        return _convert(load_tokenizer(files, "The model"), files, json.loads(configs), rows)


def _convert(tokenizer: Any, files: Mapping[str, Path], configs: Sequence[Mapping[str, Any]], rows: int) -> Vocabulary:
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        raise unsupported(f"{type(tokenizer).__name__} is written in Python, and has no tokenizer.json")
    spec = json.loads(backend.to_str())
    added = [token for token in spec["added_tokens"] if token["id"] < rows]  # the model cannot read the others
    tokens = _tokens(backend, added, rows)
    built_in = built_in_for(backend, spec, tokens, str(configs[0].get("model_type")))
    if twice := [repr(text) for text, times in Counter(tokens.texts).items() if times > 1]:
        raise unsupported(f"it has two ids for {some(twice)}")
    keys = built_in.keys | {"tokens": tokens.texts, "token_type": tokens.types}
    if type(count := configs[0].get("type_vocab_size")) is int:
        keys["token_type_count"] = count
    result = Vocabulary({f"ggml.{key}": value for key, value in keys.items()}, built_in.warnings)
    result.strips_as_phi3 = built_in.keys["model"] == "llama" and _strips_as_phi3(added)
    result.warnings += _compare_ids(tokenizer, _encoder(built_in, tokens, result.strips_as_phi3), tokens, added)
    _add_special_tokens(result, tokenizer, configs, "modules.json" in files)
    _add_chat_templates(result, tokenizer, files)
    return result


def _tokens(backend: Any, added: Sequence[Mapping[str, Any]], rows: int) -> Tokens:
    ids = backend.get_vocab(with_added_tokens=False)
    if (count := max(ids.values(), default=0) + 1) > rows:
        raise InputError(f"The tokenizer has {count:,} tokens, and the model {rows:,}. Use its own.")
    tokens = Tokens([f"[PAD{i}]" for i in range(rows)], [UNUSED] * rows)
    for text, i in ids.items():
        tokens.texts[i], tokens.types[i] = text, NORMAL
    for token in added:
        tokens.texts[token["id"]] = token["content"]
        tokens.types[token["id"]] = CONTROL if token["special"] else USER_DEFINED
    return tokens


def _strips_as_phi3(added: Sequence[Mapping[str, Any]]) -> bool:
    """GGUF has no key for the tokens that strip spaces, but llama.cpp has Phi-3's built in."""
    keeping = {token["content"] for token in added if not token["rstrip"]}
    return keeping == PHI3_KEEPS_SPACES and any(token["content"] == "</s>" for token in added)


def _encoder(built_in: BuiltIn, tokens: Tokens, strips_as_phi3: bool) -> Callable[[str], list[int]]:
    """llama.cpp's ids for a text. It cuts out the added tokens first, from the longest to the shortest."""
    whole = {tokens.texts[i]: i for i, type in enumerate(tokens.types) if type in (CONTROL, USER_DEFINED, UNKNOWN)}
    longest_first = sorted(whole, key=lambda text: -len(text.encode()))

    def encode(text: str) -> list[int]:
        if not (found := next((token for token in longest_first if token in text), None)):
            return built_in.encode(text) if text else []
        before, _, after = text.partition(found)
        after = after.lstrip() if strips_as_phi3 and found not in PHI3_KEEPS_SPACES else after
        return [*encode(before), whole[found], *encode(after)]

    return encode


def _compare_ids(
    tokenizer: Any, encode: Callable[[str], list[int]], tokens: Tokens, added: Sequence[Mapping[str, Any]]
) -> list[str]:
    """Warnings that name the texts and tokens on which `encode` differs from transformers. Too many are refused."""

    def differs(text: str) -> bool:
        return bool(encode(text) != tokenizer(text, add_special_tokens=False).input_ids)

    draw, special = random.Random(0), {token["id"] for token in added}
    ordinary = [i for i in range(tokenizer.vocab_size) if i not in special]
    drawn = (tokenizer.decode(draw.choices(ordinary, k=4)).replace("\ufffd", "").strip() for _ in range(_DRAWN_TEXTS))
    texts = [*_AWKWARD, *(unicodedata.normalize("NFC", text) for text in drawn)]
    warnings = []
    if differing := [repr(text) for text in texts if differs(text)]:
        if len(differing) > _MOST_DIFFERING * len(texts):
            raise unsupported(f"the nearest differs on {len(differing)} of {len(texts)} texts, such as {differing[0]}")
        warnings.append(f"llama.cpp gives other ids than transformers for some texts, such as {differing[0]}.")
    odd_first = sorted(added, key=lambda token: not (token["lstrip"] or token["rstrip"] or token["single_word"]))
    contents = [tokens.texts[token["id"]] for token in odd_first[:_MOST_TRIED]]
    if differing := [repr(token) for token in contents if differs(f"a{token}b {token} c")]:
        warnings.append(f"llama.cpp gives other ids than transformers for the text beside {some(differing)}.")
    return warnings


def _add_special_tokens(
    result: Vocabulary, tokenizer: Any, configs: Sequence[Mapping[str, Any]], is_embedder: bool
) -> None:
    texts, model = result.keys["ggml.tokens"], result.keys["ggml.model"]

    def ids(role: str, *first: int) -> list[int]:
        """The ids for a role such as `eos`: the tokenizer's own, and then those in the configs."""
        found = [*first, getattr(tokenizer, f"{role}_token_id")]
        for stated in (config.get(f"{role}_token_id") for config in configs):
            found += stated if isinstance(stated, list) else [stated]
        return list(dict.fromkeys(i for i in found if type(i) is int and 0 <= i < len(texts)))

    marked = tokenizer("a", return_special_tokens_mask=True)
    mask = marked.special_tokens_mask
    before, after = marked.input_ids[: mask.index(0)], marked.input_ids[len(mask) - mask[::-1].index(0) :]
    if len(before) > 1 or len(after) > 1 or (model == "bert" and not (before and after)):
        raise unsupported(f"it puts {len(before)} tokens before a text and {len(after)} after it")
    starts, ends = ids("bos", *before), ids("eos", *after)
    if not ends:
        raise InputError(f"llama.cpp needs a token that ends a text, and there is none. Set eos_token in {SETTINGS}.")
    others = sorted(ends[1:], key=lambda i: texts[i] in _KNOWN_ENDS)
    roles = {"bos": starts, "eos": ends, "eot": others, "eom": others[1:], "unknown": ids("unk"), "padding": ids("pad")}
    roles |= {"seperator": ids("sep", *after), "mask": ids("mask")} if model in ("bert", "t5") else {}  # sic
    adds_start = bool(before) or (model == "gemma4" and bool(starts))  # llama.cpp insists on Gemma 4's
    result.keys |= {f"ggml.{role}_token_id": found[0] for role, found in roles.items() if found}
    result.keys |= {"ggml.add_bos_token": adds_start, "ggml.add_eos_token": bool(after)}
    result.keys["ggml.eos_token_ids"] = ends  # only Ollama reads this list
    result.ends = [texts[i] for i in ends]
    if model == "gemma4" and not starts:
        raise InputError(f"llama.cpp needs Gemma 4's token that begins a text. Set bos_token in {SETTINGS}.")
    if adds_start and not before:
        result.warnings.append(f"llama.cpp begins every text with {texts[starts[0]]!r}, and this tokenizer does not.")
    if lost := [repr(texts[i]) for i in others[2:] if texts[i] not in _KNOWN_ENDS]:
        result.warnings.append(
            f"A GGUF holds three end tokens, so llama.cpp will not stop at {some(lost, len(lost))}. To stop there, "
            "start llama-server with --special, and list them under 'stop' in each request."
        )
    if after and not is_embedder and model not in ("bert", "t5"):
        result.warnings.append(
            f"This tokenizer ends every text with {texts[after[0]]!r}, so llama.cpp ends prompts with it too, or "
            "refuses to generate. If the model is to write text, save its tokenizer with add_eos_token=False."
        )


def _add_chat_templates(result: Vocabulary, tokenizer: Any, files: Mapping[str, Path]) -> None:
    stated = tokenizer.chat_template
    if not stated and "chat_template.json" in files:  # a processor's
        stated = read_json(files["chat_template.json"]).get("chat_template")
    templates = stated if isinstance(stated, dict) else {"default": stated} if stated else {}
    if not all(isinstance(part, str) and not _SURROGATE.search(part) for entry in templates.items() for part in entry):
        raise InputError(f"chat_template in {SETTINGS} is neither text nor a list of named templates. Correct it.")
    for name, text in sorted(templates.items()):
        result.keys["chat_template" if name == "default" else f"chat_template.{name}"] = text
    if names := sorted(templates.keys() - {"default"}):
        result.keys["chat_templates"] = names
    if "default" not in templates:
        return
    start = result.keys["ggml.tokens"][result.keys["ggml.bos_token_id"]] if result.keys["ggml.add_bos_token"] else ""
    if not (chat := chat_format(tokenizer, templates["default"])):
        result.warnings.append("The chat template could not be translated for Ollama. Add a TEMPLATE to the Modelfile.")
        return
    result.chat = chat.without_prefix(start)
    if not chat.begins_with(start):
        result.warnings.append(f"llama.cpp begins every chat with {start!r}, and the chat template does not.")
