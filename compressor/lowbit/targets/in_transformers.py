"""Whether stock transformers loads a checkpoint. Unless our tests cover its kind, its own loader is asked."""

from collections.abc import Sequence

from lowbit.formats import FORMATS
from lowbit.models.roles import Role, Survey
from lowbit.quant.scheme import Layer
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import condensed, some
from lowbit.targets.base import Contents, Declared, experts_among

NAME = "transformers"
REMEDY = "'lowbit decompress' gives a version that it loads"
READS_WEIGHT = "transformers reads its weight while loading, and a packed layer has none"
_MOST_SPARED = 0.4  # of the weights


def verdict(contents: Contents, notes: Sequence[str]) -> Reader:
    """`notes` are what a user must know if it loads."""
    has_embedding = any(contents.survey.module(layer.name).role == Role.EMBEDDING for layer in contents.layers)
    if contents.survey.llama_like and not has_embedding:
        return Reader(name=NAME, loads=True, note="; ".join(notes), evidence="tested")
    from lowbit.models.rehearsal import rehearse
    from lowbit.models.skeleton import UnknownModel

    if contents.survey.guessed and "auto_map" in contents.config:
        note = "; ".join(["with trust_remote_code; lowbit never runs a checkpoint's code", *notes])
        return Reader(name=NAME, loads=True, note=note)
    try:
        rehearsal = rehearse(contents.config, contents.tensors, contents.layers)
    except UnknownModel as reason:
        return refusal(str(reason))
    if rehearsal.error:
        return refusal(f"it raises: {rehearsal.error}" + ("" if contents.survey.guessed else f"; {REMEDY}"))
    if rehearsal.random:
        return refusal(f"it loads silently wrong, with {some(condensed(rehearsal.random), 1)} left random; {REMEDY}")
    return Reader(name=NAME, loads=True, note="; ".join(notes), evidence="checked")


def refusal(note: str) -> Reader:
    return Reader(name=NAME, loads=False, note=note, evidence="checked")


def obstacles(layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
    """Packed layers that stop its loader. If they are much of the model, see `must_unpack_on_load`."""
    found = {name for name in _weight_readers(layers, source, survey) if not survey.module(name).section}
    if sum(layer.size for layer in layers if layer.name in found) > _MOST_SPARED * sum(x.size for x in layers):
        return {}
    return dict.fromkeys(found, READS_WEIGHT)


def must_unpack_on_load(layers: Sequence[Layer], source: Declared, survey: Survey) -> bool:
    """Whether to set `dequantize`, without which it unpacks at the first call of the whole model.

    That is too late if loading reads the weights, or if `generate` calls the encoder alone. The setting takes one
    scheme for all layers, and leaves activations unrounded.
    """
    schemes = {layer.scheme for layer in layers}
    if len(schemes) != 1:
        return False
    if any(survey.module(layer.name).role == Role.EMBEDDING for layer in layers):
        return True
    if survey.family.unpack_on_load or (source.config.get("is_encoder_decoder") and schemes.pop().is_weight_only):
        return True
    return bool(_weight_readers(layers, source, survey))


def _weight_readers(layers: Sequence[Layer], source: Declared, survey: Survey) -> set[str]:
    if survey.llama_like or survey.guessed or (loses_experts(survey) and experts_among(layers, survey)):
        return set()
    from lowbit.models.rehearsal import weight_readers

    modules = [survey.module(x.name) for x in layers if "weight" not in FORMATS[x.format].specs(x)]
    names = {module.loaded_as: module.name for module in modules if module.role != Role.EXPERT}
    return {names[name] for name in weight_readers(source.config, names)} if names else set()


def loses_experts(survey: Survey) -> bool:
    """Whether it has no way to take this model's experts as separate layers."""
    return bool(survey.stacks) and not survey.family.splits_experts
