"""Load a checkpoint's tokenizer or processor without running its code.

Older BitNet models bring a `BitnetTokenizer` as code. It is replaced by a `tokenizer.json` that gives the same ids.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import LARGEST_JSON, json_bytes, read_json, read_text
from lowbit.checkpoint.names import CONFIG, VOCABULARIES, is_tokenizer
from lowbit.errors import InputError
from lowbit.reporting.wording import first_line

SETTINGS, MODEL = "tokenizer_config.json", "tokenizer.model"
_PROCESSOR = "processor_config.json"  # the end of each of its files' names
SPACE = "\u2581"  # SentencePiece's mark for a space
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # SentencePiece's kinds of piece
_BPE = 2  # its code for the model type
_DEFAULTS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_PROBES = ("Hello, world.", " Two  spaces, 1234 numbers\nand a new line ", "naïve 日本語 🙂")


def load_tokenizer(files: Mapping[str, Path], owner: str) -> Any:
    """What `AutoTokenizer` makes of these files, which may lie in several folders. Errors name `owner`."""
    from transformers import AutoTokenizer

    if files.keys().isdisjoint(VOCABULARIES):  # transformers would make an empty one
        raise InputError(f"{owner} has no tokenizer, so it cannot read text. Add its tokenizer files.")
    with _tokenizer_folder(files) as scratch:
        try:
            return AutoTokenizer.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # each tokenizer class fails in its own way
            reason = first_line(error).replace(scratch, "the folder")
            if "custom code" in reason:
                raise InputError(
                    f"{owner} has a tokenizer in code of its own, which lowbit does not run. If a tokenizer.json gives "
                    f"the same ids, add that, and remove auto_map and tokenizer_class from {SETTINGS}."
                ) from error
            raise InputError(
                f"{owner} has a tokenizer that transformers cannot load ({reason}). Fetch its files again, or add a "
                "tokenizer.json."
            ) from error


def load_processor(files: Mapping[str, Path], owner: str) -> Any:
    """What `AutoProcessor` makes of these files."""
    from transformers import AutoProcessor

    if not any(name.endswith(_PROCESSOR) for name in files):
        raise InputError(f"{owner} has no processor, so it cannot read images or audio. Add its pre{_PROCESSOR}.")
    with _tokenizer_folder(files) as scratch:
        try:
            return AutoProcessor.from_pretrained(scratch, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # each processor class fails in its own way
            reason = first_line(error).replace(scratch, "the folder")
            remedy = "Install what it needs" if isinstance(error, ImportError) else "Fetch its files again"
            raise InputError(f"{owner} has a processor that transformers cannot load ({reason}). {remedy}.") from error


@contextlib.contextmanager
def _tokenizer_folder(files: Mapping[str, Path]) -> Iterator[str]:
    """A temporary folder with the files of the tokenizer and the processor, and no code."""
    replacement = standard_tokenizer(files)
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in files.items():
            is_vocabulary = "/" not in name and name.endswith((".model", ".spm"))
            if name == CONFIG or is_tokenizer(name) or is_vocabulary or name.endswith(_PROCESSOR):
                is_text = name.endswith((".json", ".jinja"))  # transformers stumbles over a byte order mark
                (copy := Path(scratch, name)).parent.mkdir(exist_ok=True, parents=True)
                copy.write_bytes(read_text(path, LARGEST_JSON).encode() if is_text else path.read_bytes())
        for name, content in replacement.items():
            Path(scratch, name).write_bytes(content)
        yield scratch


def standard_tokenizer(files: Mapping[str, Path]) -> dict[str, bytes]:
    """The files, by name, that replace a BitnetTokenizer. There are none for a tokenizer of another class."""
    settings = read_json(files[SETTINGS]) if SETTINGS in files else {}
    if settings.get("tokenizer_class") != "BitnetTokenizer":
        return {}
    if MODEL not in files:
        raise InputError(f"{files[SETTINGS]} names BitnetTokenizer, but {MODEL} is missing. Download it too.")
    settings = _DEFAULTS | settings
    try:
        tokenizer = _convert(files, settings)
    except InputError:
        raise
    except Exception as error:  # protobuf and tokenizers raise classes of their own, and plain Exception
        raise InputError(f"{files[MODEL]} cannot be converted ({error}). Download the tokenizer again.") from error
    for key in ("auto_map", "add_prefix_space", "legacy"):  # tokenizer.json settles these
        settings.pop(key, None)
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {"tokenizer.json": tokenizer.to_str().encode(), SETTINGS: json_bytes(settings)}


def _convert(files: Mapping[str, Path], settings: Mapping[str, Any]) -> Any:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

    serialized = files[MODEL].read_bytes()
    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)
    tokenizer = Tokenizer(_subword_model(proto))
    spec = proto.normalizer_spec
    charsmap = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    trimming = [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")] if spec.remove_extra_whitespaces else []
    tokenizer.normalizer = normalizers.Sequence([*charsmap, *trimming, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )

    def prefix(scheme: str) -> None:
        # One Metaspace would skip the prefix of a text that starts with a space. SentencePiece does not.
        steps = [pre_tokenizers.Metaspace(" ", scheme, split=False), pre_tokenizers.Metaspace(SPACE, "never", False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)

    prefix("always" if spec.add_dummy_prefix else "never")
    original = SentencePieceProcessor(model_proto=serialized)
    if any(tokenizer.encode(text).ids != original.encode(text) for text in _PROBES):
        raise InputError(f"No standard tokenizer gives the ids of {files[MODEL]}. Convert it yourself first.")
    if settings.get("legacy") is False:  # a prefix for the whole text, and not after each special token
        prefix("never" if settings.get("add_prefix_space") is False else "first")
    for index, token in sorted(_added_tokens(files, settings, proto).items()):
        tokenizer.add_tokens([AddedToken(**token)])
        if tokenizer.token_to_id(token["content"]) != index:
            raise InputError(f"The added token {token['content']!r} cannot have the id {index}. Correct {SETTINGS}.")
    tokenizer.post_processor = _post_processor(tokenizer, settings)
    return tokenizer


def _subword_model(proto: Any) -> Any:
    from tokenizers import models

    unknown, bytewise = proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type != _BPE:
        return models.Unigram([(piece.piece, piece.score) for piece in proto.pieces], unknown, bytewise)
    ids = {piece.piece: i for i, piece in enumerate(proto.pieces)}
    words = [p.piece for p in sorted(proto.pieces, key=lambda piece: -piece.score) if p.type == _NORMAL]
    merges = [(w[:i], w[i:]) for w in words for i in range(len(w) - 1, 0, -1) if w[:i] in ids and w[i:] in ids]
    return models.BPE(ids, merges, unk_token=proto.pieces[unknown].piece, fuse_unk=True, byte_fallback=bytewise)


def _added_tokens(files: Mapping[str, Path], settings: Mapping[str, Any], proto: Any) -> dict[int, dict[str, Any]]:
    tokens = {
        i: {"content": piece.piece, "special": piece.type != _USER_DEFINED}
        for i, piece in enumerate(proto.pieces)
        if piece.type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    }
    if "added_tokens.json" in files:
        tokens |= {i: {"content": content} for content, i in read_json(files["added_tokens.json"]).items()}
    tokens |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    return {i: token | {"normalized": False} for i, token in tokens.items()}


def _post_processor(tokenizer: Any, settings: Mapping[str, Any]) -> Any:
    from tokenizers import processors

    def wanted(end: str) -> list[str]:
        token = settings[f"{end}_token"]
        return [token["content"] if isinstance(token, dict) else token] if settings.get(f"add_{end}_token") else []

    before, after = wanted("bos"), wanted("eos")
    single = [*before, "$A", *after]
    pair = [*single, *(f"{piece}:1" for piece in (*before, "$B", *after))]
    return processors.TemplateProcessing(single, pair, [(t, tokenizer.token_to_id(t)) for t in (*before, *after)])
