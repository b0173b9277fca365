"""A checkpoint's tokenizer, without running any of its code."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import CONFIG, VOCABULARIES, is_tokenizer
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
        for name, path in checkpoint.files.items() if checkpoint.adapter else ():  # they lie in two folders
            if name == CONFIG or is_tokenizer(name) or name.endswith((".model", ".spm")):
                Path(scratch, name).parent.mkdir(exist_ok=True, parents=True)
                shutil.copyfile(path, Path(scratch, name))
        for name, content in replacement.items():
            Path(scratch, name).write_bytes(content)
        folder = scratch if replacement or checkpoint.adapter else checkpoint.folder
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # each tokenizer class fails in its own way
            raise InputError(
                f"The tokenizer of {checkpoint.folder} cannot be loaded ({first_line(error)}). Add a tokenizer.json."
            ) from error
