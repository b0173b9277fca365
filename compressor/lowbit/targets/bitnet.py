"""transformers' `quant_method: bitnet`, with either of its scale conventions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location
from lowbit.checkpoint.names import CONFIG
from lowbit.errors import InputError
from lowbit.models.roles import Role, Survey
from lowbit.quant.grid import TENSOR
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.reporting.reports import Reader
from lowbit.targets import in_transformers, in_vllm, tested
from lowbit.targets.base import (
    QUANTIZATION_CONFIG,
    BitNetSettings,
    Contents,
    Declared,
    Target,
    dense_config,
    dense_names,
    loaded_dtype,
)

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
    name = "bitnet"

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
        settings = BitNetSettings(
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
            use_rms_norm=source.bitnet.input_norm_eps is not None,
            rms_norm_eps=source.bitnet.input_norm_eps or 1e-6,
        )
        stop = {} if layers[0].grid.inverse_scales else _STOP_HUMMING
        return {CONFIG: source.config | {QUANTIZATION_CONFIG: block.model_dump() | stop}}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        if any(survey.module(layer.name).role == Role.EXPERT for layer in layers):
            yield "transformers cannot load experts in the bitnet format. Use ternary-vllm, or ignore '*.experts.*'."

    def readers(self, contents: Contents) -> list[Reader]:
        stock = in_transformers.verdict(contents, ["with accelerate"])
        advice = "without lowbit, use the recipe ternary-vllm"
        if not contents.layers[0].grid.inverse_scales and "dynamic" not in contents.config[QUANTIZATION_CONFIG]:
            advice += ", and never --quantization humming, which misreads these scales"
        servers = in_vllm.plugin_verdict(contents), Reader(name="vLLM", loads=False, note=advice)
        return tested.with_evidence(contents, [stock, *in_transformers.sentence_verdicts(contents, stock), *servers])


def _layer(name: str, packed: Location | None, scale: Location, block: BitNetConfig, config: dict[str, Any]) -> Layer:
    if packed is None or len(packed.spec.shape) != 2 or not packed.spec.size or scale.spec.dtype not in FLOATS:
        raise InputError(f"{name} has no usable packed weight or scale. Fetch or export it again.")
    quarter, columns = packed.spec.shape
    scheme = ternary_scheme(TENSOR, scale.spec.dtype, inverse_scales=block.linear_class == "bitlinear")
    return Layer(name, 4 * quarter, columns, loaded_dtype(config, scale.spec.dtype), scheme, BitNet.name)
