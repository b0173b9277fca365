"""A model with a PEFT LoRA adapter merged into it. Nothing is computed until a matrix is read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from lowbit.checkpoint.data import read, same_bytes
from lowbit.checkpoint.folder import Checkpoint, Origin, open_checkpoint
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.manifest import read_manifest
from lowbit.checkpoint.names import ADAPTER_CONFIG, MANIFEST, absolute
from lowbit.errors import InputError
from lowbit.models.matrix import (
    EXPERT_NAME,
    ExpertLora,
    Lora,
    Merged,
    StackLora,
    TrainedTokens,
    Update,
    rows_of_part,
    spelling_of,
)
from lowbit.models.roles import Role
from lowbit.models.stored import StoredModel
from lowbit.reporting.wording import some
from lowbit.sources import container_of, open_model
from lowbit.sources.peft import MERGE_WITH_PEFT, open_adapter, read_lora_config, with_adapter

if TYPE_CHECKING:
    from lowbit.models.skeleton import Skeleton

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector|B\.bias)(\.weight)?")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_CLASSIFIERS = {"SEQ_CLS": "SEQUENCE", "TOKEN_CLS": "TOKEN"}  # by `task_type`
EQUALIZED = "equalized"  # among the `source_schemes` of a manifest
_OWN_BASE = "Give the model that the adapter was trained on."


def open_source(origin: Origin) -> StoredModel:
    """The model, with its adapter merged if it has one."""
    try:
        base = open_model(open_checkpoint(origin.folder, origin.files))
    except InputError as error:
        if origin.adapter is None:
            raise
        remedy = (
            f"Give another copy of it as the model, with --adapter {origin.adapter.hub_id or origin.adapter.folder}."
        )
        raise InputError(*error.problems, f"That model is the adapter's base. {remedy}") from None
    return merge_adapter(container_of(base.checkpoint).as_source(base), origin)


def merge_adapter(base: StoredModel, origin: Origin) -> StoredModel:
    if origin.adapter is None:
        return base
    adapter = open_adapter(origin.adapter.folder)
    if was_equalized(base.checkpoint) and not _names_as_base(adapter, origin):
        name = origin.hub_id or origin.folder
        raise InputError(
            f"{name} was equalized, which rescales its layers, so an adapter that was trained on other weights would "
            f"merge wrongly. Give the model that it was trained on, with --adapter {adapter.folder}. If that is this "
            f"very model, set base_model_name_or_path in {ADAPTER_CONFIG} to {name}."
        )
    return _Merger(base, adapter).merged()


def was_equalized(checkpoint: Checkpoint) -> bool:
    """Whether lowbit's record shows that these weights were equalized, or any that they were made from."""
    is_one_file = checkpoint.folder.is_file()  # a GGUF
    if not (path := (checkpoint.folder.parent if is_one_file else checkpoint.folder) / MANIFEST).is_file():
        return False
    manifest = read_manifest(path)
    is_listed = not is_one_file or checkpoint.folder.name in manifest.files
    return is_listed and (manifest.equalized or EQUALIZED in manifest.source_schemes)


def _names_as_base(adapter: Checkpoint, base: Origin) -> bool:
    name = adapter.config.get("base_model_name_or_path")
    return bool(name) and isinstance(name, str) and (name == base.hub_id or absolute(name) == base.folder)


class _Merger:
    """Maps each of an adapter's tensors to the base's. A tensor with no match is an error, and is never skipped."""

    def __init__(self, base: StoredModel, adapter: Checkpoint) -> None:
        self.base, self.adapter, self.settings = base, adapter, read_lora_config(adapter)
        self.where = f"The adapter {adapter.folder}"
        self.specs = base.specs()
        self.factors: dict[str, dict[str, Location]] = {}  # by the adapter's name for their module
        self.saved: dict[str, Location] = {}  # whole tensors, of `modules_to_save`, biases and embeddings
        self.tokens: dict[str, Location] = {}  # the rows of `trainable_token_indices`, by module
        for key, location in adapter.tensors.items():
            name = key.removeprefix("base_model.model.")
            if location.spec.dtype not in FLOATS and (name not in self.specs or location.spec != self.specs[name]):
                raise InputError(f"{self.where} holds {key} as {location.spec}. Save it in bf16, fp16 or fp32.")
            if found := _FACTOR.fullmatch(name):
                self.factors.setdefault(found["module"], {})[found["part"]] = location
            elif name.endswith(_TOKENS):
                self.tokens[name.removesuffix(_TOKENS)] = location
            elif ".original_module." not in name:  # the frozen original of a trained copy
                self.saved[re.sub(r"\.(base_layer|modules_to_save|token_adapter)(?=\.)", "", name)] = location
        if task := _CLASSIFIERS.get(str(adapter.config.get("task_type"))):
            self.base = _as_classifier(base, task, self.saved)
            self.specs = self.base.specs()
        self.survey = self.base.survey()

    def merged(self) -> StoredModel:
        base = self.base
        if not self.adapter.tensors:
            raise InputError(f"{self.where} holds no tensors. Save it again, with its weights gathered.")
        if base.ternary.master_weights or any(layer.scheme.is_ternary for layer in base.layers.values()):
            raise InputError("A ternary model's rounding would erase a merged adapter. Leave the adapter out.")
        stacks = {module: found for module in self.factors if (found := self._stack_of(module))}
        singles = [module for module in self.factors if module not in stacks]
        stored_names = self._stored_names([*(f"{module}.weight" for module in (*singles, *self.tokens)), *self.saved])
        saved = {stored_names[name]: location for name, location in self.saved.items()}
        adapted = {stored_names[f"{module}.weight"]: module for module in singles}
        tokens = {stored_names[f"{module}.weight"]: module for module in self.tokens}
        origins = {name: name for name in self.specs}  # each tensor of the result -> the base's that it starts from
        config = self._resized(self._retied(base.config, origins, saved, adapted, tokens), saved)
        experts = self._expert_loras(stacks)

        layers, plain, matrices = dict(base.layers), dict(base.plain), dict(base.matrices)
        for name in dict.fromkeys([*saved, *adapted, *tokens, *experts, *(n for n in origins if n not in self.specs)]):
            module, old, whole = name.removesuffix(".weight"), self.specs[origins[name]], saved.get(name)
            if whole and (module == name or len(old.shape) != 2):
                plain[name] = whole
                continue
            spec = Spec(old.dtype, whole.spec.shape) if whole else old
            start = partial(read, whole) if whole else partial(base.matrix, origins[name].removesuffix(".weight"))
            updates: list[Update] = [self._trained_tokens(tokens[name], spec)] if name in tokens else []
            updates += [self._lora(adapted[name], name, spec)] if name in adapted else []
            matrices[module] = Merged(start, spec, (*updates, *experts.get(name, ())))
            plain.pop(name, None)
            layers.pop(module, None)
        return replace(
            base,
            checkpoint=with_adapter(base.checkpoint, self.adapter),
            declared=replace(base.declared, config=config),
            layers=layers,
            plain=plain,
            matrices=matrices,
            bias_updates=self._bias_updates(adapted),
        )

    def _stack_of(self, module: str) -> tuple[str, str] | None:
        """If these LoRA factors update a stack of experts: the experts' module in transformers, and its parameter.

        PEFT wraps the module once for each targeted parameter, so that the first has the most `.base_layer`s.
        """
        owner, depth = re.subn(r"\.base_layer", "", module)
        if not self.settings.target_parameters or self._skeleton is None:
            return None
        path = (self._skeleton.destination(self._in_model(f"{owner}.down_proj"))[0] or "").rpartition(".")[0]
        if path not in self._skeleton.experts:
            return None
        parameters = (name for name, _ in self._skeleton.model.get_submodule(path).named_parameters(recurse=False))
        targeted = [name for name in parameters if self.settings.targets(f"{owner}.{name}")]
        return (path, targeted[-1 - depth]) if depth < len(targeted) else None

    def _expert_loras(self, stacks: Mapping[str, tuple[str, str]]) -> dict[str, tuple[Update, ...]]:
        """The update of each expert's tensor."""
        if not stacks or self._skeleton is None:
            return {}
        skeleton, loras = self._skeleton, {}
        # PEFT reads a stack as inputs x outputs if its module is transposed. Older releases did so for every stack.
        stated = {m: getattr(skeleton.model.get_submodule(p), "is_transposed", False) for m, (p, _) in stacks.items()}
        shapes = {m: skeleton.state[".".join(stack)].shape for m, stack in stacks.items()}
        is_older = any(not self._fits_stack(m, shapes[m], stated[m]) for m in stacks)
        for module, (path, parameter) in stacks.items():
            if not self._fits_stack(module, shapes[module], transposed := stated[module] or is_older):
                raise InputError(f"{self.where} has factors for {module} that do not fit its {parameter}. {_OWN_BASE}")
            a, b, layout = self.factors[module]["A"], self.factors[module]["B"], skeleton.experts[path]
            name = f"{module.replace('.base_layer', '')}.{parameter}"
            scale = self.settings.scale(name, a.spec.shape[0] // layout.count)
            loras[path, parameter] = StackLora(a, b, scale, layout.count, transposed != layout.transposed)
        updates: dict[str, tuple[Update, ...]] = {}
        for name, spec in self.specs.items():
            if (expert := EXPERT_NAME.match(name)) and (owner := skeleton.experts_of(name)):
                layout, names = skeleton.experts[owner], spelling_of(expert["leaf"], skeleton.family)
                for parameter, leaves in layout.leaves(names).items() if names else ():
                    if expert["leaf"] in leaves and (lora := loras.get((owner, parameter))):
                        rows = rows_of_part(
                            leaves.index(expert["leaf"]), len(leaves), spec.shape[0], layout.interleaved
                        )
                        updates[name] = (ExpertLora(lora, int(expert["index"]), rows),)
        placed = {update.stack for (update,) in updates.values() if isinstance(update, ExpertLora)}
        if lost := [".".join(stack) for stack, lora in loras.items() if lora not in placed]:
            raise InputError(f"{self.where} changes {some(lost, 1)}, which lowbit cannot split. {MERGE_WITH_PEFT}")
        return updates

    def _fits_stack(self, module: str, shape: Sequence[int], transposed: bool) -> bool:
        shapes = {part: location.spec.shape for part, location in self.factors[module].items()}
        if len(shape) != 3 or len(shapes.get("A", ())) != 2:
            return False
        (outputs, inputs), ranks = reversed(shape[1:]) if transposed else shape[1:], shapes["A"][0]
        return ranks > 0 and ranks % shape[0] == 0 and shapes == {"A": (ranks, inputs), "B": (outputs, ranks)}

    def _trained_tokens(self, module: str, spec: Spec) -> TrainedTokens:
        indices, values = self.settings.tokens(module), self.tokens[module]
        if values.spec.shape != (len(indices), *spec.shape[1:]) or not all(0 <= i < spec.shape[0] for i in indices):
            raise InputError(
                f"{self.where} has trained rows {list(values.spec.shape)} for {module}, which do not fit its "
                f"trainable_token_indices and the model's {list(spec.shape)}. {_OWN_BASE}"
            )
        return TrainedTokens(tuple(indices), values)

    def _bias_updates(self, adapted: Mapping[str, str]) -> dict[str, tuple[Location, float]]:
        updates = {}
        for tensor, module in adapted.items():
            if update := self.factors[module].get("B.bias"):
                name = f"{tensor.removesuffix('.weight')}.bias"
                if name not in self.specs or self.specs[name].shape != update.spec.shape:
                    raise InputError(
                        f"{self.where} gives {module} a bias (lora_bias), which the model has no place for, so nothing "
                        "can merge it. Compress the base alone, and load the adapter on top of the result."
                    )
                updates[name] = update, self.settings.scale(module, self.factors[module]["A"].spec.shape[0])
        return updates

    def _stored_names(self, names: list[str]) -> dict[str, str]:
        """The checkpoint's name for each tensor. An adapter uses the names that the model had in memory."""
        stored_names = {name: name if name in self.specs else self._renamed(name) for name in names}
        if lost := [name for name, stored in stored_names.items() if stored is None]:
            raise InputError(
                f"{self.where} has tensors for {some(lost)}, which {self.base.checkpoint.folder} has no place for. "
                f"{_OWN_BASE} If this is it: {MERGE_WITH_PEFT}"
            )
        placed = {name: stored for name, stored in stored_names.items() if stored}
        modules = [self.survey.modules[stored] for stored in placed.values() if stored in self.survey.modules]
        if converted := [module.name for module in modules if module.converted and module.role != Role.EXPERT]:
            raise InputError(f"{self.where} changes {some(converted, 1)}, which loading rearranges. {MERGE_WITH_PEFT}")
        return placed

    def _renamed(self, name: str) -> str | None:
        if self._skeleton is None:
            return name if name in self._ties else None
        parameter, converted = self._skeleton.destination(self._in_model(name))
        if parameter is None or converted:
            return None
        return self._stored.get(parameter) or (parameter if parameter in self._ties else None)

    def _in_model(self, name: str) -> str:
        """The name in the full model, since a multimodal model's adapter may come from its text-only class."""
        nested = re.sub(r"^model\.", "model.language_model.", name)
        return nested if self._skeleton and nested in self._skeleton.state else name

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
        self,
        config: dict[str, Any],
        origins: dict[str, str],
        saved: dict[str, Location],
        adapted: Mapping[str, str],
        tokens: dict[str, str],
    ) -> dict[str, Any]:
        """The config, untied if the adapter makes tied weights differ. Updates `origins`, `saved` and `tokens`."""
        tied = {*self._ties, *self._ties.values()}
        differ = not tied.isdisjoint(adapted)
        for copy, original in self._ties.items():
            for one, other in ((copy, original), (original, copy)):
                if one in saved and other not in saved and not self.settings.trains_a_copy(one.rpartition(".")[0]):
                    saved[other] = saved[one]
            differ |= copy in tokens
            if original in tokens:
                tokens.setdefault(copy, tokens[original])
            if copy in saved or original in saved:
                differ |= not ({copy, original} <= saved.keys() and same_bytes(saved[copy], saved[original]))
        if differ and config.get("is_encoder_decoder"):  # there the flag also decides how outputs are scaled
            raise InputError(f"{self.where} trains an encoder-decoder's tied weights. {MERGE_WITH_PEFT}")
        if differ:
            origins |= {copy: original for copy, original in self._ties.items() if copy not in self.specs}
            return _with_value(config, "tie_word_embeddings", False) | {"tie_word_embeddings": False}
        for copy in self._ties.keys() - self.specs.keys():
            saved.pop(copy, None)
            tokens.pop(copy, None)
        return config

    def _resized(self, config: dict[str, Any], saved: Mapping[str, Location]) -> dict[str, Any]:
        """The config, with a new `vocab_size` if training added tokens. Any other change of shape is an error."""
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
        if odd := min((parts.keys() - {"B.bias"}) ^ {*needed}, default=None):
            raise InputError(f"{self.where} and its config disagree on whether {module} has lora_{odd}. Save it again.")
        a, b, magnitude = parts[needed[0]], parts[needed[1]], parts.get("magnitude_vector")
        if len(spec.shape) != 2 or spec.dtype not in FLOATS:
            raise InputError(f"{self.where} changes {module}, which is no matrix of floats. {MERGE_WITH_PEFT}")
        # As in PEFT, the layer's class decides. fan_in_fan_out counts only where the class is unknown.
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
        key = f"{module}.weight" if self.settings.targets(f"{module}.weight") else module
        return Lora(a, b, self.settings.scale(key, rank), magnitude, transposed)


def _as_classifier(base: StoredModel, task: str, saved: Mapping[str, Location]) -> StoredModel:
    """The base in the class that PEFT loads it into, with the adapter's new head in place of its own."""
    from transformers.models.auto import modeling_auto

    from lowbit.models.skeleton import Skeleton

    classes = getattr(modeling_auto, f"MODEL_FOR_{task}_CLASSIFICATION_MAPPING_NAMES")
    kind = classes.get(str(base.config.get("model_type")))
    head = {name: location for name, location in saved.items() if re.match(r"(score|classifier)\.", name)}
    last = next((x.spec.shape for name, x in head.items() if re.fullmatch(r"\w+(\.out_proj)?\.weight", name)), ())
    if not (kind and last) or kind in (base.config.get("architectures") or ()) or base.survey().guessed:
        return base
    config = {key: value for key, value in base.config.items() if key not in ("id2label", "label2id", "num_labels")}
    config |= {"architectures": [kind], "id2label": {str(i): f"LABEL_{i}" for i in range(last[0])}}
    skeleton = Skeleton(config)
    unused = {name for name in base.specs() if not (skeleton.conversion(name) or skeleton.experts_of(name))}
    return replace(
        base,
        declared=replace(base.declared, config=config),
        layers={name: layer for name, layer in base.layers.items() if f"{name}.weight" not in unused},
        plain={name: location for name, location in base.plain.items() if name not in unused} | head,
        matrices={name: matrix for name, matrix in base.matrices.items() if f"{name}.weight" not in unused},
    )


def _with_value(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The config with a key of the language model changed, wherever it is stated."""
    changed = {name: value if name == key else old for name, old in config.items()}
    if isinstance(text := config.get("text_config"), dict):
        changed["text_config"] = text | {key: value}
    return changed
