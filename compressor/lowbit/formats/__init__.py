"""Storage formats. A format packs `Weights` into named tensors and back, and knows no method and no reader."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights

FORMATS: dict[str, "Format"] = {}  # by name; defining a subclass registers it


class Format(ABC):
    """One way to store a layer. Tensors are named by their suffix after the module's name."""

    name: ClassVar[str]
    sparse: ClassVar[bool] = False  # whether pruned weights are left out of the file
    row_by_row: ClassVar[bool] = False  # layers that are joined by rows have the bytes of each layer, end to end
    multiples: ClassVar[tuple[int, int]] = (1, 1)  # a layer's rows and columns must be multiples of these

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls()

    @abstractmethod
    def specs(self, layer: Layer) -> dict[str, Spec]: ...

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        """`tensors` must match `specs`. Raises InputError if their contents break the format's rules."""

    def holds(self, scheme: Scheme) -> bool:
        """Whether lowbit can write this scheme in this format."""
        return False

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        raise NotImplementedError(f"{self.name} is only read")
