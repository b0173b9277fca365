"""An embedder's pooling, from the files of sentence-transformers. llama.cpp gives a vector a token without it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lowbit.checkpoint.files import json_bytes, read_json
from lowbit.checkpoint.side_files import sentence_modules
from lowbit.errors import InputError
from lowbit.readers.transformers import pooling_mode
from lowbit.targets.base import ModelMetadata
from lowbit.targets.gguf.settings import CONTEXT, POOLING, Keys

_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # sentence-transformers' mode -> llama.cpp's code


def add_pooling(keys: Keys, model: ModelMetadata) -> None:
    from lowbit.models.skeleton import class_name

    modules = sentence_modules(model.files)
    steps = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if steps[1:]:
        if steps not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise InputError(
                f"llama.cpp pools and normalizes an embedder's vectors, and modules.json has {', '.join(steps):.200}. "
                "Use another format."
            )
        pooling = _settings(model.files, f"{modules[1].get('path')}/config.json", required=True)
        keys.values[POOLING] = _pooling_type(str(pooling_mode(model.files)))
        keys.warnings += _differences(model.files, pooling, "Normalize" in steps, keys.get(CONTEXT))
    elif model.config.get("architectures") == [class_name(model.config["model_type"], with_head=False)]:
        keys.warnings.append("This model has no head and states no pooling. Give llama.cpp one with --pooling.")


def pooling_files(code: object, width: int) -> dict[str, bytes]:
    """The files with which sentence-transformers pools as llama.cpp does by this code, if it is one of theirs."""
    if not (mode := next((mode for mode in _TYPES if _TYPES[mode] == code), None)):
        return {}
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{step}"}
        for i, (step, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": width, "pooling_mode": mode}
    return {"modules.json": json_bytes(modules), "1_Pooling/config.json": json_bytes(pooling)}


def _settings(files: Mapping[str, Path], name: str, required: bool = False) -> dict[str, Any]:
    if required and name not in files:
        raise InputError(f"modules.json calls for {name:.200}, which is missing. Fetch the whole model.")
    return read_json(files[name]) if name in files else {}


def _pooling_type(mode: str) -> int:
    if mode not in _TYPES:
        raise InputError(f"llama.cpp pools by {', '.join(_TYPES)}, and this model by {mode:.80}. Use another format.")
    return _TYPES[mode]


def _differences(
    files: Mapping[str, Path], pooling: Mapping[str, Any], normalizes: bool, context: int
) -> Iterator[str]:
    """What sentence-transformers does around the model, and a GGUF cannot say."""
    text, model = _settings(files, "sentence_bert_config.json"), _settings(files, "config_sentence_transformers.json")
    longest = text.get("max_seq_length") or _settings(files, "tokenizer_config.json").get("model_max_length")
    if isinstance(longest, int) and longest < context:
        yield f"sentence-transformers cuts a text at {longest:,} tokens, and llama.cpp does not. Cut it yourself."
    if text.get("do_lower_case"):
        yield "llama.cpp ignores do_lower_case of sentence_bert_config.json. Give it text in lower case."
    if isinstance(prompts := model.get("prompts"), dict) and any(prompts.values()):
        yield "A GGUF holds no prompts. Put the one from config_sentence_transformers.json before each text."
        if not pooling.get("include_prompt", True):
            yield "llama.cpp pools a prompt's tokens too, despite include_prompt."
    if width := model.get("truncate_dim"):
        yield f"llama.cpp ignores truncate_dim. Keep the first {width!s:.20} numbers of each vector."
    if not normalizes:
        yield "llama.cpp normalizes each vector by default, and this model does not. Set embd_normalize to -1."
