"""A model with a PEFT LoRA adapter merged into it. Nothing is computed until a matrix is read."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from lowbit.checkpoint.adapter import open_adapter, with_adapter
from lowbit.checkpoint.data import read, same_bytes
from lowbit.checkpoint.folder import Checkpoint, open_checkpoint
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.locate import Origin
from lowbit.errors import InputError
from lowbit.models.merged import Lora, Merged
from lowbit.models.roles import Role
from lowbit.reporting.wording import some
from lowbit.sources.adapter_config import MERGE_WITH_PEFT, read_lora_config
from lowbit.sources.model import StoredModel, open_model

if TYPE_CHECKING:
    from lowbit.models.skeleton import Skeleton

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)(\.weight)?")
_OWN_BASE = "Give the model that the adapter was trained on."


def open_source(origin: Origin) -> StoredModel:
    """The model, with its adapter merged if it has one."""
    base = open_model(open_checkpoint(origin.folder, origin.files))
    return _Merger(base, open_adapter(origin.adapter.folder)).merged() if origin.adapter else base


class _Merger:
    """Finds each of the adapter's tensors its place. One that has none is an error, and is never left out."""

    def __init__(self, base: StoredModel, adapter: Checkpoint) -> None:
        self.base, self.adapter, self.settings = base, adapter, read_lora_config(adapter)
        self.where = f"The adapter {adapter.folder}"
        self.specs, self.survey = base.specs(), base.survey()
        self.factors: dict[str, dict[str, Location]] = {}  # by the adapter's name for their module
        self.saved: dict[str, Location] = {}  # whole tensors, of `modules_to_save`, biases and embeddings
        for key, location in adapter.tensors.items():
            name = key.removeprefix("base_model.model.")
            if location.spec.dtype not in FLOATS and (name not in self.specs or location.spec != self.specs[name]):
                raise InputError(f"{self.where} holds {key} as {location.spec}. Save it in bf16, fp16 or fp32.")
            if found := _FACTOR.fullmatch(name):
                self.factors.setdefault(found["module"], {})[found["part"]] = location
            elif ".original_module." not in name:  # the frozen twin of a trained copy
                self.saved[re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)] = location

    def merged(self) -> StoredModel:
        base = self.base
        if not self.adapter.tensors:
            raise InputError(f"{self.where} holds no tensors. Save it again, with its weights gathered.")
        if base.bitnet.master_weights or any(layer.scheme.is_ternary for layer in base.layers.values()):
            raise InputError("A ternary model's rounding would erase a merged adapter. Leave the adapter out.")
        homes = self._homes([*(f"{module}.weight" for module in self.factors), *self.saved])
        saved = {homes[name]: location for name, location in self.saved.items()}
        adapted = {homes[f"{module}.weight"]: module for module in self.factors}
        origins = {name: name for name in self.specs}  # each tensor of the result -> the base's that it starts from
        config = self._resized(self._retied(base.config, origins, saved, adapted), saved)

        layers, plain, matrices = dict(base.layers), dict(base.plain), dict(base.matrices)
        for name in dict.fromkeys([*saved, *adapted, *(n for n in origins if n not in self.specs)]):
            module, old, whole = name.removesuffix(".weight"), self.specs[origins[name]], saved.get(name)
            if whole and (module == name or len(old.shape) != 2):
                plain[name] = whole
                continue
            spec = Spec(old.dtype, whole.spec.shape) if whole else old
            start = partial(read, whole) if whole else partial(base.matrix, origins[name].removesuffix(".weight"))
            lora = self._lora(adapted[name], name, spec) if name in adapted else None
            matrices[module] = Merged(start, spec, lora)
            plain.pop(name, None)
            layers.pop(module, None)
        return replace(
            base,
            checkpoint=with_adapter(base.checkpoint, self.adapter),
            declared=replace(base.declared, config=config),
            layers=layers,
            plain=plain,
            matrices=matrices,
        )

    def _homes(self, names: list[str]) -> dict[str, str]:
        """The checkpoint's name for each tensor. An adapter uses the names that the model had in memory."""
        homes = {name: name if name in self.specs else self._renamed(name) for name in names}
        if lost := [name for name, home in homes.items() if home is None]:
            raise InputError(
                f"{self.where} has tensors for {some(lost)}, which {self.base.checkpoint.folder} has no place for. "
                f"{_OWN_BASE} If this is it: {MERGE_WITH_PEFT}"
            )
        placed = {name: home for name, home in homes.items() if home}
        modules = [self.survey.modules[home] for home in placed.values() if home in self.survey.modules]
        if converted := [module.name for module in modules if module.converted and module.role != Role.EXPERT]:
            raise InputError(f"{self.where} changes {some(converted, 1)}, which loading rearranges. {MERGE_WITH_PEFT}")
        return placed

    def _renamed(self, name: str) -> str | None:
        if self._skeleton is None:
            return name if name in self._ties else None
        parameter, converted = self._skeleton.destination(name)
        if parameter is None or converted:
            return None
        return self._stored.get(parameter) or (parameter if parameter in self._ties else None)

    @cached_property
    def _skeleton(self) -> "Skeleton | None":
        if self.survey.guessed:
            return None
        from lowbit.models.skeleton import Skeleton

        return Skeleton(self.base.config)

    @cached_property
    def _stored(self) -> dict[str, str]:
        """Each parameter that is stored whole -> its name in the checkpoint."""
        assert self._skeleton
        places = ((self._skeleton.destination(name), name) for name in self.specs)
        return {parameter: name for (parameter, converted), name in places if parameter and not converted}

    @cached_property
    def _ties(self) -> dict[str, str]:
        """Each tied tensor, stored or not -> the stored one whose values it has."""
        if self.survey.llama_like or self._skeleton is None:
            embeddings = [f"{name}.weight" for name in self.survey.names(Role.EMBEDDING)]
            heads = [f"{name}.weight" for name in self.survey.unstored]
            return dict.fromkeys(heads, embeddings[0]) if len(embeddings) == 1 else {}
        ties = {}
        for pair in self._skeleton.model.all_tied_weights_keys.items():
            copy, original = pair if pair[1] in self._stored else pair[::-1]
            if original in self._stored:
                ties[self._stored.get(copy, copy)] = self._stored[original]
        return ties

    def _retied(
        self, config: dict[str, Any], origins: dict[str, str], saved: dict[str, Location], adapted: Mapping[str, str]
    ) -> dict[str, Any]:
        """Tied weights stay tied unless the adapter makes them differ. It updates `origins` and `saved`."""
        tied = {*self._ties, *self._ties.values()}
        differ = not tied.isdisjoint(adapted)
        for copy, original in self._ties.items():
            for one, other in ((copy, original), (original, copy)):
                if one in saved and other not in saved and not self.settings.trains_a_copy(one.rpartition(".")[0]):
                    saved[other] = saved[one]
            if copy in saved or original in saved:
                differ |= not ({copy, original} <= saved.keys() and same_bytes(saved[copy], saved[original]))
        if differ and config.get("is_encoder_decoder"):  # there the flag also decides how outputs are scaled
            raise InputError(f"{self.where} trains an encoder-decoder's tied weights. {MERGE_WITH_PEFT}")
        if differ:
            origins |= {copy: original for copy, original in self._ties.items() if copy not in self.specs}
            return _with_value(config, "tie_word_embeddings", False) | {"tie_word_embeddings": False}
        for copy in self._ties.keys() - self.specs.keys():
            saved.pop(copy, None)
        return config

    def _resized(self, config: dict[str, Any], saved: Mapping[str, Location]) -> dict[str, Any]:
        """Training may have added tokens. Any other change of shape means another base."""
        vocabulary = (config.get("text_config") or config).get("vocab_size")
        for name, location in saved.items():
            old, new = self.specs[name if name in self.specs else self._ties[name]].shape, location.spec.shape
            if old != new and not (len(old) == len(new) and old[:1] == (vocabulary,) and old[1:] == new[1:]):
                raise InputError(f"{self.where} has {name} as {list(new)}, and the model as {list(old)}. {_OWN_BASE}")
            if old != new:
                config = _with_value(config, "vocab_size", new[0])
        return config

    def _lora(self, module: str, tensor: str, spec: Spec) -> Lora:
        parts, found = self.factors[module], self.survey.modules.get(tensor)
        prefix = "embedding_" if "embedding_A" in parts else ""
        needed = [f"{prefix}A", f"{prefix}B", *(["magnitude_vector"] if self.settings.use_dora else [])]
        if parts.keys() != {*needed}:
            odd = min(parts.keys() ^ {*needed})
            raise InputError(f"{self.where} and its config disagree on whether {module} has lora_{odd}. Save it again.")
        a, b, magnitude = parts[needed[0]], parts[needed[1]], parts.get("magnitude_vector")
        if len(spec.shape) != 2 or spec.dtype not in FLOATS:
            raise InputError(f"{self.where} changes {module}, which is no matrix of floats. {MERGE_WITH_PEFT}")
        # PEFT, too, goes by a layer's class, whatever fan_in_fan_out says.
        role = found.role if found else Role.HEAD
        stated = self.survey.guessed and self.settings.fan_in_fan_out and role != Role.HEAD
        transposed = bool(prefix or role == Role.TRANSPOSED or stated)
        outputs, inputs = reversed(spec.shape) if transposed else spec.shape
        rank = a.spec.size // max(inputs, 1)
        fits = rank and (a.spec.shape, b.spec.shape) == ((rank, inputs), (outputs, rank))
        if not fits or (magnitude and magnitude.spec.size != outputs):
            raise InputError(
                f"{self.where} has factors {list(b.spec.shape)} and {list(a.spec.shape)} for {module}, which has "
                f"{outputs} outputs and {inputs} inputs. {_OWN_BASE}"
            )
        return Lora(a, b, self.settings.scale(module, rank), magnitude, transposed)


def _with_value(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The config with a key of the language model changed, wherever it is stated."""
    changed = {name: value if name == key else old for name, old in config.items()}
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = text | {key: value}
    return changed
