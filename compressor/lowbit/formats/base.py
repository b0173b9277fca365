"""What every format provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from lowbit.checkpoint.header import Spec
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.reports import Reader


class Format(ABC):
    """One way to store a layer. Tensors are named by their suffix after the module's name."""

    name: ClassVar[str]
    dialect: ClassVar[str] = "compressed-tensors"
    sparse: ClassVar[bool] = False  # whether it leaves pruned weights out
    writable: ClassVar[bool] = True
    multiples: ClassVar[tuple[int, int]] = (1, 1)  # that a layer's rows and columns must be

    @abstractmethod
    def holds(self, scheme: Scheme) -> bool: ...

    @abstractmethod
    def specs(self, layer: Layer) -> dict[str, Spec]: ...

    @abstractmethod
    def encode(self, weights: Weights, layer: Layer) -> dict[str, Tensor]: ...

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        """`tensors` agree with `specs`. Raises InputError if their contents break the format's rules."""

    @abstractmethod
    def readers(self, layers: Sequence[Layer]) -> list[Reader]:
        """Which software loads these layers."""
