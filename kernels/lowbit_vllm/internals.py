"""What the plugin uses of vLLM's private names outside its runner, and a check that the hooks are as it expects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import vllm
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import direct
from vllm.v1.worker.worker_base import WorkerBase

from lowbit_vllm.names import NAME, NAME_WITH_KERNELS, TESTED_VLLM

# What the plugin overrides or calls, with the arguments that it knows.
_HOOKS = {
    (QuantizationConfig, "get_quant_method"): "self layer prefix",
    (QuantizationConfig, "apply_vllm_mapper"): "self hf_to_vllm_mapper",
    (QuantizationConfig, "maybe_update_config"): "self model_name hf_config revision",
    (QuantizationConfig, "get_checkpoint_weight_mapper"): "",
    (CompressedTensorsConfig, "get_scheme_dict"): "self layer layer_name",
    (CompressedTensorsConfig, "_add_fused_moe_to_target_scheme_map"): "self",
    (LinearMethodBase, "apply"): "self layer x bias",
    (LinearMethodBase, "process_weights_after_loading"): "self layer",
    (FusedMoEMethodBase, "apply"): "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    (RoutedExperts, "weight_loader"): "self param loaded_weight weight_name shard_id expert_id return_success",
    (DefaultModelLoader, "load_weights"): "self model model_config",
    (DefaultModelLoader, "track_weights_loading"): "self model loaded_weights quantized",
    (direct, "_module_refusal"): "model",
}


def check_hooks() -> None:
    for (owner, name), expected in _HOOKS.items():
        found = " ".join(inspect.signature(getattr(owner, name)).parameters)
        if found != expected:
            raise TypeError(f"{owner.__name__}.{name} takes '{found}', not '{expected}'")


def group_of(config: CompressedTensorsConfig, layer: Any, name: str) -> dict[str, Any] | None:
    """The config group that a linear layer is in, or one projection of an expert."""
    if isinstance(layer, RoutedExperts):
        config._add_fused_moe_to_target_scheme_map()
    group: dict[str, Any] | None = config.get_scheme_dict(layer, name)
    return group


def hide_from_reloads(packed: Any) -> None:
    """vLLM would take these modules' buffers away while it reloads, and wait for tensors of their names."""
    for module in packed.modules():
        module._skip_layerwise_reload = True


@functools.cache
def wrap_hooks() -> None:
    _refuse_missing_tensors()
    _reload_by_layer()
    if vllm.__version__.startswith(f"{TESTED_VLLM}."):  # our runner knows more of vLLM's than signatures could check
        _offer_runner()


def _offer_runner() -> None:
    """A worker is asked for its cache's layouts once the model is loaded, and before any graph is captured."""
    supported = WorkerBase.get_supported_kv_cache_layouts

    @functools.wraps(supported)
    def by_head_first(self: Any) -> list[str]:
        from lowbit_vllm import runner

        layouts: list[str] = supported(self)
        return sorted(layouts, key=lambda name: name != "LBHNC") if runner.adopt(self.model_runner) else layouts

    WorkerBase.get_supported_kv_cache_layouts = by_head_first


def _reload_by_layer() -> None:
    """A direct reload writes a checkpoint's bytes where they first lay, and lowbit frees that memory once it packs."""
    refusal = direct._module_refusal

    @functools.wraps(refusal)
    def with_ours(model: Any) -> Any:
        methods = (type(getattr(module, "quant_method", None)) for module in model.modules())
        is_ours = any(method.__module__.startswith(f"{__package__}.") for method in methods)
        return "a layer that lowbit has repacked" if is_ours else refusal(model)

    direct._module_refusal = with_ours


def _refuse_missing_tensors() -> None:
    """vLLM checks that a checkpoint has every tensor only if it is not quantized. Make it check ours too.

    The loader has read its settings before any hook of ours can reach them, so its method is wrapped.
    """
    load_weights = DefaultModelLoader.load_weights

    @functools.wraps(load_weights)
    def tracked(self: Any, model: Any, model_config: Any) -> None:
        if model_config.quantization in (NAME, NAME_WITH_KERNELS) and self.enable_weights_track is None:
            self.enable_weights_track = True
            self.track_weights_loading = functools.partial(_with_aliases, self.track_weights_loading)
        load_weights(self, model, model_config)

    DefaultModelLoader.load_weights = tracked


def _with_aliases(check: Callable[..., None], model: Any, loaded: set[str] | None, **options: Any) -> None:
    """A shared expert's parameters have two names. vLLM loads them by one, and would miss them under the other."""
    if loaded is not None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        filled = {id(parameters[name]) for name in loaded if name in parameters}
        loaded = loaded | {name for name, parameter in parameters.items() if id(parameter) in filled}
    check(model, loaded, **options)
