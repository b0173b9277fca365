"""Load compiled kernels, and launch them on torch's current stream."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from lowbit_kernels.compiler import Kernel, build, known_architectures, nvrtc_version
from lowbit_kernels.errors import KernelError, UnsupportedError

CUDA_TYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "FP16",
    torch.float32: "FP32",
    torch.int8: "INT8",
    torch.float8_e4m3fn: "FP8",
}
OLDEST_ARCH = 80
FP8_ARCH = 89
DEPENDENT_LAUNCH_ARCH = 90
_SHARED_WITHOUT_ASKING = 29 << 10  # dynamic shared memory that fits in 48 KiB beside any kernel's static

Sides = tuple[int, int, int]

_functions: dict[tuple[Kernel, torch.device], Any] = {}
_loading: dict[tuple[Kernel, torch.device], threading.Lock] = {}


@functools.cache
def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def require(device: torch.device, arch: int, what: str) -> None:
    """Refuse a GPU that is older than `sm_<arch>`. The CPU always passes, since it runs the twins."""
    if device.type == "cuda" and (torch.version.hip or architecture(device) < arch):
        name = torch.cuda.get_device_name(device)
        raise UnsupportedError(f"{what} need an NVIDIA GPU of sm_{arch} or later, which {name} is not")


def check_gpu(device: torch.device) -> None:
    """Raise KernelError, with the reason, unless kernels can be compiled and run on `device`."""
    if device.type != "cuda":
        raise UnsupportedError("torch finds no GPU")
    require(device, OLDEST_ARCH, "the kernels")
    if (arch := architecture(device)) not in known_architectures():
        version = ".".join(map(str, nvrtc_version()))
        raise UnsupportedError(f"NVRTC {version} does not know this GPU (sm_{arch}); install a newer nvidia-cuda-nvrtc")


def pointer(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def launch(
    kernel: Kernel,
    device: torch.device,
    grid: tuple[int, int] | Sides,
    threads: int,
    arguments: Sequence[Any],
    shared_bytes: int = 0,
    cluster: int = 1,
    cooperative: bool = False,
) -> None:
    """Launch with ctypes `arguments`. A kernel must call `wait_for_previous_kernel()`, unless it is `cooperative`."""
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    if cooperative:
        at_once = driver.CUlaunchAttribute()
        at_once.id, at_once.value.cooperative = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        config.attrs, config.numAttrs = [at_once], 1
    elif architecture(device) >= DEPENDENT_LAUNCH_ARCH:
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes = [overlap]
        if cluster > 1:
            attributes.append(together := driver.CUlaunchAttribute())
            together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            together.value.clusterDim.x, together.value.clusterDim.y, together.value.clusterDim.z = cluster, 1, 1
        config.attrs, config.numAttrs = attributes, len(attributes)
    addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    with torch.cuda.device(device):
        _bind_context(device)
        function = _function(kernel, device, shared_bytes)
        _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))


@functools.lru_cache(maxsize=4096)
def tensor_map(device: torch.device, address: int, shape: Sides, box: Sides, swizzle: bool) -> bytes:
    """What Hopper's copy engine needs to know to fetch boxes from a contiguous 3-D array of bytes."""
    from cuda.bindings import driver

    with torch.cuda.device(device):
        _bind_context(device)
        encoded = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            3,
            address,
            [*map(driver.cuuint64_t, reversed(shape))],
            [*map(driver.cuuint64_t, (shape[2], shape[1] * shape[2]))],
            [*map(driver.cuuint32_t, reversed(box))],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if swizzle else 'NONE'}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(_checked(encoded).getPtr(), 128)


def _bind_context(device: torch.device) -> None:
    from cuda.bindings import driver

    if not int(_checked(driver.cuCtxGetCurrent())):  # a thread that has not used CUDA yet
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device.index))))


def _function(kernel: Kernel, device: torch.device, shared_bytes: int) -> Any:
    key = kernel, device
    if key not in _functions:
        from cuda.bindings import driver

        with _loading.setdefault(key, threading.Lock()):  # threads that want one kernel compile it once
            if key not in _functions:
                binary = build(kernel, architecture(device))
                module = _checked(driver.cuModuleLoadData(binary.cubin))
                function = _checked(driver.cuModuleGetFunction(module, binary.symbol))
                if shared_bytes > _SHARED_WITHOUT_ASKING:
                    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                _functions[key] = function
    return _functions[key]


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise KernelError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]
