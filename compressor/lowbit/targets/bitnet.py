"""BitNet's containers: transformers' `quant_method: bitnet`, BitBLAS's, and older checkpoints with Llama's config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.names import BITBLAS_CONFIG, CONFIG
from lowbit.errors import InputError
from lowbit.formats import ternary
from lowbit.models.families import FAMILIES, Family
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, TernarySettings, dense_config, loaded_dtype
from lowbit.quant.grid import CHANNEL, TENSOR
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.readers import Contents, transformers, vllm
from lowbit.readers.evidence import with_evidence
from lowbit.recipe.schema import Recipe
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import some
from lowbit.targets.base import Target, dense_names

# vLLM's `--quantization humming` divides by every scale. Only it reads this override, and it raises with the text.
_STOP_HUMMING = {"dynamic": {"+:.*": {"quant_method": "Humming would misread these scales. Install lowbit's plugin"}}}


class BitNetConfig(BaseModel):
    quant_method: str = "bitnet"
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"  # divides by the scale, or multiplies
    quantization_mode: Literal["offline", "online"] = "offline"
    modules_to_not_convert: list[str] | None = None
    use_rms_norm: bool = False
    rms_norm_eps: float = 1e-6

    @classmethod
    def parse(cls, declared: Any) -> Self:
        try:
            return cls.model_validate(declared)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"config.json: {QUANTIZATION_CONFIG}.{fault['loc'][0]} is {fault['input']!r}, so the scale "
                f"convention is unknown. {fault['msg']}."
            ) from None

    @property
    def has_master_weights(self) -> bool:
        return (self.linear_class, self.quantization_mode) == ("autobitlinear", "online")


class BitNet(Target):
    name, formats = "bitnet", (ternary.BitNet(),)
    ternary_block, holds_input_norms = TENSOR, True

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        return recipe.format == self.name or (recipe.format == "auto" and recipe.is_ternary)

    def inverts_ternary_scales(self, is_exact: bool, was_inverse: bool, has_biases: bool) -> bool:
        """The usual convention divides. The other keeps an exact scale, but wrongly scales a bias."""
        return not is_exact or was_inverse or has_biases

    def read(self, checkpoint: Checkpoint) -> Declared:
        block = BitNetConfig.parse(checkpoint.config[QUANTIZATION_CONFIG])
        online = block.has_master_weights
        tensors = dict(checkpoint.tensors)
        layers = []
        for scale_name in [name for name in tensors if name.endswith(".weight_scale")]:
            if online:
                raise InputError(
                    f"config.json declares master weights ('online'), but {scale_name} is stored. "
                    "Set quantization_mode to offline."
                )
            scale = tensors[scale_name]
            if scale.spec.size == 1:  # some writers leave out its one dimension
                tensors[scale_name] = replace(scale, spec=replace(scale.spec, shape=(1,)))
            name = scale_name.removesuffix(".weight_scale")
            layers.append(_layer(name, tensors.get(f"{name}.weight"), scale, block, checkpoint.config))
        if not online and not layers:
            raise InputError(
                "config.json declares packed bitnet weights, but no layer has a weight_scale. For master weights, "
                "set linear_class to autobitlinear and quantization_mode to online."
            )
        settings = TernarySettings(
            master_weights=online,
            dense_modules=tuple(block.modules_to_not_convert or ()),
            input_norm_eps=block.rms_norm_eps if block.use_rms_norm else None,
            scaled_biases=block.linear_class == "autobitlinear",
        )
        return Declared(dense_config(checkpoint.config), tensors, layers, settings)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        block = BitNetConfig(
            linear_class="bitlinear" if layers[0].grid.inverse_scales else "autobitlinear",
            modules_to_not_convert=dense_names(layers, survey),
            use_rms_norm=source.ternary.input_norm_eps is not None,
            rms_norm_eps=source.ternary.input_norm_eps or 1e-6,
        )
        stop = {} if layers[0].grid.inverse_scales else _STOP_HUMMING
        return {CONFIG: source.config | {QUANTIZATION_CONFIG: block.model_dump() | stop}}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        if any(survey.module(layer.name).role == Role.EXPERT for layer in layers):
            yield "transformers cannot load experts in the bitnet format. Use ternary-vllm, or ignore '*.experts.*'."

    def readers(self, contents: Contents) -> list[Reader]:
        stock = transformers.verdict(contents, ["with accelerate"])
        advice = "without lowbit, use the recipe ternary-vllm"
        if not contents.layers[0].grid.inverse_scales and "dynamic" not in contents.config[QUANTIZATION_CONFIG]:
            advice += ", and never --quantization humming, which misreads these scales"
        servers = vllm.plugin_verdict(contents), Reader(name="vLLM", loads=False, note=advice)
        return with_evidence(contents, [stock, *transformers.sentence_verdicts(contents, stock), *servers])


def _layer(name: str, packed: Location | None, scale: Location, block: BitNetConfig, config: dict[str, Any]) -> Layer:
    if packed is None or len(packed.spec.shape) != 2 or not packed.spec.size or scale.spec.dtype not in FLOATS:
        raise InputError(f"{name} has no usable packed weight or scale. Fetch or export it again.")
    quarter, columns = packed.spec.shape
    scheme = ternary_scheme(TENSOR, scale.spec.dtype, inverse_scales=block.linear_class == "bitlinear")
    return Layer(name, 4 * quarter, columns, loaded_dtype(config, scale.spec.dtype), scheme, BitNet.name)


DECLARATION = {"quant_method": "bitnet", "checkpoint_format": "bitblas", "bits": 2, "sym": True}

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PLACE = {part: (fused, i) for fused, parts in _FUSED.items() for i, part in enumerate(parts)}
_LLAMA_LINEAR = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")


class BitBLAS(Target):
    name, formats = "bitblas", (ternary.BitBLAS(),)

    def inverts_ternary_scales(self, is_exact: bool, was_inverse: bool, has_biases: bool) -> bool:
        return True

    def recognises(self, checkpoint: Checkpoint) -> bool:
        if BITBLAS_CONFIG not in checkpoint.files:
            return False
        declared = read_json(checkpoint.files[BITBLAS_CONFIG])
        return all(declared.get(key) == DECLARATION[key] for key in ("quant_method", "checkpoint_format"))

    def read(self, checkpoint: Checkpoint) -> Declared:
        config = checkpoint.config
        tensors = dict(part for item in checkpoint.tensors.items() for part in _unfuse(*item, config))
        layers = []
        for name in (tensor.removesuffix(".qweight") for tensor in tensors if tensor.endswith(".qweight")):
            shape, scales = tensors[f"{name}.qweight"].spec.shape, tensors.get(f"{name}.sw")
            if len(shape) != 2 or 0 in shape or shape[1] % 4 or scales is None or scales.spec.dtype not in FLOATS:
                raise InputError(f"{name} has no usable qweight or sw. Fetch or export it again.")
            scheme = ternary_scheme(CHANNEL, scales.spec.dtype, inverse_scales=True)
            layers.append(
                Layer(name, shape[0], 4 * shape[1], loaded_dtype(config, scales.spec.dtype), scheme, self.name)
            )
        return Declared(dense_config(config), tensors, layers)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        config = dict(source.config)
        if isinstance(rope := config.get("rope_parameters"), dict) and "rope_theta" in rope:
            config["rope_theta"] = rope["rope_theta"]  # where the older config class looks for it
        # transformers raises on this block. Without it, it would load the folder with random weights.
        config[QUANTIZATION_CONFIG] = DECLARATION | {"linear_class": "bitblas"}
        return {CONFIG: config, BITBLAS_CONFIG: DECLARATION | {"fuse_qkv": True, "fuse_gateup": True}}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        compressed = {layer.name for layer in layers}
        if foreign := [layer.name for layer in layers if not _LLAMA_LINEAR.fullmatch(layer.name)]:
            yield f"The bitblas format holds only Llama's and BitNet's layers, not {some(foreign, 1)}. Use ternary."
        elif dense := [name for name in survey.compressible if name not in compressed]:
            yield f"The bitblas format cannot leave {some(dense, 2)} dense. Compress every layer, or use ternary."

    def readers(self, contents: Contents) -> list[Reader]:
        verdicts = [
            Reader(name="BitBLAS", loads=True, note="its kernels; its BitNet example needs a BitNet model"),
            Reader(name="transformers", loads=False, note="use the recipe ternary"),
            vllm.plugin_verdict(contents),
            Reader(name="vLLM", loads=False, note="without lowbit, use the recipe ternary-vllm"),
        ]
        return with_evidence(contents, verdicts)

    def stored_as(self, name: str) -> tuple[str, int]:
        for native, older in FAMILIES["bitnet"].older_names.items():
            name = name.replace(native, older)
        if (found := _LLAMA_LINEAR.match(name)) and (leaf := found[0].rpartition(".")[2]) in _PLACE:
            return name.replace(leaf, _PLACE[leaf][0]), _PLACE[leaf][1]
        return name, 0


def _unfuse(name: str, location: Location, config: Mapping[str, Any]) -> Iterator[tuple[str, Location]]:
    """Rows lie one after another in the file, so each part of a fused tensor is a run of its bytes."""
    fused = next((leaf for leaf in _FUSED if f".{leaf}." in name), None)
    if fused is None or not location.spec.shape:
        yield name, location
        return
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads") or heads
    shares: list[Any] = [heads, kv_heads, kv_heads] if fused == "qkv_proj" else [1, 1]
    rows, offset = location.spec.shape[0], 0
    if not all(isinstance(share, int) and share > 0 for share in shares) or rows % sum(shares):
        raise InputError(f"The {rows} rows of {name} do not divide as config.json's heads say. Use its own config.")
    for part, share in zip(_FUSED[fused], shares, strict=True):
        spec = Spec(location.spec.dtype, (rows // sum(shares) * share, *location.spec.shape[1:]))
        yield name.replace(fused, part), location.part(spec, offset)
        offset += spec.nbytes


# The older class's defaults, where the native one has others.
_OLDER_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def to_native(model: Declared) -> Declared:
    """An older BitNet checkpoint under transformers' own class and names. Any other model is returned as it is."""
    tensors = {_native_name(name): location for name, location in model.tensors.items()}
    if tensors.keys() == model.tensors.keys() or model.config.get("model_type") not in ("llama", "bitnet"):
        return model
    config = dict(model.config)
    if config["model_type"] == "llama":
        if config.get("input_bits", 8) != 8:
            raise InputError(f"config.json has input_bits {config['input_bits']}, and BitNet's layers take 8 only.")
        config.pop("auto_map", None)
        config |= {"architectures": ["BitNetForCausalLM"], "model_type": "bitnet"}
        config |= {key: value for key, value in _OLDER_DEFAULTS.items() if key not in config}
        if not config.get("rope_parameters"):
            config.setdefault("rope_theta", 10000.0)
    return replace(
        model, config=config, tensors=tensors, ternary=replace(model.ternary, master_weights=not model.layers)
    )


def _native_name(name: str) -> str:
    for native, older in FAMILIES["bitnet"].older_names.items():
        name = name.replace(older, native)
    return name
