"""Dry-run stock transformers' loader on a checkpoint, with meta tensors in place of its weights."""

import contextlib
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from lowbit.checkpoint.header import Spec
from lowbit.models.matrix import EXPERT_NAME
from lowbit.models.skeleton import Skeleton, model_class, parse_config, quietly
from lowbit.quant.scheme import Layer
from lowbit.reporting.wording import first_line, natural


@dataclass(frozen=True)
class Rehearsal:
    error: str | None = None  # why loading raises
    random: list[str] = field(default_factory=list)  # parameters that loading leaves random, with no error


class _KeptOnHost(torch.Tensor):
    """A layer's `weight_shape`, whose values the loader reads after it has moved all tensors to their device."""

    def to(self, *arguments: Any, **options: Any) -> Any:
        return self.as_subclass(torch.Tensor)


def rehearse(config: Mapping[str, Any], tensors: Mapping[str, Spec], layers: Iterable[Layer]) -> Rehearsal:
    """Dry-run `from_pretrained`. Raises UnknownModel if transformers has no class for the model or refuses it."""
    parsed, repeated = parse_config(config), _repeated_experts(config, tensors)
    shapes = {f"{layer.name}.weight_shape": layer.shape for layer in layers}
    state: dict[str, torch.Tensor] = {}
    for name, spec in tensors.items():
        if (expert := EXPERT_NAME.match(name.rpartition(".")[0])) and expert["prefix"] in repeated:
            continue
        if name in shapes:
            state[name] = torch.tensor(shapes[name]).as_subclass(_KeptOnHost)
        else:
            state[name] = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
    try:
        with _silently():
            _, info = model_class(parsed).from_pretrained(
                None,
                config=parsed,
                state_dict=state,
                device_map="meta",
                use_kernels=False,  # which would be fetched from the hub
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:  # whatever stops it would stop the user
        converting = "automatic conversion" in str(error)
        return Rehearsal(error="it cannot convert some tensors while loading" if converting else first_line(error))
    if misshapen := sorted(name for name, *_ in info["mismatched_keys"]):
        return Rehearsal(error=f"{misshapen[0]} has another shape than it expects")
    left_out = tuple(f"{path}." for path in repeated.values())
    return Rehearsal(random=sorted((n for n in info["missing_keys"] if not n.startswith(left_out)), key=natural))


@contextlib.contextmanager
def _silently() -> Iterator[None]:
    """Hides the loader's progress bars, and compressed-tensors' remarks on tensors that have no values."""
    # The caller shares this logger, which keeps the stream that it finds when it is imported: so import it first.
    from compressed_tensors import logger

    logger.disable("compressed_tensors")
    try:
        with quietly(), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.enable("compressed_tensors")


def _repeated_experts(config: Mapping[str, Any], tensors: Mapping[str, Spec]) -> dict[str, str]:
    """Blocks' experts that are stored just like an earlier block's: their prefix -> their module.

    They are left out, since a large model has tens of thousands, and the loader takes milliseconds over each.
    """
    layouts: dict[str, list[tuple[str, Spec]]] = {}
    for name, spec in tensors.items():
        if found := EXPERT_NAME.match(name.rpartition(".")[0]):
            layouts.setdefault(found["prefix"], []).append((name.removeprefix(found["prefix"]), spec))
    if not layouts:
        return {}
    skeleton, seen, repeated = Skeleton(config), set(), {}
    for prefix, layout in layouts.items():
        kind = re.sub(r"\d+", "", prefix), frozenset(layout)
        path = skeleton.experts_of(prefix + layout[0][0].rpartition(".")[0] + ".weight")
        if path and kind in seen:
            repeated[prefix] = path
        seen.add(kind)
    return repeated


def is_run_in_parts(config: Mapping[str, Any]) -> bool:
    """Whether the model may be used without a call of the whole, as by CLIP's `get_text_features` or BLIP's `generate`.

    That goes for any model that does not generate, since sentence-transformers wraps those and calls their `forward`.
    """
    model = model_class(parse_config(config))
    return getattr(model, "generate", None) is not transformers.GenerationMixin.generate


def weight_readers(config: Mapping[str, Any], modules: Collection[str]) -> set[str]:
    """The linear `modules` whose `weight` the model's code reads while loading. A packed layer has no `weight`."""
    model = Skeleton(config).model
    names = {model.get_submodule(name): name for name in modules}
    held = {module: module._parameters.pop("weight") for module in names}
    for module in model.modules():
        module._is_hf_initialized = False
    while True:
        try:
            with quietly():
                model.initialize_weights()  # each call goes on where the last one stopped
            break
        except AttributeError as error:
            if not isinstance(error.obj, torch.nn.Module) or error.obj not in held:
                break  # the rehearsal reports it
            error.obj.weight = held.pop(error.obj)
    return {name for module, name in names.items() if module not in held}
