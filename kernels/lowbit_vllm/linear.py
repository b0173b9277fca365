"""A linear layer. vLLM merges and slices the stored tensors, and they are repacked for the kernel once loaded."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from lowbit.checkpoint.header import Spec
from lowbit.formats import FORMATS
from lowbit.quant.scheme import Layer, Scheme
from lowbit_kernels import PackedLinear, W2A8Linear, rounding_twin
from lowbit_vllm import features, packing
from lowbit_vllm.packing import Split


@register_weight_loader_v2_supported_method
class LowbitLinearMethod(LinearMethodBase):
    def __init__(self, module: LinearBase, scheme: Scheme, format: str) -> None:
        columns = getattr(module, "input_size_per_partition", module.input_size)  # a replicated layer has none
        self.parts = list(module.output_partition_sizes)
        self.layer = Layer(module.prefix, sum(self.parts), columns, module.params_dtype, scheme, format)
        self.shares_columns = columns < module.input_size
        self.is_whole = self.parts == [module.output_size]
        self.rounds_across_ranks = self.shares_columns and scheme.is_ternary

    def obstacle(self) -> str | None:
        cuts_words = self.layer.scheme.has_zero_points and any(n * self.layer.grid.bits % 32 for n in self.parts)
        if cuts_words and not self.is_whole:
            return "a rank's zero points do not fill whole words"
        return packing.obstacle(self.layer, self.shares_columns)

    def specs(self) -> dict[str, Spec]:
        """The tensors that are held while the model loads."""
        return FORMATS[self.layer.format].specs(self.layer)

    def convert(self, suffix: str, tensor: Tensor) -> Tensor:
        """A whole tensor from the checkpoint, in the form that is held."""
        return tensor

    def pack(self, module: LinearBase, tensors: dict[str, Tensor]) -> PackedLinear:
        return packing.pack(self.layer, tensors, self.parts)

    def create_weights(self, layer: LinearBase, *_: Any, weight_loader: Callable[..., None], **__: Any) -> None:
        for suffix, spec in self.specs().items():
            split = packing.split_of(suffix, spec, self.layer)
            param = self._parameter(suffix, spec, split, self._loader(suffix, weight_loader))
            features.offer_dummy_value(param, split is Split.SCALAR)
            if split is Split.SHAPE:  # each part brings one, and a reload must count them all
                param.weight_loader_numel = spec.size * len(self.parts)
            layer.register_parameter(suffix, param)

    def _loader(self, suffix: str, weight_loader: Callable[..., None]) -> Callable[..., None]:
        dtype = FORMATS[self.layer.format].specs(self.layer)[suffix].dtype

        def load(param: Tensor, loaded_weight: Tensor, *shard: Any, **options: Any) -> None:
            packing.check_dtype(f"{self.layer.name}.{suffix}", loaded_weight, dtype)
            weight_loader(param, self.convert(suffix, loaded_weight), *shard, **options)

        return load

    def _parameter(self, suffix: str, spec: Spec, split: Split, loader: Callable[..., None]) -> Any:
        shape = (len(self.parts),) if split is Split.SCALAR else spec.shape
        common = {"data": torch.empty(shape, dtype=spec.dtype), "weight_loader": loader}
        if split is Split.SHAPE:
            return parameter.BasevLLMParameter(**common)
        if split is Split.SCALAR:
            return parameter.PerTensorScaleParameter(**common)
        if suffix == "weight_zero_point":  # packed down the columns
            common |= {"packed_dim": 0, "packed_factor": Fraction(32, self.layer.grid.bits)}
            if split is Split.ROWS:
                return parameter.PackedColumnParameter(output_dim=0, **common)
            return parameter.PackedvLLMParameter(output_dim=0, input_dim=1, **common)
        if split is Split.ROWS:
            return parameter.ChannelQuantScaleParameter(output_dim=0, **common)
        return parameter.ModelWeightParameter(output_dim=0, input_dim=1, **common)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        features.install(layer, self.pack(layer, packing.take_parameters(layer, list(self.specs()))), self.layer.name)
        packing.add_empty_weight(layer, self.layer.dtype)
        packing.log_kernel("linear layers", self.layer, layer.packed)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """torch.compile traces this once for all batch sizes, so only the operators may branch on the size."""
        packed, rows = layer.packed, x.reshape(-1, x.shape[-1])
        y = _multiply_shared(packed, rows, bias) if self.rounds_across_ranks else packed.multiply(rows, bias)
        return y.view(*x.shape[:-1], packed.out_features)


def _multiply_shared(packed: W2A8Linear, x: Tensor, bias: Tensor | None) -> Tensor:
    """BitNet was trained with one int8 scale for a whole token, of which each rank sees only a part."""
    largest = tensor_model_parallel_all_gather(x.abs().amax(1, keepdim=True).float()).amax(1)
    y = packed.from_rounded(*rounding_twin(x, torch.int8, largest.clamp(min=1e-5) / 127), x.dtype)
    return y if bias is None else y + bias
