"""EXL3, exllamav3's container: safetensors under the model's own names, with the layers and the head coded."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from lowbit.checkpoint.files import json_bytes
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import CONFIG
from lowbit.checkpoint.shards import Layout, Part, Shard
from lowbit.errors import InputError
from lowbit.formats.exl3 import MULTIPLIERS, SUFFIXES, Tiles
from lowbit.models.families import Family, text_config
from lowbit.models.roles import Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, StoredModel
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.trellis import TrellisGrid
from lowbit.readers import Contents, exllamav3, vllm
from lowbit.readers.evidence import with_evidence
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import condensed, count, some
from lowbit.targets.base import ModelMetadata, Target
from lowbit.targets.exl3 import reading
from lowbit.targets.exl3.fused import Parts, fused_matrices, taken_apart
from lowbit.targets.whole import check_sections, mixed_stacks
from lowbit_kernels.trellis import BLOCK, TILE

LEAST_HEAD_BITS = 6
_TRELLIS = {"type": TrellisGrid.type, "group_size": "channel", "symmetric": True, "clip": False}
_GATES = re.compile(r"\.in_proj_(a|b|ba)$")  # of linear attention, with an output or two for each head


class EXL3(Target):
    name, formats = "exl3", (Tiles(),)
    programs: ClassVar = {"exllamav3": (exllamav3.NAME,)}
    safe_recipe, three_bit_recipe = "exl3-4", "exl3-3"
    joins_layers = False

    def read(self, checkpoint: Checkpoint) -> Declared:
        return reading.read(checkpoint)

    def own_readers(self, contents: Contents) -> list[Reader]:
        return self.readers(contents)

    def part_of(self, source: StoredModel) -> StoredModel:
        return source.untied()

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        return recipe.format == self.name or any(q.type == TrellisGrid.type for q in recipe.quantizers.values())

    def checked(self, recipe: Recipe) -> Recipe:
        check_sections("EXL3", recipe, ("prune", "embeddings", "towers", "kv_cache"), _conflict)
        budget, distill = recipe.budget, recipe.distill
        if distill and distill.train == "all":
            raise InputError("distill.train: trellis codes cannot be trained. Use scales, or auto.")
        if budget and "choices" not in budget.model_fields_set:
            budget = budget.model_copy(update={"choices": tuple(TrellisGrid.allowed_bits)})
        update = {"budget": budget, "distill": distill and distill.model_copy(update={"train": "scales"})}
        return recipe.map_quantizers(lambda settings: settings.model_copy(update=_TRELLIS)).model_copy(update=update)

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        if (kind := text_config(source.config).get("model_type")) in (*reading.SHRUNK_EXPERTS, *reading.REARRANGED):
            raise InputError(f"exllamav3 takes a '{kind}' model only as its own converter changes it. Use rtn4-hq.")
        return source if "lm_head" in recipe.ignore else source.untied(), []

    def completed(self, recipe: Recipe, survey: Survey) -> Recipe:
        if recipe.head or not any(module.section == "head" for module in survey.modules.values()):
            return recipe
        bits = max(recipe.quantize.resolved().bits or 0, LEAST_HEAD_BITS) if recipe.quantize else LEAST_HEAD_BITS
        return recipe.model_copy(update={"head": Quantize(bits=bits).model_copy(update=_TRELLIS)})

    def scheme_for(self, settings: Quantize, spec: Spec, needs_symmetry: bool) -> Scheme:
        assert settings.bits is not None
        return Scheme(TrellisGrid(settings.bits))

    def warnings(self, layers: Mapping[str, Layer], settings: Mapping[str, Quantize]) -> Iterator[str]:
        if names := [name for name, layer in layers.items() if layer.rows % BLOCK or layer.columns % BLOCK]:
            yield f"Padded to multiples of {BLOCK}: {count(len(names), 'layer')}, {some(condensed(names), 2)}."

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        return {layer.name: "exllamav3 takes it only dense" for layer in layers if _GATES.search(layer.name)}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        return mixed_stacks("EXL3", layers, survey)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        heads = [layer for layer in layers if survey.module(layer.name).section]
        others = [layer for layer in layers if layer not in heads] or heads
        mean = sum(layer.size * layer.grid.bits for layer in others) / sum(layer.size for layer in others)
        block: dict[str, Any] = {"quant_method": self.name, "version": exllamav3.VERSION, "bits": round(mean, 2)}
        block |= {"codebook": "mul1", "out_scales": "always"} | ({"head_bits": heads[0].grid.bits} if heads else {})
        return {CONFIG: exllamav3.spelled_out(source.config) | {QUANTIZATION_CONFIG: block}}

    def stored_as(self, name: str) -> tuple[str, int]:
        """A bias follows its layer, whose padding it takes."""
        return name.removesuffix(".bias"), name.endswith(".bias")

    def layout(self, model: ModelMetadata, shard_size: int) -> Layout:
        fused = fused_matrices(model.config).items()
        divisible = {leaf: parts for leaf, parts in fused if not any(rows % BLOCK for rows in parts.values())}
        return _Layout(shard_size, self.stored_as, fused=divisible)

    def readers(self, contents: Contents) -> list[Reader]:
        stock = [Reader(name=name, loads=False, note="it has no EXL3") for name in ("transformers", vllm.NAME)]
        return with_evidence(contents, [exllamav3.verdict(contents), vllm.plugin_verdict(contents), *stock])


def _conflict(settings: Quantize) -> str | None:
    if settings.method not in ("gptq", "rtn", "auto"):
        return f"trellis codes cannot be found by the method {settings.method}. Use gptq, or rtn."
    if settings.type not in ("int", TrellisGrid.type):
        return f"EXL3 has no 'type: {settings.type}'. Use trellis."
    if settings.activations != "none":
        return "EXL3 does not round activations. Remove 'activations'."
    if settings.group_size not in ("auto", "channel") or not settings.symmetric:
        return "trellis codes have no groups and no zero points. Remove 'group_size' and 'symmetric'."
    return None


@dataclass(frozen=True, kw_only=True)
class _Layout(Layout):
    fused: Mapping[str, Parts]

    def place(self, name: str, spec: Spec, group: dict[str, Spec]) -> Part:
        module, _, suffix = name.rpartition(".")
        parent, _, leaf = module.rpartition(".")
        if (parts := self.fused.get(leaf)) and suffix in SUFFIXES:
            rewrite = taken_apart(suffix, parts)
            shapes = (tuple(x.shape) for x in rewrite.arranged(torch.empty(spec.shape, device="meta")))
            names = (f"{parent}.{part}.{suffix}" for part in parts)
            pieces = tuple(
                Part.appended(group, x, Spec(spec.dtype, shape)) for x, shape in zip(names, shapes, strict=True)
            )
            return replace(pieces[0], spec=spec, rewrite=rewrite, pieces=pieces)
        scales = group.get(f"{module}.svh") if suffix == "bias" else None
        group[name] = replace(spec, shape=scales.shape) if scales else spec  # a new file is full of zeros
        return Part(name, 0, spec)

    def files(self, shards: Sequence[Shard], documents: Mapping[str, bytes]) -> Mapping[str, bytes | Path]:
        """`quantization_config.json` repeats the config's block, and lists each module's tensors."""
        modules: dict[str, dict[str, Any]] = {}
        for name, spec in (entry for shard in shards for entry in shard.specs.items()):
            module = modules.setdefault(name.rpartition(".")[0], {"stored_tensors": {}})
            module["stored_tensors"][name] = {"shape": spec.shape, "n_bytes": spec.nbytes, "dtype": str(spec.dtype)}
            if name.endswith(".trellis"):
                bits = spec.shape[2] // TILE
                module |= {"quant_format": EXL3.name, "bits_per_weight": bits, "mul1_multiplier": MULTIPLIERS["mul1"]}
        listing = json.loads(documents[CONFIG])[QUANTIZATION_CONFIG] | {"tensor_storage": modules}
        return {**super().files(shards, documents), "quantization_config.json": json_bytes(listing)}
