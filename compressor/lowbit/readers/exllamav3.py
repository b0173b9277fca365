"""What exllamav3 makes of an EXL3 checkpoint."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from lowbit.models.families import text_config
from lowbit.readers import Contents, registry
from lowbit.reporting.reports import Reader
from lowbit_kernels.trellis import BLOCK

NAME, VERSION = "exllamav3", "1.7.4"
_TAKEN_APART = (".qkv_proj.trellis", ".gate_up_proj.trellis")


def verdict(contents: Contents) -> Reader:
    refusal = next(_refusals(contents), None)
    return Reader(name=NAME, loads=not refusal, note=refusal or "GPUs only")


def spelled_out(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with its keys under their other names too. transformers saves `num_experts` under another one."""
    from lowbit.models.skeleton import UnknownModel, parse_config

    if isinstance(text := config.get("text_config"), dict):
        return {**config, "text_config": spelled_out(text)}
    with contextlib.suppress(UnknownModel):
        aliases = parse_config(config).attribute_map
        return {**{alias: config[key] for alias, key in aliases.items() if key in config}, **config}
    return dict(config)


def _refusals(contents: Contents) -> Iterator[str]:
    if not any(str(name) in registry("exllamav3") for name in contents.config.get("architectures") or ()):
        yield "it lacks this architecture"
    if whole := next((name for name in contents.tensors if name.endswith(_TAKEN_APART)), None):
        yield f"it takes the parts of {whole.split('.')[-2]} only as layers of their own"
    if (width := text_config(contents.config).get("hidden_size", 0)) % BLOCK:
        yield f"it needs a hidden size that is a multiple of {BLOCK}, and this is {width}"
