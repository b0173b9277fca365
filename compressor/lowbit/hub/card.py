"""The model card: what the model came from, how it was compressed, what that cost, and how to load it."""

import contextlib
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from lowbit.checkpoint.files import read_text
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, RECIPE, type_tag
from lowbit.checkpoint.side_files import card_of, text_without_paths
from lowbit.errors import InputError
from lowbit.recipe.load import compose_yaml, without_tabs
from lowbit.reporting import markdown
from lowbit.reporting.reports import InspectReport, Quality, TaskScore
from lowbit.reporting.wording import count, size
from lowbit.targets import target_of
from lowbit.version import __version__

LARGEST_CARD = 5_000_000
# The metadata that an output inherits. The rest, such as benchmark results, holds only for the source.
_INHERITED = re.compile(r"license(_name|_link)?|language|pipeline_tag|library_name|extra_gated.*")
_OUR_OPENING = re.compile(r"\s*# .*\n\n.*, (de)?compressed with lowbit \S+\.\n")
_QUALITY_ROW = re.compile(rb"(?m)^\| \*\*Quality\*\* \| .*$")
_LOADING_HEADING = "## How to load it"
_TASKS = re.compile(rb"(?m)^(## Tasks\n\n.*\n\n(\|.*\n)+\n)?(?=%s)" % _LOADING_HEADING.encode())
_PERMISSIVE = re.compile(r"apache-2\.0|mit|bsd.*|cc0-1\.0|unlicense")
_BASE_HEADING = "## The base model's card\n\nWhat follows describes the model before compression."


class _HubLoader(yaml.SafeLoader):
    """The hub reads YAML 1.2, in which `no` is Norwegian and not false."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_word = str(value).lower() in ("yes", "no", "on", "off")
        return self.DEFAULT_SCALAR_TAG if is_word else super().resolve(kind, value, implicit)


@dataclass(frozen=True)
class BaseCard:
    """What an output's card inherits from its source's. Values stay YAML nodes, so that they are copied unchanged."""

    metadata: dict[str, yaml.Node]
    text: str

    @property
    def licence(self) -> dict[str, str]:
        """`license`, `license_name` and `license_link` as text, where the card has them."""
        stated = {key: node for key, node in self.metadata.items() if key.startswith("license")}
        items = {key: node.value if isinstance(node, yaml.SequenceNode) else [node] for key, node in stated.items()}
        words = {
            key: ", ".join(n.value for n in nodes if isinstance(n, yaml.ScalarNode)) for key, nodes in items.items()
        }
        return {key: text.encode(errors="replace").decode() for key, text in words.items()}  # YAML allows surrogates


def read_card(path: Path | None) -> BaseCard:
    """The inherited part of a card. If lowbit wrote the card, the text is the base model's section alone.

    `ModelCard` would read `language: no` as false and `1.10` as 1.1, and has no limit on nesting.
    """
    text = read_text(path, LARGEST_CARD, "replace") if path and path.is_file() else ""
    if not text.lstrip().startswith("---"):
        return BaseCard({}, text_without_paths(text))
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    found = REGEX_YAML_BLOCK.match(re.sub(r"\A\s*---[ \t]*\n", "---\n\n", text))  # the block may be empty
    if not found:
        return BaseCard({}, text_without_paths(text))
    where = f"The metadata of {path}"
    try:
        roots = compose_yaml(found[2] + "\n", where, _HubLoader)
    except InputError:  # tabs are replaced only in invalid YAML, since a valid value may hold them
        roots = compose_yaml(without_tabs(found[2]) + "\n", where, _HubLoader)
    if not all(isinstance(root, yaml.MappingNode) for root in roots):
        raise InputError(f"{where} is not lines of 'key: value'. Correct it.")
    entries = {str(key.value): node for root in roots for key, node in root.value if isinstance(key, yaml.ScalarNode)}
    inherited = {key: node for key, node in entries.items() if _INHERITED.fullmatch(key) and node.value}
    body = found.string[found.end() :]
    return BaseCard(
        {key: node for key, node in inherited.items() if not node.tag.endswith(":null")},
        text_without_paths(body.partition(f"\n{_BASE_HEADING}\n")[2] if _OUR_OPENING.match(body) else body),
    )


def read_base_card(path: Path | None) -> tuple[BaseCard, list[str]]:
    """As `read_card`, but an unreadable card gives a warning and whatever text it has, and no error."""
    try:
        return read_card(path), []
    except InputError as error:
        text = ""
        with contextlib.suppress(InputError):
            text = read_text(path, LARGEST_CARD, "replace") if path else ""
        lost = "its licence and other metadata" if text else "all of it"
        return BaseCard({}, text_without_paths(text)), [f"{error} Until then, the output's card leaves out {lost}."]


def source_card(source: Checkpoint, data_files: Collection[Path]) -> tuple[BaseCard, list[str]]:
    """As `read_base_card`, with a merged adapter's licence, and without the names of the user's data files."""
    card, warnings = read_base_card(card_of(source))
    metadata = card.metadata
    if source.adapter:
        tuned, unread = read_base_card(card_of(source.adapter))
        metadata, warnings = _merged_metadata(card, tuned), list(dict.fromkeys(warnings + unread))
    return BaseCard(metadata, text_without_paths(card.text, data_files)), warnings


def _merged_metadata(base: BaseCard, adapter: BaseCard) -> dict[str, yaml.Node]:
    """Metadata for a base with an adapter merged in. Both licences apply; a permissive one yields to the other."""
    terms = {key: node for key, node in adapter.metadata.items() if key.startswith(("license", "extra_gated"))}
    of_base, of_adapter = base.licence.get("license"), adapter.licence.get("license")
    if not of_adapter or of_adapter == of_base or (of_base and _PERMISSIVE.fullmatch(of_adapter)):
        return {key: node for key, node in terms.items() if not key.startswith("license")} | base.metadata
    if not of_base or _PERMISSIVE.fullmatch(of_base):
        return {key: node for key, node in base.metadata.items() if not key.startswith("license")} | terms
    both = [yaml.ScalarNode(_HubLoader.DEFAULT_SCALAR_TAG, name) for name in f"{of_base}, {of_adapter}".split(", ")]
    return terms | base.metadata | {"license": yaml.SequenceNode(_HubLoader.DEFAULT_SEQUENCE_TAG, both)}


def recipe_of(folder: Path) -> str:
    return read_text(folder / RECIPE, LARGEST_CARD)


def is_edited(folder: Path, manifest: Manifest) -> bool:
    """Whether the user changed the card. Figures from an interrupted `eval --save` do not count."""
    if not (folder / CARD).is_file():
        return False
    card = (folder / CARD).read_bytes()
    recorded = markdown.table([("Quality", _quality_lines(manifest.quality))]).rpartition("\n")[2].encode()
    restored = _TASKS.sub(lambda _: _task_table(manifest.tasks).encode(), card, count=1)
    versions = card, _QUALITY_ROW.sub(lambda _: recorded, restored, count=1)
    return manifest.files.get(CARD) not in [hashlib.sha256(version).hexdigest() for version in versions]


def model_card(
    base_card: BaseCard,
    recipe: str,
    manifest: Manifest,
    contents: InspectReport,
    config: Mapping[str, Any],
    repo: str | None = None,
    base: str | None = None,
) -> str:
    """The card of an output. It holds no time and no path, so that every run writes the same one."""
    base = base or manifest.source.id
    relation = "finetune" if manifest.adapter else "quantized"
    metadata: dict[str, Any] = {"base_model": base, "base_model_relation": relation} if base else {}
    metadata["tags"] = ["lowbit", *dict.fromkeys(use.format for use in contents.schemes)]
    library, is_stated = _library(contents), "library_name" in base_card.metadata
    target = target_of(contents.schemes[0].format)
    metadata |= target.card_metadata
    inherited = {key: node for key, node in base_card.metadata.items() if key not in ("library_name", *metadata)}
    base_card, usage = replace(base_card, metadata=inherited), target.usage(repo, contents)
    if not usage and (is_stated or library != "transformers"):  # the hub tells the others by their files
        metadata["library_name"] = library
    title = repo or (f"{base}, compressed" if base else "A compressed model")
    merged = " with a LoRA adapter merged in" if manifest.adapter else ""
    sections = [
        f"# {markdown.escaped(title.rpartition('/')[2])}",
        f"{_link(base)}{merged}, compressed with lowbit {markdown.escaped(manifest.lowbit_version)}.",
        markdown.table(_facts(manifest, contents)),
        _task_table(manifest.tasks) + _LOADING_HEADING,
        *([] if repo else [f"`MODEL` stands for this folder{'' if usage else ', or for its id on the hub'}."]),
        *(f"{heading}:\n\n{markdown.fenced(commands, 'sh')}" for heading, commands in usage.items()),
        *([] if usage else [*_loading(repo or "MODEL", contents, config), *_serving(repo or "MODEL", contents)]),
        "## Recipe",
        markdown.fenced(recipe, "yaml"),
    ]
    return _card(base_card, metadata, sections)


def dense_card(base_card: BaseCard, compressed: str | None) -> str:
    sections = [
        "# A decompressed model",
        f"{_link(compressed)}, decompressed with lowbit {markdown.escaped(__version__)}.",
        "It loads as an ordinary dense model. Its weights keep the errors of any earlier compression.",
    ]
    return _card(base_card, {"tags": ["lowbit"]}, sections)


def _card(base_card: BaseCard, metadata: Mapping[str, Any], sections: list[str]) -> str:
    pairs = [(yaml.ScalarNode(_HubLoader.DEFAULT_SCALAR_TAG, key), node) for key, node in base_card.metadata.items()]
    kept = yaml.serialize(yaml.MappingNode(_HubLoader.DEFAULT_MAPPING_TAG, pairs), allow_unicode=True) if pairs else ""
    original = [_BASE_HEADING, base_card.text.strip()] if base_card.text.strip() else []
    return "\n\n".join([f"---\n{kept}{yaml.safe_dump(metadata, sort_keys=False)}---", *sections, *original]) + "\n"


def _link(hub_id: str | None) -> str:
    return f"[{markdown.escaped(hub_id)}](https://huggingface.co/{quote(hub_id)})" if hub_id else "A model"


def _facts(manifest: Manifest, contents: InspectReport) -> list[tuple[str, list[str]]]:
    errors = [record.error for record in manifest.layers.values()]
    return [
        ("File", [name for name in contents.weight_files if type_tag(name)]),  # the repository may hold other types
        ("Size", [f"{size(contents.bytes)}, {contents.bits_per_parameter:.2f} bits per parameter"]),
        ("Compressed", [str(use) for use in contents.schemes]),
        ("Weight error", [f"{sum(errors) / len(errors):.2%} on average over {count(len(errors), 'layer')}"]),
        ("Quality", _quality_lines(manifest.quality)),
        ("Distilled", [str(manifest.distillation)] if manifest.distillation else []),
        ("Base revision", [manifest.source.revision] if manifest.source.revision else []),
        ("Source", [f"already {scheme}; errors are measured from that" for scheme in manifest.source_schemes]),
        ("Adapter", [str(manifest.adapter)] if manifest.adapter else []),
        ("Loads in", [str(reader) for reader in contents.readers if reader.loads]),
        (
            "Does not load in",
            [str(reader) for reader in contents.readers if not (reader.loads or reader.silently_wrong)],
        ),
        ("Do not load in", [str(reader) for reader in contents.readers if reader.silently_wrong]),
    ]


def _quality_lines(quality: Quality | None) -> list[str]:
    return quality.lines() if quality else ["perplexity and KL were not measured"]


def _task_table(scores: Sequence[TaskScore]) -> str:
    def row(score: TaskScore) -> str:
        error = "" if score.error is None else f"{score.error:.2g}"
        cells = score.task, score.metric, score.examples or "", f"{score.source_value:.4g}", f"{score.value:.4g}", error
        return f"| {' | '.join(markdown.escaped(str(cell)) for cell in cells)} |\n"

    titles = "| Task | Metric | Examples | Base model | This model | Standard error |\n|---|---|--:|--:|--:|--:|\n"
    return f"## Tasks\n\nMeasured with lm-eval.\n\n{titles}{''.join(map(row, scores))}\n" if scores else ""


def _library(contents: InspectReport) -> str:
    """The card's `library_name`, which chooses the code snippet that the hub and the card show."""
    loads = {reader.name for reader in contents.readers if reader.loads}
    return next((name.lower() for name in ("sentence-transformers", "transformers", "vLLM") if name in loads), "lowbit")


def _loading(repo: str, contents: InspectReport, config: Mapping[str, Any]) -> list[str]:
    library, named = _library(contents), str(config.get("architectures") or "")
    if library == "sentence-transformers":
        loader = "CrossEncoder" if "ForSequenceClassification" in named else "SentenceTransformer"
        return [markdown.fenced(f'from sentence_transformers import {loader}\n\nmodel = {loader}("{repo}")', "python")]
    if library != "transformers":
        command = markdown.fenced(f"lowbit decompress {repo} -o model", "sh")
        return [f"transformers needs it expanded into a dense checkpoint first:\n\n{command}"]
    known = re.fullmatch(r"\['(\w+)'\]", named, re.ASCII) if "auto_map" not in config else None
    loader = "AutoModelForCausalLM" if "ForCausalLM" in named else known[1] if known else "AutoModel"
    return [
        markdown.fenced(f'from transformers import {loader}\n\nmodel = {loader}.from_pretrained("{repo}")', "python")
    ]


def _serving(repo: str, contents: InspectReport) -> list[str]:
    servers = (reader for reader in contents.readers if reader.command)
    return [f"Serve it in {r.name}:\n\n{markdown.fenced(r.command_for(repo), 'sh')}" for r in servers]
