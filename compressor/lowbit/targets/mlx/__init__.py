"""MLX, mlx-lm's container: the language model alone, in safetensors, with packed tables and stacked experts."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Location, Spec
from lowbit.checkpoint.names import CONFIG
from lowbit.checkpoint.shards import Layout
from lowbit.errors import InputError
from lowbit.formats.mlx import BITS, GROUPS, MLXWords, grid_of
from lowbit.models.language_model import is_tower, language_config, language_model, renamed
from lowbit.models.roles import Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, StoredModel, loaded_dtype
from lowbit.quant.grid import AffineGrid, Block, Grid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, mlx
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.reports import InspectReport, Reader
from lowbit.reporting.wording import condensed, count, some
from lowbit.targets.base import ModelMetadata, Target
from lowbit.targets.mlx.names import PREFIX, MLXLayout, Names
from lowbit.targets.whole import checked_whole, mixed_stacks, survey_whole, with_defaults

QUANTIZATION = "quantization"  # the config's key
USUAL_GROUP = 64
LEAST_TABLE_BITS = 4


class MLX(Target):
    name, formats = "mlx", (MLXWords(),)
    programs: ClassVar = {"mlx": (mlx.NAME,)}
    safe_recipe, three_bit_recipe = "mlx4", None
    suited_recipes: ClassVar = {"distilled": "mlx-best4"}
    card_metadata: ClassVar = {"library_name": "mlx", "pipeline_tag": "text-generation"}
    joins_layers, packs_tables = False, True

    def recognises(self, checkpoint: Checkpoint) -> bool:
        is_declared = isinstance(checkpoint.config.get(QUANTIZATION), dict)
        return is_declared and any(name.endswith(".scales") for name in checkpoint.tensors)

    def read(self, checkpoint: Checkpoint) -> Declared:
        config = _language_config(checkpoint.config)
        mlx.model_of(config)  # mlx-lm changes some other families' tensors in ways that no shape shows
        names, block = Names.of(config), checkpoint.config[QUANTIZATION]
        tensors, layers = names.located(checkpoint.tensors), []
        own = {path.removeprefix(PREFIX): settings for path, settings in block.items() if isinstance(settings, dict)}
        for name in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
            bits = own.get(names.stored(name)[0].removeprefix(PREFIX), block).get("bits")
            layers.append(_stored_layer(name, bits, tensors, config))
        return Declared(config, tensors, layers)

    def part_of(self, source: StoredModel) -> StoredModel:
        model = renamed(language_model(source), _own_name)
        if "model.embed_tokens.weight" in model.specs():
            return model
        return renamed(model, lambda name: name.replace("lm_head", "model.embed_tokens"))  # a tied table's other name

    def checked(self, recipe: Recipe) -> Recipe:
        return checked_whole("MLX", recipe, BITS, _conflict).map_quantizers(_with_offsets)

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        model = self.part_of(source)
        if reasons := list(mlx.misreadings(model.config)):
            raise InputError(f"mlx-lm would compute this model wrongly: {'; '.join(reasons)}. Use another format.")
        if unplaced := _unplaced(model):
            raise InputError(
                f"mlx-lm has no place for {some(condensed(unplaced))}. Use another format, or the checkpoint of a "
                "causal language model."
            )
        notes = mlx.approximations(model.config)
        if any(map(is_tower, source.specs())):
            notes.append("The output holds the language model, and not the vision tower.")
        if "auto_map" in source.config:
            notes.append("mlx-lm computes this family as transformers does, whatever the checkpoint's own code says.")
        return model, notes

    def survey(self, source: StoredModel) -> Survey:
        return survey_whole(source)

    def completed(self, recipe: Recipe, survey: Survey) -> Recipe:
        """The embedding and the head are as wide as the layers."""
        layers = recipe.quantize.resolved() if recipe.quantize else Quantize(bits=8)
        usual = _with_offsets(Quantize(bits=max(layers.bits or 0, LEAST_TABLE_BITS), clip=layers.clip))
        return with_defaults(recipe, survey, usual, usual)

    def scheme_for(self, settings: Quantize, spec: Spec, needs_symmetry: bool) -> Scheme:
        """A group that does not divide the matrix gives way to the next that does."""
        if settings.type != "int":
            return super().scheme_for(settings, spec, needs_symmetry)
        assert settings.bits and isinstance(settings.group_size, int)
        group = max(math.gcd(settings.group_size, spec.shape[1]), min(GROUPS))
        return Scheme(AffineGrid(settings.bits, Block(1, group), spec.dtype, zero_points=True))

    def warnings(self, layers: Mapping[str, Layer], settings: Mapping[str, Quantize]) -> Iterator[str]:
        if names := [name for name, layer in layers.items() if layer.scheme.group_size != settings[name].group_size]:
            yield f"Smaller groups, which divide their widths: {count(len(names), 'layer')}, {some(condensed(names))}."

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        return {x.name: f"its width is no multiple of {min(GROUPS)}" for x in layers if x.columns % min(GROUPS)}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        return mixed_stacks("MLX", layers, survey)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        names = Names.of(source.config)
        grids = {path: layer.grid for layer in layers for path in names.stored(layer.name)}
        usual = Counter(grids.values()).most_common(1)[0][0]
        block = _declaration(usual) | {path: _declaration(grid) for path, grid in grids.items() if grid != usual}
        return {
            CONFIG: names.wrapped(mlx.spelled_out(source.config)) | {QUANTIZATION: block, QUANTIZATION_CONFIG: block}
        }

    def layout(self, model: ModelMetadata, shard_size: int) -> Layout:
        names = Names.of(_language_config(model.config))
        return MLXLayout(shard_size, names.stored_as, names=names)

    def readers(self, contents: Contents) -> list[Reader]:
        return [mlx.verdict(replace(contents, config=_language_config(contents.config)))]

    def usage(self, repo: str | None, contents: InspectReport) -> dict[str, str]:
        return {"With mlx-lm": f"pip install mlx-lm\nmlx_lm.generate --model {repo or 'MODEL'} --prompt Hello"}


def _conflict(settings: Quantize) -> str | None:
    settings = settings.resolved()
    if settings.method == "ternary":
        return "MLX has no ternary type. Use another method, or the recipe ternary."
    if settings.type not in ("int", "mxfp4"):
        return f"lowbit writes no 'type: {settings.type}' for MLX. Use int or mxfp4."
    if settings.activations != "none":
        return "MLX does not round activations. Remove 'activations'."
    if settings.bits not in BITS:
        return f"MLX has no type of {settings.bits} bits. Use {', '.join(map(str, BITS))}."
    if settings.group_size not in ("auto", *GROUPS):
        return f"MLX has no groups of {settings.group_size}. Use group_size: {', '.join(map(str, GROUPS))} or auto."
    return None


def _with_offsets(settings: Quantize) -> Quantize:
    """`type: int` stands for the affine type, which stores an offset whether or not it is asked for."""
    is_affine = settings.type == "int"
    return settings.with_group(USUAL_GROUP).model_copy(update={"symmetric": False}) if is_affine else settings


def _declaration(grid: Grid) -> dict[str, Any]:
    return {"group_size": grid.block.columns, "bits": grid.bits, "mode": grid.type}


def _stored_layer(name: str, bits: Any, tensors: Mapping[str, Location], config: Mapping[str, Any]) -> Layer:
    """The group size follows from the shapes, and the mode from the scales' dtype."""
    words, scales = tensors.get(f"{name}.weight"), tensors[f"{name}.scales"].spec
    if words and type(bits) is int and bits > 0 and scales.size and len(scales.shape) == len(words.spec.shape) == 2:
        (rows, groups), columns = scales.shape, words.spec.shape[1] * 32 // bits
        grid = None if columns % groups else grid_of(bits, columns // groups, scales.dtype)
        if grid:
            return Layer(name, rows, columns, loaded_dtype(config, grid.scale_dtype), Scheme(grid), MLXWords.name)
    raise InputError(
        f"lowbit reads no MLX layer like {name:.80}, with {bits!r:.20} bits in config.json and scales of {scales}. "
        "Use the original model."
    )


def _language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the dense language model that a folder holds."""
    blocks = (QUANTIZATION, QUANTIZATION_CONFIG)
    return {key: value for key, value in language_config(config).items() if key not in blocks}


def _own_name(name: str) -> str | None:
    """mlx-lm runs no draft layers, and knows Granite's router only by its older name."""
    return None if name.startswith("mtp.") else re.sub(r"(?<=_moe\.router)(?=(\.weight)?$)", ".layer", name)


def _unplaced(model: StoredModel) -> list[str]:
    """Tensors that are no part of the causal language model. mlx-lm raises on any."""
    from lowbit.models.skeleton import Skeleton, UnknownModel, class_name

    try:
        skeleton = Skeleton(model.config | {"architectures": [class_name(model.config["model_type"])]})
    except UnknownModel as reason:
        raise InputError(f"{reason}. Correct config.json.") from None
    return [
        name
        for name in model.specs()
        if not (name.startswith(("model.", "lm_head.")) and (skeleton.conversion(name) or skeleton.experts_of(name)))
    ]
