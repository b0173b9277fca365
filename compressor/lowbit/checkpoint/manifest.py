"""`lowbit.json`: what lowbit wrote into a folder, and from what."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainSerializer, ValidationError

from lowbit.checkpoint.files import json_bytes, read_json
from lowbit.checkpoint.names import MANIFEST, is_inside
from lowbit.errors import InputError
from lowbit.quant.scheme import Fold
from lowbit.reporting.reports import Distillation, Quality, TaskScore
from lowbit.version import __version__

SCHEMA_VERSION = 1


def _inside(name: str) -> str:
    if not is_inside(name):
        raise ValueError("a file must lie inside the folder")
    return name


Base64 = Annotated[
    bytes,
    BeforeValidator(lambda value: base64.b64decode(value, validate=True) if isinstance(value, str) else value),
    PlainSerializer(lambda data: base64.b64encode(data).decode()),
]


class SourceRecord(BaseModel, frozen=True):
    """A hub id and a commit. Both are null for a local folder, whose path is private."""

    id: str | None = None
    revision: str | None = None


class AdapterRecord(SourceRecord, frozen=True):
    sha256: str  # of its weight file

    def __str__(self) -> str:
        return f"{self.id} at {self.revision}" if self.id else f"a local one, whose weights have SHA-256 {self.sha256}"


class LayerRecord(BaseModel, frozen=True):
    format: str
    scheme: str
    error: float
    fingerprint: str


class Manifest(BaseModel, frozen=True):
    schema_version: int = SCHEMA_VERSION
    lowbit_version: str = __version__
    source: SourceRecord
    adapter: AdapterRecord | None = None  # a LoRA adapter that was merged into the source
    source_schemes: list[str] = []  # of a source that was quantized already
    files: dict[Annotated[str, AfterValidator(_inside)], str]  # name -> SHA-256
    included: list[str] = []  # side files that no loader needs, and that the user asked for
    layers: dict[str, LayerRecord]
    dense: dict[str, str]  # matrix -> why it was not compressed
    equalized: bool = False  # if so, the layers' errors are measured against the equalized source
    folds: list[Fold] = []  # where equalization scales were folded in; lowbit 0.1.0 did not record them
    input_levels: dict[str, Base64] = {}  # a fold's producer -> log2 of its channels' sizes on calibration text
    quality: Quality | None = None
    tasks: list[TaskScore] = []  # from `eval --tasks --save`
    distillation: Distillation | None = None

    @property
    def pruned_in_place(self) -> list[str]:
        return [name for name, record in self.layers.items() if record.format == "dense"]

    def with_files(self, checksums: Mapping[str, str]) -> Self:
        return self.model_copy(update={"files": dict(sorted(checksums.items()))})

    def to_bytes(self) -> bytes:
        return json_bytes(self.model_dump())


def read_manifest(path: Path) -> Manifest:
    document = read_json(path)
    if isinstance(version := document.get("schema_version"), int) and version > SCHEMA_VERSION:
        raise InputError(f"{path} has schema version {version}, from a newer lowbit. Upgrade lowbit.")
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path} is damaged ({key}: {fault['msg']}). Fetch it again, or compress again.") from None


def manifest_in(folder: Path) -> Manifest | None:
    return read_manifest(folder / MANIFEST) if (folder / MANIFEST).exists() else None
