"""The `mmproj` file: a vision tower with its projector, as a second GGUF that llama.cpp loads beside the model."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint import data
from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.gguf import Section, lay_out_gguf
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.shards import Shard
from lowbit.models.language_model import is_tower
from lowbit.models.stored import StoredModel
from lowbit.quant.pieces import require_finite
from lowbit.reporting.wording import condensed, some

_PREFIX = re.compile(r"(model\.)?(vision_tower\.)?(vision_model\.|visual\.)?")
_BLOCK = re.compile(r"(?:encoder\.layers|blocks)\.(\d+)\.(.*)")
_UNUSED = re.compile(r"head\..*|.*\.position_ids")  # SigLIP's pooling, which a language model does without
_PATCHES = "v.patch_embd.weight"
_IN_FLOAT32 = ("v.patch_embd", "v.position_embd")
_GEMMA_NORM = "mm.soft_emb_norm.weight"  # its gain is 1 + its weight
_F16_FILE = 1  # general.file_type
_IGNORED = (  # settings of an image processor
    ("do_pan_and_scan", True, "llama.cpp ignores do_pan_and_scan, and scales each image to one tile."),
    ("do_image_splitting", False, "llama.cpp ignores do_image_splitting, and shows the model each image twice."),
    ("do_resize", False, "llama.cpp ignores do_resize, and scales each image."),
)


class _Unfit(Exception):
    """Why llama.cpp would not compute this tower."""


@dataclass(frozen=True)
class Tower:
    projector: str  # the value of clip.projector_type
    outside: Mapping[str, str]  # transformers' name -> GGUF's, of a module or a tensor
    block: Mapping[str, str]
    keys: Callable[[Any, Mapping[str, Any]], dict[str, Any]]  # under `clip.vision`, from the config and the processor's


def _require(settings: Any, **values: object) -> None:
    for name, value in values.items():
        found = settings.get(name, value) if isinstance(settings, dict) else getattr(settings, name, value)
        if found != value:
            raise _Unfit(f"llama.cpp runs it with {name}: {value}, and it has {found!s:.80}")


def _siglip_keys(vision: Any, scale: int) -> dict[str, Any]:
    _require(vision, num_channels=3)
    keys = {"image_size": vision.image_size, "attention.layer_norm_epsilon": float(vision.layer_norm_eps)}
    return keys | {"projector.scale_factor": scale}


def _gemma3_keys(config: Any, images: Mapping[str, Any]) -> dict[str, Any]:
    vision = config.vision_config
    return _siglip_keys(vision, vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image))


def _smolvlm_keys(config: Any, images: Mapping[str, Any]) -> dict[str, Any]:
    """An image is scaled to its longest edge and cut into tiles. With no splitting, it is one tile."""
    tile = config.vision_config.image_size
    _require(images, max_image_size={"longest_edge": tile})
    edge = images.get("size", {}).get("longest_edge", 4 * tile) if images.get("do_image_splitting", True) else tile
    return _siglip_keys(config.vision_config, config.scale_factor) | {"preproc_image_size": int(edge)}


def _qwen_keys(config: Any, images: Mapping[str, Any]) -> dict[str, Any]:
    vision = config.vision_config
    _require(vision, in_channels=3, spatial_merge_size=2, temporal_patch_size=2)
    _require(getattr(vision, "rope_parameters", None) or {}, rope_theta=10000)
    size = math.isqrt(vision.num_position_embeddings) * vision.patch_size
    return {"image_size": size, "attention.layer_norm_epsilon": 1e-6, "spatial_merge_size": 2}


_SIGLIP = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
}
_SIGLIP_BLOCK = {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"} | {
    f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")
}
_GEMMA3 = {
    "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
    "multi_modal_projector.mm_soft_emb_norm.weight": _GEMMA_NORM,
}
_SMOLVLM = Tower(
    "idefics3", _SIGLIP | {"connector.modality_projection.proj": "mm.model.fc"}, _SIGLIP_BLOCK, _smolvlm_keys
)
_QWEN = Tower(
    "qwen3vl_merger",
    {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd", "merger.norm": "v.post_ln"}
    | {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"},
    {"norm1": "ln1", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
    | {"norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"},
    _qwen_keys,
)
# By `model_type`.
TOWERS = {
    "gemma3": Tower("gemma3", _SIGLIP | _GEMMA3, _SIGLIP_BLOCK, _gemma3_keys),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
}


@dataclass(frozen=True)
class _TowerFile(Section):
    """No step of a job writes to it. It is filled as it is created, a tensor at a time."""

    source: StoredModel
    origins: Mapping[str, tuple[str, int | None]]  # the source's tensor, and which frame of it if it spans two

    def create(self, folder: Path) -> None:
        super().create(folder)
        for name, place in self.locations(folder).items():
            origin, frame = self.origins[name]
            tensor = self.source.tensor(origin, data.CPU).to(place.spec.dtype)
            require_finite(origin, tensor)
            tensor = tensor if frame is None else tensor[:, :, frame]
            data.write(place, tensor + 1 if name == _GEMMA_NORM else tensor)


def lay_out_tower(source: StoredModel, model_name: str) -> tuple[Sequence[Shard], list[str]]:
    """The file of the source's tower, if it has one that llama.cpp runs, and warnings."""
    if not (specs := {name: spec for name, spec in source.specs().items() if is_tower(name)}):
        return [], []
    try:
        if not (tower := TOWERS.get(str(source.config.get("model_type")))):
            raise _Unfit("lowbit writes those of Gemma 3, Qwen3.5 and SmolVLM")
        images = _image_settings(source.checkpoint.files)
        metadata, origins = _metadata(tower, source.config, images), dict(_origins(tower, specs))
        if misfits := [name for name in source.survey().misfits if is_tower(name) or is_tower(f"model.{name}")]:
            raise _Unfit(f"the checkpoint lacks {some(misfits)} in the shape that config.json calls for")
    except _Unfit as reason:
        return [], [f"The GGUF holds the language model, and not the vision tower: {reason}."]
    stored = {name: _stored_spec(name, specs[origin].shape) for name, (origin, _) in origins.items()}
    (section,) = lay_out_gguf(f"mmproj-{model_name}-F16.gguf", metadata, {}, [stored])
    notes = [note for key, value, note in _IGNORED if images.get(key) is value]
    return [_TowerFile(**vars(section), source=source, origins=origins)], notes


def _image_settings(files: Mapping[str, Path]) -> dict[str, Any]:
    """A processor's config may hold them, or else they have a file of their own."""
    processor, own = (files.get(f"{name}_config.json") for name in ("processor", "preprocessor"))
    settings = (processor and read_json(processor).get("image_processor")) or (own and read_json(own))
    if not isinstance(settings, dict):
        raise _Unfit("the model has no preprocessor_config.json")
    return settings


def _metadata(tower: Tower, config: Mapping[str, Any], images: Mapping[str, Any]) -> dict[str, Any]:
    from lowbit.models.skeleton import checked_parse

    parsed = checked_parse(config)
    vision = parsed.vision_config
    if vision.hidden_act != "gelu":
        _require(vision, hidden_act="gelu_pytorch_tanh")
    try:
        # llama.cpp divides each byte by 255, so another factor goes into the mean and the deviation.
        scale = 255 * images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 255
        levels = (images["image_mean"], images["image_std"]) if images.get("do_normalize", True) else (0, 1)
        mean, std = ((torch.tensor(level, dtype=torch.float64).expand(3) / scale).tolist() for level in levels)
        own = tower.keys(parsed, images)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        raise _Unfit("its image processor's settings lack a usable image_mean, image_std or size") from None
    keys = own | {
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "block_count": vision.depth if hasattr(vision, "depth") else vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "projection_dim": parsed.text_config.hidden_size,
        "patch_size": vision.patch_size,
        "image_mean": mean,
        "image_std": std,
    }
    general = {"general.architecture": "clip", "general.type": "mmproj", "general.file_type": _F16_FILE}
    flags = {"clip.projector_type": tower.projector, "clip.has_vision_encoder": True, "clip.use_gelu": True}
    return general | flags | {f"clip.vision.{key}": value for key, value in keys.items()}


def _origins(tower: Tower, specs: Mapping[str, Spec]) -> Iterator[tuple[str, tuple[str, int | None]]]:
    unplaced = []
    for origin, spec in specs.items():
        name, table, prefix = _PREFIX.sub("", origin, count=1), tower.outside, ""
        if inner := _BLOCK.fullmatch(name):
            name, table, prefix = inner[2], tower.block, f"v.blk.{inner[1]}."
        module, _, suffix = name.rpartition(".")
        if len(spec.shape) == 5:  # a patch spans two frames, and llama.cpp has a convolution for each
            yield from {_PATCHES: (origin, 0), f"{_PATCHES}.1": (origin, 1)}.items()
        elif name in table or module in table:
            yield prefix + (table.get(name) or f"{table[module]}.{suffix}"), (origin, None)
        elif not _UNUSED.fullmatch(name):
            unplaced.append(origin)
    if unplaced:
        raise _Unfit(f"llama.cpp has no place for {some(condensed(unplaced))}")


def _stored_spec(name: str, shape: tuple[int, ...]) -> Spec:
    dtype = torch.float32 if len(shape) == 1 or name.startswith(_IN_FLOAT32) else torch.float16
    return Spec(dtype, shape[:2] + shape[3:] if len(shape) == 5 else shape)
