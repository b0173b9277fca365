"""Move tensors between files and memory.

Files are read into plain buffers and never mapped, so that memory follows the tensors in hand.
"""

import hashlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec
from lowbit.checkpoint.pickled import unpickled
from lowbit.errors import InputError
from lowbit.quant.pieces import empty

CPU = torch.device("cpu")
CHUNK_BYTES = 16 << 20

_thread = threading.local()


def read(location: Location, device: torch.device = CPU) -> Tensor:
    tensor = empty(location.spec.shape, location.spec.dtype, device)
    if location.key is not None:
        _bytes(tensor).copy_(_bytes(unpickled(location.path)[location.key])[location.offset :][: tensor.nbytes])
        return tensor
    with location.path.open("rb") as file:
        file.seek(location.offset)
        for part in _bytes(tensor).split(CHUNK_BYTES):
            if device == CPU:
                _fill(file, part)
            else:
                part.copy_(_fill(file, _pinned(len(part))))
    return tensor


def write(location: Location, tensor: Tensor) -> None:
    """Write into a file that exists. Threads may write different tensors of one file at once."""
    if (found := Spec(tensor.dtype, tuple(tensor.shape))) != location.spec:
        raise AssertionError(f"planned {location.spec}, but produced {found}")
    with location.path.open("r+b") as file:
        file.seek(location.offset)
        for part in _bytes(tensor).split(CHUNK_BYTES):
            file.write((_pinned(len(part)).copy_(part) if part.is_cuda else part).numpy().data)


def chunks(location: Location) -> Iterator[Location]:
    """A tensor as flat runs of bounded size."""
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


def _fill(file: BinaryIO, buffer: Tensor) -> Tensor:
    if file.readinto(buffer.numpy().data) != len(buffer):  # type: ignore[attr-defined]
        raise InputError(f"{file.name} became shorter while it was read. {FETCH_AGAIN}")
    return buffer


def _pinned(length: int) -> Tensor:
    """This thread's buffer for transfers to and from a GPU."""
    if not hasattr(_thread, "buffer"):
        _thread.buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
    buffer: Tensor = _thread.buffer
    return buffer[:length]
