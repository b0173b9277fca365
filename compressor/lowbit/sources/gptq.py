"""Read GPTQ, AutoAWQ and auto-round checkpoints, which all store `qweight`, `qzeros` and `scales`.

Configs state per-layer exceptions in many ways, so each layer's bits and group size are taken from its tensors.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lowbit.checkpoint.data import read
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FETCH_AGAIN, FLOATS, Location, Spec
from lowbit.checkpoint.names import QUANTIZER_CONFIGS
from lowbit.errors import InputError
from lowbit.formats import Format
from lowbit.formats.pack_quantized import unpack_rows, words_for
from lowbit.formats.read_only import Reordered
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, dense_config, loaded_dtype, quantization_config
from lowbit.quant.grid import CHANNEL, Block, IntGrid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.weights import Weights
from lowbit.readers import Contents
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import some
from lowbit.targets.base import Container

_UNSUPPORTED_KEYS = ("is_marlin_format", "rotation", "rotation_config", "hadamard_config", "adapter")
_PER_LAYER_KEYS = ("dynamic", "extra_config")
WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt")
_ORIGINAL = "Use the original model."


class GPTQv2(Format):
    """`qweight` is packed down its columns, and `qzeros` along its rows, each as a little-endian stream."""

    name = "gptq_v2"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        bits, groups = layer.grid.bits, layer.scale_shape[1]
        return {
            "qweight": Spec(torch.int32, (words_for(layer.columns, bits), layer.rows)),
            "qzeros": Spec(torch.int32, (groups, words_for(layer.rows, bits))),
            "scales": Spec(layer.grid.scale_dtype, (groups, layer.rows)),
        }

    def decode(self, tensors: Mapping[str, Tensor], layer: Layer) -> Weights:
        grid = layer.grid
        zeros = self.zeros(tensors["qzeros"], grid.bits, layer.rows).t().contiguous() if grid.zero_points else None
        return Weights(self.codes(tensors["qweight"], layer), grid, tensors["scales"].t().contiguous(), zeros)

    def codes(self, packed: Tensor, layer: Layer) -> Tensor:
        return unpack_rows(packed.t(), layer.grid.bits, layer.columns)

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        """[groups, outputs], signed like the codes."""
        return unpack_rows(packed, bits, outputs)


class GPTQ(GPTQv2):
    """GPTQ v1 stores each zero point minus one, so a zero point of 0 wraps around."""

    name = "gptq"

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        stored, half = unpack_rows(packed, bits, outputs), 1 << bits - 1
        return torch.where(stored == half - 1, -half, stored + 1)


class GPTQModel(GPTQv2):
    """GPTQModel's v1 subtracts the ones from whole int32 words, so a zero point of 0 borrows from its neighbour."""

    name = "gptqmodel"
    # Subtracted from successive words, by bits. At 3 bits, releases before 7 do not even subtract 1 from each field.
    _OFFSETS: ClassVar = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        offsets = torch.tensor(self._OFFSETS[bits], device=packed.device).repeat(packed.shape[1])[: packed.shape[1]]
        return unpack_rows((packed + offsets).int(), bits, outputs)


class AWQ(GPTQv2):
    """`qweight` too is packed along its rows. From the lowest, a word's nibbles are outputs 0 2 4 6 1 3 5 7."""

    name = "awq"

    def specs(self, layer: Layer) -> dict[str, Spec]:
        return super().specs(layer) | {"qweight": Spec(torch.int32, (layer.columns, words_for(layer.rows, 4)))}

    def codes(self, packed: Tensor, layer: Layer) -> Tensor:
        return self.zeros(packed, 4, layer.rows).t().contiguous()

    def zeros(self, packed: Tensor, bits: int, outputs: int) -> Tensor:
        words = unpack_rows(packed, 4, 8 * packed.shape[1]).view(len(packed), -1, 2, 4)
        return words.transpose(2, 3).flatten(1)[:, :outputs]


# By `quant_method`: the keys that name a layout, and the layouts, of which the first is the default.
_LAYOUTS: dict[str, tuple[tuple[str, ...], dict[str, GPTQv2]]] = {
    "gptq": (("checkpoint_format", "format"), {"gptq": GPTQ(), "gptq_v2": GPTQv2()}),
    "awq": (("version", "format"), {"gemm": AWQ()}),
    "auto-round": (
        ("packing_format",),
        {
            "auto_round:auto_gptq": GPTQ(),
            "auto_round:gptqmodel": GPTQv2(),
            "auto_round": GPTQv2(),
            "auto_round:auto_awq": AWQ(),
        },
    ),
}


class GPTQAndAWQ(Container):
    name = "gptq"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        packed = any(name.endswith(".qweight") for name in checkpoint.tensors)
        return packed and _settings(checkpoint).get("quant_method") in _LAYOUTS

    def read(self, checkpoint: Checkpoint) -> Declared:
        config, settings, tensors = checkpoint.config, _settings(checkpoint), dict(checkpoint.tensors)
        format = _format(settings, checkpoint)
        names = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
        layers = [_layer(name, format, settings, config, tensors) for name in names]
        own = {f"{name}.scales" for name in names}
        if scaled := [name for name in tensors if name.endswith(".scales") and name not in own]:
            raise InputError(f"{some(scaled, 1)} rescales activations, which no dense model does. {_ORIGINAL}")
        for name in _spurious_biases(layers, dense_config(config), tensors):
            del tensors[name]
        return Declared(dense_config(config), tensors, layers)

    def own_readers(self, contents: Contents) -> list[Reader]:
        """Verdicts taken from the source code of transformers and vLLM. Neither was run on such a checkpoint."""
        untried = "another tool's format, which lowbit has not tried there"
        if method := quantization_config(contents.config).get("quant_method"):
            library = {"gptq": "optimum and gptqmodel", "awq": "gptqmodel"}.get(str(method).lower(), "auto-round")
            transformers = Reader(name="transformers", loads=True, note=f"with {library}; {untried}")
        else:
            transformers = Reader(name="transformers", loads=False, note=f"config.json has no {QUANTIZATION_CONFIG}")
        obstacle = None if method == "auto-round" else next(_vllm_obstacles(contents.layers), None)
        return [transformers, Reader(name="vLLM", loads=obstacle is None, note=obstacle or untried)]


def _vllm_obstacles(layers: Sequence[Layer]) -> Iterator[str]:
    for layer in layers:
        if layer.format == Reordered.name:
            yield "current releases refuse reordered groups"
        elif layer.format != AWQ.name and (layer.grid.bits not in (4, 8) or layer.grid.zero_points):
            yield "current releases take GPTQ only symmetric, at 4 or 8 bits"


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """`quantization_config`, merged over the separate file in which older tools keep their settings."""
    beside = next((read_json(checkpoint.files[name]) for name in QUANTIZER_CONFIGS if name in checkpoint.files), {})
    settings = beside | quantization_config(checkpoint.config)
    implied = "awq" if "w_bit" in settings else "gptq" if "bits" in settings else None
    return settings | {"quant_method": str(settings.get("quant_method") or implied).lower()}


def _format(settings: Mapping[str, Any], checkpoint: Checkpoint) -> GPTQv2:
    keys, layouts = _LAYOUTS[settings["quant_method"]]
    key = next((key for key in keys if settings.get(key)), None)
    layout = str(settings[key]).lower() if key else next(iter(layouts))
    obstacles = [f"{key} '{layout:.40}'"] if layout not in layouts else []
    obstacles += [key for key in _UNSUPPORTED_KEYS if settings.get(key)]
    if settings.get("act_bits") not in (None, 16, 32):
        obstacles.append("rounded activations (act_bits)")
    if not str(settings.get("data_type") or "int").startswith("int"):
        obstacles.append(f"data_type '{settings['data_type']!s:.40}'")
    if checkpoint.config.get("model_type") in WITH_CONV1D:
        obstacles.append("Conv1D layers")
    if obstacles:
        raise InputError(
            f"{checkpoint.folder} is {settings['quant_method']} with {some(obstacles)}, "
            f"which lowbit cannot read. {_ORIGINAL}"
        )
    return layouts[layout]


def _layer(
    name: str, format: GPTQv2, settings: Mapping[str, Any], config: Mapping[str, Any], tensors: dict[str, Location]
) -> Layer:
    codes, zeros, scales = (_matrix(f"{name}.{suffix}", tensors) for suffix in ("qweight", "qzeros", "scales"))
    groups, rows = scales.spec.shape
    stated = settings.get("bits")
    allowed_bits = (4,) if isinstance(format, AWQ) else IntGrid.allowed_bits
    possible_bits = [bits for bits in allowed_bits if words_for(rows, bits) == zeros.spec.shape[1]]
    if not possible_bits or scales.spec.dtype not in FLOATS or {codes.spec.dtype, zeros.spec.dtype} != {torch.int32}:
        raise InputError(
            f"{name} has qweight {codes.spec}, qzeros {zeros.spec} and scales {scales.spec}, which is not the "
            f"{format.name} layout. {_ORIGINAL}"
        )
    bits = stated if isinstance(stated, int) and stated in possible_bits else possible_bits[-1]
    columns = codes.spec.shape[0] if isinstance(format, AWQ) else codes.spec.shape[0] * 32 // bits
    group_size = settings.get("group_size") or settings.get("q_group_size")
    if not (isinstance(group_size, int) and group_size > 0 and -(-columns // group_size) == groups):
        group_size = max(columns // groups, 1)
    block = CHANNEL if groups == 1 and group_size != settings.get("group_size") else Block(1, min(group_size, columns))

    format = _writer_variant(format, settings, bits)
    points = format.zeros(read(zeros), bits, rows)
    least, most = int(points.min()), int(points.max())
    if settings.get("sym") is True and least == most != 0 and not any(map(settings.get, _PER_LAYER_KEYS)):
        raise InputError(
            f"{name} is declared symmetric, but read as {format.name} its zero points are off centre by {least}. "
            "Check checkpoint_format in config.json: gptq stores them less one, and gptq_v2 as they are."
        )
    grid = IntGrid(bits, block, scales.spec.dtype, zero_points=bool(least or most))
    layer = Layer(name, rows, columns, loaded_dtype(config, scales.spec.dtype), Scheme(grid), format.name)
    has_groups = groups > 1 and not isinstance(format, AWQ)
    if f"{name}.g_idx" not in tensors and (columns % group_size or (has_groups and _uses_act_order(settings))):
        raise InputError(f"{name}.g_idx is missing, so its columns' groups are not known. {FETCH_AGAIN}")
    return Reordered.adopt(layer, format, "g_idx", tensors)


def _writer_variant(format: GPTQv2, settings: Mapping[str, Any], bits: int) -> GPTQv2:
    """The variant of GPTQ v1 that the checkpoint's writer uses. `meta.quantizer` names it, as `gptqmodel:7.3.4`."""
    meta = settings.get("meta")
    writer = re.search(r"(?i)gptqmodel:?(\d{0,9})", str(meta.get("quantizer"))) if isinstance(meta, dict) else None
    if not (writer and isinstance(format, GPTQ)):
        return format
    return GPTQModel() if bits in (2, 4, 8) or (bits == 3 and int(writer[1] or 7) < 7) else format


def _uses_act_order(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("desc_act")) and not settings.get("static_groups")


def _matrix(name: str, tensors: Mapping[str, Location]) -> Location:
    found = tensors.get(name)
    if found is None or len(found.spec.shape) != 2 or not found.spec.size:
        raise InputError(f"{name} is {found.spec if found else 'missing'}, and must be a matrix. {FETCH_AGAIN}")
    return found


def _spurious_biases(layers: Sequence[Layer], config: Mapping[str, Any], tensors: Mapping[str, Location]) -> list[str]:
    """The all-zero biases that AutoGPTQ adds to layers which have none in the model."""
    names = [f"{layer.name}.bias" for layer in layers]
    if not all(name in tensors for name in names) or not (empty := [n for n in names if not read(tensors[n]).any()]):
        return []
    from lowbit.models.skeleton import Skeleton, UnknownModel

    try:
        skeleton = Skeleton(config)
    except UnknownModel:
        return []
    return [name for name in empty if skeleton.conversion(name) is None]
