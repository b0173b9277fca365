"""The tensors of a safetensors file or a torch pickle: their types, shapes and offsets, checked before any is read."""

import functools
import math
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowbit.checkpoint.files import LARGEST_JSON, parse_json
from lowbit.checkpoint.rewrite import Rewrite
from lowbit.errors import InputError
from lowbit.reporting.wording import size

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FETCH_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Spec:
    """A tensor's dtype and shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


@dataclass(frozen=True)
class Location:
    """Where a tensor's bytes lie."""

    spec: Spec
    path: Path
    offset: int
    key: str | None = None  # for a pickle that cannot be streamed: the entry that `offset` counts from
    rewrite: Rewrite | None = None  # if set, the tensor cannot be read or written in parts
    pieces: tuple["Location", ...] = ()  # the stored tensors, if the rewrite may change the shape or make two

    @property
    def stored(self) -> tuple["Location", ...]:
        """The tensors as they lie in the file."""
        return self.pieces or (Location(self.spec, self.path, self.offset, self.key),)

    def part(self, spec: Spec, start: int = 0) -> "Location":
        """The bytes from `start` on, as another tensor."""
        assert self.rewrite is None
        return Location(spec, self.path, self.offset + start, self.key)


def read_header(path: Path) -> dict[str, Location]:
    """The tensors of a safetensors file, which must fill it exactly."""
    try:
        length = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            start = 8 + int.from_bytes(prefix, "little")
            _check_prefix(path, prefix, start, length)
            header = parse_json(file.read(start - 8), f"The header of {path}", FETCH_AGAIN)
    except FileNotFoundError:
        raise InputError(f"The shard {path} is missing. {FETCH_AGAIN}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    header.pop("__metadata__", None)
    tensors = {name: _locate(path, start, name, entry) for name, entry in header.items()}
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].spec.nbytes)):
        if tensor.offset != end:
            raise InputError(f"{path} is damaged: {name} does not start where the tensor before it ends. {FETCH_AGAIN}")
        end += tensor.spec.nbytes
    if end != length:
        fault = "truncated" if length < end else "damaged"
        raise InputError(f"{path} is {fault}: it has {length:,} bytes, and its header says {end:,}. {FETCH_AGAIN}")
    return tensors


def _check_prefix(path: Path, prefix: bytes, start: int, length: int) -> None:
    if prefix == b"version ":
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its folder.")
    if start - 8 > LARGEST_JSON:
        limit = size(LARGEST_JSON)
        raise InputError(f"{path} is no safetensors file, or its header is past the limit of {limit}. {FETCH_AGAIN}")
    if start > length:
        raise InputError(f"{path} is truncated: it ends inside its header, after {length:,} bytes. {FETCH_AGAIN}")


def _locate(path: Path, start: int, name: str, entry: Any) -> Location:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(last)]}:
            if dtype not in DTYPES:
                raise InputError(f"{path}: {name} has the type {dtype}, which lowbit cannot read. Use a bf16 model.")
            if len(shape) <= 32 and all(type(side) is int and 0 <= side < 2**63 for side in shape):
                spec = Spec(DTYPES[dtype], tuple(shape))
                if spec.nbytes == last - first:
                    return Location(spec, path, start + first)
    raise InputError(f"{path} is damaged: the shape and offsets of {name} disagree. {FETCH_AGAIN}")


def read_pickle_header(path: Path) -> dict[str, Location]:
    """The tensors of a torch pickle. In the zip format, contiguous ones are read by offset, as in safetensors."""
    streamable = _is_plain_zip(path)
    tensors = _load(path, "meta") if streamable else unpickled(path)
    locations = {}
    for name, tensor in tensors.items():
        spec = Spec(tensor.dtype, tuple(tensor.shape))
        start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if streamable and start is not None and tensor.is_contiguous():
            locations[name] = Location(spec, path, start + int(tensor.storage_offset()) * tensor.itemsize)
        else:
            locations[name] = Location(spec, path, 0, key=name)
    return locations


def unpickled(path: Path) -> dict[str, Tensor]:
    """A pickle's whole state dict, cached until the file changes."""
    return _cached(path, path.stat().st_ctime_ns)


@functools.lru_cache(maxsize=2)
def _cached(path: Path, ctime: int) -> dict[str, Tensor]:
    return _load(path, "cpu")


def _is_plain_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except (zipfile.BadZipFile, OSError):
        return False


def _load(path: Path, device: str) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            found = torch.load(path, device, weights_only=True, mmap=device == "cpu" and _is_plain_zip(path))
    except Exception as error:  # a damaged pickle can fail in any way
        raise InputError(
            f"{path} is damaged, or holds more than tensors; lowbit never runs a pickle's code. {FETCH_AGAIN} "
            "Or save the model as safetensors."
        ) from error
    if not isinstance(found, dict) or not all(isinstance(n, str) and _is_plain(t) for n, t in found.items()):
        raise InputError(f"{path} is no state dict of plain tensors. Save the model with save_pretrained.")
    return found


def _is_plain(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.dtype in DTYPE_NAMES
