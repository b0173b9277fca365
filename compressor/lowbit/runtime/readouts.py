"""What is read from a model, by its kind: logits, a pooled vector, or a score. Quality and gradients start there."""

import dataclasses
import inspect
import re
import typing
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from lowbit.readers.transformers import pooling_mode
from lowbit.runtime.language import predicts_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.samples import MASK, Sample

_CLASSIFIER = re.compile("For(Sequence|Token|Image|Audio)Classification|ForMaskedLM|ForCTC")


class Kind(StrEnum):
    LANGUAGE_MODEL = "language model"  # logits for each scored token
    CLASSIFIER = "classifier"  # logits for each sample, or for each of its places
    EMBEDDER = "embedder"  # a unit vector for each sample
    RERANKER = "reranker"  # one number for each sample


@dataclass(frozen=True)
class Readout:
    kind: Kind
    pooling: str = "mean"  # an embedder's, by sentence-transformers' names

    @property
    def has_kl(self) -> bool:
        return self.kind in (Kind.LANGUAGE_MODEL, Kind.CLASSIFIER)

    def outputs(self, lazy: LazyModel, batch: Sample) -> Tensor:
        """[outputs, width], in the order of the batch's rows."""
        inputs = batch.inputs(lazy.model, lazy.device)
        if self.kind == Kind.EMBEDDER:
            states = lazy.model.base_model(**inputs).last_hidden_state
            return torch.nn.functional.normalize(self._pooled(states, inputs.get(MASK)).float(), dim=-1)
        logits: Tensor = lazy.model(**inputs).logits
        if self.kind == Kind.LANGUAGE_MODEL:
            return batch.predictions(logits)
        if logits.ndim == 3 and MASK in batch.per_token:
            return logits[inputs[MASK].bool()]
        return logits.flatten(0, -2)

    def _pooled(self, states: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None or mask.shape != states.shape[:2]:
            mask = states.new_ones(states.shape[:2], dtype=torch.long)
        if self.pooling == "cls":
            return states[:, 0]
        if self.pooling == "lasttoken":
            return states[torch.arange(len(states)), mask.sum(1) - 1]
        if self.pooling == "max":
            return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
        return (states * mask[..., None]).sum(1)


def readout_of(lazy: LazyModel) -> Readout | None:
    """None for a model of any other kind, such as CLIP or one that marks answers in a text."""
    model = lazy.model
    if _CLASSIFIER.search(name := type(model).__name__):
        return Readout(Kind.RERANKER if "Sequence" in name and model.config.num_labels == 1 else Kind.CLASSIFIER)
    pooling = pooling_mode(lazy.stored.checkpoint.files)
    if (pooling or model.base_model is model) and _gives_states(model.base_model):
        return Readout(Kind.EMBEDDER, pooling or "mean")
    return Readout(Kind.LANGUAGE_MODEL) if predicts_text(model) else None


def _gives_states(model: Any) -> bool:
    """Whether it is one stack of blocks, whose forward pass returns a state for each place."""
    returned = inspect.signature(model.forward).return_annotation
    classes = filter(dataclasses.is_dataclass, (returned, *typing.get_args(returned)))
    has_states = any("last_hidden_state" in output.__dataclass_fields__ for output in classes)
    return has_states and not model.config.is_encoder_decoder
