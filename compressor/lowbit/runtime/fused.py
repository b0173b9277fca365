"""Decoder blocks with fused kernels and few launches, for the families that have a `Family.block`.

One kernel does all the work between two matrix products. For one sequence, `lowbit_kernels.persistent` may decode a
token through all the blocks in one launch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from lowbit.models.families import FAMILIES, DecoderBlock, Family
from lowbit_kernels import PackedLinear, attention, persistent, pointwise, routing
from lowbit_kernels.pointwise import Norm

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others depend on the length so far
_NOT_FUSED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def can_fuse(model: Any) -> bool:
    config, block = model.config.get_text_config(), _description(model)
    if block is None or not type(model).__name__.endswith(("ForCausalLM", *block.wrappers)):
        return False
    ropes = config.rope_parameters.values() if block.rope_by_layer else [config.rope_parameters]
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return bool(
        getattr(config, block.activation_key) in pointwise.ACTIVATIONS
        and all(rope["rope_type"] in _FIXED_ROPES and rope.get("partial_rotary_factor", 1) == 1 for rope in ropes)
        and not any(getattr(config, key, None) for key in _NOT_FUSED)
        and config.hidden_size % 8 == config.intermediate_size % 8 == dim % 2 == 0
        and dim <= attention.WIDEST_HEAD
    )


def _description(model: Any) -> DecoderBlock | None:
    return FAMILIES.get(model.config.get_text_config().model_type, Family()).block


class FusedSteps:
    """Prefill and decode with fused blocks. They replace the model's own, so only this class can run it afterwards."""

    replays_prefill = True

    def __init__(self, model: Any, slot: Tensor, starts: Tensor, capacity: int) -> None:
        body, description = model.get_decoder(), _description(model)
        assert description is not None
        for index in range(len(body.layers)):
            if not isinstance(body.layers[index], Block):
                body.layers[index] = Block(body.layers[index], body.config, description)
        self.slot, self.starts, self.blocks = slot, starts, list(body.layers)
        if type(head := model.get_output_embeddings()) is nn.Linear and head.bias is None and head.out_features % 8:
            model.set_output_embeddings(_PaddedHead(head))
        self.embed, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.norm = Norm(body.norm.weight, body.config.rms_norm_eps, description.norm_offset)
        self.caches = [attention.AttentionCache(b.heads, slot, starts, capacity, model.dtype) for b in self.blocks]
        like, positions = self.norm.weight, torch.arange(capacity, device=slot.device)[None]
        self.rotations = {  # cosines and sines, [2, capacity, dim]
            kind: torch.cat(body.rotary_emb(like, positions, kind) if kind else body.rotary_emb(like, positions))
            for kind in {block.rope for block in self.blocks}
        }
        self.whole = _in_one_launch(self.blocks, model.dtype) if len(starts) == len(self.rotations) == 1 else None
        if slot.is_cuda:  # a kernel starts to read its weights before the previous kernel has ended
            torch.cuda.synchronize(slot.device)

    def prefill(self, ids: Tensor, padded: bool) -> Tensor:
        positions = (torch.arange(ids.shape[1], device=ids.device) - self.starts[:, None]).clamp(min=0)
        by_window = {cache.window: cache for cache in self.caches}
        masks = {window: cache.prompt_mask(ids.shape[1], padded) for window, cache in by_window.items()}
        return self._forward(ids, positions, [partial(c.prefill, mask=masks[c.window]) for c in self.caches])

    def decode(self, ids: Tensor) -> Tensor:
        positions = self.slot - self.starts[:, None]
        if not self.whole:
            return self._forward(ids, positions, [cache.decode for cache in self.caches])
        cos, sin = self.rotations[self.blocks[0].rope][:, positions]
        pages = persistent.Pages([cache.cache for cache in self.caches], None, self.slot, self.starts, self.slot)
        x = persistent.decode(self.whole, self.embed(ids)[0], cos, sin, pages)
        logits: Tensor = self.head(pointwise.rms_norm(x, self.norm).values)
        return logits

    def _forward(self, ids: Tensor, positions: Tensor, attends: list[Callable[..., Tensor]]) -> Tensor:
        rotations = {kind: table[:, positions] for kind, table in self.rotations.items()}
        branch, residual, gain = self.embed(ids).flatten(0, 1), None, None
        for block, attend in zip(self.blocks, attends, strict=True):
            qkv, residual = block.qkv(branch, branch_gain=gain, residual=residual)
            mixed = attend(qkv.unflatten(0, ids.shape), *rotations[block.rope])
            branch, residual = block.mlp(block.out(mixed.flatten(0, 1))[0], residual)
            gain = block.mlp_gain
        assert residual is not None
        branch, residual = (x.unflatten(0, ids.shape)[:, -1] for x in (branch, residual))
        logits: Tensor = self.head(pointwise.rms_norm(branch, self.norm, branch_gain=gain, residual=residual).values)
        return logits


class Block(nn.Module):
    """A fused decoder block. A branch is added to the residual by the next norm, which may be the next block's."""

    def __init__(self, original: Any, config: Any, description: DecoderBlock) -> None:
        super().__init__()
        own = original.self_attn

        def norm(module: nn.Module, name: str) -> Norm | None:
            found = getattr(module, name, None)
            return None if found is None else Norm(found.weight, config.rms_norm_eps, description.norm_offset)

        q_norm, k_norm = norm(own, "q_norm"), norm(own, "k_norm")
        self.heads = attention.Heads(
            config.num_attention_heads,
            config.num_key_value_heads,
            own.head_dim,
            own.scaling,
            getattr(config if description.one_window else own, "sliding_window", None),
            (q_norm, k_norm) if q_norm and k_norm else None,
        )
        self.rope = own.layer_type if description.rope_by_layer else None
        self.qkv = _Step(norm(original, "input_layernorm"), _joined([own.q_proj, own.k_proj, own.v_proj]))
        self.out = _Step(norm(own, "attn_sub_norm"), own.o_proj)

        attention_gain, self.mlp_gain, before_mlp = None, None, norm(original, "post_attention_layernorm")
        if description.branch_norms:
            attention_gain = original.post_attention_layernorm.weight
            self.mlp_gain = original.post_feedforward_layernorm.weight
            before_mlp = norm(original, "pre_feedforward_layernorm")
        assert before_mlp is not None
        self.mlp: nn.Module
        if hasattr(original.mlp, "experts"):
            self.mlp = _Mixture(original.mlp, before_mlp)
        else:
            activation, inner_norm = getattr(config, description.activation_key), norm(original.mlp, "ffn_sub_norm")
            self.mlp = _GatedMLP(original.mlp, attention_gain, before_mlp, activation, inner_norm)


def _in_one_launch(blocks: list[Block], dtype: torch.dtype) -> list[persistent.Block] | None:
    whole = []
    for block in blocks:
        if not isinstance(mlp := block.mlp, _GatedMLP) or mlp.branch_gain is not None:
            return None
        qkv, out, up, down = (persistent.Product(x.norm, x.layer) for x in (block.qkv, block.out, mlp.up, mlp.down))
        whole.append(persistent.Block(qkv, out, up, down, block.heads, mlp.gate))
    return whole if persistent.takes(whole, dtype) else None


class _Step(nn.Module):
    """A linear layer with the activation and norm before it. Returns its output and the updated residual."""

    def __init__(self, norm: Norm | None, layer: Any) -> None:
        super().__init__()
        self.norm, self.layer = norm, layer

    def forward(self, x: Tensor, gate: str | None = None, **earlier: Any) -> tuple[Tensor, Tensor]:
        layer = self.layer
        if self.norm is None:
            return layer(pointwise.gated(x, gate) if gate else x), x
        codes = layer.rounds_to if isinstance(layer, PackedLinear) else None
        values, scales, residual = pointwise.rms_norm(x, self.norm, gate=gate, codes=codes, **earlier)
        return (layer(values) if scales is None else layer.from_rounded(values, scales, x.dtype)), residual


class _GatedMLP(nn.Module):
    def __init__(self, original: Any, branch_gain: Tensor | None, norm: Norm, gate: str, inner: Norm | None) -> None:
        super().__init__()
        self.up = _Step(norm, _joined([original.gate_proj, original.up_proj]))
        self.down, self.branch_gain, self.gate = _Step(inner, original.down_proj), branch_gain, gate

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        joined, residual = self.up(x, branch_gain=self.branch_gain, residual=residual)
        return self.down(joined, self.gate)[0], residual


class _Mixture(nn.Module):
    """Experts behind a softmax router."""

    def __init__(self, original: Any, norm: Norm) -> None:
        super().__init__()
        self.router, self.experts, self.top_k = original.gate.weight, original.experts, original.gate.top_k
        self.norm, self.renormalise = norm, getattr(original.gate, "norm_topk_prob", True)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, logits, residual = routing.score(x, residual, self.norm, self.router)
        return self.experts(x, *routing.choose(logits, self.top_k, self.renormalise)), residual


class _PaddedHead(nn.Module):
    """The head, padded to a multiple of 8 outputs for cuBLAS's fast kernels. The weight becomes a view of that."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.padded = head.weight, pad(head.weight.detach(), (0, 0, 0, -head.out_features % 8))
        self.weight.data = self.padded[: head.out_features]

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.padded)[:, : len(self.weight)]


class _SideBySide(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], -1)


def _joined(layers: list[Any]) -> nn.Module:
    """One layer whose output concatenates the outputs of `layers`."""
    if all(type(layer) is nn.Linear for layer in layers) and len({layer.bias is None for layer in layers}) == 1:
        joined = nn.Linear(1, 1, bias=False, device="meta")
        joined.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]), False)
        if layers[0].bias is not None:
            joined.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]), False)
        return joined
    return PackedLinear.joined(layers) or _SideBySide(layers)
