"""Write the `quantization_config` block."""

from collections.abc import Sequence
from typing import Any, Final, Literal

from lowbit.formats.dialects.base import dense_names
from lowbit.formats.dialects.compressed_tensors.schema import SPARSE, Block, Group, Numbers, Sparsity
from lowbit.models import Role, Survey
from lowbit.quant.scheme import Layer, Scheme

# transformers 5.27 skips `sparsity_config`, and would fill the sparse layers with random weights. The readers
# of this format ignore the last key here. Later ones check it, if there is any group, and raise with its text.
_TRIPWIRE: Final = {
    "quantization_status": "compressed",
    "format": "dense",
    "config_groups": {"none": {"targets": [], "format": "dense"}},
    "moe_sparsity_config": "2:4 bitmask needs compressed-tensors 0.14",
}


def declaration(layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
    """The block's keys. There are none if every layer is stored dense."""
    block: dict[str, Any] = {}
    if quantized := [layer for layer in layers if layer.scheme.type != "float"]:
        block |= _declare(quantized, survey)
    if sparse := [layer for layer in layers if layer.format == SPARSE]:
        ignore = dense_names(sparse, survey)
        sparsity = Sparsity(format=SPARSE, sparsity_structure="2:4", targets=["Linear"], ignore=ignore)
        block = _TRIPWIRE | block | {"sparsity_config": sparsity.model_dump()}
    return block


def _declare(layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
    """The block for these layers. Modules are listed under every name that a loader may know them by."""
    modules = {module.name: module for module in survey.modules.values()}
    members: dict[tuple[str, Scheme], list[str]] = {}
    for layer in layers:
        members.setdefault((_format_of_codes(layer), layer.scheme), []).append(layer.name)

    def rank(key: tuple[str, Scheme]) -> tuple[bool, int]:  # transformers gives experts the first group
        return any(modules[name].role == Role.EXPERT for name in members[key]), len(members[key])

    groups = {}
    for i, key in enumerate(sorted(members, key=rank, reverse=True)):
        targets = [alias for name in members[key] for alias in modules[name].names] if i else ["Linear"]
        groups[f"group_{i}"] = _group(targets, *key).model_dump()
    formats = {format for format, _ in members}
    block = Block(
        quantization_status="compressed",
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        ignore=dense_names(layers, survey),
        config_groups=groups,
    )
    return block.model_dump()


def _format_of_codes(layer: Layer) -> str:
    """The format that a sparse layer's codes are in once its zeros are put back."""
    if layer.format != SPARSE:
        return layer.format
    return "float-quantized" if layer.scheme.type == "fp8" else "int-quantized"


def _group(targets: list[str], format: str, scheme: Scheme) -> Group:
    kind: Literal["int", "float"] = "float" if scheme.type == "fp8" else "int"
    weights = Numbers(
        type=kind,
        num_bits=scheme.bits,
        symmetric=scheme.symmetric,
        strategy="group" if isinstance(scheme.group, int) else scheme.group,
        group_size=scheme.group if isinstance(scheme.group, int) else None,
    )
    inputs = None
    if scheme.activations != "none":
        inputs = Numbers(type=kind, num_bits=8, strategy=scheme.activations, dynamic=scheme.activations == "token")
    return Group(targets=targets, format=format, weights=weights, input_activations=inputs)
