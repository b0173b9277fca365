"""mlx-lm's tensors for a model: transformers' own, but for stacked experts and Qwen3.5."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from lowbit.checkpoint.header import FETCH_AGAIN, Location, Spec
from lowbit.checkpoint.rewrite import Rewrite, Split
from lowbit.checkpoint.shards import Layout, Part, Shard
from lowbit.errors import InputError
from lowbit.models.language_model import is_tower

# mlx-lm has Qwen3.5 only within its multimodal class. Its names have a prefix there, its norms hold the whole gain
# and not the gain less 1, and its convolutions have their channels last.
_WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
}
PREFIX = "language_model."
_OFFSET_NORM = re.compile(r".*(layernorm|[qk]_norm|model\.norm)\.weight")
_CONVOLUTION = "conv1d.weight"

# Each matrix of an expert -> the stacks that hold it. gpt-oss alternates the rows of its gate and up projections.
_GATE, _UP, _DOWN = (f"switch_mlp.{leaf}_proj" for leaf in ("gate", "up", "down"))
_USUAL_STACKS = {"gate_proj": (_GATE,), "up_proj": (_UP,), "down_proj": (_DOWN,)}
_STACKS: dict[str, Mapping[str, tuple[str, ...]]] = {
    "mixtral": {"w1": (_GATE,), "w3": (_UP,), "w2": (_DOWN,)},
    "gpt_oss": {"gate_up_proj": ("experts.gate_proj", "experts.up_proj"), "down_proj": ("experts.down_proj",)},
}
_EXPERT = re.compile(r"(?P<parent>.*)\.experts\.(?P<index>\d+)\.(?P<leaf>\w+)(?P<suffix>(\.\w+)?)")
_EXPERT_BIASES = re.compile(r"(?P<parent>.*)\.experts\.(?P<leaf>\w+)_bias")  # [experts, outputs]
_STACK = re.compile(r"(?P<parent>.*)\.(?P<stack>(switch_mlp|experts)\.(gate|up|down)_proj)(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class Names:
    """The mapping between transformers' tensors and mlx-lm's, for one language model."""

    model_type: str
    experts: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        return cls(config["model_type"], config.get("num_experts") or config.get("num_local_experts") or 0)

    def wrapped(self, config: dict[str, Any]) -> dict[str, Any]:
        """The language model's config as mlx-lm takes it."""
        if self.model_type not in _WRAPPERS:
            return config
        kind, wrapper = _WRAPPERS[self.model_type]
        shared = {key: config[key] for key in ("eos_token_id", "tie_word_embeddings")}
        return {"model_type": kind, "architectures": [wrapper], **shared, "text_config": config}

    def stored(self, name: str) -> list[str]:
        """The stored names of a module or a tensor: one, or two if its outputs alternate between them."""
        name = PREFIX + name if self.model_type in _WRAPPERS else name
        if not (expert := _EXPERT.fullmatch(name) or _EXPERT_BIASES.fullmatch(name)):
            return [name]
        suffix = expert.groupdict().get("suffix", ".bias")
        return [f"{expert['parent']}.{stack}{suffix}" for stack in self._stacks.get(expert["leaf"], [expert["leaf"]])]

    def stored_as(self, name: str) -> tuple[str, int]:
        return self.stored(name)[0], int(expert["index"]) if (expert := _EXPERT.fullmatch(name)) else 0

    def rewrite(self, name: str) -> Rewrite | None:
        if len(self.stored(name)) == 2:
            return Rewrite(split=Split((1, 1), axis=1 if name.endswith("_bias") else 0))
        return Rewrite(offset=1) if self.model_type in _WRAPPERS and _OFFSET_NORM.fullmatch(name) else None

    def located(self, tensors: Mapping[str, Location]) -> dict[str, Location]:
        """A folder's language model, under transformers' names. Each expert's matrix is a tensor of its own."""
        pieces: dict[str, dict[str, Location]] = {}
        for stored, whole in tensors.items():
            for name, piece in self._held_in(stored, whole):
                pieces.setdefault(name, {})[stored] = piece
        return {name: self._joined(name, found) for name, found in pieces.items() if not is_tower(name)}

    def _held_in(self, stored: str, whole: Location) -> list[tuple[str, Location]]:
        name, spec = stored.removeprefix(PREFIX), whole.spec
        stack = _STACK.fullmatch(name)
        leaf = next((leaf for leaf, stacks in self._stacks.items() if stack and stack["stack"] in stacks), None)
        if not (stack and leaf):
            return [(name, whole.part(_with_axes_swapped(spec)) if name.endswith(_CONVOLUTION) else whole)]
        if len(spec.shape) < 2 or spec.shape[0] != self.experts or not spec.size:
            raise InputError(f"{stored:.80} is {spec}, and no stack of config.json's experts. {FETCH_AGAIN}")
        experts, one = f"{stack['parent']}.experts", Spec(spec.dtype, spec.shape[1:])
        if stack["suffix"] == ".global_scale":
            raise InputError(f"lowbit reads no experts with global scales, as in {stored:.80}. Use the original model.")
        if stack["suffix"] == ".bias":
            return [(f"{experts}.{leaf}_bias", whole)]
        return [
            (f"{experts}.{i}.{leaf}{stack['suffix']}", whole.part(one, i * one.nbytes)) for i in range(self.experts)
        ]

    def _joined(self, name: str, found: Mapping[str, Location]) -> Location:
        rewrite, (first, *_) = self.rewrite(name), found.values()
        if not (rewrite and rewrite.split):
            return replace(first, rewrite=rewrite)
        halves = self.stored(name)
        if found.keys() != {*halves} or len({piece.spec for piece in found.values()}) > 1:
            raise InputError(f"{' and '.join(halves):.200} must both be stored, and alike. {FETCH_AGAIN}")
        spec = _resized(first.spec, rewrite.split.axis, 2)
        return replace(first, spec=spec, rewrite=rewrite, pieces=tuple(found[half] for half in halves))

    @property
    def _stacks(self) -> Mapping[str, tuple[str, ...]]:
        return _STACKS.get(self.model_type, _USUAL_STACKS)


@dataclass(frozen=True, kw_only=True)
class MLXLayout(Layout):
    names: Names

    def place(self, name: str, spec: Spec, group: dict[str, Spec]) -> Part:
        stored, rewrite = self.names.stored(name), self.names.rewrite(name)
        if not (rewrite and rewrite.split):
            return Part.appended(group, stored[0], spec, rewrite)
        pieces = tuple(Part.appended(group, whole, _resized(spec, rewrite.split.axis, 0.5)) for whole in stored)
        return replace(pieces[0], spec=spec, rewrite=rewrite, pieces=pieces)

    def shards(self, groups: Iterable[Mapping[str, Spec]]) -> Sequence[Shard]:
        return super().shards({name: self._shaped(name, spec) for name, spec in group.items()} for group in groups)

    def _shaped(self, stored: str, spec: Spec) -> Spec:
        """The shape in the header. No byte moves, since a stack's experts lie end to end."""
        if _STACK.fullmatch(stored) and not stored.endswith(".bias"):
            return Spec(spec.dtype, (self.names.experts, spec.shape[0] // self.names.experts, spec.shape[1]))
        return _with_axes_swapped(spec) if stored.endswith(_CONVOLUTION) else spec


def _resized(spec: Spec, axis: int, factor: float) -> Spec:
    return Spec(spec.dtype, tuple(int(side * factor) if i == axis else side for i, side in enumerate(spec.shape)))


def _with_axes_swapped(convolution: Spec) -> Spec:
    """[channels, 1, kernel] and [channels, kernel, 1] have the same bytes."""
    return Spec(convolution.dtype, (*convolution.shape[:1], *convolution.shape[:0:-1]))
