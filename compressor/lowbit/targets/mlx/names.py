"""mlx-lm's tensors for a model: transformers' own, but for stacked experts and Qwen3.5."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from lowbit.checkpoint.header import FETCH_AGAIN, Location, Rewrite, Spec
from lowbit.checkpoint.shards import Layout, Shard
from lowbit.errors import InputError
from lowbit.models.families import EXPERT_SPELLINGS
from lowbit.models.language_model import is_tower

# mlx-lm has Qwen3.5 only within its multimodal class. Its names have a prefix there, its norms hold the whole gain
# and not the gain less 1, and its convolutions have their channels last.
_WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
}
_PREFIX = "language_model."
_OFFSET_NORM = re.compile(r".*(layernorm|[qk]_norm|model\.norm)\.weight")
_CONVOLUTION = "conv1d.weight"

_EXPERT = re.compile(r"(?P<parent>.*)\.experts\.(?P<index>\d+)\.(?P<leaf>\w+)(?P<suffix>(\.\w+)?)")
_STACK = re.compile(r"(?P<parent>.*)\.switch_mlp\.(?P<leaf>(gate|up|down)_proj)(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class Names:
    """The mapping between transformers' tensors and mlx-lm's, for a `kind` of language model."""

    kind: str
    experts: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        return cls(config["model_type"], config.get("num_experts") or config.get("num_local_experts") or 0)

    def wrapped(self, config: dict[str, Any]) -> dict[str, Any]:
        """The language model's config as mlx-lm takes it."""
        if self.kind not in _WRAPPERS:
            return config
        kind, wrapper = _WRAPPERS[self.kind]
        shared = {key: config[key] for key in ("eos_token_id", "tie_word_embeddings")}
        return {"model_type": kind, "architectures": [wrapper], **shared, "text_config": config}

    def stored_as(self, name: str) -> tuple[str, int]:
        name = _PREFIX + name if self.kind in _WRAPPERS else name
        if not (expert := _EXPERT.fullmatch(name)):
            return name, 0
        leaf = next((stored for stored, own in self._leaves.items() if own == expert["leaf"]), expert["leaf"])
        return f"{expert['parent']}.switch_mlp.{leaf}{expert['suffix']}", int(expert["index"])

    def rewrite(self, name: str) -> Rewrite | None:
        return Rewrite(offset=1) if self.kind in _WRAPPERS and _OFFSET_NORM.fullmatch(name) else None

    def stored_spec(self, stored: str, spec: Spec) -> Spec:
        """The shape in the header, for a tensor whose experts lie end to end. No byte moves."""
        if _STACK.fullmatch(stored):
            return Spec(spec.dtype, (self.experts, spec.shape[0] // self.experts, *spec.shape[1:]))
        return _with_axes_swapped(spec) if stored.endswith(_CONVOLUTION) else spec

    def tensors_in(self, stored: str, whole: Location) -> Iterator[tuple[str, Location]]:
        """What a stored tensor holds of the language model, under transformers' names."""
        name, spec = stored.removeprefix(_PREFIX), whole.spec
        if stack := _STACK.fullmatch(name):
            if spec.shape[:1] != (self.experts,) or not spec.size:
                raise InputError(f"{stored:.80} is {spec}, and no stack of config.json's experts. {FETCH_AGAIN}")
            one, leaf = Spec(spec.dtype, spec.shape[1:]), self._leaves[stack["leaf"]]
            for index in range(spec.shape[0]):
                yield f"{stack['parent']}.experts.{index}.{leaf}{stack['suffix']}", whole.part(one, index * one.nbytes)
        elif name.endswith(_CONVOLUTION):
            yield name, whole.part(_with_axes_swapped(spec))
        elif not is_tower(name):
            yield name, replace(whole, rewrite=self.rewrite(name))

    @property
    def _leaves(self) -> dict[str, str]:
        """An expert's projections: mlx-lm's name -> the checkpoint's."""
        names = EXPERT_SPELLINGS[self.kind == "mixtral"]
        return {"gate_proj": names.gate, "up_proj": names.up, "down_proj": names.down}


def _with_axes_swapped(convolution: Spec) -> Spec:
    """[channels, 1, kernel] and [channels, kernel, 1] have the same bytes."""
    return Spec(convolution.dtype, (*convolution.shape[:1], *convolution.shape[:0:-1]))


@dataclass(frozen=True, kw_only=True)
class MLXLayout(Layout):
    names: Names

    def stored_form(self, name: str, spec: Spec) -> tuple[Spec, Rewrite | None]:
        return spec, self.names.rewrite(name)

    def shards(self, groups: Iterable[Mapping[str, Spec]]) -> Sequence[Shard]:
        shaped = ({name: self.names.stored_spec(name, spec) for name, spec in group.items()} for group in groups)
        return super().shards(shaped)
