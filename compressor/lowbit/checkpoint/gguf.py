"""Read and lay out a GGUF file's header: its metadata and its table of tensors.

The `gguf` package is imported where it is used, so that jobs in other formats do not load it.
"""

import mmap
import struct
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec
from lowbit.checkpoint.shards import Shard
from lowbit.errors import InputError
from lowbit.reporting.wording import size

ALIGNMENT = 32
LARGEST_HEADER = 100_000_000
MOST_ENTRIES = 100_000  # metadata keys, and likewise tensors
MOST_ITEMS = 5_000_000  # in all metadata arrays together
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# GGUF's codes for the types of metadata values.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_LONGEST_KEPT = 4096  # items of a list


def block_of(type: str) -> tuple[int, int]:
    """How many weights and how many bytes one block of a ggml type has."""
    import gguf

    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    return weights, nbytes


@dataclass(frozen=True)
class Blocks(Spec):
    """A block-quantized tensor as uint8 [..., bytes per row], with its ggml type, such as Q4_K."""

    type: str

    @classmethod
    def of(cls, type: str, shape: Sequence[int]) -> "Blocks":
        weights, nbytes = block_of(type)
        return cls(torch.uint8, (*shape[:-1], shape[-1] // weights * nbytes), type)

    @property
    def columns(self) -> int:
        weights, nbytes = block_of(self.type)
        return self.shape[-1] // nbytes * weights

    def decode(self, blocks: torch.Tensor) -> torch.Tensor:
        """To float32, by the `gguf` package."""
        import gguf

        try:
            return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[self.type]))
        except NotImplementedError:
            raise InputError(f"The GGUF has the type {self.type}, which 'gguf' cannot decode. Upgrade it.") from None


def read_gguf_header(path: Path, with_vocabulary: bool = False) -> tuple[dict[str, Any], dict[str, Location]]:
    """The metadata and the tensors. Long lists, which only a vocabulary has, are None unless asked for.

    The `gguf` package's own reader makes several arrays for each token, which takes seconds and has no limits.
    """
    try:
        with path.open("rb") as file:
            if (magic := file.read(8)) == b"version ":
                raise InputError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its folder.")
            if magic not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
                raise InputError(f"{path} is no little-endian GGUF of version 2 or 3. {FETCH_AGAIN}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data, MOST_ITEMS if with_vocabulary else _LONGEST_KEPT).header()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, longest: int) -> None:
        self.path, self.data, self.longest, self.position, self.items = path, data, longest, 8, 0

    def header(self) -> tuple[dict[str, Any], dict[str, Location]]:
        tensors, keys = self._number("Q"), self._number("Q")
        if max(tensors, keys) > MOST_ENTRIES:
            raise self._damaged(f"it has more keys or tensors than the limit of {MOST_ENTRIES:,}")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(keys)}
        entries = {self._string(): self._entry() for _ in range(tensors)}
        if len(entries) < tensors or len(metadata) < keys:
            raise self._damaged("it has a name twice")
        alignment = metadata.get("general.alignment", ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise self._damaged(f"general.alignment is {alignment!r:.40}")
        start = end = _padded(self.position, alignment)
        for name, (spec, offset) in sorted(entries.items(), key=lambda item: item[1][1]):
            if start + offset != _padded(end, alignment):
                raise self._damaged(f"{name} does not start where the tensor before it ends")
            end = start + offset + spec.nbytes
        if len(self.data) < end:
            raise InputError(
                f"{self.path} is truncated: it has {len(self.data):,} bytes, and its header says {end:,}. {FETCH_AGAIN}"
            )
        return metadata, {name: Location(spec, self.path, start + offset) for name, (spec, offset) in entries.items()}

    def _entry(self) -> tuple[Spec, int]:
        import gguf

        if not 1 <= (rank := self._number("I")) <= 4:
            raise self._damaged(f"a tensor has {rank} dimensions")
        shape, number = [self._number("Q") for _ in range(rank)][::-1], self._number("I")
        try:
            type = gguf.GGMLQuantizationType(number).name
        except ValueError:
            raise InputError(f"{self.path} has the tensor type {number}, which is unknown. Upgrade 'gguf'.") from None
        if 0 in shape or shape[-1] % block_of(type)[0]:
            raise self._damaged(f"a tensor of the type {type} has the shape {shape}")
        spec = Spec(FLOAT_TYPES[type], tuple(shape)) if type in FLOAT_TYPES else Blocks.of(type, shape)
        return spec, self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _LIST or ((kind := self._number("I")) not in _NUMBERS and kind != _STRING):
            raise self._damaged(f"a value has the type {kind}")
        self.items += (length := self._number("Q"))
        if self.items > MOST_ITEMS:
            raise self._damaged(f"its lists have more items than the limit of {MOST_ITEMS:,}")
        if length <= self.longest:
            return [self._value(kind) for _ in range(length)]
        if kind in _NUMBERS:
            self._skip(length * struct.calcsize(f"<{_NUMBERS[kind]}"))
        else:
            for _ in range(length):
                self._skip(self._number("Q"))
        return None

    def _number(self, format: str) -> Any:
        return struct.unpack_from(f"<{format}", self.data, self._skip(struct.calcsize(f"<{format}")))[0]

    def _string(self) -> str:
        start = self._skip(self._number("Q"))
        return self.data[start : self.position].decode(errors="replace")

    def _skip(self, length: int) -> int:
        """Advance by `length` bytes, and return the position before."""
        start, self.position = self.position, self.position + length
        if self.position > LARGEST_HEADER:
            raise self._damaged(f"its header is past the limit of {size(LARGEST_HEADER)}")
        if self.position > len(self.data):
            raise InputError(f"{self.path} is truncated: it ends inside its header. {FETCH_AGAIN}")
        return start

    def _damaged(self, fault: str) -> InputError:
        return InputError(f"{self.path} is damaged: {fault}. {FETCH_AGAIN}")


@dataclass(frozen=True)
class Section(Shard):
    """Consecutive tensors of a GGUF file, written and resumed like a shard. The last section writes the header."""

    start: int  # the offset of its first tensor
    file_bytes: int  # the size of the whole file

    @property
    def nbytes(self) -> int:
        return len(self.header) + _data_bytes(self.specs)

    @property
    def key(self) -> str:
        return f"{self.name}-{self.start}-{self.nbytes}"

    def exists(self, folder: Path) -> bool:
        return (folder / self.name).exists() and (folder / self.name).stat().st_size == self.file_bytes

    def locations(self, folder: Path) -> dict[str, Location]:
        locations, offset = {}, self.start
        for name, spec in self.specs.items():
            locations[name] = Location(spec, folder / self.name, offset)
            offset += _padded(spec.nbytes)
        return locations

    def create(self, folder: Path) -> None:
        with (folder / self.name).open("ab") as file:
            file.truncate(self.file_bytes)


def lay_out_gguf(
    file: str, metadata: Mapping[str, Any], constants: Mapping[str, Sequence[float]], runs: Sequence[dict[str, Spec]]
) -> list[Section]:
    """One section for each run of tensors. `constants`, such as RoPE factors, are written with the header."""
    vectors = {name: np.array(values, "<f4").tobytes() for name, values in constants.items()}
    specs = {name: Spec(torch.float32, (len(values),)) for name, values in constants.items()}
    parts = [_header(metadata, specs | {name: spec for run in runs for name, spec in run.items()}), *vectors.values()]
    header = b"".join(part.ljust(_padded(len(part)), b"\0") for part in parts)
    sections, start, total = [], len(header), len(header) + sum(map(_data_bytes, runs))
    for run in runs:
        sections.append(Section(file, header if run is runs[-1] else b"", run, start, total))
        start += _data_bytes(run)
    return sections


def _header(metadata: Mapping[str, Any], specs: Mapping[str, Spec]) -> bytes:
    import gguf

    float_types, kinds = {dtype: name for name, dtype in FLOAT_TYPES.items()}, gguf.GGUFValueType
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(path := Path(scratch, "header"), metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                kind = {int: kinds.UINT32, bytes: kinds.ARRAY}.get(type(value)) or kinds.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, spec in specs.items():
            stored, dtype = (spec.type, np.uint8) if isinstance(spec, Blocks) else (float_types[spec.dtype], None)
            writer.add_tensor_info(name, spec.shape, dtype, spec.nbytes, gguf.GGMLQuantizationType[stored])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()


def _data_bytes(specs: Mapping[str, Spec]) -> int:
    return sum(_padded(spec.nbytes) for spec in specs.values())


def _padded(length: int, alignment: int = ALIGNMENT) -> int:
    return length + -length % alignment
