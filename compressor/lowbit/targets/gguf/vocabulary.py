"""Convert a tokenizer to GGUF metadata. llama.cpp hard-codes its pre-tokenizers, so the model's must match one."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import LARGEST_JSON, read_json, read_text
from lowbit.checkpoint.tokenizer import MODEL, SETTINGS, SPACE, from_sentencepiece, standard_tokenizer
from lowbit.errors import InputError
from lowbit.reporting.wording import first_line, some

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's token types
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# (The pre-tokenizer's regexes in order, BPE's ignore_merges) -> the value of tokenizer.ggml.pre.
SPLITTING_RULES = {
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_by_letters(r"\p{N}"),), False): "qwen2",
    ((_by_letters(r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_by_letters(r"\p{N}{1,3}"),), False): "dbrx",
    ((_by_case(r"\p{N}", ""),), True): "tekken",
    ((_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),), False): "gpt-4o",
}


@dataclass
class Vocabulary:
    keys: dict[str, Any] = field(default_factory=dict)  # GGUF keys, without the prefix `tokenizer.`
    strips_as_phi3: bool = False  # its special tokens strip the spaces after them (rstrip)
    warnings: list[str] = field(default_factory=list)


def read_vocabulary(files: Mapping[str, Path], config: Mapping[str, Any], rows: int) -> Vocabulary:
    """The tokenizer's metadata, padded to one token for each of the embedding's `rows`."""
    settings = read_json(files["special_tokens_map.json"]) if "special_tokens_map.json" in files else {}
    settings |= read_json(files[SETTINGS]) if SETTINGS in files else {}
    tokenizer = _load(files, settings)
    spec, result = json.loads(tokenizer.to_str()), Vocabulary()
    model = spec["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _unsupported(f"its model is {model['type']}, and no plain BPE")
    if len(model["vocab"]) > rows:
        raise InputError(f"The tokenizer has {len(model['vocab']):,} tokens, and the model {rows:,}. Use its own.")
    tokens, kinds = [f"[PAD{i}]" for i in range(rows)], [_UNUSED] * rows
    for token, i in model["vocab"].items():
        if i < rows:
            tokens[i], kinds[i] = token, _NORMAL
    added = [token for token in spec["added_tokens"] if token["id"] < rows]
    for token in added:
        tokens[token["id"]], kinds[token["id"]] = token["content"], _CONTROL if token["special"] else _USER_DEFINED
    if model["byte_fallback"]:
        _add_sentencepiece(result, spec, files, tokens, kinds)
    else:
        _add_byte_level(result, spec)
    result.keys |= {"ggml.tokens": tokens, "ggml.token_type": kinds}
    generation = read_json(files["generation_config.json"]) if "generation_config.json" in files else {}
    _add_special_tokens(result, tokenizer, settings, [config, generation], rows)
    _note_stripping(result, added, model["byte_fallback"])
    result.keys |= _chat_templates(files, settings)
    return result


def _unsupported(fault: str) -> InputError:
    return InputError(
        f"lowbit knows no tokenizer of llama.cpp's that gives this model's ids: {fault}. Use another format."
    )


def _load(files: Mapping[str, Path], settings: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer

    if converted := standard_tokenizer(files):
        return Tokenizer.from_buffer(converted["tokenizer.json"])
    if "tokenizer.json" in files:
        text = read_text(files["tokenizer.json"], LARGEST_JSON)
        try:
            return Tokenizer.from_str(text)
        except Exception as error:  # it raises no narrower class
            raise InputError(f"{files['tokenizer.json']} is damaged ({first_line(error)}). Fetch it again.") from error
    if MODEL in files:
        return from_sentencepiece(files, settings)
    raise InputError(f"A GGUF holds its tokenizer, and the model has no tokenizer.json or {MODEL}. Add one.")


def _steps(part: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """The steps of a normalizer or pre-tokenizer, with sequences flattened."""
    if part and part["type"] == "Sequence":
        for inner in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(inner)
    elif part:
        yield part


def _add_byte_level(result: Vocabulary, spec: Mapping[str, Any]) -> None:
    if others := [step["type"] for step in _steps(spec["normalizer"]) if step["type"] != "NFC"]:
        raise _unsupported(f"it normalizes text with {some(others)}")
    steps, expressions = list(_steps(spec["pre_tokenizer"])), []
    if not steps or steps[-1]["type"] != "ByteLevel":
        raise _unsupported("it neither works on bytes nor falls back to them")
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                expressions += [_GPT2] if step["use_regex"] else []
            case {"type": "Digits", "individual_digits": True}:
                expressions.append(r"\p{N}")
            case {"type": "Split", "behavior": "Isolated"} | {"type": "Split", "behavior": "Removed", "invert": True}:
                expressions.append(step["pattern"].get("Regex"))
            case _:
                raise _unsupported(f"it splits text with {json.dumps(step):.200}")
    if not (name := SPLITTING_RULES.get((tuple(expressions), spec["model"]["ignore_merges"]))):
        raise _unsupported(f"its splitting rule is none of {', '.join(SPLITTING_RULES.values())}")
    if not (merges := [" ".join(pair) for pair in spec["model"]["merges"]]):
        raise _unsupported("it has no merges")
    result.keys |= {"ggml.model": "gpt2", "ggml.pre": name, "ggml.merges": merges}


def _add_sentencepiece(
    result: Vocabulary, spec: Mapping[str, Any], files: Mapping[str, Path], tokens: list[str], kinds: list[int]
) -> None:
    ids, prefixes, marks_spaces = spec["model"]["vocab"], set(), False
    for step in (*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefixes.add("always")
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                marks_spaces = True
            case {"type": "Metaspace", "split": False}:
                prefixes, marks_spaces = prefixes | {step["prepend_scheme"]} - {"never"}, True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:  # none is left to split at
                pass
            case _:
                raise _unsupported(f"it prepares text with {json.dumps(step):.200}")
    if not marks_spaces or not all(ids.get(byte, len(tokens)) < len(tokens) for byte in _BYTES):
        raise _unsupported("it is not SentencePiece's BPE with a token for each byte")
    if "first" in prefixes:
        result.warnings.append(
            "llama.cpp puts a space before the text after each special token, and this tokenizer only before the "
            "first. Prompts that hold special tokens get slightly other ids."
        )
    for i, kind in enumerate(kinds):
        if kind == _USER_DEFINED:  # these are matched and printed as they stand
            tokens[i] = tokens[i].replace(SPACE, " ")
    for byte in _BYTES:
        kinds[ids[byte]] = _BYTE
    if (unknown := ids.get(spec["model"]["unk_token"], len(kinds))) < len(kinds):
        kinds[unknown] = _UNKNOWN
    scores = _scores(spec["model"], files)
    result.keys |= {"ggml.model": "llama", "ggml.pre": "default", "ggml.add_space_prefix": bool(prefixes)}
    result.keys["ggml.scores"] = [scores.get(token, -1e9) for token in tokens]


def _scores(model: Mapping[str, Any], files: Mapping[str, Path]) -> dict[str, float]:
    """A score for each token. llama.cpp's SentencePiece merges the pair whose token has the highest."""
    made: dict[str, float] = {}
    for rank, pair in enumerate(model["merges"]):
        made.setdefault("".join(pair), -float(rank))
    if MODEL in files:
        from google.protobuf.message import DecodeError
        from sentencepiece import sentencepiece_model_pb2

        try:
            pieces = sentencepiece_model_pb2.ModelProto.FromString(files[MODEL].read_bytes()).pieces
        except DecodeError:
            raise InputError(f"{files[MODEL]} is damaged. Fetch it again, or remove it.") from None
        if made.keys() <= (scores := {piece.piece: piece.score for piece in pieces}).keys():
            return scores
    ids, merges = model["vocab"], set(map(tuple, model["merges"]))
    pairs = ((token[:i], token[i:]) for token in made for i in range(1, len(token)))
    if any(left in ids and right in ids and (left, right) not in merges for left, right in pairs):
        raise _unsupported(f"its merges are not those of a SentencePiece model, and there is no {MODEL} that has them")
    return made


def _add_special_tokens(
    result: Vocabulary, tokenizer: Any, settings: Mapping[str, Any], configs: list[Mapping[str, Any]], rows: int
) -> None:
    def ids(role: str) -> list[int]:
        """The ids for a role such as `eos`: the tokenizer's own first, and then those in the configs."""
        token = settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        found = [tokenizer.token_to_id(token) if isinstance(token, str) else None]
        for stated in (config.get(f"{role}_token_id") for config in configs):
            found += stated if isinstance(stated, list) else [stated]
        return list(dict.fromkeys(i for i in found if type(i) is int and 0 <= i < rows))

    tokenizer.no_padding()
    tokenizer.no_truncation()
    marked = tokenizer.encode("a")
    plain = [i for i, sequence in enumerate(marked.sequence_ids) if sequence is not None]
    before, after = (marked.ids[: plain[0]], marked.ids[plain[-1] + 1 :]) if plain else ([], [])
    if len(before) > 1 or len(after) > 1:
        raise _unsupported("it puts several tokens before or after a text")
    starts, ends = [*before, *ids("bos")], list(dict.fromkeys([*after, *ids("eos")]))
    if not ends:
        raise InputError(f"llama.cpp needs a token that ends a text, and there is none. Set eos_token in {SETTINGS}.")
    special = {
        "bos": starts,
        "eos": ends,
        "eot": ends[1:],
        "eom": ends[2:],
        "unknown": ids("unk"),
        "padding": ids("pad"),
    }
    result.keys |= {f"ggml.{role}_token_id": found[0] for role, found in special.items() if found}
    result.keys["ggml.add_bos_token"] = bool(before or (starts and settings.get("add_bos_token") is True))
    result.keys["ggml.add_eos_token"] = bool(after or settings.get("add_eos_token") is True)


def _note_stripping(result: Vocabulary, added: list[dict[str, Any]], is_sentencepiece: bool) -> None:
    """Warn of tokens with lstrip or rstrip, which GGUF cannot express. llama.cpp hard-codes Phi-3's."""
    contents = {token["content"] for token in added}
    right, left = ({token["content"] for token in added if token[side]} for side in ("rstrip", "lstrip"))
    spared = {"<unk>", "<s>", "<|endoftext|>"}
    result.strips_as_phi3 = is_sentencepiece and spared | {"</s>"} <= contents and right == contents - spared
    if differing := sorted(left if result.strips_as_phi3 else left | right):
        result.warnings.append(f"llama.cpp keeps the spaces beside {some(differing)}, which this tokenizer drops.")


def _chat_templates(files: Mapping[str, Path], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The chat templates as GGUF keys. Template files win over tokenizer_config.json, as in transformers."""
    paths = {Path(name).stem: path for name, path in files.items() if name.startswith("additional_chat_templates/")}
    paths |= {"default": files["chat_template.jinja"]} if "chat_template.jinja" in files else {}
    templates: dict[Any, Any] = {name: read_text(path, LARGEST_JSON) for name, path in paths.items()}
    stated = settings.get("chat_template")
    if not stated and "chat_template.json" in files:
        stated = read_json(files["chat_template.json"]).get("chat_template")
    if not templates and isinstance(stated, list):
        templates = {entry.get("name"): entry.get("template") for entry in stated if isinstance(entry, dict)}
    elif not templates and stated:
        templates = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(part, str) for entry in templates.items() for part in entry):
        raise InputError(f"chat_template in {SETTINGS} is neither text nor a list of named templates. Correct it.")
    keys = {"chat_template" + ("" if name == "default" else f".{name}"): text for name, text in templates.items()}
    return keys | {"chat_templates": names} if (names := sorted(templates.keys() - {"default"})) else keys
