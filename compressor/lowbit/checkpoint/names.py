"""File names in a checkpoint folder and what kind of file each is, and the paths and hub ids that users give."""

import errno
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Literal

from lowbit.errors import InputError

PathLike = str | os.PathLike[str]
Wanted = Literal["model", "adapter", "either"]  # what a folder or hub id is expected to hold

CONFIG = "config.json"
SINGLE_SHARD = "model.safetensors"
INDEX = "model.safetensors.index.json"
SINGLE_PICKLE = "pytorch_model.bin"
INDEXES = (INDEX, f"{SINGLE_PICKLE}.index.json")
DRAFT_FILES = ("mtp.safetensors", "model_mtp.safetensors", "model-mtp.safetensors")  # multi-token prediction layers
MODELFILE = "Modelfile"  # from which Ollama imports a GGUF
CARD = "README.md"
MANIFEST = "lowbit.json"
RECIPE = "recipe.yaml"
BITBLAS_CONFIG = "quantize_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
QUANTIZER_CONFIGS = (BITBLAS_CONFIG, "quant_config.json", "quantization_config.json")  # of GPTQ, AWQ, auto-round
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "tekken.json"),
)
WORK_SUFFIX = ".lowbit-partial"
GIT_FILES = (".gitattributes", ".gitignore")  # the hub keeps its own
OWN_FILES = (CONFIG, BITBLAS_CONFIG, INDEX, MODELFILE, RECIPE, CARD, MANIFEST)  # what lowbit writes beside the weights
EDITABLE = (CARD, MODELFILE, *GIT_FILES)  # people and the hub change these, and the weights do not depend on them

_CLUTTER = (".git", ".cache", ".huggingface", ".venv", ".DS_Store", "._*", "Thumbs.db", "__pycache__", ".ipynb_*")
_SECRETS = (".env", ".env.*", ".envrc", ".netrc", ".git-credentials", ".pypirc", ".ssh", ".aws")

_TOKENIZER = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("tokenizer.*.json", "tokenizer.model.v*", "*.tiktoken", "tiktoken.model", "sentencepiece*.model", "spm*.model"),
    *("source.spm", "target.spm", "vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json"),
    *("bpe.codes", "dict.txt", "normalizer.json", "emoji.json", "byte_maps.json", "prophetnet.tokenizer"),
    *("word_shape.json", "word_pronunciation.json"),
)
# Weight files that transformers or vLLM looks for at the top of a folder.
_LOADED = (
    "*.safetensors",
    "model.safetensors.index*.json",
    "pytorch_model*.bin*",
    "tf_model*.h5*",
    "flax_model*.msgpack*",
    ADAPTER_CONFIG,
    "adapter_model.bin",
)
# Copies of the model in other formats, or from training.
_EXPORTED = (
    "rust_model.ot",
    "consolidated*",
    "optimizer.*",
    "checkpoint-*/*",
    "original/*",
    "onnx/*",
    "openvino/*",
    "coreml/*",
    "*.gguf",
    "*.onnx",
    "*.onnx_data",
    "*.tflite",
    "*.mlmodel",
    "*.nemo",
)


def is_inside(name: str) -> bool:
    """Whether a relative name stays within its folder, on this system."""
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def is_clutter(name: str) -> bool:
    """Whether a file or folder belongs to a tool or holds secrets, and is no part of the model."""
    return name.endswith(WORK_SUFFIX) or any(fnmatchcase(name, pattern) for pattern in _CLUTTER + _SECRETS)


def is_loaded(name: str) -> bool:
    """Whether a loader could read a file as the model's weights, their index or an adapter."""
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in _LOADED)


def is_single_file_model(name: str) -> bool:
    """Whether a file holds a whole model, with its config and tokenizer."""
    return name.lower().endswith(".gguf")


def is_projector(name: str) -> bool:
    """Whether a file is the GGUF of a vision tower, by llama.cpp's rule."""
    return is_single_file_model(name) and "mmproj" in name


def type_tag(name: str) -> str | None:
    """The type in a GGUF's name, such as Q4_K_M, by which `llama-server -hf repo:TYPE` finds it."""
    found = re.search(r"(?i)(?:^|[-._/])([it]?q\d_\w+|mxfp4\w*|b?f16|f32)(-\d{5}-of-\d{5})?\.gguf$", name, re.ASCII)
    return found[1].upper() if found and not re.search("mmproj|imatrix|mtp-", name) else None


def is_tokenizer(name: str) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in _TOKENIZER)


def is_only_adapter(names: Iterable[str]) -> bool:
    """Whether these files hold an adapter and no model. Some trainers save the base's config.json beside one."""
    loaded = {name for name in names if is_loaded(name) and not is_clutter(name)}
    return ADAPTER_CONFIG in loaded and loaded <= {ADAPTER_CONFIG, *ADAPTER_WEIGHTS}


def is_weights(name: str) -> bool:
    """Whether a file is the model's weights in any format. A sentence-transformers module's are side files."""
    return is_loaded(name) or any(fnmatchcase(name, pattern) for pattern in _EXPORTED)


def absolute(path: PathLike) -> Path:
    """A user's path, with ~ and links resolved."""
    if "\0" in os.fspath(path) or not os.fspath(path):
        raise InputError(f"{os.fspath(path)!r} is no path. Give a folder.")
    real = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises on an unknown user
    try:
        real.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{path} leads into a loop of links. Remove the link, or give another path.") from None
    return real


def model_name(model: PathLike) -> str:
    return absolute(model).name if Path(model).name in ("", "..") else Path(model).name


def is_hub_id(text: str) -> bool:
    """Whether text has the form `name` or `owner/name`, as a short relative path has too."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text))
