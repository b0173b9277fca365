"""A GGUF as a source: the files that transformers would have beside its weights, made from its metadata.

They are the tokenizer, the generation config, the licence and an embedder's pooling. A job then reads them as it reads
those of any other source.
"""

import atexit
import functools
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.folder import Checkpoint, Stamp
from lowbit.checkpoint.gguf import read_gguf_header
from lowbit.checkpoint.names import CARD, VOCABULARIES
from lowbit.checkpoint.tokenizer import SETTINGS, SPACE
from lowbit.errors import InputError
from lowbit.reporting.wording import first_line
from lowbit.targets.gguf.metadata import GENERATION, LICENCE_KEYS, SAMPLING
from lowbit.targets.gguf.pooling import pooling_files
from lowbit.targets.gguf.settings import POOLING, WIDTH
from lowbit.targets.gguf.tokenizers import CONTROL, NORMAL, SPLITTING_RULES, UNKNOWN, UNUSED, USER_DEFINED, splitter
from lowbit.targets.gguf.vocabulary import PHI3_KEEPS_SPACES

# Other values of tokenizer.ggml.pre, by the one of `SPLITTING_RULES` that splits alike.
_ALIASES = {
    "gpt-2": ("phi-2", "mpt", "olmo", "granite-docling", "trillion", "mellum", "gigachat", "a.x-4.0"),
    "smollm": ("refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b"),
    "qwen2": ("deepseek-r1-qwen", "stablelm2", "megrez", "kormo"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "pixtral", "midm-2.0", "lfm2"),
    "dbrx": ("smaug-bpe", "glm4", "chatglm-bpe"),
    "gpt-4o": ("llama4", "kanana2"),
}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}  # sic


@dataclass(frozen=True)
class _Unpacked(Checkpoint):
    def identity(self) -> list[tuple[str, Stamp | None]]:
        """The files that are made anew for each run are left out, since they follow from the GGUF."""
        return [entry for entry in super().identity() if entry[0] in self.stamps]


def unpacked(checkpoint: Checkpoint) -> Checkpoint:
    """Adds the generated files, unless a tokenizer lies beside the GGUF. Raises InputError if its own is unreadable."""
    if not checkpoint.files.keys().isdisjoint(VOCABULARIES):
        return checkpoint
    name = checkpoint.shards[0]
    files = {**_unpack_once(checkpoint.files[name], checkpoint.stamps[name]), **checkpoint.files}
    return replace(_Unpacked(**vars(checkpoint)), files=files)


@functools.cache
def _unpack_once(path: Path, stamp: Stamp | None) -> dict[str, Path]:
    metadata = read_gguf_header(path, with_vocabulary=True)[0]
    try:
        contents = _tokenizer_files(metadata) | _other_files(metadata)
    except Exception as error:  # tokenizers raises no narrower class
        raise InputError(
            f"lowbit cannot read the tokenizer of {path} ({first_line(error)}). Put the GGUF in a folder with the "
            "original model's tokenizer files, and give that folder."
        ) from error
    folder = Path(tempfile.mkdtemp(prefix="lowbit-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return {name: folder / name for name in contents}


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _other_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    general, tokens = _under("general.", metadata), _under("tokenizer.ggml.", metadata)
    sampling = {name: general[f"sampling.{key}"] for name, (key, _) in SAMPLING.items() if f"sampling.{key}" in general}
    generation: dict[str, Any] = {name: round(value, 6) for name, value in sampling.items()}
    if sampling.get("temperature") == 0:
        generation = {"do_sample": False, "repetition_penalty": generation.get("repetition_penalty", 1.0)}
    elif sampling:
        generation["do_sample"] = True
    ends = [tokens.get(f"{role}_token_id") for role in ("eos", "eot", "eom")] + tokens.get("eos_token_ids", [])
    generation["eos_token_id"] = [i for i in dict.fromkeys(ends) if i is not None]
    files = {GENERATION: json_bytes(generation)}
    if licence := {name: general[key] for name, key in LICENCE_KEYS.items() if key in general}:
        files[CARD] = f"---\n{yaml.safe_dump(licence)}---\n".encode()
    own = _under(f"{general['architecture']}.", metadata)
    return files | pooling_files(own.get(POOLING), own[WIDTH])


def _tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    from tokenizers import AddedToken, processors

    keys = _under("tokenizer.ggml.", metadata)
    texts, types, kind = list(keys["tokens"]), keys["token_type"], keys["model"]
    while types[len(texts) - 1] == UNUSED:  # rows that pad the embedding
        texts.pop()
    if kind not in _BUILDERS:
        raise ValueError(f"it is of the kind '{kind:.40}'")
    tokenizer = _BUILDERS[kind](keys, texts, types)
    strips = kind == "llama" and any(mark in str(metadata.get("general.name")).lower() for mark in ("phi-3", "phi3"))
    tokenizer.add_tokens(
        [
            AddedToken(
                text, special=type != USER_DEFINED, normalized=False, rstrip=strips and text not in PHI3_KEEPS_SPACES
            )
            for text, type in zip(texts, types, strict=False)
            if type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    special = {role: texts[keys[f"{key}_token_id"]] for key, role in _ROLES.items() if f"{key}_token_id" in keys}
    is_bert = kind == "bert"
    adds_start = is_bert or keys.get(
        "add_bos_token", kind in ("llama", "gemma4") or _rule(keys) in ("llama-bpe", "tekken")
    )
    before = [special.get("bos", "[CLS]" if is_bert else "<s>")] if adds_start else []
    after = [special.get("sep", "[SEP]")] if is_bert else [special["eos"]] if keys.get("add_eos_token") else []
    marks = [(token, texts.index(token)) for token in dict.fromkeys([*before, *after])]
    tokenizer.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=marks)

    settings: dict[str, Any] = {f"{role}_token": text for role, text in special.items()}
    if templates := _under("tokenizer.chat_template.", metadata):
        templates |= {"default": metadata["tokenizer.chat_template"]} if "tokenizer.chat_template" in metadata else {}
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif "tokenizer.chat_template" in metadata:
        settings["chat_template"] = metadata["tokenizer.chat_template"]
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {"tokenizer.json": tokenizer.to_str().encode(), SETTINGS: json_bytes(settings)}


def _rule(keys: Mapping[str, Any]) -> str:
    name = str(keys.get("pre", "default"))
    return next((rule for rule, aliases in _ALIASES.items() if name in aliases), name)


def _ids(texts: Sequence[str]) -> dict[str, int]:
    return {text: i for i, text in enumerate(texts)}


def _listed_merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(pair[: pair.index(" ", 1)], pair[pair.index(" ", 1) + 1 :]) for pair in keys["merges"]]


def _byte_level(keys: Mapping[str, Any], texts: Sequence[str], types: Sequence[int]) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    if (rule := _rule(keys)) not in SPLITTING_RULES:
        raise ValueError(f"it splits text as '{rule:.40}'")
    expressions, skips_merges = SPLITTING_RULES[rule]
    tokenizer = Tokenizer(models.BPE(_ids(texts), _listed_merges(keys), ignore_merges=skips_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter(expressions), decoders.ByteLevel()
    if keys.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any], texts: Sequence[str], types: Sequence[int]) -> Any:
    """BPE on characters. Where it lists no merges, any two tokens that make a third merge, by that one's score."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    ids, is_gemma4 = _ids(texts), keys["model"] == "gemma4"
    if is_gemma4:
        merges = _listed_merges(keys)
    else:
        words = sorted((x for i, x in enumerate(texts) if types[i] == NORMAL), key=lambda x: -keys["scores"][ids[x]])
        merges = [(x[:i], x[i:]) for x in words for i in range(len(x) - 1, 0, -1) if x[:i] in ids and x[i:] in ids]
    unknown = texts[types.index(UNKNOWN)] if UNKNOWN in types else None
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = keys.get("add_space_prefix", not is_gemma4)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
    return tokenizer


def _word_piece(keys: Mapping[str, Any], texts: Sequence[str], types: Sequence[int]) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    def respelled(text: str, type: int) -> str:
        is_marker = type != NORMAL or (text.startswith("[") and text.endswith("]"))
        return text if is_marker else text[1:] if text.startswith(SPACE) else f"##{text}"

    pieces = [*map(respelled, texts, types)]
    tokenizer = Tokenizer(models.WordPiece(_ids(pieces), unk_token=texts[keys.get("unknown_token_id", 100)]))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece, "bert": _word_piece}
