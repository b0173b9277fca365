"""The model card: what the model came from, how it was compressed, what that cost, and how to load it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lowbit.checkpoint.data import sha256
from lowbit.checkpoint.manifest import Manifest
from lowbit.checkpoint.names import CARD, RECIPE
from lowbit.checkpoint.textfile import read_text
from lowbit.errors import InputError
from lowbit.recipe.syntax import parse_yaml
from lowbit.reporting import markdown
from lowbit.reporting.reports import InspectReport
from lowbit.reporting.wording import count, size

LARGEST_CARD = 5_000_000
# The rest, such as benchmark results, describes the source and not this model.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag", "library_name")


def read_card(path: Path) -> tuple[dict[str, Any], str]:
    """A card's inheritable metadata, and its text."""
    text = read_text(path, LARGEST_CARD) if path.is_file() else ""
    found = re.match(r"\s*---[ \t]*\n(.*?\n)?---[ \t]*(\n|\Z)", text, re.DOTALL)
    if not found:
        return {}, text
    metadata = parse_yaml(found[1] or "", f"The metadata of {path}", lenient=True)
    if not isinstance(metadata, dict):
        raise InputError(f"The metadata of {path} is not lines of 'key: value'. Correct it.")
    return {
        key: value for key, value in metadata.items() if value and (key in _INHERITED or key.startswith("extra_gated"))
    }, text[found.end() :]


def write_card(
    folder: Path, repo: str, base: str | None, manifest: Manifest, contents: InspectReport, config: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """The card, and warnings about what it lacks. A README that the user has edited is sent as it is."""
    path = folder / CARD
    if path.is_file() and sha256(path) != manifest.files.get(CARD):
        return read_text(path, LARGEST_CARD), [f"{CARD} was edited, so it is sent as it is."]
    metadata, original = read_card(path)
    warnings = []
    if base:
        metadata |= {"base_model": base, "base_model_relation": "quantized"}
    else:
        warnings.append("The card names no base model, since the source was a local folder. Give --base-model.")
    if "license" not in metadata:
        warnings.append("The card has no licence, since the source's card states none.")
    metadata["tags"] = ["lowbit", *dict.fromkeys(use.format for use in contents.schemes)]
    origin = f"[{markdown.escaped(base)}](https://huggingface.co/{base})" if base else "A model"
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {markdown.escaped(repo.rpartition('/')[2])}",
        f"{origin}, compressed with lowbit {markdown.escaped(manifest.lowbit_version)}.",
        markdown.table(_facts(manifest, contents)),
        "## How to load it",
        _loading(repo, contents, config),
        "## Recipe",
        markdown.fenced(read_text(folder / RECIPE, LARGEST_CARD), "yaml"),
    ]
    if original.strip():
        sections += [
            "## The base model's card",
            "What follows describes the model before compression.",
            original.strip(),
        ]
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
        return "Expand it into a checkpoint that anything loads:\n\n" + markdown.fenced(
            f"lowbit decompress {repo} -o model", "sh"
        )
    named = str(config.get("architectures") or "")
    known = re.fullmatch(r"\['(\w+)'\]", named, re.ASCII) if "auto_map" not in config else None
    loader = "AutoModelForCausalLM" if "ForCausalLM" in named else known[1] if known else "AutoModel"
    code = markdown.fenced(f'from transformers import {loader}\n\nmodel = {loader}.from_pretrained("{repo}")', "python")
    return code + ("\n\n" + markdown.fenced(f"vllm serve {repo}", "sh")) * ("vLLM" in loads and "ForCausalLM" in named)
