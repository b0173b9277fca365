"""The containers that lowbit writes. A job chooses its target first, and then asks it whatever depends on it."""

from lowbit.models.families import Family
from lowbit.recipe.schema import Recipe
from lowbit.targets.base import Target
from lowbit.targets.bitnet import BitBLAS, BitNet
from lowbit.targets.compressed_tensors import CompressedTensors
from lowbit.targets.exl3 import EXL3
from lowbit.targets.gguf import GGUF
from lowbit.targets.mlx import MLX
from lowbit.targets.mxfp4 import MXFP4

DEFAULT = CompressedTensors()
# The first that a recipe asks for is taken. BitBLAS comes before BitNet, whose `quant_method` it shares.
TARGETS: tuple[Target, ...] = (GGUF(), MLX(), EXL3(), BitBLAS(), BitNet(), MXFP4(), DEFAULT)
WRITABLE = {format.name: format for target in reversed(TARGETS) for format in target.formats}
PROGRAMS = {name: readers for target in reversed(TARGETS) for name, readers in target.programs.items()}


def target_for(recipe: Recipe, family: Family | None = None) -> Target:
    """The family matters only where it has a container of its own, so a recipe can be checked before a download."""
    return next((target for target in TARGETS if target.is_asked(recipe, family or Family())), DEFAULT)


def settled(recipe: Recipe, has_text: bool) -> Recipe:
    """The recipe with its methods decided, and checked by its target."""
    return target_for(recipe).checked(recipe.with_methods(has_text))


def target_of(format: str) -> Target:
    """The container of a stored format. One that lowbit only reads is judged by the default's readers."""
    return next((target for target in TARGETS if WRITABLE.get(format) in target.formats), DEFAULT)
