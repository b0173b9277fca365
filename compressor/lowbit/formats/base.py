"""What every format provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights


class Format(ABC):
    """One way to store a layer. Tensors are named by their suffix after the module's name."""

    name: ClassVar[str]
    target: ClassVar[str] = "compressed-tensors"  # the container that declares it
    sparse: ClassVar[bool] = False  # whether it leaves pruned weights out
    multiples: ClassVar[tuple[int, int]] = (1, 1)  # a layer's rows and columns must be multiples of these

    @abstractmethod
    def specs(self, layer: Layer) -> dict[str, Spec]: ...

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        """`tensors` agree with `specs`. Raises InputError if their contents break the format's rules."""

    def holds(self, scheme: Scheme) -> bool:
        """Whether lowbit can write this scheme in this format."""
        return False

    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]:
        raise NotImplementedError(f"{self.name} is only read")
