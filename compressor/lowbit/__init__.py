"""Compress Hugging Face checkpoints, and check the result on bundled GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowbit.errors import CheckError, InputError, LowbitError, ResourceError
from lowbit.reporting.progress import Progress
from lowbit.version import __version__

if TYPE_CHECKING:
    from lowbit.api.bench import bench
    from lowbit.api.compare import compare
    from lowbit.api.compress import compress
    from lowbit.api.decompress import decompress
    from lowbit.api.evaluate import evaluate
    from lowbit.api.generate import generate
    from lowbit.api.inspect import inspect
    from lowbit.api.load import load
    from lowbit.api.push import push
    from lowbit.api.recipes import recipes
    from lowbit.api.verify import verify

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


def __getattr__(name: str) -> Any:
    """Import a function when it is first used, since most of them need torch."""
    if name in __all__:
        return getattr(import_module(f"lowbit.api.{name}"), name)
    raise AttributeError(f"module 'lowbit' has no attribute '{name}'")
