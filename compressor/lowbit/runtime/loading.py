"""Load a checkpoint as a transformers model whose compressed layers stay packed."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lowbit.errors import InputError, ResourceError
from lowbit.formats.read_only import OpaqueLayer, Reordered
from lowbit.models.stored import StoredModel, in_batches, layer_specs
from lowbit.quant.scheme import Layer
from lowbit.quant.weights import Weights
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import size
from lowbit.runtime.experts import group_experts
from lowbit.runtime.language import stored_generation
from lowbit.runtime.layers import packed_linear
from lowbit.runtime.lazy_model import LazyModel
from lowbit_kernels import PackedLinear, UnsupportedError


class _Packed(LazyModel):
    def _load_layers(self, modules: list[str], progress: Progress) -> None:
        """Small experts are read and repacked in batches."""
        stored = self.stored
        unbiased = [stored.layers[name] for name in modules if name in stored.layers and not stored.has_bias(name)]
        batches = [batch for batch in in_batches(unbiased, self.device) if len(batch.layers) > 1]
        for batch in batches:
            tall = _packed(batch.joined, batch.weights(stored, self.device), None)
            for layer, packed in zip(batch.layers, tall.split(len(batch.layers)), strict=True):
                self._place(f"{layer.name}.weight", layer, packed)
            progress.advance(batch.joined.size * self.dtype.itemsize)
        done = {name for batch in batches for name in batch.names}
        super()._load_layers([name for name in modules if name not in done], progress)

    def _load_layer(self, name: str, layer: Layer, weights: Weights) -> None:
        has_no_kernel = isinstance(layer, OpaqueLayer) or layer.format in (Reordered.name, "gguf")
        if has_no_kernel or not isinstance(self.module_of(name), torch.nn.Linear):  # an embedding, or a router
            super()._load_layer(name, layer, weights)
            return
        bias: Any = self.module_of(name).bias
        self._place(name, layer, _packed(layer, weights, None if bias is None else bias.data))

    def _place(self, name: str, layer: Layer, packed: PackedLinear) -> None:
        packed.offer_weight(partial(_decoded, self.stored, layer.name, self.device, self.dtype))
        self.replace(name, packed)


def _packed(layer: Layer, weights: Weights, bias: Tensor | None) -> PackedLinear:
    try:
        return packed_linear(weights, layer.scheme, bias)
    except UnsupportedError as obstacle:
        raise ResourceError(f"{layer.name} cannot run here: {obstacle}. Use the CPU, or another GPU.") from None


def _decoded(stored: StoredModel, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    return stored.matrix(name, device).to(dtype)


class _Dense(LazyModel):
    rounds_activations = False


def load_model(stored: StoredModel, device: torch.device, progress: Progress, packed: bool = True) -> Any:
    """Load the model. If `packed`, layers are repacked one at a time, so the dense model is never in memory."""
    specs = stored.specs()
    dtype = max(specs.values(), key=lambda spec: spec.size * spec.dtype.is_floating_point).dtype
    dtype = next(iter(stored.layers.values())).dtype if stored.layers else dtype
    if device.type == "cuda":
        dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # the kernels take 16-bit activations
        needed = sum(spec.size for spec in (stored.dense_specs() if packed else specs).values()) * dtype.itemsize
        if packed:
            needed += sum(spec.nbytes for layer in stored.layers.values() for spec in layer_specs(layer).values())
        _check_memory(needed, device)
    lazy = (_Packed if packed else _Dense)(stored, device, dtype)
    progress.start("Loading", lazy.nbytes(lazy.parameter_of))
    lazy.load(lazy.parameter_of, progress)
    group_experts(lazy.model)

    model, checkpoint = lazy.model, stored.checkpoint
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)  # where other tools look for the tokenizer
    if model.can_generate():
        model.generation_config = stored_generation(model, checkpoint)
    if packed and stored.layers:
        model.save_pretrained = _refuse_to_save
    return model


def _check_memory(needed: int, device: torch.device) -> None:
    torch.cuda.empty_cache()
    if (free := torch.cuda.mem_get_info(device)[0]) < needed:
        raise ResourceError(
            f"The weights need {size(needed)}, and {torch.cuda.get_device_name(device)} has {size(free)} free. "
            "Compress to fewer bits, free the GPU, or use the CPU."
        )


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise InputError("This model's weights are in the kernels' layout, which nothing reads. Copy its folder instead.")
