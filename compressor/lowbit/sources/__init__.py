"""Open a checkpoint as a `StoredModel`, whichever tool wrote it, with stacked experts split into linear layers.

`fp8`, `gptq` and `bitsandbytes` read other tools' containers. `peft` reads a LoRA adapter, and `adapter` merges it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.names import MANIFEST
from lowbit.errors import InputError
from lowbit.formats import FORMATS
from lowbit.models.families import ExpertNames
from lowbit.models.matrix import Matrix, Unstacked
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, StoredModel, quantization_config
from lowbit.quant.scheme import PRUNED, Layer
from lowbit.reporting.wording import some
from lowbit.sources.bitsandbytes import BitsAndBytes
from lowbit.sources.fp8 import FP8, ModelOpt, stacked_layers
from lowbit.sources.gptq import GPTQAndAWQ
from lowbit.targets import TARGETS
from lowbit.targets.base import Container
from lowbit.targets.bitnet import to_native

if TYPE_CHECKING:
    from lowbit.models.skeleton import Skeleton

# A checkpoint is read by the first container that recognises it.
CONTAINERS: tuple[Container, ...] = (*TARGETS, FP8(), ModelOpt(), GPTQAndAWQ(), BitsAndBytes())
_QUANTIZATION_KEYS = (QUANTIZATION_CONFIG, "compression_config", "quantization")
_ROUNDED_AT_RUN_TIME = ("bitnet", "fp_quant")  # methods whose stored floats are rounded before use
_PACKED_SUFFIXES = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv", "bitmask", "absmax", "SCB")
_STACKED = re.compile(r"(?P<parent>.*?)\.(experts\..*|(in|out)put_linear\.weight)$")
_SCALES = ("_scale_inv", "_scale")


def compression_of(checkpoint: Checkpoint) -> str | None:
    """The evidence that a checkpoint is compressed, in words for a message. None if there is none."""
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        for key in _QUANTIZATION_KEYS:
            if isinstance(config, dict) and (block := config.get(key)):
                method = block.get("quant_method") if isinstance(block, dict) else None
                return f"config.json has {key}" + (f" '{method}'" if method else "")
    packed = [name for name in checkpoint.tensors if name.rpartition(".")[2] in _PACKED_SUFFIXES]
    return f"it holds {some(packed, 1)}" if packed else None


def container_of(checkpoint: Checkpoint) -> Container:
    return next((container for container in CONTAINERS if container.recognises(checkpoint)), Container())


def open_model(checkpoint: Checkpoint, pruned: Iterable[str] = ()) -> StoredModel:
    """Read the layers from the config and the headers, and check that the two agree.

    Layers in the dense format look like any other, so `pruned` has to name them.
    """
    container = container_of(checkpoint)
    declared = to_native(container.read(checkpoint))
    declared = replace(declared, config=_as_base_model(declared, checkpoint))
    unstacked = unstack(declared.config, dict(declared.tensors))
    experts = dict(stacked_layers(checkpoint.config, unstacked))
    layers, declares_masters = list(declared.layers), container != Container() and declared.ternary.master_weights
    if not (layers or experts or declares_masters) and (sign := compression_of(checkpoint)):
        if not _is_dense(checkpoint):
            raise InputError(
                f"{checkpoint.folder} is already compressed, in a way that lowbit cannot read ({sign}). "
                "Use the original model."
            )
        declared = replace(declared, config=_without_quantization(declared.config))
    plain, matrices = unstacked.rest, unstacked.matrices
    for name in pruned:
        if (found := plain.get(f"{name}.weight")) and len(found.spec.shape) == 2:
            (rows, columns), dtype = found.spec.shape, found.spec.dtype
            layers.append(Layer(name, rows, columns, dtype, PRUNED, "dense"))
    parts = {layer.name: _take_parts(layer, plain) for layer in layers}
    problems = [problem for layer in layers for problem in _mismatches(layer, parts[layer.name], plain)]
    if stray := [name for name, tensor in plain.items() if (layers or experts) and _looks_packed(name, tensor)]:
        remedy = "Compress again." if MANIFEST in checkpoint.files else "Use the original model."
        problems.append(f"config.json does not account for {some(stray)}. {remedy}")
    if problems:
        raise InputError(*problems)
    for name, location in plain.items():
        if name.endswith(".weight") and len(location.spec.shape) == 2:
            matrices[name.removesuffix(".weight")] = Matrix(location)
    by_name = {layer.name: layer for layer in layers}
    model = StoredModel(checkpoint, declared, by_name, parts, plain, matrices, unstacked.stacks)
    return _with_experts(model, experts) if experts else model


def _with_experts(model: StoredModel, experts: Mapping[Layer, Mapping[str, Matrix]]) -> StoredModel:
    """Add the experts of quantized stacks as layers. Their stacks' specs take the dequantized dtype."""
    layers, views = {x.name: x for x in experts}, {x.name: parts for x, parts in experts.items()}
    stacks = {
        name: replace(stack, spec=Spec(layers[stack.modules[0]].dtype, stack.spec.shape))
        for name, stack in model.stacks.items()
        if stack.modules[0] in layers
    }
    return replace(
        model,
        declared=replace(model.declared, layers=[*model.declared.layers, *experts]),
        layers=model.layers | layers,
        parts=model.parts | {name: {suffix: x.stored for suffix, x in parts.items()} for name, parts in views.items()},
        views=views,
        matrices={name: matrix for name, matrix in model.matrices.items() if name not in layers},
        stacks=model.stacks | stacks,
    )


def _as_base_model(declared: Declared, checkpoint: Checkpoint) -> dict[str, Any]:
    """The config, changed to name the headless `AutoModel` class if the stated class would get a random head.

    Names without the base model's prefix show that the head was left out on purpose, as does a folder of
    sentence-transformers. Otherwise the head is missing, which the survey reports.
    """
    config, names = declared.config, declared.tensors.keys()

    def expects_head(*prefixes: str) -> bool:
        return "modules.json" not in checkpoint.files and any(name.startswith(prefixes) for name in names)

    if "auto_map" in config or expects_head("model.", "transformer.", "language_model."):
        return config
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        return config
    model, prefix = skeleton.model, f"{skeleton.model.base_model_prefix}."
    if model.base_model is model or expects_head(prefix):
        return config
    head = {n for n, _ in model.named_parameters() if not n.startswith(prefix) and n not in model.all_tied_weights_keys}
    stored = (*names, *(f"{layer.name}.weight" for layer in declared.layers))
    if not head or any(skeleton.destination(name)[0] in head for name in stored):
        return config
    return config | {"architectures": [type(model.base_model).__name__]}


def _is_dense(checkpoint: Checkpoint) -> bool:
    """Whether the weights are plain floats. Tools that dequantize often leave `quantization_config` in place."""
    if quantization_config(checkpoint.config).get("quant_method") in _ROUNDED_AT_RUN_TIME:
        return False
    plain = (*FLOATS, torch.float64, torch.int64, torch.bool)  # the last two are positions and masks
    return not any(
        _looks_packed(name, tensor) or (len(tensor.spec.shape) in (2, 3) and tensor.spec.dtype not in plain)
        for name, tensor in checkpoint.tensors.items()
    )


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = _without_quantization(text)
    return kept


def _looks_packed(name: str, tensor: Location) -> bool:
    suffix, dtype = name.rpartition(".")[2], tensor.spec.dtype
    return suffix in (*_PACKED_SUFFIXES, "weight_zero_point", "weight_shape") or dtype == torch.float8_e4m3fn


def _take_parts(layer: Layer, tensors: dict[str, Location]) -> dict[str, Location]:
    names = {suffix: f"{layer.name}.{suffix}" for suffix in FORMATS[layer.format].specs(layer)}
    return {suffix: tensors.pop(name) for suffix, name in names.items() if name in tensors}


def _mismatches(layer: Layer, parts: Mapping[str, Location], plain: Mapping[str, Location]) -> list[str]:
    needed = FORMATS[layer.format].specs(layer)
    found = {suffix: location.spec for suffix, location in parts.items()}
    if bias := plain.get(f"{layer.name}.bias"):
        needed["bias"], found["bias"] = Spec(bias.spec.dtype, (layer.rows,)), bias.spec
    return [
        f"{layer.name}.{suffix} is {found.get(suffix, 'missing')}, but a "
        f"{layer.rows} x {layer.columns} layer in {layer.scheme} needs {spec}. Compress again."
        for suffix, spec in needed.items()
        if found.get(suffix) != spec
    ]


def unstack(config: Mapping[str, Any], tensors: dict[str, Location]) -> Unstacked:
    """Split a checkpoint's stacks of experts into matrices. If transformers cannot place one, all stay whole."""
    stacked = (name for name, tensor in tensors.items() if len(tensor.spec.shape) == 3 and not name.endswith(_SCALES))
    found = {name: match for name in stacked if (match := _STACKED.match(name))}
    untouched = Unstacked(tensors, {}, {})
    if not found:
        return untouched
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        return untouched
    rest, stacks, scaled, parent = dict(tensors), {}, [], "mlp"
    matrices: dict[str, Matrix] = {}
    for name, match in found.items():
        if name.startswith("mtp."):  # a draft layer, which transformers does not build and servers take stacked
            continue
        if (placed := skeleton.stack_of(name, tensors[name].spec.shape)) is None:
            return untouched
        path, parameter, transposed = placed
        prefix = f"{match['parent']}.experts"
        merged = _stackable_spelling(skeleton, prefix, path)
        names = merged or skeleton.family.expert_names[0]
        parent = names.parent or parent
        stack = skeleton.experts[path].stack(
            parameter, _with_mlp_name(parent, prefix), names, tensors[name].spec, transposed
        )
        matrices |= stack.split(rest.pop(name))
        if stack.spec.dtype == torch.float8_e4m3fn:
            beside = [rest.pop(name + suffix, None) for suffix in (*_SCALES, "_activation_scale")]
            if (scales := beside[0] or beside[1]) is None:
                return untouched
            scaled.append((stack, scales))
        if merged is None:
            stacks[name] = stack
    return Unstacked(
        {_with_mlp_name(parent, name): location for name, location in rest.items()}, matrices, stacks, scaled
    )


def _stackable_spelling(skeleton: "Skeleton", prefix: str, path: str) -> ExpertNames | None:
    """The spelling under which transformers stacks separate experts as it loads, if there is one."""
    for names in skeleton.family.expert_names:
        separate = f"{_with_mlp_name(names.parent or 'mlp', prefix)}.0.{names.down}.weight"
        if skeleton.destination(separate) == (f"{path}.down_proj", True):
            return names
    return None


def _with_mlp_name(parent: str, name: str) -> str:
    return name.replace(".mlp.", f".{parent}.")
