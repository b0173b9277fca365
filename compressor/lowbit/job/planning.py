"""From a source and a recipe to a planned output, in which every tensor and file has its place and its size."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from lowbit.checkpoint.folder import Origin
from lowbit.checkpoint.manifest import LayerRecord, Manifest, SourceRecord
from lowbit.checkpoint.names import CARD, CONFIG, RECIPE, is_projector
from lowbit.checkpoint.side_files import side_files, without_local_paths
from lowbit.checkpoint.staging import check_apart
from lowbit.equalize.balance import EqualizedModel
from lowbit.errors import InputError
from lowbit.hub.card import model_card, source_card
from lowbit.job.choice import target_of_program
from lowbit.job.output import arrange
from lowbit.job.settings import Settings
from lowbit.job.steps import CacheScale, Compress, Step, dense_steps
from lowbit.models.cache import cache_size
from lowbit.models.families import family_of
from lowbit.plan import make_plan
from lowbit.plan.selection import with_targeted_layers, without_idle_patterns
from lowbit.plan.source import measure, source_schemes
from lowbit.readers import Contents
from lowbit.readers.needs import on_request
from lowbit.recipe.schema import Recipe
from lowbit.reporting.reports import Distillation, InspectReport
from lowbit.sources.adapter import open_source
from lowbit.sources.peft import record_of
from lowbit.targets import PROGRAMS, target_for
from lowbit.targets.base import ModelMetadata
from lowbit.verification.inspection import describe
from lowbit.version import __version__

_FIGURES = 2048  # bytes for what is measured later, in the card and the manifest, and for a repository's name


class Source:
    """The model as the recipe's target sees it, with its card and side files. A budget's plans all share one."""

    def __init__(self, origin: Origin, recipe: Recipe, settings: Settings) -> None:
        self.origin, self.settings, self.asked = origin, settings, recipe
        self.whole = opened = open_source(origin)
        checkpoint, adapter = opened.checkpoint, opened.checkpoint.adapter
        check_apart(settings.destination, [origin.folder, *checkpoint.files.values()])
        check_apart(settings.destination, [adapter.folder, *adapter.files.values()] if adapter else [])
        self.adapter = record_of(origin.adapter, adapter) if origin.adapter and adapter else None
        self.target = target_for(recipe, family_of(opened.config))
        self.model, remarks = self.target.view(opened, recipe)
        self.survey = with_targeted_layers(self.target.survey(self.model), self.model.specs(), recipe)
        self.recipe, idle = without_idle_patterns(self.target.completed(recipe, self.survey), self.survey)
        self.measured = measure(self.target, self.model, self.survey, self.recipe)
        self.cache = cache_size(self.model.config, self.survey, 1 if recipe.kv_cache else 2)
        self.schemes = source_schemes(self.model)
        self.card, unread = source_card(checkpoint, settings.data_files)
        self.side_files = side_files(self.model.checkpoint, settings.include, settings.data_files)
        self.warnings = [*remarks, *idle, *unread]


class PlannedOutput:
    """Building one reads no weights and writes nothing."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self.source = source
        self.plan = plan = make_plan(source.target, source.model, source.survey, recipe, source.measured)
        if plan.calibration and source.settings.on_cluster:
            raise InputError("Calibration runs block after block, so it cannot be spread over Ray. Leave out --ray.")
        narrowed = source.model.narrowed(plan.narrowed)
        self.model = EqualizedModel.of(narrowed, plan.folds, plan.dense) if plan.folds else narrowed  # what is rounded
        steps: list[Step] = [Compress(name, layer, plan.methods[name]) for name, layer in plan.layers.items()]
        steps += dense_steps(self.model, plan.plain, plan.stacks)
        steps += [CacheScale(name, spec) for name, spec in plan.cache_scales.items()]
        documents, private = without_local_paths(plan.documents)
        config, files = json.loads(documents[CONFIG]), self.model.checkpoint.files
        metadata = ModelMetadata(config, files, source.origin.hub_id, source.card.licence, source.whole)
        layout = plan.target.layout(metadata, source.settings.shard_size)
        self.output = arrange(self.model, steps, documents, layout, source.side_files)
        layers, weight_files = [*plan.layers.values()], [*dict.fromkeys(shard.name for shard in self.output.shards)]
        program = source.settings.reader if source.settings.reader in plan.target.programs else None
        specs = self.output.stored_specs()
        self.contents = Contents(config, specs, layers, source.survey, files, weight_files, program)
        self.readers = plan.target.readers(self.contents) + on_request(self.contents)
        self.warnings = [*plan.warnings, *source.warnings, *layout.warnings, *private, *source.side_files.warnings]
        self.journal_entries: dict[str, Any] = {}  # from planning, which save a rerun the same work

    def check_readers(self) -> None:
        """Refuse an output that the user's reader would not load, or that any would misread if none is named."""
        settings = self.source.settings
        wanted, wrong = settings.reader, [reader for reader in self.readers if reader.silently_wrong]
        working = [name for name, known in PROGRAMS.items() if any(r.loads and r.name in known for r in self.readers)]
        if wanted and wanted not in working:
            reasons = "; ".join(r.note for r in self.readers if r.name in PROGRAMS[wanted]) or "it is in another format"
            suited = target_of_program(wanted).safe_recipe
            remedy = "Use another recipe" if wanted in self.plan.target.programs else f"Use {suited}"
            elsewhere = f", or run it in {' or '.join(working)}" if working else ""
            raise InputError(f"{PROGRAMS[wanted][0]} would not load this output: {reasons}. {remedy}{elsewhere}.")
        if wrong and not wanted and not settings.is_scratch:
            remedy = f"Add --for {working[0]} if it will run only there, or use" if working else "Use"
            raise InputError(
                *(f"{r.name} would take this output wrongly, with no error: {r.note}." for r in wrong),
                f"{remedy} another recipe.",
            )
        self.warnings += [f"Do not load it in {reader.name}: {reader.note}." for reader in wrong]

    def manifest(self, records: Mapping[str, LayerRecord], distillation: Distillation | None = None) -> Manifest:
        source = self.source
        return Manifest(
            source=SourceRecord(id=source.origin.hub_id, revision=source.origin.revision),
            adapter=source.adapter,
            source_schemes=source.schemes,
            files={},
            included=source.side_files.included,
            layers=dict(records),
            dense=self.plan.dense,
            equalized=bool(self.plan.folds),
            folds=self.plan.folds,
            input_levels=self.model.input_levels if isinstance(self.model, EqualizedModel) else {},
            distillation=distillation,
        )

    def describe(self, errors: Mapping[str, float]) -> InspectReport:
        plan, output = self.plan, self.output
        report = describe(self.contents, self.readers, plan.plain, output.shard_bytes, plan.dense, errors)
        own_bytes = sum(shard.nbytes for shard in output.shards if not is_projector(shard.name))
        bits = round(8 * own_bytes / report.parameters, 3)
        return report.model_copy(update={"bits_per_parameter": bits, "cache": self.source.cache})

    def card(self, manifest: Manifest) -> bytes:
        recipe = self.plan.documents[RECIPE].decode()
        return model_card(self.source.card, recipe, manifest, self.describe({}), self.model.config).encode()

    def most_bytes(self) -> int:
        """An upper bound on the size of the folder, since the card and the manifest hold figures that come later."""
        plan, specs = self.plan, self.model.specs()
        records = {
            name: LayerRecord(format=layer.format, scheme=str(layer.scheme), error=1.23456e-5, fingerprint="0" * 16)
            for name, layer in plan.layers.items()
        }
        names = [*self.output.files, *(shard.name for shard in self.output.shards), CARD]
        levels = {fold.producer: bytes(specs[f"{fold.consumers[0]}.weight"].shape[1]) for fold in plan.measured_folds}
        manifest = self.manifest(records).with_files(dict.fromkeys(names, "0" * 64))
        manifest = manifest.model_copy(update={"input_levels": levels})
        norms = sum(len(name) + 10 for name in plan.plain) if plan.distill else 0
        return self.output.nbytes + len(manifest.to_bytes()) + norms + len(self.card(manifest)) + _FIGURES

    def identity(self, *more: object) -> str:
        """A digest of the source, the plan and `more`. Work is reused only if this is the same."""
        checkpoint, output = self.model.checkpoint, self.output
        stamps = [entry for entry in checkpoint.identity() if entry[0] not in output.left_out]
        facts: list[object] = [__version__, self.source.origin.revision or stamps, self.plan.documents, [*output.files]]
        facts += [[shard.header for shard in output.shards], *self.plan.folds]
        if checkpoint.adapter:
            facts += [self.source.adapter, checkpoint.adapter.config]
        return hashlib.sha256(repr([*facts, *more]).encode()).hexdigest()
