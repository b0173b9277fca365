"""`quant_method: bitnet`: transformers' format in both of its scale conventions, and BitBLAS's layout."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.models.utils import WeightsMapper

from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError, ResourceError
from lowbit.formats import FORMATS
from lowbit.formats.pack_quantized import pack_rows, words_for
from lowbit.models.families import FAMILIES
from lowbit.models.stored import TernarySettings
from lowbit.quant.grid import CHANNEL, TENSOR
from lowbit.quant.scheme import ternary_scheme
from lowbit.targets import bitnet
from lowbit_kernels import PackedLinear
from lowbit_vllm import features, internals, packing
from lowbit_vllm.config import LowbitConfig
from lowbit_vllm.linear import LowbitLinearMethod


class BitNetConfig(LowbitConfig):
    def __init__(self, format: str, inverse_scales: bool, dense_modules: Iterable[str] = ()) -> None:
        super().__init__()
        self.format = format
        self.scheme = ternary_scheme(TENSOR if format == "bitnet" else CHANNEL, torch.float32, inverse_scales)
        self.settings = TernarySettings(dense_modules=tuple(dense_modules))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BitNetConfig":
        if config.get("checkpoint_format") == "bitblas":
            return cls("bitblas", inverse_scales=True)
        block = bitnet.BitNetConfig.parse(config)
        if block.has_master_weights:
            raise InputError("This BitNet holds master weights. Pack it first: lowbit compress MODEL --recipe ternary")
        if block.use_rms_norm:
            raise InputError("config.json sets use_rms_norm, which vLLM's merged layers have no place for.")
        return cls("bitnet", block.linear_class == "bitlinear", block.modules_to_not_convert or ())

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        names = list(self.settings.dense_modules)
        self.settings = TernarySettings(dense_modules=tuple({*names, *hf_to_vllm_mapper.apply_list(names)}))

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        if self.format != "bitblas":
            return WeightsMapper()
        native = {older: name for name, older in FAMILIES["bitnet"].older_names.items()}
        return WeightsMapper(weights_transforms=[_separate_gate_and_up], orig_to_new_substr=native)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        internals.wrap_hooks()
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        dense = [self.settings.leaves_dense(parent + dot + x) for x in self.packed_modules_mapping.get(leaf, [leaf])]
        if all(dense):
            return UnquantizedLinearMethod()
        if any(dense):
            raise InputError(f"modules_to_not_convert names only some of the layers that vLLM merges into {prefix}.")
        kind = LowbitBitNetMethod if self.format == "bitnet" else LowbitLinearMethod
        method = kind(layer, self.scheme, self.format)
        if obstacle := method.obstacle():
            raise ResourceError(f"Cannot serve the ternary layer {prefix}: {obstacle}.")
        return method


@register_weight_loader_v2_supported_method
class LowbitBitNetMethod(LowbitLinearMethod):
    """A stored byte holds four distant rows, which vLLM could not merge or slice. So they are held row by row."""

    def specs(self) -> dict[str, Spec]:
        """In bytes, as stored, since vLLM warns of each tensor whose parameter has another dtype."""
        words = words_for(self.layer.columns, 2)
        return super().specs() | {"weight": Spec(torch.uint8, (self.layer.rows, 4 * words))}

    def create_weights(self, layer: LinearBase, *sizes: Any, **options: Any) -> None:
        super().create_weights(layer, *sizes, **options)
        features.pack_at_the_end(layer.weight)  # what `convert` copies would be counted too

    def convert(self, suffix: str, tensor: Tensor) -> Tensor:
        if suffix != "weight":
            return tensor
        whole = replace(self.layer, rows=4 * len(tensor), columns=tensor.shape[1])
        codes = FORMATS["bitnet"].decode({"weight": tensor, "weight_scale": torch.ones(1)}, whole).codes
        return pack_rows(codes, 2).view(torch.uint8)

    def pack(self, module: LinearBase, tensors: dict[str, Tensor]) -> PackedLinear:
        scales = tensors["weight_scale"]
        if module.bias is not None and not self.layer.grid.inverse_scales:  # AutoBitLinear scales its bias too
            for bias, scale in zip(module.bias.data.split(self.parts), scales, strict=True):
                bias *= scale
        held = {"weight_packed": tensors["weight"].view(torch.int32), "weight_scale": scales}
        return packing.pack(replace(self.layer, format="pack-quantized"), held, self.parts)


def _separate_gate_and_up(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM merges them again, and slices each among the ranks."""
    for name, tensor in weights:
        if ".gate_up_proj." in name:
            for leaf, half in zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True):
                yield name.replace("gate_up_proj", leaf), half
        else:
            yield name, tensor
