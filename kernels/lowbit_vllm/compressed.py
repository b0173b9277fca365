"""compressed-tensors: 2:4 layers, and on request packed ones, go to lowbit's kernels. All else stays with vLLM."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

from lowbit.errors import InputError, ResourceError
from lowbit.formats import FORMATS
from lowbit.quant.scheme import PRUNED, Scheme
from lowbit.targets.compressed_tensors.reading import SPARSE, declared_scheme
from lowbit_vllm import internals
from lowbit_vllm.experts import LowbitExpertsMethod
from lowbit_vllm.linear import LowbitLinearMethod
from lowbit_vllm.packing import logger

_PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")


class CompressedConfig(CompressedTensorsConfig):
    all_kernels: bool
    sparsity: (
        CompressedTensorsConfig  # the sparse layers as a config of their own, so that vLLM renames and matches them
    )

    @classmethod
    def from_config(cls, config: dict[str, Any], all_kernels: bool = False) -> "CompressedConfig":
        declared = config.get("sparsity_config") or {}
        is_sparse = declared.get("format") == SPARSE
        self: CompressedConfig = super().from_config(config | {"sparsity_config": None} if is_sparse else config)
        targets = (declared.get("targets") or ["Linear"]) if is_sparse else []
        groups = {target: {"format": SPARSE} for target in targets}
        self.sparsity = CompressedTensorsConfig(groups, declared.get("ignore") or [], SPARSE)
        self.all_kernels = all_kernels
        return self

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.sparsity.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        internals.wrap_hooks()
        ours = self._our_method(layer, prefix) if isinstance(layer, LinearBase | RoutedExperts) else None
        return ours or super().get_quant_method(layer, prefix)

    def _our_method(self, layer: Any, prefix: str) -> LowbitLinearMethod | LowbitExpertsMethod | None:
        self.sparsity.packed_modules_mapping = self.packed_modules_mapping
        is_sparse, group = _group(self.sparsity, layer, prefix) is not None, _group(self, layer, prefix)
        if not (is_sparse or (self.all_kernels and group)):
            return None
        format = SPARSE if is_sparse or group is None else group["format"]
        scheme = _scheme(group, torch.float32 if is_sparse else layer.params_dtype, is_sparse) if group else PRUNED
        obstacle: str | None = "the plugin has no kernel for the scheme"
        if scheme and format in (SPARSE, *_PACKED) and FORMATS[format].holds(scheme) and not self.transform_config:
            kind = LowbitExpertsMethod if isinstance(layer, RoutedExperts) else LowbitLinearMethod
            method = kind(layer, scheme, format)
            if not (obstacle := method.obstacle()):
                return method
        if is_sparse:
            raise ResourceError(f"Cannot serve the 2:4 layer {prefix}: {obstacle}. 'lowbit decompress' expands it.")
        logger.info_once("lowbit: layers in %s are left to vLLM's own kernels: %s", str(scheme or format), obstacle)
        return None


def _group(config: CompressedTensorsConfig, layer: Any, prefix: str) -> dict[str, Any] | None:
    names = [prefix]
    if isinstance(layer, RoutedExperts):  # the first expert stands for all, as in vLLM
        leaves = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{prefix}.0.{leaf}" for leaf in leaves if leaf]
    first, *others = (internals.group_of(config, layer, name) for name in names)
    if any(group != first for group in others):
        raise InputError(f"The projections of {prefix} have different schemes. Compress them alike.")
    return first


def _scheme(group: dict[str, Any], scale_dtype: torch.dtype, sparse: bool) -> Scheme | None:
    sides = ("weights", "input_activations", "output_activations")
    declared = {side: group[side].model_dump(mode="json") for side in sides if group[side]}
    return declared_scheme(declared | {"targets": []}, scale_dtype, sparse)
