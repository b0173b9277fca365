"""Compile one kernel of the bundled CUDA sources with NVRTC, and cache it on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowbit_kernels.errors import KernelError

SOURCE_FOLDER = Path(__file__).parent / "cuda"
HOPPER = 90


@dataclass(frozen=True)
class Kernel:
    """One instance of a kernel template, such as `expand<WeightOnly<...>,4>`, and the file that has it."""

    source: str
    instance: str


@dataclass(frozen=True)
class Binary:
    symbol: bytes
    cubin: bytes


def cache_folder() -> Path:
    if chosen := os.environ.get("LOWBIT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowbit"


def build(kernel: Kernel, arch: int) -> Binary:
    """The kernel's machine code for `sm_<arch>`, from the cache if it is there and whole."""
    key = hashlib.sha256(repr((kernel, arch, nvrtc_version(), _sources())).encode()).hexdigest()
    path = cache_folder() / f"{key[:32]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return Binary(*stored[32:].split(b"\n", 1))
    binary = compile_kernel(kernel, arch)
    content = binary.symbol + b"\n" + binary.cubin
    with contextlib.suppress(OSError):  # a read-only home costs time, and nothing else
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        Path(file.name).replace(path)
    return binary


def compile_kernel(kernel: Kernel, arch: int) -> Binary:
    nvrtc, sources, instance = _nvrtc(), _sources(), kernel.instance.encode()
    names = [name.encode() for name in sources]
    program = _checked(
        nvrtc.nvrtcCreateProgram(sources[kernel.source], b"kernel.cu", len(names), [*sources.values()], names)
    )
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, instance))
        suffix = "a" if arch == HOPPER else ""  # wgmma exists on this architecture alone
        options = [f"--gpu-architecture=sm_{arch}{suffix}".encode(), b"--std=c++17"]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failed:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise KernelError(f"{kernel.instance} does not compile for sm_{arch}: {log[:-1].decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Binary(_checked(nvrtc.nvrtcGetLoweredName(program, instance)), bytes(cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def known_architectures() -> list[int]:
    return list(_checked(_nvrtc().nvrtcGetSupportedArchs()))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError, OSError) as error:
        raise KernelError(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}); install cuda-bindings and "
            "nvidia-cuda-nvrtc for torch's CUDA version"
        ) from error
    return nvrtc


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cu*"))}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise KernelError(f"NVRTC failed with {result[0].name}")
    return result[-1]
