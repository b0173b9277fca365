"""What the source predicts for each window of tokens. It is worked out once, before any training.

What is kept is the input of the source's head. That gives the whole distribution exactly, in a hundredth of the room.
"""

from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lowbit.calibration.blocks import fast_products
from lowbit.checkpoint.journal import Journal
from lowbit.errors import InputError
from lowbit.reporting.progress import Progress
from lowbit.runtime.language import text_inputs
from lowbit.runtime.lazy_model import LazyModel, streamed
from lowbit.sources.model import StoredModel

PREDICTIONS = "predictions-{}.safetensors"
_TOKENS_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 15}  # many, since a large model is read anew for each batch


def lazy_teacher(source: StoredModel, device: torch.device) -> LazyModel:
    return LazyModel(source, device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def record_predictions(lazy: LazyModel, tokens: Tensor, journal: Journal, progress: Progress) -> None:
    """Saves a file for each batch, unless an earlier run has left a whole one."""
    batches = enumerate(tokens.split(_batch_size(tokens, lazy.device)))
    if not (waiting := {i: batch for i, batch in batches if not journal.get_tensors(PREDICTIONS.format(i))}):
        return
    progress.start("Running the source", sum(batch.numel() for batch in waiting.values()), "tokens")
    with streamed(lazy, gpu_share=0.3) as model, fast_products():
        for index, batch in waiting.items():
            hidden = _head_input(model, batch.to(lazy.device))
            journal.put_tensors(PREDICTIONS.format(index), {"hidden": hidden.bfloat16().contiguous()})
            progress.advance(batch.numel())


class Teacher:
    """The recorded predictions. Of the source's weights, it holds only the head."""

    def __init__(self, lazy: LazyModel, tokens: Tensor, journal: Journal) -> None:
        lazy.load(lazy.outside)
        self.head, self.device, self.dtype = lazy.model.get_output_embeddings(), lazy.device, lazy.dtype
        self.tokens, self.journal, self.per_file = tokens, journal, _batch_size(tokens, lazy.device)

    def recorded(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens of the windows with these indexes, and what the source's head was given for them."""
        hidden = torch.stack([self._hidden(index) for index in windows.tolist()])
        return self.tokens[windows].to(self.device), hidden.to(self.device, self.dtype)

    def divergence(self, student: Any, tokens: Tensor, hidden: Tensor) -> Tensor:
        """KL(source, student): the mean over a window's tokens, summed over the windows."""

        def add_own_logits(head: Any, arguments: Any, logits: Tensor) -> Tensor:
            """Both then go through whatever the model does after its head, such as capping."""
            return torch.cat([logits, self.head(hidden)])

        with student.get_output_embeddings().register_forward_hook(add_own_logits):
            ours, theirs = student(**text_inputs(student, tokens)).logits.chunk(2)
        p = theirs.detach().softmax(-1, dtype=torch.float32)
        log_q = ours.log_softmax(-1, dtype=torch.float32).clamp(min=-1e4)
        divergence: Tensor = -(torch.special.entr(p).sum() + (p * log_q).sum()) / ours.shape[1]
        return divergence

    def _hidden(self, index: int) -> Tensor:
        with safe_open(self.journal.folder / PREDICTIONS.format(index // self.per_file), "pt") as file:
            hidden: Tensor = file.get_slice("hidden")[index % self.per_file]
            return hidden.clone()


def _head_input(model: Any, tokens: Tensor) -> Tensor:
    seen: list[Tensor] = []
    if head := model.get_output_embeddings():
        with head.register_forward_pre_hook(partial(_keep_input, seen)):
            model(**text_inputs(model, tokens))
    if len(seen) != 1 or seen[0].ndim != 3:
        raise InputError(f"{type(model).__name__} has no single head that lowbit can reach. Remove 'distill'.")
    if not seen[0].isfinite().all():
        raise InputError("The model's outputs are NaN or Inf, so it is damaged. Fetch or export it again.")
    return seen[0]


def _keep_input(seen: list[Tensor], head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
    """The head goes on with one token of each window, since its logits are not needed."""
    seen.append(arguments[0])
    return arguments[0][:, :1]


def _batch_size(tokens: Tensor, device: torch.device) -> int:
    return max(1, _TOKENS_AT_ONCE[device.type] // tokens.shape[1])
