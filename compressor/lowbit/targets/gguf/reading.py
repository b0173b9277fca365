"""Read a GGUF as a model: the config that its keys stand for, and its tensors under transformers' names."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint.config import checked_config
from lowbit.checkpoint.data import read
from lowbit.checkpoint.files import parse_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.gguf import Blocks
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.rewrite import Rewrite
from lowbit.errors import InputError
from lowbit.formats.gguf import GGUFBlocks, scheme_of
from lowbit.models.families import REORIENTED
from lowbit.models.stored import Declared, loaded_dtype
from lowbit.models.survey import survey
from lowbit.quant.scheme import Layer
from lowbit.reporting.wording import some
from lowbit.targets.gguf.architectures import architecture_of
from lowbit.targets.gguf.hyperparameters import from_config, is_same, to_config
from lowbit.targets.gguf.rope import ROPE_TENSORS
from lowbit.targets.gguf.settings import POOLING, BadKey, Keys
from lowbit.targets.gguf.tensors import Place, TensorMap, is_float32, model_shape

OWN_CONFIG = "lowbit.config"  # the source's config.json, so that `decompress` gives back the same kind of model
_LONGEST_ROPE = 4096
_AGAIN = "Convert the model again, or use the original."


def read_model(checkpoint: Checkpoint) -> Declared:
    path = checkpoint.files[checkpoint.shards[0]]
    if checkpoint.config.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path} is one part of a split GGUF. Join the parts with 'llama-gguf-split --merge'.")
    try:
        keys = keys_of(checkpoint)
        config = _config_of(checkpoint, keys, path)
        naming = architecture_of(config).naming
        names = TensorMap(naming, keys)
        found = dict(_located(checkpoint.tensors, names, path))
    except BadKey as error:
        raise InputError(f"{path} has {error}, which lowbit cannot read. {_AGAIN}") from None
    config |= {REORIENTED: True} if naming.reoriented else {}
    dtype, tensors, layers, specs = loaded_dtype(config, torch.float32), {}, [], {}
    for name, location in found.items():
        specs[name] = Spec(dtype, _shape(location.spec))
        if isinstance(spec := location.spec, Blocks):
            module = name.removesuffix(".weight")
            layers.append(Layer(module, spec.shape[0], spec.columns, dtype, scheme_of(spec.type), GGUFBlocks.name))
            name = f"{module}.blocks"
        tensors[name] = location
    _check_complete(config, specs, names, path)
    return Declared(config, tensors, layers)


def keys_of(checkpoint: Checkpoint) -> Keys:
    metadata, tensors = checkpoint.config, checkpoint.tensors
    keys = Keys(architecture := str(metadata.get("general.architecture")), tensors=tensors.keys())
    if table := tensors.get("token_embd.weight"):
        keys.values["vocab_size"] = table.spec.shape[0]
    keys.values |= {k.partition(".")[2]: value for k, value in metadata.items() if k.startswith(f"{architecture}.")}
    ropes = {name: tensors[name] for name in ROPE_TENSORS if name in tensors}
    keys.vectors |= {name: read(x).flatten().tolist() for name, x in ropes.items() if x.spec.size <= _LONGEST_ROPE}
    return keys


def _config_of(checkpoint: Checkpoint, keys: Keys, path: Path) -> dict[str, Any]:
    """The source's own config if the file still agrees with it, since llama.cpp goes by the keys alone."""
    metadata, specs = checkpoint.config, [location.spec for location in checkpoint.tensors.values()]
    config = to_config(keys) | {"dtype": "bfloat16"}
    config |= {f"{end}_token_id": metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")}
    if types := checkpoint.tensors.get("token_types.weight"):
        config["type_vocab_size"] = types.spec.size // types.spec.shape[-1]
    if isinstance(text := metadata.get(OWN_CONFIG), str):
        with contextlib.suppress(InputError):
            own = checked_config(parse_json(text, OWN_CONFIG), path)
            if _agree(ours := from_config(own), keys):
                config = (
                    own | ours.changed | ({"tie_word_embeddings": False} if "output.weight" in keys.tensors else {})
                )
    if specs and not any(isinstance(spec, Blocks) for spec in specs):  # or loading would round F16 weights to bf16
        config["dtype"] = str(max(specs, key=lambda spec: spec.size).dtype).removeprefix("torch.")
    return checked_config(config, path)


def _agree(ours: Keys, found: Keys) -> bool:
    a, b = ({k: v for k, v in (x.values | x.vectors).items() if k != POOLING} for x in (ours, found))
    return ours.architecture == found.architecture and a.keys() == b.keys() and all(is_same(a[k], b[k]) for k in a)


def _located(tensors: Mapping[str, Location], names: TensorMap, path: Path) -> Iterator[tuple[str, Location]]:
    """Each of the model's tensors. Every expert is one, and so is each pair that the file has in place of one."""
    stacks = dict(_matrices(tensors))
    unplaced = dict.fromkeys(name for name in stacks if name not in ROPE_TENSORS)
    for name, place in names.places():
        if not all(stored in unplaced for stored in place.names):
            continue
        try:
            for index, pieces in enumerate(zip(*(stacks[stored] for stored in place.names), strict=True)):
                yield name.format(index), _joined(pieces, names.rewrite(place), place)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            shapes = " and ".join(f"{stored} as {list(_shape(stacks[stored][0].spec))}" for stored in place.names)
            raise InputError(f"{path} has {shapes}, which does not fit its keys. {_AGAIN}") from None
        for stored in place.names:
            del unplaced[stored]
    if unplaced:
        listed = some(f"{name:.80}" for name in unplaced)
        raise InputError(
            f"{path} has {listed}, which lowbit cannot place in the model that its keys describe. {_AGAIN}"
        )


def _matrices(tensors: Mapping[str, Location]) -> Iterator[tuple[str, list[Location]]]:
    """Each stored tensor, or else each expert of a stack. A stack with both the gate and up matrices is two."""
    for name, whole in tensors.items():
        if not (name.endswith("_exps.weight") and len(whole.spec.shape) == 3):
            yield name, [whole]
            continue
        stacks = [name.replace("gate_up", side) for side in ("gate", "up")] if "gate_up" in name else [name]
        experts, rows, columns = whole.spec.shape
        one = replace(whole.spec, shape=(rows // len(stacks), columns))
        parts = [whole.part(one, i * one.nbytes) for i in range(experts * len(stacks))]
        yield from ((stack, parts[i :: len(stacks)]) for i, stack in enumerate(stacks))


def _joined(pieces: Sequence[Location], rewrite: Rewrite, place: Place) -> Location:
    """Packed pieces stay packed if only their rows have moved, and are otherwise decoded as they are read."""
    specs = [piece.spec for piece in pieces]
    shape = model_shape(rewrite, *map(_shape, specs))
    is_alike = len({replace(spec, shape=()) for spec in specs}) == 1
    stays_packed = rewrite.keeps_rows and len(shape) == 2 and not is_float32(place, shape)
    if is_alike and (stays_packed or not isinstance(specs[0], Blocks)):
        spec = replace(specs[0], shape=model_shape(rewrite, *(spec.shape for spec in specs)))
    else:
        spec = Spec(torch.float32, shape)
    if spec == specs[0] and rewrite == Rewrite() and not is_float32(place, shape):
        return pieces[0]
    return replace(pieces[0], spec=spec, rewrite=rewrite, pieces=tuple(pieces))


def _shape(spec: Spec) -> tuple[int, ...]:
    return (*spec.shape[:-1], spec.columns) if isinstance(spec, Blocks) else spec.shape


def _check_complete(config: Mapping[str, Any], specs: Mapping[str, Spec], names: TensorMap, path: Path) -> None:
    """transformers would fill a tensor that is absent at random."""
    found = survey({key: value for key, value in config.items() if key != "auto_map"}, specs)
    if found.unbuildable:
        raise InputError(f"transformers can build no model from the keys of {path}. {_AGAIN}")
    if found.misfits:
        stored = dict.fromkeys(place.names[0] if (place := names.place(name)) else name for name in found.misfits)
        raise InputError(f"{path} lacks {some(stored)} in the shape that its keys call for. {_AGAIN}")
