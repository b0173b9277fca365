"""GGUF, llama.cpp's container: one file with the tensors, the hyperparameters and the tokenizer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import CONFIG
from lowbit.checkpoint.shards import Layout
from lowbit.errors import InputError
from lowbit.formats.gguf import GGUFBlocks, type_of
from lowbit.models.families import Family
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import Declared, StoredModel
from lowbit.quant.ggml import GGML_GRIDS
from lowbit.quant.grid import MXFP4Grid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, with_evidence
from lowbit.recipe.schema import Override, Quantize, Recipe
from lowbit.reporting.reports import InspectReport, Reader
from lowbit.reporting.wording import some
from lowbit.targets.base import ModelMetadata, Target
from lowbit.targets.gguf import schemes, view
from lowbit.targets.gguf.layout import lay_out
from lowbit.targets.gguf.metadata import server_command, usage
from lowbit.targets.gguf.reading import OWN_CONFIG, read_model
from lowbit.targets.gguf.unpacking import unpacked

_KEPT_EXPERTS = Override(match=("*.experts.*_proj",), quantize=Quantize(type="mxfp4", method="rtn"))


class GGUF(Target):
    name, formats = "gguf", (GGUFBlocks(),)
    programs: ClassVar = {"llama.cpp": ("llama.cpp",), "ollama": ("Ollama",)}
    safe_recipe, three_bit_recipe = "gguf-q4", "gguf-q3"
    joins_layers, packs_tables, loads_in_transformers = False, True, False

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_gguf

    def read(self, checkpoint: Checkpoint) -> Declared:
        return read_model(checkpoint)

    def as_source(self, model: StoredModel) -> StoredModel:
        return view.as_transformers_has_it(replace(model, checkpoint=unpacked(model.checkpoint)))

    def part_of(self, source: StoredModel) -> StoredModel:
        return view.part_of(source)

    def decompressed(self, model: StoredModel) -> tuple[StoredModel, list[str]]:
        try:
            return self.as_source(model), []
        except InputError:
            warning = "lowbit cannot read the GGUF's tokenizer, so the output has none. Copy the original model's."
            return view.as_transformers_has_it(model), [warning]

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        return recipe.format == self.name or any(q.type in GGML_GRIDS for q in recipe.quantizers.values())

    def checked(self, recipe: Recipe) -> Recipe:
        return schemes.in_own_types(recipe)

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        return view.convertible(source)

    def survey(self, source: StoredModel) -> Survey:
        survey = view.survey_of(source)
        has_mxfp4 = any(isinstance(layer.scheme.weights, MXFP4Grid) for layer in source.layers.values())
        return survey if has_mxfp4 else replace(survey, family=replace(survey.family, expert_format=None))

    def completed(self, recipe: Recipe, survey: Survey) -> Recipe:
        """gpt-oss was trained with its experts in MXFP4, so they keep their codes unless an override says otherwise."""
        if survey.family.expert_format and _KEPT_EXPERTS.match not in (override.match for override in recipe.overrides):
            recipe = recipe.model_copy(update={"overrides": (_KEPT_EXPERTS, *recipe.overrides)})
        return schemes.with_tables(recipe, survey)

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        return {
            layer.name: "llama.cpp holds half of it transposed" for layer in layers if layer.name.endswith(".kv_b_proj")
        }

    def scheme_for(self, settings: Quantize, spec: Spec, needs_symmetry: bool) -> Scheme:
        return schemes.scheme_for(settings, spec.shape[1])

    def warnings(self, layers: Mapping[str, Layer], settings: Mapping[str, Quantize]) -> Iterator[str]:
        return schemes.substitutions(settings, layers)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        return {CONFIG: source.config}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        types, stacks = {layer.name: type_of(layer.scheme) for layer in layers}, dict[str, dict[str, str]]()
        for name in survey.names(Role.EXPERT):
            stacks.setdefault(re.sub(r"(?<=\.experts\.)\d+", "*", name), {})[types.get(name, "dense")] = name
        if mixed := [stack for stack, examples in stacks.items() if len(examples) > 1]:
            listed = "; ".join(f"{name}: {type}" for type, name in stacks[mixed[0]].items())
            yield f"GGUF holds {some(mixed, 2)} in one type, and these differ ({listed}). Treat them alike."

    def readers(self, contents: Contents) -> list[Reader]:
        server = Reader(name="llama.cpp", loads=True, command=server_command(contents))
        return with_evidence(contents, [server, Reader(name="Ollama", loads=True)])

    def own_readers(self, contents: Contents) -> list[Reader]:
        readers = self.readers(contents)
        return (
            readers
            if OWN_CONFIG in contents.config
            else [r.model_copy(update={"evidence": "untested"}) for r in readers]
        )

    def usage(self, repo: str | None, contents: InspectReport) -> dict[str, str]:
        return usage(repo, contents)

    def layout(self, model: ModelMetadata, shard_size: int) -> Layout:
        return lay_out(model, shard_size)
