"""Run a model of any size without its weights, and trace which outputs reach each matrix.

No product with a matrix is computed. Its input is recorded, and seeded noise replaces its output. What remains is
the model's own code between the matrices, at its real sizes, on a few tokens.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowbit.reporting.wording import first_line

TOKENS = 4
OUTPUT = "the model's output"

_PRODUCTS = ("mm", "bmm", "addmm")
# A value that passes through one of these cannot be rescaled. The list only saves trials, and need not be complete.
_NONLINEAR = ("_softmax", "sigmoid", "silu", "gelu", "tanh", "exp", "softplus", "rsqrt", "native_layer_norm")


class Untraceable(Exception):
    """The model cannot be traced. The message is the reason, worded to follow a colon."""


class Part(NamedTuple):
    """Outputs of a norm or a matrix that the model takes together, such as the values of a fused q/k/v."""

    parameter: str
    mask: bytes  # 1 for each row that belongs

    @property
    def rows(self) -> Tensor:
        return torch.frombuffer(bytearray(self.mask), dtype=torch.bool).nonzero().flatten()


@dataclass(frozen=True)
class Scaling:
    """Factors for all the outputs of a norm or a matrix. A norm's gain is taken to be offset + weight."""

    factors: Tensor
    offset: int = 0


class Flow:
    """Follows the outputs of each norm and matrix through the operations, as far as the next matrix."""

    def __init__(self) -> None:
        self.feeders: dict[str, set[Part]] = defaultdict(set)  # by the matrix that they reach
        self.columns: dict[str, int] = {}  # the input size of each matrix that was used in a product
        self.parts: dict[Part, None] = {}  # in the order of their first use
        self.fixed: set[Part] = set()  # not scalable: they reach a top-k or the like, a nonlinearity or the output
        self.opaque: set[str] = set()  # matrices that are used in some other way than in a plain product
        self._origins: WeakKeyDictionary[UntypedStorage, tuple[str, int]] = WeakKeyDictionary()
        self._carried: WeakKeyDictionary[UntypedStorage, set[Part]] = WeakKeyDictionary()

    def begin(self, parameter: str, outputs: Tensor) -> None:
        self._origins[outputs.untyped_storage()] = parameter, outputs.shape[-1]

    def parts_in(self, tensors: Iterable[Tensor]) -> set[Part]:
        parts: set[Part] = set()
        for tensor in tensors:
            storage = tensor.untyped_storage()
            parts.update(self._carried.get(storage, ()))
            if storage in self._origins and tensor.numel():
                parameter, channels = self._origins[storage]
                parts.add(part := Part(parameter, _rows_in_view(tensor, channels)))
                self.parts[part] = None
        return parts

    def follow(self, operation: str, inputs: list[Tensor], result: Any) -> None:
        if operation.startswith("new_") or operation.endswith("_like"):  # these read a shape alone
            return
        parts, outputs = self.parts_in(inputs), _tensors(result)
        if not outputs or not all(output.is_floating_point() or output.is_complex() for output in outputs):
            self.fixed |= parts  # a choice, such as of the top few, may come out the same in a short trial
        elif operation in _NONLINEAR:
            self.fixed |= self.parts_in(inputs[:1])
        for output in outputs if parts else ():
            self._carried.setdefault(output.untyped_storage(), set()).update(parts)


class TracedModel:
    """Wraps and alters a model on the meta device: its vectors become random, and its matrices take no memory."""

    def __init__(self, model: Any) -> None:
        if "input_ids" not in inspect.signature(model.forward).parameters:
            raise Untraceable(f"it reads {model.main_input_name}, and tracing runs on tokens")
        self.model = model.eval()
        model.config._attn_implementation = model.config._experts_implementation = "eager"
        self.matrices: dict[UntypedStorage, tuple[str, torch.Size]] = {}
        self.vectors: dict[str, tuple[Tensor, Tensor]] = {}  # a gain or bias, and the values that it was given
        generator = torch.Generator().manual_seed(0)
        for path, module in model.named_modules():
            for leaf, meta in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                name, tensor = f"{path}.{leaf}", _stand_in(meta, generator)
                if isinstance(meta, nn.Parameter):
                    tensor = nn.Parameter(tensor, requires_grad=False)
                    if tensor.ndim > 1:
                        self.matrices[tensor.untyped_storage()] = name, tensor.shape
                    elif tensor.ndim == 1 and leaf in ("weight", "bias"):
                        self.vectors[name] = tensor, tensor.clone()
                setattr(module, leaf, tensor)

    @torch.no_grad()
    def run(self, size: float, scalings: Mapping[str, Scaling], flow: Flow | None = None) -> dict[str, Tensor]:
        """For each matrix, the sum of its inputs' magnitudes in each column. Gains and noise are of about `size`."""
        for name, (vector, values) in self.vectors.items():
            vector.copy_(values * size)
            if scaling := scalings.get(f"{name.rpartition('.')[0]}.weight"):
                offset = scaling.offset if name.endswith(".weight") else 0
                vector.add_(offset).mul_(scaling.factors).sub_(offset)
            if flow and name.endswith(".weight"):
                flow.begin(name, vector)
        tokens = torch.arange(3, 3 + TOKENS)[None]
        decoder = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        products = _Products(self.matrices, size, scalings, flow)
        try:
            with products:
                outputs = _tensors(self.model(input_ids=tokens, use_cache=False, **decoder))
        except Exception as error:  # each model's code has its own ways to fail
            raise Untraceable(f"its code fails on stand-in weights ({first_line(error)})") from error
        if flow:
            flow.fixed |= flow.parts_in(outputs)
        return products.inputs | {OUTPUT: torch.cat([output.double().flatten() for output in outputs])}


class _Products(TorchDispatchMode):
    """Intercepts every torch operation, and replaces each product with a weight matrix by noise."""

    def __init__(
        self,
        matrices: Mapping[UntypedStorage, tuple[str, torch.Size]],
        size: float,
        scalings: Mapping[str, Scaling],
        flow: Flow | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.matrices, self.size, self.scalings, self.flow = matrices, size, scalings, flow
        self.inputs: dict[str, Tensor] = {}
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = func.overloadpacket.__name__, kwargs or {}
        if operation == "embedding":
            return self._noise(*args[1].shape, args[0].shape[1])
        if operation in _PRODUCTS and not kwargs and (matrix := self._whole_matrix(args[-1])):
            output = self._product(matrix, args[-2], args[-1].shape[-1])
            return output.add_(args[0]) if operation == "addmm" else output
        result = func(*args, **kwargs)
        if self.flow and not func.is_view and operation != "_unsafe_view":
            inputs = _tensors((args, kwargs))
            self.flow.follow(operation, inputs, result)
            if used := [self.matrices[s][0] for tensor in inputs if (s := tensor.untyped_storage()) in self.matrices]:
                self.flow.opaque.update(used)
                self.flow.fixed |= self.flow.parts_in(inputs)
        return result

    def _whole_matrix(self, operand: Tensor) -> str | None:
        """The parameter's name, if the operand is a whole weight matrix, or whole experts of a stack."""
        name, shape = self.matrices.get(operand.untyped_storage(), (None, torch.Size()))
        return name if sorted(shape[-2:]) == sorted(operand.shape[-2:]) else None

    def _product(self, matrix: str, x: Tensor, outputs: int) -> Tensor:
        sums = x.flatten(0, -2).abs().sum(0).double()
        self.inputs[matrix] = self.inputs.get(matrix, 0) + sums
        output = self._noise(*x.shape[:-1], outputs).to(x.dtype)
        if matrix in self.scalings:
            output *= self.scalings[matrix].factors
        if self.flow:
            self.flow.feeders[matrix] |= self.flow.parts_in([x])
            self.flow.columns[matrix] = len(sums)
            self.flow.begin(matrix, output)
        return output

    def _noise(self, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(-self.size, self.size, generator=self.generator)


def _stand_in(meta: Tensor, generator: torch.Generator) -> Tensor:
    if meta.ndim > 1 or not meta.is_floating_point():
        return torch.ones((), dtype=meta.dtype).expand(meta.shape)
    return torch.randint(8, 24, meta.shape, generator=generator).to(meta.dtype) / 16  # few digits, to scale exactly


def _rows_in_view(view: Tensor, channels: int) -> bytes:
    """A mask of which of a producer's `channels` outputs a view of them holds."""
    elements = view.untyped_storage().nbytes() // view.itemsize
    if elements % channels or (view.is_contiguous() and view.numel() == elements):
        return b"\1" * channels
    held = torch.zeros(elements, dtype=torch.bool)
    held.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
    return held.view(-1, channels).any(0).numpy().tobytes()


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
