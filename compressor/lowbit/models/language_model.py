"""The language model alone, from a checkpoint that may also have towers, and may nest its names and its config."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowbit.checkpoint.data import same_bytes
from lowbit.checkpoint.header import Spec
from lowbit.models.families import REORIENTED, family_of
from lowbit.models.matrix import Merged
from lowbit.models.stored import StoredModel

Value = TypeVar("Value")

# Multimodal types that compute text alone just as their language model does.
WRAPPERS = ("gemma3", "gemma4", "idefics3", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe", "smolvlm")
_TOWER = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector|embed_(vision|audio))\."
)
_NESTED = re.compile(r"^(model\.language_model|language_model\.model|model\.text_model)\.")
_SHARED_KEYS = ("dtype", "torch_dtype", "eos_token_id")


def is_tower(name: str) -> bool:
    """Whether a tensor belongs to a vision or audio tower, or to its projector."""
    return bool(_TOWER.match(name))


def language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the causal language model within a multimodal one. Any other config is returned as it is."""
    if config.get("model_type") not in WRAPPERS or not isinstance(text := config.get("text_config"), dict):
        return dict(config)
    from lowbit.models.skeleton import checked_parse, class_name

    parsed = checked_parse(config)
    kind = parsed.text_config.model_type
    own = {"model_type": kind, "architectures": [class_name(kind)], "tie_word_embeddings": parsed.tie_word_embeddings}
    return text | {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None} | own


def language_model(source: StoredModel) -> StoredModel:
    """The model without its towers, under a causal language model's names. A tied head is not stored twice."""

    def rename(name: str) -> str | None:
        if is_tower(name) or name.endswith(".rotary_emb.inv_freq"):
            return None
        return _NESTED.sub("model.", name).removeprefix("language_model.")

    model = with_config(renamed(source, rename), language_config(source.config))
    ties = model.stored_ties(model.survey()) if "lm_head.weight" in model.plain else {}
    if not all(same_bytes(model.plain[copy], model.plain[original]) for copy, original in ties.items()):
        return with_config(model, model.config | {"tie_word_embeddings": False})
    return renamed(model, lambda name: None if name.startswith("lm_head") else name) if ties else model


def with_config(model: StoredModel, config: dict[str, Any]) -> StoredModel:
    return replace(model, declared=replace(model.declared, config=config))


def reoriented(model: StoredModel, as_linear: bool) -> StoredModel:
    """The model with its Conv1D matrices transposed, as linear layers have them; or back, as transformers does."""
    leaves = family_of(model.config).conv1d
    if not leaves or bool(model.config.get(REORIENTED)) == as_linear or model.config.get("add_cross_attention"):
        return model

    specs = {name.removesuffix(".weight"): spec for name, spec in model.specs().items() if len(spec.shape) == 2}
    changed = {
        module: transposed(model, module, spec) for module, spec in specs.items() if module.rpartition(".")[2] in leaves
    }
    return with_reoriented(model, changed, as_linear)


def transposed(model: StoredModel, module: str, spec: Spec) -> Merged:
    return Merged(partial(_read_transposed, model, module), Spec(spec.dtype, spec.shape[::-1]))


def _read_transposed(model: StoredModel, module: str, device: torch.device) -> Tensor:
    return model.matrix(module, device).t()


def with_reoriented(model: StoredModel, changed: Mapping[str, Merged], is_reoriented: bool) -> StoredModel:
    """The model with these matrices in place of its own, and a config that says which way they lie."""
    rest = replace(
        model,
        layers={name: layer for name, layer in model.layers.items() if name not in changed},
        plain={name: x for name, x in model.plain.items() if name.removesuffix(".weight") not in changed},
        matrices={**model.matrices, **changed},
    )
    config = {key: value for key, value in model.config.items() if key != REORIENTED}
    return with_config(rest, config | ({REORIENTED: True} if is_reoriented else {}))


def renamed(model: StoredModel, rename: Callable[[str], str | None]) -> StoredModel:
    """`rename` takes the name of a tensor or a module, and gives its new one, or None to leave it out."""

    def by_new_name(values: Mapping[str, Value]) -> dict[str, Value]:
        return {new: value for name, value in values.items() if (new := rename(name))}

    layers = {name: replace(layer, name=name) for name, layer in by_new_name(model.layers).items()}
    declared = [replace(layer, name=new) for layer in model.declared.layers if (new := rename(layer.name))]
    return replace(
        model,
        declared=replace(model.declared, tensors=by_new_name(model.declared.tensors), layers=declared),
        layers=layers,
        parts=by_new_name(model.parts),
        plain=by_new_name(model.plain),
        matrices=by_new_name(model.matrices),
        stacks={},  # the survey finds them again
        views=by_new_name(model.views),
        bias_updates=by_new_name(model.bias_updates),
    )
