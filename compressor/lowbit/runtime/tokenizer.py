"""A checkpoint's tokenizer, without running any of its code."""

import tempfile
from pathlib import Path
from typing import Any

import transformers

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import VOCABULARIES
from lowbit.checkpoint.tokenizer import standard_tokenizer
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.reporting.wording import first_line


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(name in checkpoint.files for name in VOCABULARIES)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    if not has_tokenizer(checkpoint):  # transformers would make an empty one
        raise InputError(f"{checkpoint.folder} has no tokenizer, so it cannot read text. Add its tokenizer files.")
    replacement = standard_tokenizer(checkpoint.files)
    with tempfile.TemporaryDirectory() as scratch, quietly():
        for name, content in replacement.items():
            Path(scratch, name).write_bytes(content)
        home = checkpoint.adapter if checkpoint.adapter and has_tokenizer(checkpoint.adapter) else checkpoint
        folder = scratch if replacement else home.folder
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # each tokenizer class fails in its own way
            raise InputError(
                f"The tokenizer of {checkpoint.folder} cannot be loaded ({first_line(error)}). Add a tokenizer.json."
            ) from error
