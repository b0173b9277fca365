"""compressed-tensors, whose `quantization_config` tells loaders each layer's format and scheme."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.names import CONFIG
from lowbit.errors import InputError
from lowbit.formats.read_only import Reordered
from lowbit.models.families import REORIENTED, family_of
from lowbit.models.language_model import reoriented
from lowbit.models.roles import Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, StoredModel, quantization_config
from lowbit.quant.scheme import Layer
from lowbit.readers import Contents, conv1d_among, experts_among, transformers, vllm
from lowbit.readers.evidence import with_evidence
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import condensed, some
from lowbit.targets.base import Target
from lowbit.targets.compressed_tensors.reading import OWN_FORMATS, SPARSE, read_declared
from lowbit.targets.compressed_tensors.writing import cache_scheme, declaration

_NO_G_IDX = "current releases of compressed-tensors have dropped reordered groups"


class CompressedTensors(Target):
    name, formats = "compressed-tensors", tuple(OWN_FORMATS.values())
    suited_recipes: ClassVar = {
        "calibrated": "gptq4",
        "distilled": "best4",
        "ternary": "ternary-vllm",
        "mxfp4": "mxfp4",
        "speech": "rtn8",
    }

    def read(self, checkpoint: Checkpoint) -> Declared:
        declared = read_declared(checkpoint)
        is_reoriented = conv1d_among(declared.layers, family_of(declared.config))
        return replace(declared, config=declared.config | {REORIENTED: True}) if is_reoriented else declared

    def as_source(self, model: StoredModel) -> StoredModel:
        return reoriented(model, as_linear=False)

    def part_of(self, source: StoredModel) -> StoredModel:
        return reoriented(source, as_linear=True)

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        return super().view(self.part_of(source), recipe)

    def warnings(self, layers: Mapping[str, Layer], settings: Mapping[str, Quantize]) -> Iterator[str]:
        if any(layer.format == SPARSE for layer in layers.values()):
            yield (
                "On their own, current vLLM and transformers refuse sparse-24-bitmask. vLLM serves it with lowbit "
                "installed beside it. For any reader that is not listed, use 'format: dense', or 'lowbit decompress'."
            )

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        if not (block := declaration(layers, survey, source.config)):
            return {CONFIG: source.config}
        quantized = [layer for layer in layers if layer.scheme.weights]
        if "sparsity_config" not in block and transformers.must_unpack_on_load(quantized, source, survey):
            block["dequantize"] = True
        config = {key: value for key, value in source.config.items() if key != REORIENTED}
        return {CONFIG: config | {QUANTIZATION_CONFIG: {"quant_method": self.name} | block}}

    def declare_cache_scales(self, config: dict[str, Any]) -> None:
        block = config.get(QUANTIZATION_CONFIG, {"format": "dense"})
        if "sparsity_config" in block or block["format"] == "dense":
            raise InputError("'kv_cache' needs quantized layers, and no 2:4 bitmask. Set format: dense, or remove it.")
        config[QUANTIZATION_CONFIG]["kv_cache_scheme"] = cache_scheme()

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        packed = {x.name for x in layers if x.format != SPARSE and "weight" not in OWN_FORMATS[x.format].specs(x)}
        conv1d = (name for name in survey.compressible if name.rpartition(".")[2] in survey.family.conv1d)
        if unpacked := [name for name in conv1d if name not in packed]:
            yield (
                f"vLLM takes Conv1D layers only if all are packed, and {some(condensed(unpacked), 2)} would not be. "
                "Use a recipe such as rtn4-hq or rtn8, and ignore none of them."
            )
        if survey.stacks:  # transformers takes these experts as ordinary layers, or not at all
            return
        refused = (x for x in experts_among(layers, survey) if x.scheme.has_zero_points or x.format == "int-quantized")
        if layer := next(refused, None):
            yield (
                f"transformers cannot load experts in {layer.scheme}. Override '*.experts.*' with symmetric "
                "weights and no activations, or with FP8, or ignore them."
            )

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        quantized = [layer for layer in layers if layer.scheme.weights and layer.format != SPARSE]
        found = vllm.obstacles(quantized, source.config, survey)
        found |= transformers.obstacles([x for x in quantized if x.name not in found], source, survey)
        if own := survey.family.expert_format:
            packed = (layer.name for layer in experts_among(layers, survey) if layer.format != "dense")
            found |= dict.fromkeys(packed, f"no reader takes these experts packed, except with the recipe {own}")
        return found

    def readers(self, contents: Contents) -> list[Reader]:
        return with_evidence(contents, self._verdicts(contents))

    def _verdicts(self, contents: Contents) -> list[Reader]:
        """A reader loads the checkpoint only if it loads every layer."""
        formats = {layer.format for layer in contents.layers}
        if Reordered.name in formats:
            return [Reader(name=name, loads=False, note=_NO_G_IDX) for name in ("transformers", "vLLM")]
        method = quantization_config(contents.config).get("quant_method")
        if not formats <= OWN_FORMATS.keys() or (formats - {"dense"} and method != self.name):
            note = "another tool's format, which lowbit has not tried there"
            is_modelopt = method is None or str(method).startswith("modelopt")
            return [Reader(name="vLLM" if is_modelopt else "transformers", loads=True, note=note)]
        if SPARSE in formats:
            return _sparse_readers(contents)
        stock = transformers.verdict(contents, list(_transformers_notes(contents)))
        embedder = transformers.sentence_verdicts(contents, stock, unpacks_late=bool(formats - {"dense"}))
        return [stock, *embedder, vllm.verdict(contents)]


def _transformers_notes(contents: Contents) -> Iterator[str]:
    layers = [layer for layer in contents.layers if layer.scheme.weights]
    if any(layer.scheme.has_zero_points or layer.grid.fixed_group for layer in layers):
        yield "with compressed-tensors 0.21 or later"
    elif any(32 % layer.grid.bits for layer in layers):  # codes cross the ends of words
        yield "with compressed-tensors 0.18 or later"
    elif layers:
        yield "with compressed-tensors"
    unpacks_on_load = bool(layers) and contents.config[QUANTIZATION_CONFIG].get("dequantize")
    if any(map(transformers.unpacks_to_another_dtype, layers)) and not unpacks_on_load:
        yield "with dtype=torch.bfloat16, in which it unpacks these weights"
    if len({str(layer.scheme) for layer in layers}) > 1:
        yield "not with dequantize=True, which assumes one scheme"
    experts = [] if contents.survey.stacks else contents.experts
    if any(layer.scheme.is_static for layer in experts):
        yield "it drops the experts' input_scale, and leaves their inputs unrounded"
    elif any(layer.scheme.activations for layer in experts):
        yield "it leaves the experts' inputs unrounded"
    if unpacks_on_load and any(layer.scheme.activations for layer in layers):
        yield "it unpacks the weights while loading, and rounds no activations"
    if layers and not unpacks_on_load and contents.config.get("is_encoder_decoder"):
        yield "generate raises until the whole model has been called once, which unpacks it"


def _sparse_readers(contents: Contents) -> list[Reader]:
    stock = Reader(name="transformers", loads=False, note="current releases have dropped the format")
    current = [
        stock,
        *transformers.sentence_verdicts(contents, stock),
        vllm.plugin_verdict(contents),
        Reader(name="vLLM", loads=False, note="without lowbit, current releases refuse the format"),
    ]
    if any(layer.format != SPARSE for layer in contents.layers):
        return current
    caveat = "" if contents.survey.llama_like else ", if it knows the model"
    return [
        Reader(name="transformers up to 5.9", loads=True, note=f"with compressed-tensors 0.14{caveat}"),
        Reader(name="vLLM up to 0.18", loads=True, note=f"on Hopper and later{caveat}"),
        *current,
    ]
