"""Move tensors between files and memory.

Files are read into plain buffers and never mapped, so that memory follows the tensors in hand.
"""

import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from lowbit.checkpoint.gguf import Blocks
from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec, unpickled
from lowbit.errors import InputError
from lowbit.quant.pieces import empty

CPU = torch.device("cpu")
CHUNK_BYTES = 16 << 20

_thread = threading.local()


def read(location: Location, device: torch.device = CPU) -> Tensor:
    if location.rewrite:
        return location.rewrite.undo([_read_as(location.spec, piece, device) for piece in location.stored])
    tensor = empty(location.spec.shape, location.spec.dtype, device)
    if location.key is not None:
        _bytes(tensor).copy_(_bytes(unpickled(location.path)[location.key])[location.offset :][: tensor.nbytes])
        return tensor
    with location.path.open("rb") as file:
        file.seek(location.offset)
        for part in _bytes(tensor).split(CHUNK_BYTES):
            host = _pinned(len(part)) if part.is_cuda else part
            _fill(file, host.numpy().data)
            part.copy_(host)
    return tensor


def _read_as(whole: Spec, piece: Location, device: torch.device) -> Tensor:
    """A piece of a tensor. It is decoded if it is packed and the whole is not."""
    if isinstance(piece.spec, Blocks) and not isinstance(whole, Blocks):
        return piece.spec.decode(read(piece)).to(device, whole.dtype)
    return read(piece, device).to(whole.dtype)


def write(location: Location, tensor: Tensor) -> None:
    """Write into a file that exists. Threads may write different tensors of one file at once."""
    if location.rewrite:
        for piece, part in zip(location.stored, location.rewrite.apply(tensor, location.spec.dtype), strict=True):
            write(piece, part)
        return
    if (tensor.dtype, tensor.shape) != (location.spec.dtype, location.spec.shape):
        raise AssertionError(f"planned {location.spec}, but produced {Spec(tensor.dtype, tuple(tensor.shape))}")
    with location.path.open("r+b") as file:
        file.seek(location.offset)
        for part in _bytes(tensor).split(CHUNK_BYTES):
            file.write((_pinned(len(part)).copy_(part) if part.is_cuda else part).numpy().data)


def read_each(locations: Sequence[Location], device: torch.device) -> Tensor:
    """Tensors of equal size as one uint8 [tensors, bytes] matrix. Small ones share a transfer to the GPU."""
    size = locations[0].spec.nbytes
    if size > CHUNK_BYTES or any(location.key is not None or location.rewrite for location in locations):
        return torch.stack([_bytes(read(location, device)) for location in locations])
    joined, step = empty((len(locations), size), torch.uint8, device), CHUNK_BYTES // size
    for start in range(0, len(locations), step):
        rows = joined[start : start + step]
        host = _pinned(rows.numel()).view_as(rows) if rows.is_cuda else rows
        for file, row in _seek_each(locations[start : start + step], host, "rb"):
            _fill(file, row)
        rows.copy_(host)
    return joined


def write_each(locations: Sequence[Location], joined: Tensor) -> None:
    """Split `joined` into equal parts, and write one to each location."""
    spec = locations[0].spec
    if len(locations) == 1 or locations[0].rewrite:
        for location, part in zip(locations, joined.chunk(len(locations)), strict=True):
            write(location, part)
        return
    if (joined.dtype, joined.numel()) != (spec.dtype, len(locations) * spec.size):
        raise AssertionError(f"planned {len(locations)} of {spec}, but produced {joined.dtype} {[*joined.shape]}")
    parts, step = _bytes(joined).view(len(locations), -1), max(CHUNK_BYTES // spec.nbytes, 1)
    for start in range(0, len(locations), step):
        rows = parts[start : start + step]
        fits = rows.is_cuda and rows.numel() <= CHUNK_BYTES
        host = _pinned(rows.numel()).view_as(rows).copy_(rows) if fits else rows.cpu()
        for file, row in _seek_each(locations[start : start + step], host, "r+b"):
            file.write(row)


def _seek_each(locations: Sequence[Location], rows: Tensor, mode: str) -> Iterator[tuple[Any, memoryview]]:
    """For each location: its file, positioned at the tensor, and the matching row of `rows`."""
    for path, pairs in itertools.groupby(zip(locations, rows.numpy(), strict=True), lambda pair: pair[0].path):
        with path.open(mode) as file:
            for location, row in pairs:
                file.seek(location.offset)
                yield file, row.data


def chunks(location: Location) -> Iterator[Location]:
    """A tensor's location, cut into flat pieces of at most `CHUNK_BYTES`."""
    dtype, size = location.spec.dtype, location.spec.size
    step = CHUNK_BYTES // dtype.itemsize
    for start in range(0, size, step):
        spec = Spec(dtype, (min(step, size - start),))
        yield location.part(spec, start * dtype.itemsize)


def same_bytes(a: Location, b: Location) -> bool:
    pairs = zip(chunks(a), chunks(b), strict=True)
    return a.spec == b.spec and all(np.array_equal(_bytes(read(x)), _bytes(read(y))) for x, y in pairs)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _fill(file: BinaryIO, buffer: memoryview) -> None:
    if file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
        raise InputError(f"{file.name} became shorter while it was read. {FETCH_AGAIN}")


def _pinned(length: int) -> Tensor:
    """This thread's pinned buffer for transfers to and from a GPU."""
    if not hasattr(_thread, "buffer"):
        _thread.buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
    buffer: Tensor = _thread.buffer
    return buffer[:length]
