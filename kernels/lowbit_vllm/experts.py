"""A layer's experts. vLLM routes the tokens, runs the shared experts and sums across ranks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.quant.scheme import Layer, Scheme
from lowbit.reporting.wording import some
from lowbit_kernels import ExpertLinear, PackedExperts
from lowbit_kernels.layout import TILE_ROWS
from lowbit_vllm import features, packing
from lowbit_vllm.packing import Split

ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}  # vLLM's names -> the kernels'
# vLLM calls the gate, up and down projections w1, w3 and w2, and stacks the first two.
STACKS = {"w13_": ("w1", "w3"), "w2_": ("w2",)}


class LowbitExpertsMethod(FusedMoEMethodBase):
    def __init__(self, module: RoutedExperts, scheme: Scheme, format: str) -> None:
        super().__init__(module.moe_config)
        width, inner = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        up = Layer(module.layer_name, inner, width, module.params_dtype, scheme, format)
        self.projections = {"w13_": up, "w2_": replace(up, rows=width, columns=inner)}
        self.names = {
            "w1": module.ckpt_gate_proj_name,
            "w3": module.ckpt_up_proj_name,
            "w2": module.ckpt_down_proj_name,
        }
        self.weighs_inputs = module.apply_router_weight_on_input
        self.expected: set[str] = set()  # the tensors of this rank's experts
        self.missing: set[str] = set()  # those that the load in hand has yet to bring

    def obstacle(self) -> str | None:
        moe, (up, down) = self.moe, self.projections.values()
        is_plain = moe.swiglu_limit is None and moe.swiglu_alpha is None and moe.swiglu_beta is None
        if moe.activation.value not in ACTIVATIONS or not is_plain or moe.has_bias or self.weighs_inputs:
            return "lowbit's kernels take experts with a plain SiLU or tanh GELU gate, and no biases"
        if up.scheme.has_zero_points:
            return "the plugin takes no experts with zero points"
        if up.rows % TILE_ROWS or down.rows % TILE_ROWS:
            return f"lowbit's kernels need experts whose sides are multiples of {TILE_ROWS} on each rank"
        if moe.moe_parallel_config.enable_eplb:
            return "the plugin cannot move experts between ranks"
        if reason := features.lora_obstacle(up.name):
            return reason
        return packing.obstacle(up, False) or packing.obstacle(down, moe.tp_size > 1)

    def create_weights(self, layer: RoutedExperts, num_experts: int, *_: Any, **__: Any) -> None:
        held = [i for i in range(self.moe.num_experts) if layer.expert_map_manager.map_global_to_local(i) >= 0]
        for stack, shards in STACKS.items():
            projection = self.projections[stack]
            for suffix, spec in FORMATS[projection.format].specs(projection).items():
                data = torch.empty(num_experts, len(shards), *spec.shape, dtype=spec.dtype)
                param: Any = torch.nn.Parameter(data, requires_grad=False)
                split = packing.split_of(suffix, spec, projection)
                param.weight_loader = self._loader(layer, suffix, split)
                features.offer_dummy_value(param, split is Split.SCALAR)
                layer.register_parameter(stack + suffix, param)
                self.expected |= {f"{i}.{self.names[shard]}.{suffix}" for i in held for shard in shards}
        self.missing = set() if features.is_dummy() else set(self.expected)

    def _loader(self, module: RoutedExperts, suffix: str, split: Split) -> Callable[..., bool]:
        """vLLM's own loader goes by words in a tensor's name, and skips those that have none of them."""

        def load(
            param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **_: Any
        ) -> bool:
            if (local := module.expert_map_manager.map_global_to_local(expert_id)) < 0:
                return False
            name, tensor = f"{expert_id}.{self.names[shard_id]}.{suffix}", loaded_weight
            packing.check_dtype(f"{module.layer_name}.{name}", tensor, param.dtype)
            if split is Split.MATRIX or (split is Split.ROWS and shard_id != "w2"):
                tensor = tensor.chunk(self.moe.tp_size, 1 if shard_id == "w2" else 0)[self.moe.tp_rank]
            place = param.data[local, 1 if shard_id == "w3" else 0]
            if torch.atleast_1d(tensor).shape != place.shape:
                raise InputError(f"{module.layer_name}.{name} has not the shape that config.json implies.")
            place.copy_(tensor)
            self.missing.discard(name)
            return True

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        return load

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.missing:  # vLLM's own check is content with one expert
            names = some([f"{layer.layer_name}.{name}" for name in sorted(self.missing)])
            raise InputError(f"The checkpoint lacks {names}. Fetch it again, or compress again.")
        self.missing = set(self.expected)
        up, down = (self._pack(layer, stack) for stack in STACKS)
        features.install(layer, PackedExperts(up, down, ACTIVATIONS[self.moe.activation.value]), layer.layer_name)
        packing.log_kernel("experts", self.projections["w2_"], down.stack)

    def _pack(self, module: RoutedExperts, stack: str) -> ExpertLinear:
        projection, count = self.projections[stack], self.moe.num_local_experts
        stacked = packing.take_parameters(module, list(FORMATS[projection.format].specs(projection)), stack)
        parts = [projection.rows] * len(STACKS[stack])
        merged = replace(projection, rows=sum(parts))
        experts = ({suffix: tensor[i].flatten(0, 1) for suffix, tensor in stacked.items()} for i in range(count))
        return ExpertLinear([packing.pack(merged, tensors, parts) for tensors in experts], count)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels have one."""

    def apply(self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if layer.expert_map is not None:  # -1 stands for another rank's expert there, and for padding here
            topk_ids = layer.expert_map[topk_ids.clamp(min=0)].where(topk_ids >= 0, -1)
        y: Tensor = layer.packed(x, topk_ids, topk_weights)
        return y
