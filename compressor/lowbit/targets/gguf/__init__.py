"""GGUF, llama.cpp's container: one file with the tensors, the hyperparameters and the tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import CONFIG
from lowbit.checkpoint.shards import Layout
from lowbit.errors import InputError
from lowbit.formats.gguf import GGUFBlocks
from lowbit.models.families import Family
from lowbit.models.roles import Survey
from lowbit.models.stored import Declared, StoredModel
from lowbit.quant.ggml import GGML_GRIDS
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents
from lowbit.readers.evidence import with_evidence
from lowbit.recipe.schema import Quantize, Recipe
from lowbit.reporting.reports import InspectReport, Reader
from lowbit.targets.base import ModelMetadata, Target
from lowbit.targets.gguf import schemes, view
from lowbit.targets.gguf.layout import lay_out
from lowbit.targets.gguf.metadata import ollama_command, server_command, usage
from lowbit.targets.gguf.reading import OWN_CONFIG, read_model
from lowbit.targets.gguf.unpacking import unpacked
from lowbit.targets.whole import mixed_stacks


class GGUF(Target):
    name, formats = "gguf", (GGUFBlocks(),)
    programs: ClassVar = {"llama.cpp": ("llama.cpp",), "ollama": ("Ollama",)}
    safe_recipe, three_bit_recipe = "gguf-q4", "gguf-q3"
    suited_recipes: ClassVar = {"distilled": "gguf-best4", "ternary": "gguf-ternary"}
    joins_layers, packs_tables, loads_in_transformers = False, True, False

    def recognises(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_gguf

    def read(self, checkpoint: Checkpoint) -> Declared:
        return read_model(checkpoint)

    def as_source(self, model: StoredModel) -> StoredModel:
        return view.reoriented(replace(model, checkpoint=unpacked(model.checkpoint)), for_gguf=False)

    def part_of(self, source: StoredModel) -> StoredModel:
        return view.part_of(source)

    def decompressed(self, model: StoredModel) -> tuple[StoredModel, list[str]]:
        try:
            return self.as_source(model), []
        except InputError:
            warning = "lowbit cannot read the GGUF's tokenizer, so the output has none. Copy the original model's."
            return view.reoriented(model, for_gguf=False), [warning]

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        return recipe.format == self.name or any(q.type in GGML_GRIDS for q in recipe.quantizers.values())

    def checked(self, recipe: Recipe) -> Recipe:
        return schemes.in_own_types(recipe)

    def view(self, source: StoredModel, recipe: Recipe) -> tuple[StoredModel, list[str]]:
        return view.convertible(source)

    def survey(self, source: StoredModel) -> Survey:
        return view.survey_of(source)

    def completed(self, recipe: Recipe, survey: Survey) -> Recipe:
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
        return mixed_stacks("GGUF", layers, survey)

    def readers(self, contents: Contents) -> list[Reader]:
        server = Reader(name="llama.cpp", loads=True, command=server_command(contents))
        command = ollama_command(contents) if contents.program == "ollama" else ""
        return with_evidence(contents, [server, Reader(name="Ollama", loads=True, command=command)])

    def own_readers(self, contents: Contents) -> list[Reader]:
        if OWN_CONFIG in contents.config:
            return self.readers(contents)
        return [reader.model_copy(update={"evidence": "untested"}) for reader in self.readers(contents)]

    def usage(self, repo: str | None, contents: InspectReport) -> dict[str, str]:
        return usage(repo, contents)

    def layout(self, model: ModelMetadata, shard_size: int) -> Layout:
        return lay_out(model, shard_size)
