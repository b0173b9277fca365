"""The model card: what the model came from, how it was compressed, what that cost, and how to load it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.files import read_text
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, RECIPE
from lowbit.errors import InputError
from lowbit.recipe.syntax import compose_yaml, without_tabs
from lowbit.reporting import markdown
from lowbit.reporting.reports import InspectReport
from lowbit.reporting.wording import count, size

LARGEST_CARD = 5_000_000
# The rest, such as benchmark results, describes the source and not this model.
_INHERITED = re.compile(r"license(_name|_link)?|language|pipeline_tag|library_name|extra_gated.*")


class _HubLoader(yaml.SafeLoader):
    """The hub reads YAML 1.2, in which `no` is Norwegian and not false."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_word = str(value).lower() in ("yes", "no", "on", "off")
        return self.DEFAULT_SCALAR_TAG if is_word else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def read_card(path: Path) -> tuple[dict[str, yaml.Node], str]:
    """A card's inheritable metadata, and its text. Values stay YAML nodes, so that they are written back unchanged."""
    text = read_text(path, LARGEST_CARD) if path.is_file() else ""
    found = REGEX_YAML_BLOCK.match(re.sub(r"\A\s*---[ \t]*\n", "---\n\n", text))  # the block may be empty
    if not found:
        return {}, text
    where = f"The metadata of {path}"
    try:
        roots = compose_yaml(found[2] + "\n", where, _HubLoader)
    except InputError:  # only invalid YAML is mended, since a valid value may hold tabs
        roots = compose_yaml(without_tabs(found[2]) + "\n", where, _HubLoader)
    if not all(isinstance(root, yaml.MappingNode) for root in roots):
        raise InputError(f"{where} is not lines of 'key: value'. Correct it.")
    entries = {str(key.value): node for root in roots for key, node in root.value if isinstance(key, yaml.ScalarNode)}
    inherited = {key: node for key, node in entries.items() if _INHERITED.fullmatch(key) and node.value}
    return {key: node for key, node in inherited.items() if not node.tag.endswith(":null")}, found.string[found.end() :]


def write_card(
    folder: Path, repo: str, base: str | None, manifest: Manifest, contents: InspectReport, config: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """The card, and warnings about what it lacks. A README that the user has edited is sent as it is."""
    path = folder / CARD
    if path.is_file() and sha256(path) != manifest.files.get(CARD):
        return read_text(path, LARGEST_CARD), [f"{CARD} was edited, so it is sent as it is."]
    inherited, original = read_card(path)
    metadata: dict[str, Any] = {}
    warnings = []
    if base:
        metadata |= {"base_model": base, "base_model_relation": "quantized"}
    else:
        warnings.append("The card names no base model, since the source was a local folder. Give --base-model.")
    if "license" not in inherited:
        warnings.append("The card has no licence, since the source's card states none.")
    metadata["tags"] = ["lowbit", *dict.fromkeys(use.format for use in contents.schemes)]
    pairs = [(yaml.ScalarNode(_HubLoader.DEFAULT_SCALAR_TAG, key), node) for key, node in inherited.items()]
    kept = yaml.serialize(yaml.MappingNode(_HubLoader.DEFAULT_MAPPING_TAG, pairs), allow_unicode=True) if pairs else ""
    origin = f"[{markdown.escaped(base)}](https://huggingface.co/{base})" if base else "A model"
    sections = [
        f"---\n{kept}{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {markdown.escaped(repo.rpartition('/')[2])}",
        f"{origin}, compressed with lowbit {markdown.escaped(manifest.lowbit_version)}.",
        markdown.table(_facts(manifest, contents)),
        "## How to load it",
        _loading(repo, contents, config),
        "## Recipe",
        markdown.fenced(read_text(folder / RECIPE, LARGEST_CARD), "yaml"),
    ]
    if original.strip():
        sections += ["## The base model's card", "What follows describes the model before compression."]
        sections.append(original.strip())
    return "\n\n".join(sections) + "\n", warnings


def _facts(manifest: Manifest, contents: InspectReport) -> list[tuple[str, list[str]]]:
    errors = [record.error for record in manifest.layers.values()]
    return [
        ("Size", [f"{size(contents.bytes)}, {contents.bits_per_parameter:.2f} bits per parameter"]),
        ("Compressed", [str(use) for use in contents.schemes]),
        ("Weight error", [f"{sum(errors) / len(errors):.2%} on average over {count(len(errors), 'layer')}"]),
        ("Quality", manifest.quality.lines() if manifest.quality else ["perplexity and KL were not measured"]),
        ("Base revision", [manifest.source.revision] if manifest.source.revision else []),
        ("Loads in", [str(reader) for reader in contents.readers if reader.loads]),
        ("Does not load in", [str(reader) for reader in contents.readers if not reader.loads]),
    ]


def _loading(repo: str, contents: InspectReport, config: Mapping[str, Any]) -> str:
    loads = {reader.name for reader in contents.readers if reader.loads}
    if "transformers" not in loads:
        command = markdown.fenced(f"lowbit decompress {repo} -o model", "sh")
        return f"Expand it into a checkpoint that anything loads:\n\n{command}"
    named = str(config.get("architectures") or "")
    known = re.fullmatch(r"\['(\w+)'\]", named, re.ASCII) if "auto_map" not in config else None
    loader = "AutoModelForCausalLM" if "ForCausalLM" in named else known[1] if known else "AutoModel"
    code = markdown.fenced(f'from transformers import {loader}\n\nmodel = {loader}.from_pretrained("{repo}")', "python")
    if "vLLM" in loads and "ForCausalLM" in named:
        code += "\n\n" + markdown.fenced(f"vllm serve {repo}", "sh")
    return code
