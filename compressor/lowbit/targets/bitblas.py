"""The checkpoint of BitBLAS's BitNet integration: older module names, with q/k/v and gate/up fused."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import FLOATS, Location, Spec
from lowbit.checkpoint.names import BITBLAS_CONFIG, CONFIG
from lowbit.errors import InputError
from lowbit.models.families import FAMILIES
from lowbit.models.roles import Survey
from lowbit.quant.grid import CHANNEL
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.reporting.reports import Reader
from lowbit.reporting.wording import some
from lowbit.targets import in_vllm, tested
from lowbit.targets.base import QUANTIZATION_CONFIG, Contents, Declared, Target, dense_config, loaded_dtype

DECLARATION = {"quant_method": "bitnet", "checkpoint_format": "bitblas", "bits": 2, "sym": True}

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PLACE = {part: (fused, i) for fused, parts in _FUSED.items() for i, part in enumerate(parts)}
_KNOWN = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")


class BitBLAS(Target):
    name = "bitblas"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        if BITBLAS_CONFIG not in checkpoint.files:
            return False
        declared = read_json(checkpoint.files[BITBLAS_CONFIG])
        return all(declared.get(key) == DECLARATION[key] for key in ("quant_method", "checkpoint_format"))

    def read(self, checkpoint: Checkpoint) -> Declared:
        config = checkpoint.config
        tensors = dict(part for item in checkpoint.tensors.items() for part in _unfuse(*item, config))
        layers = []
        for name in (tensor.removesuffix(".qweight") for tensor in tensors if tensor.endswith(".qweight")):
            shape, scales = tensors[f"{name}.qweight"].spec.shape, tensors.get(f"{name}.sw")
            if len(shape) != 2 or 0 in shape or shape[1] % 4 or scales is None or scales.spec.dtype not in FLOATS:
                raise InputError(f"{name} has no usable qweight or sw. Fetch or export it again.")
            scheme = ternary_scheme(CHANNEL, scales.spec.dtype, inverse_scales=True)
            layers.append(
                Layer(name, shape[0], 4 * shape[1], loaded_dtype(config, scales.spec.dtype), scheme, self.name)
            )
        return Declared(dense_config(config), tensors, layers)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        config = dict(source.config)
        if isinstance(rope := config.get("rope_parameters"), dict) and "rope_theta" in rope:
            config["rope_theta"] = rope["rope_theta"]  # where the older config class looks for it
        # transformers raises on this block. Without it, it would load the folder with random weights.
        config[QUANTIZATION_CONFIG] = DECLARATION | {"linear_class": "bitblas"}
        return {CONFIG: config, BITBLAS_CONFIG: DECLARATION | {"fuse_qkv": True, "fuse_gateup": True}}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        compressed = {layer.name for layer in layers}
        if foreign := [layer.name for layer in layers if not _KNOWN.fullmatch(layer.name)]:
            yield f"The bitblas format holds only Llama's and BitNet's layers, not {some(foreign, 1)}. Use ternary."
        elif dense := [name for name in survey.compressible if name not in compressed]:
            yield f"The bitblas format cannot leave {some(dense, 2)} dense. Compress every layer, or use ternary."

    def readers(self, contents: Contents) -> list[Reader]:
        verdicts = [
            Reader(name="BitBLAS", loads=True, note="its kernels; its BitNet example needs a BitNet model"),
            Reader(name="transformers", loads=False, note="use the recipe ternary"),
            in_vllm.plugin_verdict(contents),
            Reader(name="vLLM", loads=False, note="without lowbit, use the recipe ternary-vllm"),
        ]
        return tested.with_evidence(contents, verdicts)

    def stored_as(self, name: str) -> tuple[str, int]:
        for native, older in FAMILIES["bitnet"].older_names.items():
            name = name.replace(native, older)
        if (found := _KNOWN.match(name)) and (leaf := found[0].rpartition(".")[2]) in _PLACE:
            return name.replace(leaf, _PLACE[leaf][0]), _PLACE[leaf][1]
        return name, 0


def _unfuse(name: str, location: Location, config: Mapping[str, Any]) -> Iterator[tuple[str, Location]]:
    """Rows lie one after another in the file, so each part of a fused tensor is a run of its bytes."""
    fused = next((leaf for leaf in _FUSED if f".{leaf}." in name), None)
    if fused is None or not location.spec.shape:
        yield name, location
        return
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads") or heads
    shares: list[Any] = [heads, kv_heads, kv_heads] if fused == "qkv_proj" else [1, 1]
    rows, offset = location.spec.shape[0], 0
    if not all(isinstance(share, int) and share > 0 for share in shares) or rows % sum(shares):
        raise InputError(f"The {rows} rows of {name} do not divide as config.json's heads say. Use its own config.")
    for part, share in zip(_FUSED[fused], shares, strict=True):
        spec = Spec(location.spec.dtype, (rows // sum(shares) * share, *location.spec.shape[1:]))
        yield name.replace(fused, part), location.part(spec, offset)
        offset += spec.nbytes
