"""`quant_method: exl3`. Only a checkpoint's tensors tell a layer's rate, or that it is dense.

So each layer gets empty parameters for every suffix, whose loaders keep this rank's share of what they are given.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from lowbit.checkpoint.header import Spec
from lowbit.errors import InputError, ResourceError
from lowbit.formats import FORMATS
from lowbit.formats.exl3 import DTYPES, SUFFIXES, Tiles, stored_layer
from lowbit.quant.scheme import Layer, Scheme
from lowbit.quant.trellis import TrellisGrid, padded
from lowbit.runtime.layers import packed_linear
from lowbit.targets.exl3.fused import Parts, fused_matrices
from lowbit.targets.exl3.reading import REARRANGED, SHRUNK_EXPERTS
from lowbit_kernels import PackedExperts, PackedLinear, SideBySide, UnsupportedError, expert_product
from lowbit_kernels.trellis import BLOCK, TILE
from lowbit_vllm import features, internals, packing
from lowbit_vllm.config import LowbitConfig
from lowbit_vllm.experts import ACTIVATIONS, STACKS, LowbitExpertsMethod

_ANY_SCHEME = Scheme(TrellisGrid(TrellisGrid.default_bits))  # the kernels' demands are the same for all
_WITH_DENSE = (*SUFFIXES, "weight")


class EXL3Config(LowbitConfig):
    def __init__(self, stores_head: bool) -> None:
        super().__init__()
        self.stores_head, self.fused = stores_head, dict[str, Parts]()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EXL3Config":
        return cls("head_bits" in config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        text = hf_config.get_text_config()
        if text.model_type in (*SHRUNK_EXPERTS, *REARRANGED):
            raise InputError(f"exllamav3 changes a '{text.model_type}' model's weights. Serve it with exllamav3.")
        if self.stores_head:  # exllamav3 codes a copy of a tied head
            hf_config.tie_word_embeddings = text.tie_word_embeddings = False
        self.fused = fused_matrices(json.loads(hf_config.to_json_string()))

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        return WeightsMapper(weights_transforms=[partial(_as_fused, self.fused)] if self.fused else [])

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        internals.wrap_hooks()
        method: EXL3ExpertsMethod | EXL3LinearMethod
        if isinstance(layer, RoutedExperts):
            method = EXL3ExpertsMethod(layer, _ANY_SCHEME, Tiles.name)
        elif isinstance(layer, LinearBase) or (isinstance(layer, ParallelLMHead) and self.stores_head):
            method = EXL3LinearMethod(layer)
        else:
            return None
        if features.is_dummy():
            raise InputError("Only an EXL3 checkpoint's tensors tell each layer's rate. Leave out --load-format dummy.")
        if obstacle := method.obstacle():
            raise ResourceError(f"Cannot serve the EXL3 layer {prefix}: {obstacle}.")
        return method


@dataclass(frozen=True)
class Share:
    """A rank's `size` rows or columns, from `start` on, of the `whole` that a stored matrix has."""

    start: int
    size: int
    whole: int

    def blocks(self, unit: int = 1) -> slice:
        """The whole Hadamard blocks that cover it, in steps of `unit` channels."""
        return slice(self.start // BLOCK * BLOCK // unit, padded(self.start + self.size) // unit)


def _as_fused(fused: Mapping[str, Parts], weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Give a part of a fused matrix that matrix's name, and note on the tensor which of its rows the part has."""
    for name, tensor in weights:
        for leaf, parts in fused.items():
            for (part, size), start in zip(parts.items(), accumulate(parts.values(), initial=0), strict=False):
                if f".{part}." in name:
                    tensor.fused_rows = range(start, start + size)  # type: ignore[attr-defined]
                    name = name.replace(f".{part}.", f".{leaf}.")
        yield name, tensor


@dataclass
class Piece:
    """A rank's share of one stored matrix."""

    name: str
    rows: Share
    columns: Share
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def take(self, suffix: str, tensor: Tensor, device: torch.device) -> None:
        rows, columns = self.rows, self.columns
        if suffix == "weight":
            self._check(suffix, tensor, rows.whole, columns.whole)
            tensor = tensor[rows.start :, columns.start :][: rows.size, : columns.size]
        elif suffix == "trellis":
            self._check(suffix, tensor, padded(columns.whole) // TILE, padded(rows.whole) // TILE)
            tensor = tensor[columns.blocks(TILE), rows.blocks(TILE)]
        elif tensor.ndim:
            side, unit = columns if suffix.startswith("su") else rows, 1 if suffix.endswith("h") else 16
            self._check(suffix, tensor, padded(side.whole) // unit)
            tensor = tensor[side.blocks(unit)]
        self.tensors[suffix] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

    def _check(self, suffix: str, tensor: Tensor, *sides: int) -> None:
        if tensor.shape[:2] != sides:
            raise InputError(f"{self.name}.{suffix} is {[*tensor.shape]}, and config.json implies {[*sides]}.")

    def packed(self, what: str, dtype: torch.dtype) -> PackedLinear:
        specs = {suffix: Spec(tensor.dtype, tuple(tensor.shape)) for suffix, tensor in self.tensors.items()}
        layer = stored_layer(self.name, specs, dtype) if "trellis" in specs else None
        if layer is None or specs != FORMATS[layer.format].specs(layer):
            raise InputError(f"The checkpoint has no whole trellis layer for {self.name}. Fetch it again.")
        blocks = packed_linear(FORMATS[layer.format].decode(self.tensors, layer), layer.scheme)
        self.tensors.clear()
        packing.log_kernel(what, layer, blocks)
        return (
            blocks if layer.shape == (self.rows.size, self.columns.size) else _Window(blocks, self.rows, self.columns)
        )


class _Window(PackedLinear):
    """A share that ends within a block. The blocks are computed whole, with zeros for the other ranks' inputs."""

    def __init__(self, blocks: PackedLinear, rows: Share, columns: Share) -> None:
        super().__init__(next(blocks.buffers()).new_empty(()).expand(rows.size, columns.size), None)
        self.blocks, self.first_row, before = blocks, rows.start % BLOCK, columns.start % BLOCK
        self.margins = before, blocks.in_features - before - columns.size

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = self.blocks.multiply(pad(x, self.margins), None).narrow(1, self.first_row, self.out_features)
        return y.contiguous() if bias is None else y + bias


def _add_placeholders(module: Any, prefix: str, suffixes: Iterable[str], load: Callable[..., Any]) -> None:
    for suffix in suffixes:
        dtype = DTYPES.get(suffix, module.params_dtype)  # vLLM warns of each tensor whose parameter has another
        param: Any = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        param.weight_loader = _loader(load, suffix)
        param.weight_loader.supports_moe_loading = True
        features.pack_at_the_end(param)
        module.register_parameter(prefix + suffix, param)


def _loader(take: Callable[..., Any], suffix: str) -> Any:
    """A reload needs a loader with a name, and with vLLM's names for its arguments."""

    def load(param: Tensor, loaded_weight: Tensor, *shard: Any, **where: Any) -> Any:
        return take(suffix, param, loaded_weight, *shard, **where)

    return load


class EXL3LinearMethod(LinearMethodBase):
    def __init__(self, module: Any) -> None:
        self.name = module.prefix
        self.pieces: dict[int, Piece] = {}  # by the first of this rank's outputs that each gives

    def obstacle(self) -> str | None:
        return packing.obstacle(
            Layer(self.name, BLOCK, BLOCK, torch.get_default_dtype(), _ANY_SCHEME, Tiles.name), False
        )

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        whole, parts = layer.input_size, layer.output_partition_sizes
        columns = getattr(layer, "input_size_per_partition", whole)  # a replicated layer has none
        self.rows, self.outputs = _row_shares(layer, parts), sum(parts)
        self.columns = Share(layer.tp_rank * columns if columns < whole else 0, columns, whole)
        _add_placeholders(layer, "", _WITH_DENSE, partial(self._load, getattr(layer, "shard_ids", (0,))))

    def _load(self, shards: Sequence[Any], suffix: str, param: Tensor, tensor: Tensor, shard: Any = None) -> None:
        """A tensor holds one of the layer's parts, several of them, or some rows of a fused matrix."""
        named = shard if isinstance(shard, tuple) else shards if shard is None else (shard,)
        parts = [shards.index(one) for one in named]
        *offsets, whole = accumulate((self.rows[part].whole for part in parts), initial=0)
        held = getattr(tensor, "fused_rows", range(whole))
        for part, offset in zip(parts, offsets, strict=True):
            first = offset + self.rows[part].start
            if shared := range(max(first, held.start), min(first + self.rows[part].size, held.stop)):
                place = sum(earlier.size for earlier in self.rows[:part]) + shared.start - first
                piece = Piece(self.name, Share(shared.start - held.start, len(shared), len(held)), self.columns)
                self.pieces.setdefault(place, piece).take(suffix, tensor, param.device)

    def process_weights_after_loading(self, layer: Any) -> None:
        pieces = [self.pieces.pop(place) for place in sorted(self.pieces)]
        if sum(piece.rows.size for piece in pieces) != sum(share.size for share in self.rows):
            raise InputError(f"The checkpoint lacks a part of {self.name}. Fetch it again.")
        packing.take_parameters(layer, SUFFIXES)
        if all("weight" in piece.tensors for piece in pieces):
            matrix = torch.cat([piece.tensors["weight"] for piece in pieces]).to(layer.params_dtype)
            layer.weight.data = pad(matrix, (0, 0, 0, self.outputs - len(matrix)))
        else:
            packed = SideBySide.of([piece.packed("linear layers", layer.params_dtype) for piece in pieces])
            features.install(layer, packed, self.name)
            packing.add_empty_weight(layer, layer.params_dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not hasattr(layer, "packed"):
            return linear(x, layer.weight, bias)
        rows, packed = x.reshape(-1, x.shape[-1]), layer.packed
        if padding := self.outputs - packed.out_features:  # of the vocabulary
            y = pad(packed.multiply(rows, None), (0, padding)) + (0 if bias is None else bias)
        else:
            y = packed.multiply(rows, bias)
        return y.view(*x.shape[:-1], self.outputs)


def _row_shares(layer: Any, parts: Sequence[int]) -> list[Share]:
    if isinstance(layer, ParallelLMHead):
        start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        return [Share(start, end - start, layer.org_vocab_size)]
    ranks = 1 if isinstance(layer, RowParallelLinear) or sum(parts) == layer.output_size else layer.tp_size
    copies = [1, *[getattr(layer, "num_kv_head_replicas", 1)] * (len(parts) - 1)]  # ranks that share a key head
    return [
        Share(layer.tp_rank % ranks // n * size, size, size * ranks // n) for size, n in zip(parts, copies, strict=True)
    ]


class EXL3ExpertsMethod(LowbitExpertsMethod):
    def obstacle(self) -> str | None:
        if any(side % BLOCK for side in self.projections["w13_"].shape):
            return f"a rank's experts must have sides that are multiples of {BLOCK}; try --enable-expert-parallel"
        return super().obstacle()

    def create_weights(self, layer: RoutedExperts, num_experts: int, *_: Any, **__: Any) -> None:
        moe, size = self.moe, self.moe.intermediate_size_per_partition
        inner, width = Share(moe.tp_rank * size, size, moe.tp_size * size), Share(0, moe.hidden_dim, moe.hidden_dim)
        self.pieces = {
            (index, shard): Piece(
                f"{layer.layer_name}.{index}.{leaf}", *((width, inner) if shard == "w2" else (inner, width))
            )
            for index in range(moe.num_experts)
            if layer.expert_map_manager.map_global_to_local(index) >= 0
            for shard, leaf in self.names.items()
        }
        for stack in STACKS:
            _add_placeholders(layer, stack, _WITH_DENSE, self._load)

    def _load(self, suffix: str, param: Tensor, loaded_weight: Tensor, *_: Any, **where: Any) -> bool:
        if piece := self.pieces.get((where["expert_id"], where["shard_id"])):
            piece.take(suffix, loaded_weight, param.device)
        return piece is not None

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if any("weight" in piece.tensors for piece in self.pieces.values()):
            raise ResourceError(
                f"Cannot serve {layer.layer_name}: the plugin takes no dense experts beside trellis codes. If they "
                "are a draft layer's, leave out --speculative-config."
            )
        products = []
        for stack, shards in STACKS.items():
            packing.take_parameters(layer, _WITH_DENSE, stack)
            pieces = (piece for (_, shard), piece in self.pieces.items() if shard in shards)
            layers = [piece.packed("experts", layer.params_dtype) for piece in pieces]
            try:
                products.append(expert_product(layers, self.moe.num_local_experts))
            except UnsupportedError as obstacle:
                raise ResourceError(f"Cannot serve {layer.layer_name}: {obstacle}.") from None
        packed = PackedExperts(products[0], products[1], ACTIVATIONS[self.moe.activation.value])
        features.install(layer, packed, layer.layer_name)
