"""Whether stock transformers and sentence-transformers load a checkpoint, and what they need of one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.names import CARD
from lowbit.checkpoint.side_files import sentence_modules
from lowbit.formats import FORMATS
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, conv1d_among, experts_among
from lowbit.readers.evidence import covers
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import condensed, some

NAME = "transformers"
SENTENCE_TRANSFORMERS = "sentence-transformers"
REMEDY = "'lowbit decompress' gives a version that it loads"
READS_WEIGHT = "transformers reads its weight while loading, and a packed layer has none"
OTHER_SCHEME = "sentence-transformers takes one scheme for all layers, and another saves more"
_MOST_SPARED = 0.4  # the largest share of the weights that is left dense for the sake of transformers' loader
_SENTENCE_FILES = ("modules.json", "config_sentence_transformers.json")
_SENTENCE_CARD = re.compile(rb"""\nlibrary_name: +["']?sentence-transformers""")


def verdict(contents: Contents, notes: Sequence[str]) -> Reader:
    """transformers' verdict, from a dry run unless tests cover this kind. `notes` are shown if the model loads."""
    loads = Reader(name=NAME, loads=True, note="; ".join(notes))
    if contents.survey.llama_like and covers(contents, loads):
        return loads
    from lowbit.models.skeleton import UnknownModel
    from lowbit.readers.rehearsal import rehearse

    if contents.survey.guessed and "auto_map" in contents.config:
        note = "; ".join(["with trust_remote_code; lowbit never runs a checkpoint's code", *notes])
        return Reader(name=NAME, loads=True, note=note)
    try:
        rehearsal = rehearse(contents.config, contents.tensors, contents.layers)
    except UnknownModel as reason:
        return _refusal(str(reason))
    misreading = misreading_of(contents.layers, contents.survey)
    if rehearsal.error and misreading:
        return _refusal(f"the config makes it raise, since it {misreading}; {REMEDY}")
    if rehearsal.error:
        return _refusal(f"it raises: {rehearsal.error}" + ("" if contents.survey.guessed else f"; {REMEDY}"))
    if random := [name for name in rehearsal.random if not re.search(r"(^|\.)pooler\.", name)]:  # the source had none
        left = some(condensed(random), 1)
        return _refusal(f"it loads silently wrong, with {left} left random; {REMEDY}", silently_wrong=True)
    if misreading:
        return _refusal(f"it loads silently wrong, and {misreading}; {REMEDY}", silently_wrong=True)
    return loads.model_copy(update={"evidence": "checked"})


def _refusal(note: str, silently_wrong: bool = False) -> Reader:
    return Reader(name=NAME, loads=False, silently_wrong=silently_wrong, note=note, evidence="checked")


def misreading_of(layers: Sequence[Layer], survey: Survey) -> str | None:
    """How transformers would silently misread some of `layers`, under any config. None if it would not."""
    if conv1d_among(layers, survey.family):
        return "would leave the Conv1D layers random"
    experts = experts_among(layers, survey)
    if experts and loses_experts(survey):
        return "would leave the experts random"
    if any(x.scheme.weights and x.grid.has_global_scale and survey.module(x.name).converted for x in experts):
        return "would ignore the global scales of the experts"
    return None


def loses_experts(survey: Survey) -> bool:
    """Whether transformers has no way to load this model's experts from separate layers."""
    return bool(survey.stacks) and not survey.family.splits_experts


def obstacles(layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
    """Layers that must stay dense for the loader, with the reason. If they are many, `must_unpack_on_load` applies."""
    if source.for_sentence_transformers:
        saved: Counter[Scheme] = Counter()
        for layer in layers:
            saved[layer.scheme] += layer.size * (8 * layer.dtype.itemsize - layer.grid.bits)
        best = max(saved, key=saved.__getitem__, default=None)
        return {layer.name: OTHER_SCHEME for layer in layers if layer.scheme != best}
    found = {name for name in _weight_readers(layers, source, survey) if not survey.module(name).section}
    if sum(layer.size for layer in layers if layer.name in found) > _MOST_SPARED * sum(x.size for x in layers):
        return {}
    return dict.fromkeys(found, READS_WEIGHT)


def must_unpack_on_load(layers: Sequence[Layer], source: Declared, survey: Survey) -> bool:
    """Whether to set `dequantize`, without which transformers unpacks at the first call of the whole model.

    That is too late if loading reads the weights, or if the caller runs `forward` or a part of the model itself. Late
    unpacking also turns FP4 and MX weights into bfloat16, whatever the model's dtype. `dequantize` takes one scheme for
    all layers, and leaves activations unrounded.
    """
    if len({layer.scheme for layer in layers}) != 1 or misreading_of(layers, survey):
        return False
    if source.for_sentence_transformers or survey.family.unpack_on_load or source.config.get("is_encoder_decoder"):
        return True
    if any(survey.module(layer.name).role == Role.EMBEDDING or unpacks_to_another_dtype(layer) for layer in layers):
        return True
    if survey.llama_like or survey.guessed:
        return False
    from lowbit.readers.rehearsal import is_run_in_parts

    has_towers = any(survey.module(layer.name).role == Role.TOWER for layer in layers)
    return has_towers or is_run_in_parts(source.config) or bool(_weight_readers(layers, source, survey))


def unpacks_to_another_dtype(layer: Layer) -> bool:
    return bool(layer.grid.fixed_group) and layer.dtype != torch.bfloat16


def _weight_readers(layers: Sequence[Layer], source: Declared, survey: Survey) -> set[str]:
    if survey.llama_like or survey.guessed or (loses_experts(survey) and experts_among(layers, survey)):
        return set()
    from lowbit.readers.rehearsal import weight_readers

    modules = [survey.module(x.name) for x in layers if "weight" not in FORMATS[x.format].specs(x)]
    names = {module.loaded_as: module.name for module in modules if module.role != Role.EXPERT}
    return {names[name] for name in weight_readers(source.config, names)} if names else set()


def is_for_sentence_transformers(files: Mapping[str, Path]) -> bool:
    """Whether the files are a sentence-transformers model's. Older rerankers say so only in their card."""
    if any(name in files for name in _SENTENCE_FILES):
        return True
    if CARD not in files or not files[CARD].is_file():
        return False
    with files[CARD].open("rb") as card:
        return bool(_SENTENCE_CARD.search(card.read(2**20).partition(b"\n---")[0]))


def sentence_verdicts(contents: Contents, underlying: Reader, unpacks_late: bool = False) -> list[Reader]:
    """sentence-transformers' verdict, if the model is for it. It wraps transformers, whose verdict is `underlying`."""
    if not is_for_sentence_transformers(contents.files):
        return []
    verdict = underlying.model_copy(update={"name": SENTENCE_TRANSFORMERS, "evidence": "untested"})
    if verdict.loads and unpacks_late and not contents.config[QUANTIZATION_CONFIG].get("dequantize"):
        note = "it raises, since the config does not unpack the weights while loading; compress the source again"
        return [Reader(name=SENTENCE_TRANSFORMERS, loads=False, note=note)]
    return [verdict]


def pooling_mode(files: Mapping[str, Path]) -> str | None:
    """How sentence-transformers pools this model's states, such as `mean`. None if its files name no pooling."""
    steps = (module for module in sentence_modules(files) if str(module.get("type")).endswith("Pooling"))
    if not (path := next((files.get(f"{module.get('path')}/config.json") for module in steps), None)):
        return None
    pooling = read_json(path)
    # Older folders have a flag for each mode, such as `pooling_mode_cls_token`.
    flags = (re.fullmatch("pooling_mode_(.*?)(_tokens?)?", key) for key, is_on in pooling.items() if is_on)
    modes = pooling.get("pooling_mode") or [flag[1] for flag in flags if flag] or "mean"
    return " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
