"""Compress Hugging Face checkpoints, and check the result on bundled GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowbit.errors import CheckError, InputError, LowbitError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.version import __version__

if TYPE_CHECKING:
    from lowbit.api.compare import compare
    from lowbit.api.compress import compress
    from lowbit.api.decompress import decompress
    from lowbit.api.evaluate import evaluate
    from lowbit.api.push import push
    from lowbit.api.recipes import recipes
    from lowbit.api.run import bench, generate, load
    from lowbit.api.verify import inspect, verify

__all__ = [
    "CheckError",
    "InputError",
    "LowbitError",
    "Progress",
    "ResourceError",
    "__version__",
    "bench",
    "compare",
    "compress",
    "decompress",
    "evaluate",
    "generate",
    "inspect",
    "load",
    "push",
    "recipes",
    "verify",
]
_MODULES = {"load": "run", "generate": "run", "bench": "run", "inspect": "verify"}  # the others have their own


def __getattr__(name: str) -> Any:
    """Import a function when it is first used, since most of them need torch."""
    if name in __all__:
        return getattr(import_module(f"lowbit.api.{_MODULES.get(name, name)}"), name)
    raise AttributeError(f"module 'lowbit' has no attribute '{name}'")
