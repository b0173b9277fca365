"""Records what a release offers and writes, in a folder named after it. In tests/: `python -m released.record`."""

import inspect
import json
import tempfile
from pathlib import Path

import pydantic
import torch
import transformers
import typer

import llama_cpp
import lowbit
import lowbit_kernels
from lowbit.cli.commands import app
from lowbit.recipe.schema import Recipe

MAGNITUDE = {"method": "magnitude"}
CALIBRATION = {"samples": 2, "length": 16}
FP8_BY_TENSOR = {"type": "fp8", "bits": 8, "group_size": "tensor", "symmetric": True}
FIRST_FORMATS = {
    "pack-quantized": "rtn4",
    "equalized": "rtn4-hq",
    "mixed": {
        "quantize": {"bits": 3, "symmetric": False},
        "overrides": [{"match": "*.mlp.*", "quantize": FP8_BY_TENSOR}],
    },
    "int-quantized": "w8a8-int8",
    "float-quantized": {"quantize": {"type": "fp8", "activations": "tensor"}, "calibration": CALIBRATION},
    "sparse": "sparse24-magnitude",
    "sparse-fp8": {"prune": MAGNITUDE, "quantize": {"type": "fp8", "activations": "token"}},
    "sparse-int8": {"prune": MAGNITUDE, "quantize": {"activations": "token"}},
    "dense": {"prune": MAGNITUDE, "format": "dense"},
    "bitnet": "ternary",
    "ternary-vllm": "ternary-vllm",
    "bitblas": "ternary-bitblas",
}
SECOND_FORMATS = {
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "mxfp8": {"quantize": {"type": "mxfp8", "activations": "group"}},
    "w4a8": "w4a8",
    "cache": {"equalize": True, "quantize": {"method": "imatrix"}, "kv_cache": "fp8", "calibration": CALIBRATION},
    "distilled": {"quantize": {"bits": 4}, "distill": {"steps": 8, "batch": 2}, "calibration": CALIBRATION},
}
MLX_TYPES = [{"match": "*.up_proj", "quantize": {"bits": 3}}, {"match": "*.down_proj", "quantize": {"type": "mxfp4"}}]
RELEASES = {  # what each was the first to write
    "0.1.0": FIRST_FORMATS,
    "0.2.0": SECOND_FORMATS,
    "0.4.0": {"mlx": {"format": "mlx", "equalize": True, "quantize": {"bits": 4}, "overrides": MLX_TYPES}},
    "0.5.0": {"exl3": {"format": "exl3", "quantize": {"bits": 4}}},
}
GGUF_TYPES = {  # each is in one block's down projection
    "0.2.0": ["q4_k"],
    "0.4.0": ["q2_k", "q3_k", "iq4_xs", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"],
}


def parameters(function):
    """Each parameter's position (if it has one) and default."""
    found = {}
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else index
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        found[name] = f"{place}, {default}"
    return found


def exported(thing):
    if inspect.isfunction(thing):
        return {"parameters": parameters(thing)}
    if not inspect.isclass(thing):
        return {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("lowbit")]
    names = sorted({name for base in ours for name in vars(base) if name == "__init__" or name[0] != "_"})
    return {
        "bases": {base.__name__: True for base in thing.__mro__},
        "members": {name: exported(getattr(thing, name)) for name in names},
        "status": getattr(thing, "exit_status", None),
        "kind": getattr(thing, "kind", None),
    }


def keys(schema, definitions):
    """The nested keys of a JSON schema, with the words that each may be."""
    if "$ref" in schema:
        return keys(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    found = {name: keys(child, definitions) for name, child in schema.get("properties", {}).items()}
    found |= {f"= {word}": {} for word in [*schema.get("enum", ()), schema.get("const")] if word is not None}
    for child in (*schema.get("anyOf", ()), schema.get("items", {})):
        if child:
            found |= keys(child, definitions)
    return found


def model_keys(model):
    schema = model.model_json_schema()
    return keys(schema, schema.get("$defs", {}))


def flags(command):
    found = {flag: repr(p.default) for p in command.params if p.param_type_name == "option" for flag in p.opts}
    arguments = [p.name for p in command.params if p.param_type_name == "argument"]
    return found | {f"argument {index}": name for index, name in enumerate(arguments)}


def interface():
    functions = {name: getattr(lowbit, name) for name in lowbit.__all__ if inspect.isfunction(getattr(lowbit, name))}
    reports = {name: inspect.signature(function).return_annotation for name, function in functions.items()}
    command = typer.main.get_command(app)
    return {
        "lowbit": {name: exported(getattr(lowbit, name)) for name in lowbit.__all__},
        "lowbit_kernels": {name: exported(getattr(lowbit_kernels, name)) for name in lowbit_kernels.__all__},
        "flags": {"": flags(command)} | {name: flags(child) for name, child in command.commands.items()},
        "recipe keys": model_keys(Recipe),
        "recipes": {recipe.name: True for recipe in lowbit.recipes().recipes},
        "json keys": {name: model_keys(r) for name, r in reports.items() if issubclass(r, pydantic.BaseModel)},
    }


def write_checkpoints(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=48, num_hidden_layers=1, max_position_embeddings=128, initializer_range=0.1, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "source")
    for name, recipe in RELEASES[folder.name].items():
        lowbit.compress(folder / "source", recipe, folder / name, max_shard_size="8kB" if name == "mixed" else "2GB")
    lowbit.decompress(folder / next(iter(RELEASES[folder.name])), folder / "decompressed")


def write_gguf(folder, scratch):
    types = GGUF_TYPES[folder.name]
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": len(types), "tie_word_embeddings": True}
    overrides = [{"match": f"*.{i}.mlp.down_proj", "quantize": {"type": type}} for i, type in enumerate(types)]
    recipe = {"format": "gguf", "equalize": True, "quantize": {"bits": 4}, "overrides": overrides}
    lowbit.compress(llama_cpp.save(scratch / "gguf-source", **sizes), recipe, folder / "gguf", max_kl="none")


def decompressed_checksums(folder, scratch):
    checksums = {}
    for name in (*RELEASES[folder.name], *["gguf"] * (folder.name in GGUF_TYPES)):
        lowbit.decompress(folder / name, scratch / name)
        checksums[name] = json.loads((scratch / name / "lowbit.json").read_text())["files"]["model.safetensors"]
    return checksums


if __name__ == "__main__":
    release = Path(__file__).parent / lowbit.__version__
    write_checkpoints(release)
    with tempfile.TemporaryDirectory() as temporary:
        if release.name in GGUF_TYPES:
            write_gguf(release, Path(temporary))
        checksums = decompressed_checksums(release, Path(temporary))
    (release / "decompressed.json").write_text(json.dumps(checksums, indent=1) + "\n")
    (release / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
