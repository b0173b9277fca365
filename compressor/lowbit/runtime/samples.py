"""Samples: what a processor gives a model. Windows of text, chats, passages, pictures and audio are all such."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lowbit.runtime.language import decoder_start, reads_text

UNSCORED = -1  # in place of a target
MASK = "attention_mask"


@dataclass(frozen=True, eq=False)
class Sample:
    """One sample, or a batch of them with a row each. Its tensors are on the CPU."""

    tokens: Tensor  # [rows, length]. A model that reads only images or audio has those of its decoder here, or none
    scored: Tensor | None = None  # [rows, length]: the tokens whose prediction counts, such as an assistant's; or all
    per_token: Mapping[str, Tensor] = field(default_factory=dict)  # other inputs [rows, length, ...], such as types
    media: Callable[[], Mapping[str, Tensor]] | None = None  # makes the pixels or audio features, which are large
    digest: str = ""  # of the media's files

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def identity(self) -> object:
        """Its tokens, its scored mask and its media's digest, to recognise the same job on resuming."""
        return self.tokens.tolist(), None if self.scored is None else self.scored.tolist(), self.digest

    @property
    def needs_answer(self) -> bool:
        """Whether it is only a prompt."""
        return self.scored is not None and not self.scored.any()

    @property
    def is_all_scored(self) -> bool:
        """Whether it is plain text, with no prompt."""
        return self.scored is None or (self.length > 1 and not self.media and bool(self.scored[:, 1:].all()))

    @property
    def answer_start(self) -> int:
        """Where the last run of scored tokens begins, or would."""
        assert self.scored is not None
        starts = (self.scored[0, 1:] & ~self.scored[0, :-1]).nonzero()
        return int(starts[-1]) + 1 if len(starts) else self.length

    def part(self, start: int, end: int) -> Self:
        scored = None if self.scored is None else self.scored[:, start:end]
        per_token = {name: tensor[:, start:end] for name, tensor in self.per_token.items()}
        return replace(self, tokens=self.tokens[:, start:end], scored=scored, per_token=per_token)

    def answered(self, tokens: Sequence[int], start: int) -> Self:
        """The prompt continued to `tokens`, of which those from `start` on are scored."""
        places = torch.arange(len(tokens))
        per_token = {name: x[:, places.clamp(max=self.length - 1)] for name, x in self.per_token.items()}
        return replace(self, tokens=torch.tensor([tokens]), scored=places[None] >= start, per_token=per_token)

    def given(self, model: Any, device: torch.device) -> dict[str, Tensor]:
        """The inputs besides the tokens, in the model's dtype."""
        inputs = {**self.per_token, **(self.media() if self.media else {})}
        return {name: x.to(device, model.dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}

    def inputs(self, model: Any, device: torch.device) -> dict[str, Any]:
        """The arguments of a forward pass. An encoder-decoder reads half of each window, and predicts the rest."""
        inputs: dict[str, Any] = self.given(model, device)
        if not self.length:
            return inputs
        tokens = self.tokens.to(device)
        if not model.config.is_encoder_decoder or "SequenceClassification" in type(model).__name__:
            inputs["input_ids"] = tokens
        elif reads_text(model):
            inputs["input_ids"], predicted = tokens.chunk(2, 1)
            inputs["decoder_input_ids"] = torch.nn.functional.pad(predicted, (1, 0), value=decoder_start(model))
        else:
            inputs["decoder_input_ids"] = tokens
        if self.scored is not None and "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"] = self._predicting().to(device)
        return inputs | {"use_cache": False}

    def predictions(self, logits: Tensor) -> Tensor:
        """[predictions, vocabulary] of the logits for `inputs`: those of the scored tokens, or else of every place."""
        if self.scored is None:
            return logits[:, -self.length :].flatten(0, 1)
        places = self._predicting()
        logits = logits if logits.shape[1] == len(places) else logits[:, places]
        return logits[self.scored[:, places + 1]]

    def targets(self, model: Any) -> tuple[Tensor, Tensor]:
        """For each of the `predictions`, the token that follows, and its row."""
        rows = torch.arange(len(self.tokens))
        if self.scored is not None:
            return self.tokens[self.scored], rows.repeat_interleave(self.scored.sum(1))
        following = self.tokens.chunk(2, 1)[1] if model.config.is_encoder_decoder else self.tokens[:, 1:]
        targets = torch.nn.functional.pad(following, (0, 1), value=UNSCORED)
        return targets.flatten(), rows.repeat_interleave(targets.shape[1])

    def _predicting(self) -> Tensor:
        """The places before a scored token. They count from the end, since some models put others before the text."""
        assert self.scored is not None
        return self.scored.any(0).nonzero().flatten() - self.length - 1


def as_samples(windows: Tensor) -> list[Sample]:
    return [Sample(window[None]) for window in windows]


def batches(samples: Sequence[Sample], most_tokens: int, pad: int | None = None) -> Iterator[tuple[slice, Sample]]:
    """Runs of samples, each joined into one. Those with media stay alone, and so do unequal ones without a `pad`."""
    first = 0
    for end in range(1, len(samples) + 1):
        run = samples[first : end + 1]
        if end == len(samples) or not _can_join(run, most_tokens, pad is not None):
            yield slice(first, end), joined(samples[first:end], pad or 0)
            first = end


def _can_join(run: Sequence[Sample], most_tokens: int, pads: bool) -> bool:
    first, last = run[0], run[-1]
    if first.media or last.media or len(run) * max(sample.length for sample in run) > most_tokens:
        return False
    if first.scored is None or last.scored is None:
        return first.scored is last.scored and (pads or first.length == last.length)
    return pads


def joined(samples: Sequence[Sample], pad: int, side: str = "right") -> Sample:
    def rows(tensors: Sequence[Tensor], value: int = 0) -> Tensor:
        return pad_sequence([tensor[0] for tensor in tensors], True, value, side)

    if len(samples) == 1:
        return samples[0]
    per_token = {name: rows([sample.per_token[name] for sample in samples]) for name in samples[0].per_token}
    if len({sample.length for sample in samples}) > 1:
        per_token[MASK] = rows([torch.ones_like(sample.tokens) for sample in samples])
    masks = [sample.scored for sample in samples if sample.scored is not None]
    return Sample(rows([sample.tokens for sample in samples], pad), rows(masks) if masks else None, per_token)
